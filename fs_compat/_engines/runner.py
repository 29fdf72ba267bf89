"""Drive the engines of one model through forward and backward passes, in any order.

[Note: when a call's backward is over]
A call's backward begins when the gradient of one of its outputs is ready. It is over when all its parameters have
their gradients. Frozen, unused and reentrantly checkpointed parameters give no such sign; but autograd works from the
newest node to the oldest, so it is also over when the backward of a call that had ended before it begins.
"""

import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fs_compat._engines.outputs import backward_starts
from fs_compat._engines.protocol import Engine, Settings
from fs_compat._engines.single import Single
from fs_compat._messages import warn_once
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.autograd import NO_PASS, after_this_pass, current_pass, next_node_number
from fs_compat._torch.recomputation import times_written

_clock = itertools.count()


class TrainingState(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD_PRE = enum.auto()
    BACKWARD_POST = enum.auto()
    SUMMON_FULL_PARAMS = enum.auto()


def _engine_for(shards: Sequence[torch.nn.Parameter], settings: Settings, is_root: bool) -> Engine:
    if settings.world_size == 1 or not (shards or is_root):
        return Single(shards, settings)
    # FSDP1 cuts a unit's parameters as one tensor. Only FSDP2 cuts each on its own, as fairscale does unflattened.
    if settings.engine == "fsdp1" and settings.flat:
        from fs_compat._engines.fsdp1 import Fsdp1

        return Fsdp1(shards, settings)
    from fs_compat._engines.fsdp2 import Fsdp2

    return Fsdp2(shards, settings)


class _Call:
    """One forward of a unit. The hooks on its outputs keep it alive."""

    def __init__(self, runner: "Runner") -> None:
        self.runner = runner
        self.start = self.end = next(_clock)
        self.weights: list[Sequence[torch.Tensor]] = []
        self.backward_pass = NO_PASS
        self.awaited = 0
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self, function: Callable[[], Any], wholes: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        runner, first_node = self.runner, next_node_number()
        try:
            self.weights = [bundle.views(whole) for bundle, whole in zip(runner.bundles, wholes, strict=True)]
            runner.bind(self.weights)
            self.result = function()
        except BaseException as error:  # Let torch end its forward, so that the model can run again.
            self.error = error
            return ()
        finally:
            self.end = next(_clock)
        if not torch.is_grad_enabled():
            return ()
        starts = backward_starts(self.result, first_node)
        if starts:
            self.awaited = runner.watch(wholes)
            runner.tree.pending.add(self)
            for tensor in starts:
                tensor.register_hook(self._begin_backward)
        return starts

    @unserializable_hook
    def _begin_backward(self, gradient: torch.Tensor) -> None:
        self.runner.tree.begin_backward(self)


class Runner:
    """One unit's engine, and the weights that it has in place."""

    def __init__(self, tree: "Tree", bundles: Sequence[Bundle], settings: Settings, is_root: bool) -> None:
        self.tree, self.settings = tree, settings
        self.bundles = [bundle for bundle in bundles if bundle.numel]
        self.shards = [bundle.parameter for bundle in self.bundles]
        self.engine = _engine_for(self.shards, settings, is_root)
        self.state = TrainingState.IDLE
        self.sync = True
        self.call: _Call | None = None  # The one whose backward is under way.
        self.writes_when_gathered: list[int] | None = None  # None unless the unit has stayed gathered.
        self._addresses = [shard.data_ptr() for shard in self.shards]
        self._hooks: dict[int, RemovableHandle] = {}
        self._arrived = 0

    def is_stale(self) -> bool:
        return self._addresses != [shard.data_ptr() for shard in self.shards]

    def forward(self, function: Callable[[], Any]) -> Any:
        if torch.is_inference_mode_enabled():  # The engine's buffers must be fit for training afterwards.
            with torch.inference_mode(False), torch.no_grad():
                return self.forward(torch.inference_mode()(function))
        if self.writes_when_gathered is not None and self.writes_when_gathered != self._writes():
            self._free_outdated()
        call, state, self.state = _Call(self), self.state, TrainingState.FORWARD
        self.tree.depth += 1
        try:
            self.engine.forward(functools.partial(call.run, function))
        finally:
            self.tree.depth -= 1
            self.state = state
        if self.call is None:
            self._rest_after_forward()
        result, call.result = call.result, None
        if call.error is not None:
            try:
                raise call.error
            finally:
                call.error = None
        return result

    def _rest_after_forward(self) -> None:
        keeps = not self.settings.reshard
        self.writes_when_gathered = self._writes() if keeps else None
        if not (keeps and self.settings.flat):  # fairscale's flat weights stay usable for as long as they are gathered.
            self.rest()

    def _writes(self) -> list[int]:
        return [times_written(shard) for shard in self.shards]

    def _free_outdated(self) -> None:
        if self.settings.world_size > 1:
            warn_once(
                "Parameters changed while a unit was still gathered from an earlier forward. fairscale went on "
                "computing with the old values; fs_compat gathers the new ones, so results will differ."
            )
        self.free()

    def bind(self, weights: Sequence[Sequence[torch.Tensor]]) -> None:
        for bundle, views in zip(self.bundles, weights, strict=True):
            bundle.bind(views)

    def rest(self) -> None:
        for bundle in self.bundles:
            bundle.rest()

    def free(self) -> None:
        if self.writes_when_gathered is not None:
            self.writes_when_gathered = None
            self.engine.free()
            self.rest()

    def set_sync(self, sync: bool) -> None:
        self.sync = sync
        self.engine.set_sync(sync)

    def watch(self, wholes: Sequence[torch.Tensor]) -> int:
        """Listen for the gradients, and return how many there will be."""
        trained = [whole for whole in wholes if whole.requires_grad]
        for whole in trained:
            if id(whole) not in self._hooks:
                self._hooks[id(whole)] = whole.register_post_accumulate_grad_hook(self._gradient_arrived)
        return len(trained)

    def _gradient_arrived(self, whole: torch.Tensor) -> None:
        if (call := self.call) is not None:
            self._arrived += call.backward_pass == current_pass()
            if self._arrived == call.awaited:
                self.tree.end_backward(call)
        elif self not in self.tree.touched and not isinstance(self.engine, Single):
            raise RuntimeError(
                "A gradient reached an FSDP unit's parameters without passing through anything that the unit returned. "
                "Return the tensors that the loss needs from the unit's forward."
            )

    def begin_backward(self, call: _Call) -> None:
        if self.call is not call:
            self.call, self._arrived, self.state = call, 0, TrainingState.BACKWARD_PRE
            self.bind(call.weights)  # For a checkpoint inside the unit.
        self.engine.begin_backward()

    def end_backward(self) -> None:
        self.call, self.state = None, TrainingState.BACKWARD_POST
        self.engine.end_backward()
        self.rest()

    def stop(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self.engine.stop()
        for bundle in self.bundles:
            bundle.refresh()


class Tree:
    """The runners under one root. The first is the root's."""

    def __init__(self, units: Sequence[tuple[Sequence[Bundle], Settings]]) -> None:
        self.runners = [Runner(self, *unit, is_root=index == 0) for index, unit in enumerate(units)]
        self.depth = 0  # of forward calls
        self.stopped = False
        self.pending: weakref.WeakSet[_Call] = weakref.WeakSet()  # Calls whose backward may yet come.
        self.touched: dict[Runner, None] = {}  # by the present backward pass
        self._passes: list[int] = []
        self._open: list[_Call] = []
        self._unreduced: dict[Runner, None] = {}
        root, led = self.runners[0], []
        for runner in self.runners[1:]:
            if type(runner.engine) is type(root.engine) and runner.settings.device == root.settings.device:
                led.append(runner.engine)
            else:
                runner.engine.lead([])
        root.engine.lead(led)

    @property
    def is_running(self) -> bool:
        return self.depth > 0 or (bool(self._passes) and current_pass() != NO_PASS)

    @property
    def was_interrupted(self) -> bool:
        """Whether an error ended a backward pass."""
        return bool(self._passes) and not self.is_running

    def begin_backward(self, call: _Call) -> None:
        if self.stopped:
            raise RuntimeError(
                "This backward belongs to a forward from before the FSDP model was moved, cast or reconfigured. "
                "Run the forward again."
            )
        backward_pass = call.backward_pass = current_pass()
        if backward_pass not in self._passes:
            self._passes.append(backward_pass)
            after_this_pass(functools.partial(self._end_pass, backward_pass))
        # See [Note: when a call's backward is over].
        for later in [c for c in self._open if c.start > call.end and c.backward_pass == backward_pass]:
            self.end_backward(later)
        if call not in self._open:
            self._open.append(call)
            self.pending.discard(call)
            self.touched[call.runner] = None
        call.runner.begin_backward(call)

    def end_backward(self, call: _Call) -> None:
        self._open.remove(call)
        call.runner.end_backward()

    def _end_pass(self, backward_pass: int) -> None:
        for call in sorted((c for c in self._open if c.backward_pass == backward_pass), key=lambda c: -c.start):
            self.end_backward(call)
        if backward_pass != self._passes[0]:
            return
        for runner in self._unreduced:
            if runner.sync and runner not in self.touched:  # It ran under no_sync(), and was skipped in this pass.
                self.touched[runner] = None
                runner.engine.begin_backward()
        for runner in self.touched:
            runner.engine.end_backward()
        after_this_pass(self._finish)  # Queued now, it comes after torch's own last step.

    def _finish(self) -> None:
        for runner in self.touched:
            runner.engine.finish()
            runner.state = TrainingState.IDLE
            if runner.sync:
                self._unreduced.pop(runner, None)
            else:
                self._unreduced[runner] = None
        for runner in self.runners:
            if runner.sync:
                runner.free()  # The optimizer is about to change the shards.
        self.touched.clear()
        self._passes.clear()

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            for runner in self.runners:
                runner.stop()
