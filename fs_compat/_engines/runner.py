"""Drive one unit's engine, and put the unsharded weights where its module expects them."""

import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from fs_compat._engines import differences
from fs_compat._engines.offload import EarlierGradients
from fs_compat._engines.outputs import backward_starts
from fs_compat._engines.protocol import Body, Engine, Root, Settings
from fs_compat._engines.single import Single
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.autograd import NO_PASS, current_pass, next_node_number
from fs_compat._torch.recomputation import times_written

# Orders the starts and ends of all calls. Node numbers cannot, since each thread has its own.
_clock = itertools.count()


class TrainingState(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD_PRE = enum.auto()
    BACKWARD_POST = enum.auto()
    SUMMON_FULL_PARAMS = enum.auto()


class Call:
    """One forward of a unit. The hooks on its outputs keep it alive."""

    def __init__(self, runner: "Runner") -> None:
        self.runner = runner
        self.start = self.end = next(_clock)
        self.node_numbers = range(0)  # Of the autograd nodes that it made.
        self.weights: list[Sequence[torch.Tensor]] = []
        self.backward_pass = NO_PASS  # The latest that reached it.
        self._result: object = None
        self._error: BaseException | None = None

    def run(self, function: Callable[[], object]) -> tuple[torch.Tensor, ...]:
        """Call the user's module while the unit is unsharded. Return the outputs at which its backward starts."""
        first_node = next_node_number()
        try:
            self.weights = self.runner.bind_new_weights()
            self._result = function()
        except BaseException as error:  # Held back until torch has ended its forward, so that the model can run again.
            self._error = error
            return ()
        finally:
            self.end = next(_clock)
        if not torch.is_grad_enabled():
            return ()
        self.runner.watch_gradients()
        self.node_numbers = range(first_node, next_node_number())
        return backward_starts(self._result, self.node_numbers)

    def take_result(self) -> object:
        """Return or raise what the module did, and forget it: the outputs refer to this call, which closes a cycle."""
        try:
            if self._error is not None:
                raise self._error
            return self._result
        finally:
            self._result = self._error = None


class Runner:
    """One unit's engine, and the weights that it has in place.

    It calls `on_all_gradients` with the call whose backward is under way, once every shard has its gradient.
    """

    def __init__(self, bundles: Sequence[Bundle], settings: Settings, on_all_gradients: Callable[[Call], None]) -> None:
        self._bundles = [bundle for bundle in bundles if bundle.numel]
        self._flat_bundles = [bundle for bundle in self._bundles if bundle.flat]
        self._shards = [bundle.parameter for bundle in self._bundles]
        self._addresses = self._shard_addresses()
        self.settings = settings
        self.engine = _engine_for(self._bundles, settings)
        self.state = TrainingState.IDLE
        self.syncs = True  # False inside no_sync().
        self._holds_unreduced = False  # The last pass was inside no_sync().
        # The shards' versions when a forward left the unit unsharded. None once it is resharded.
        self._unsharded_versions: list[int] | None = None

        self._on_all_gradients = on_all_gradients
        self._gradient_hooks: dict[int, RemovableHandle] = {}
        self._in_pass = False
        self._call_in_backward: Call | None = None
        self._gradients_arrived = 0
        self._earlier_gradients = None
        if settings.offload:
            self._earlier_gradients = EarlierGradients(self._shards, settings.device)

    @property
    def stays_unsharded(self) -> bool:
        return self._unsharded_versions is not None

    def is_stale(self) -> bool:
        """Whether a shard has been given other memory than the engine knows."""
        return self._addresses != self._shard_addresses()

    def _shard_addresses(self) -> list[int]:
        return [shard.data_ptr() for shard in self._shards]

    def _shard_versions(self) -> list[int]:
        return [times_written(shard) for shard in self._shards]

    def set_sync(self, sync: bool) -> None:
        self.syncs = sync
        self.engine.set_sync(sync)

    def forward(self, roots: Sequence[Root], body: Body) -> None:
        """Call `body` while the unit is unsharded, inside the forward of each of `roots`."""
        if self._unsharded_versions is not None and self._unsharded_versions != self._shard_versions():
            if self.settings.world_size > 1:
                differences.outdated_parameters()
            self.reshard()

        state_before = self.state  # Not idle if a checkpoint is recomputing the unit.
        self.state = TrainingState.FORWARD
        try:
            _forward_under(roots, self.engine, body)
        finally:
            self.state = state_before

        if self._call_in_backward is not None:  # That backward still needs the weights.
            return
        if self.settings.reshard_after_forward:
            self._unbind_weights()
        else:  # As in fairscale, flat weights stay usable for as long as they are unsharded.
            self._unsharded_versions = self._shard_versions()

    def bind_new_weights(self) -> list[Sequence[torch.Tensor]]:
        """Cut the flat parameters into weights. Each call needs its own, as they are part of its graph."""
        weights = [bundle.views(bundle.parameter) for bundle in self._flat_bundles]
        self._bind_weights(weights)
        return weights

    def _bind_weights(self, weights: Sequence[Sequence[torch.Tensor]]) -> None:
        for bundle, views in zip(self._flat_bundles, weights, strict=True):
            bundle.bind(views)

    def _unbind_weights(self) -> None:
        for bundle in self._flat_bundles:
            bundle.unbind()

    def reshard(self) -> None:
        """Free what a forward has left unsharded."""
        if self._unsharded_versions is not None:
            self._unsharded_versions = None
            self.engine.reshard()
            self._unbind_weights()

    def watch_gradients(self) -> None:
        """Asked at every forward, since a frozen shard takes no hook and may be unfrozen later."""
        for shard in self._shards:
            if shard.requires_grad and id(shard) not in self._gradient_hooks:
                # A cycle through a tensor's hooks would never be collected.
                hook = functools.partial(_call_if_alive, weakref.WeakMethod(self._gradient_arrived))
                self._gradient_hooks[id(shard)] = shard.register_post_accumulate_grad_hook(hook)

    def _gradient_arrived(self, shard: torch.Tensor) -> None:
        call = self._call_in_backward
        if call is None:
            if not self._in_pass:
                _refuse_stray_gradient(shard)
            return
        # A reentrant checkpoint's inner pass may bring only part of a gradient.
        if call.backward_pass == current_pass():
            self._gradients_arrived += 1
        if self._gradients_arrived == len(self._shards):  # Never, if one is frozen and may still be needed.
            self._on_all_gradients(call)

    def begin_backward(self, call: Call) -> None:
        """The gradient of one of the call's outputs is ready."""
        if not self._in_pass:
            differences.check_before_backward(self._shards, self.settings)
            self._begin_pass()
        if self._call_in_backward is not call:
            self._call_in_backward = call
            self._gradients_arrived = 0
            self.state = TrainingState.BACKWARD_PRE
            self._bind_weights(call.weights)  # For a checkpoint inside the unit.
        self.engine.begin_backward()

    def end_backward(self) -> None:
        self._call_in_backward = None
        self.state = TrainingState.BACKWARD_POST
        self.engine.end_backward()
        self._unbind_weights()

    def must_join_pass(self) -> bool:
        """Whether the engine has work to do in a backward pass that has skipped the unit."""
        if self._in_pass or not self.syncs or self.settings.world_size == 1:
            return False
        # It may hold a gradient from no_sync(), or be handed a stale offloaded one.
        return self._holds_unreduced or self.settings.offload

    def join_pass(self) -> None:
        self._begin_pass()
        self.engine.begin_backward()

    def _begin_pass(self) -> None:
        self._in_pass = True
        if self._earlier_gradients is not None:
            self._earlier_gradients.set_aside()

    def finish_pass(self) -> None:
        self.engine.finish()
        if self._earlier_gradients is not None:
            added_up = self._earlier_gradients.add_back()
            # On one rank no_sync() leaves an ordinary gradient, and fairscale added to that too.
            fairscale_added_up = self._holds_unreduced and self.settings.world_size == 1
            if added_up and not fairscale_added_up:
                differences.offloaded_gradients_add_up()
        self.state = TrainingState.IDLE
        self._holds_unreduced = not self.syncs
        self._in_pass = False

    def stop(self) -> None:
        for hook in self._gradient_hooks.values():
            hook.remove()
        self.engine.stop()
        for bundle in self._bundles:
            bundle.refresh()


def _engine_for(bundles: Sequence[Bundle], settings: Settings) -> Engine:
    """torch's FSDPs are imported late, because one rank needs no torch.distributed."""
    if settings.world_size == 1 or not bundles:
        return Single(bundles, settings)
    # FSDP1 cuts a unit's parameters as one tensor. Only FSDP2 cuts each on its own, as fairscale does unflattened.
    if settings.engine == "fsdp1" and settings.flat:
        from fs_compat._engines.fsdp1 import Fsdp1

        return Fsdp1(bundles, settings)
    from fs_compat._engines.fsdp2 import Fsdp2

    return Fsdp2(bundles, settings)


def _forward_under(roots: Sequence[Root], engine: Engine, body: Body) -> tuple[torch.Tensor, ...]:
    """See [Note: torch's root]. The roots have no backward, so they are shown no outputs."""
    if roots:
        roots[0](functools.partial(_forward_under, roots[1:], engine, body))
    else:
        engine.forward(body)
    return ()


def _call_if_alive(reference: Callable[[], Callable[[torch.Tensor], None] | None], shard: torch.Tensor) -> None:
    method = reference()
    if method is not None:
        method(shard)


def _refuse_stray_gradient(shard: torch.Tensor) -> None:
    """Outside the unit's backward, no engine would reduce or cast the gradient."""
    gradient = shard.grad
    if gradient is None or hasattr(shard, "_is_shared"):  # Another unit may be using a shared parameter.
        return
    if gradient.shape != shard.shape or gradient.dtype != shard.dtype:
        raise RuntimeError(
            "A gradient reached an FSDP unit's parameters without passing through anything that the unit "
            "returned. Return the tensors that the loss needs from the unit's forward."
        )
