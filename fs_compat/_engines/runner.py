"""Drive one unit's engine, and put the gathered weights where its module expects them."""

import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fs_compat._engines import differences
from fs_compat._engines.offload import EarlierGradients
from fs_compat._engines.outputs import backward_starts
from fs_compat._engines.protocol import Engine, Settings
from fs_compat._engines.single import Single
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.autograd import NO_PASS, current_pass, next_node_number
from fs_compat._torch.recomputation import times_written

if TYPE_CHECKING:
    from fs_compat._engines.tree import Tree

_clock = itertools.count()


class TrainingState(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD_PRE = enum.auto()
    BACKWARD_POST = enum.auto()
    SUMMON_FULL_PARAMS = enum.auto()


def _engine_for(bundles: Sequence[Bundle], settings: Settings) -> Engine:
    if settings.world_size == 1 or not bundles:
        return Single(bundles, settings)
    # FSDP1 cuts a unit's parameters as one tensor. Only FSDP2 cuts each on its own, as fairscale does unflattened.
    if settings.engine == "fsdp1" and settings.flat:
        from fs_compat._engines.fsdp1 import Fsdp1

        return Fsdp1(bundles, settings)
    from fs_compat._engines.fsdp2 import Fsdp2

    return Fsdp2(bundles, settings)


def _call_if_alive(method: Callable[[], Any], tensor: torch.Tensor) -> None:
    if (alive := method()) is not None:
        alive(tensor)


class Call:
    """One forward of a unit. The hooks on its outputs keep it alive."""

    def __init__(self, runner: "Runner") -> None:
        self.runner = runner
        self.start = self.end = next(_clock)
        self.node_numbers = range(0)
        self.weights: list[Sequence[torch.Tensor]] = []
        self.backward_pass = NO_PASS
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self, function: Callable[[], Any]) -> tuple[torch.Tensor, ...]:
        runner, first_node = self.runner, next_node_number()
        try:
            self.weights = [bundle.views(bundle.parameter) for bundle in runner.flat]
            runner.bind(self.weights)
            self.result = function()
        except BaseException as error:  # Let torch end its forward, so that the model can run again.
            self.error = error
            return ()
        finally:
            self.end = next(_clock)
        if not torch.is_grad_enabled():
            return ()
        runner.watch()
        self.node_numbers = range(first_node, next_node_number())
        if starts := backward_starts(self.result, self.node_numbers):
            runner.tree.pending.add(self)
            for tensor in starts:
                tensor.register_hook(self._begin_backward)
        return starts

    @unserializable_hook  # type: ignore[untyped-decorator]
    def _begin_backward(self, gradient: torch.Tensor) -> None:
        self.runner.tree.begin_backward(self)


class Runner:
    """One unit's engine, and the weights that it has in place."""

    def __init__(self, tree: "Tree", bundles: Sequence[Bundle], settings: Settings) -> None:
        self.tree, self.settings = tree, settings
        self.bundles = [bundle for bundle in bundles if bundle.numel]
        self.shards = [bundle.parameter for bundle in self.bundles]
        self.flat = [bundle for bundle in self.bundles if bundle.flat]
        self.engine = _engine_for(self.bundles, settings)
        self._earlier_gradients = EarlierGradients(self.shards, settings.device) if settings.offload else None
        self.state = TrainingState.IDLE
        self.sync, self.holds_unreduced = True, False
        self.call: Call | None = None  # The one whose backward is under way.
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
            if self.settings.world_size > 1:
                differences.outdated_parameters()
            self.free()
        call, state, self.state = Call(self), self.state, TrainingState.FORWARD
        try:
            self.tree.forward(self.engine, functools.partial(call.run, function))
        finally:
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
        if self.settings.reshard:
            self.rest()
        else:  # As in fairscale, flat weights stay usable for as long as they are gathered.
            self.writes_when_gathered = self._writes()

    def _writes(self) -> list[int]:
        return [times_written(shard) for shard in self.shards]

    def bind(self, weights: Sequence[Sequence[torch.Tensor]]) -> None:
        for bundle, views in zip(self.flat, weights, strict=True):
            bundle.bind(views)

    def rest(self) -> None:
        for bundle in self.flat:
            bundle.rest()

    def free(self) -> None:
        if self.writes_when_gathered is not None:
            self.writes_when_gathered = None
            self.engine.free()
            self.rest()

    def set_sync(self, sync: bool) -> None:
        self.sync = sync
        self.engine.set_sync(sync)

    def watch(self) -> None:
        """Listen for the gradients."""
        for shard in self.shards:
            if shard.requires_grad and id(shard) not in self._hooks:
                # A cycle through a tensor's hooks would never be collected.
                hook = functools.partial(_call_if_alive, weakref.WeakMethod(self._gradient_arrived))
                self._hooks[id(shard)] = shard.register_post_accumulate_grad_hook(hook)

    def _gradient_arrived(self, shard: torch.Tensor) -> None:
        if (call := self.call) is not None:
            self._arrived += call.backward_pass == current_pass()
            if self._arrived == len(self.shards):  # Never, if one is frozen and may still be needed.
                self.tree.end_backward(call)
        elif self not in self.tree.touched and not hasattr(shard, "_is_shared"):
            gradient = shard.grad
            if gradient is not None and (gradient.shape, gradient.dtype) != (shard.shape, shard.dtype):
                raise RuntimeError(
                    "A gradient reached an FSDP unit's parameters without passing through anything that the unit "
                    "returned. Return the tensors that the loss needs from the unit's forward."
                )

    def begin_pass(self) -> None:
        if self._earlier_gradients:
            self._earlier_gradients.set_aside()

    def begin_backward(self, call: Call) -> None:
        if self.call is not call:
            self.call, self._arrived, self.state = call, 0, TrainingState.BACKWARD_PRE
            self.bind(call.weights)  # For a checkpoint inside the unit.
        self.engine.begin_backward()

    def end_backward(self) -> None:
        self.call, self.state = None, TrainingState.BACKWARD_POST
        self.engine.end_backward()
        self.rest()

    def finish_pass(self) -> None:
        self.engine.finish()
        added = self._earlier_gradients and self._earlier_gradients.add_back()
        # On one rank no_sync() leaves an ordinary gradient, and fairscale added to that too.
        if added and not (self.holds_unreduced and self.settings.world_size == 1):
            differences.offloaded_gradients_add_up()
        self.state, self.holds_unreduced = TrainingState.IDLE, not self.sync

    def stop(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self.engine.stop()
        for bundle in self.bundles:
            bundle.refresh()
