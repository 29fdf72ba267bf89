"""The state of one FSDP unit: its shards, its root and its engine.

A unit hands unknown attributes on to the user's module, so a public member of ours would hide one of the user's. The
modules that build on this one therefore ask the functions at its end. Those members that fairscale had keep its names,
and are called through the unit, since subclasses override them.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fs_compat._engines import differences
from fs_compat._engines.protocol import Settings
from fs_compat._engines.runner import Runner, TrainingState
from fs_compat._engines.tree import Tree
from fs_compat._shards.bundle import Bundle, Slot
from fs_compat._shards.metadata import padding_of
from fs_compat._tables.engines import chosen_engine
from fs_compat._tables.wrappers import FSDP_CHILD
from fs_compat._torch.modules import Wrapper, own_parameters
from fs_compat.nn.data_parallel import _options, _ownership
from fs_compat.nn.data_parallel._casting import Buffers
from fs_compat.nn.data_parallel._process_groups import CopyableGroup, checked_group
from fs_compat.nn.data_parallel._summon import whole_parameters
from fs_compat.nn.misc.flatten_params_wrapper import FlattenParamsWrapper, clean_path, hand_over_to_unit


@dataclasses.dataclass
class _RunningModel:
    """The units that run under one root, from a forward until their tree of engines is stopped."""

    tree: Tree
    units: list["FSDPUnit"]  # One for each of the tree's runners.
    buffers: list[Buffers]
    all_units: list["FSDPUnit"]  # Also those inside the root that run in another tree.
    # The trees of inner units that had run on their own, and still awaited that backward when this one was built.
    unmerged_trees: list[Tree]

    @property
    def root(self) -> "FSDPUnit":
        return self.units[0]

    def cast_buffers(self) -> None:
        for buffers in self.buffers:
            buffers.cast()

    def can_merge_trees(self) -> bool:
        if not self.unmerged_trees:
            return False
        return not any(tree.awaits_backward for tree in [self.tree, *self.unmerged_trees])


class FSDPUnit(Wrapper, _options.Options):
    """What lies under the methods of `FullyShardedDataParallel`. Pickles record the names of its attributes."""

    _inner_name = FSDP_CHILD
    _fsdp_wrapped_module: FlattenParamsWrapper
    _fsdp_model: _RunningModel | None = None
    _fsdp_runner: Runner | None = None
    _is_root: bool | None = None  # None until the first use.
    _require_backward_grad_sync = True
    _summoned = False
    _open_summon: contextlib.ExitStack | None = None

    def __init__(self, module: nn.Module, given: Mapping[str, Any]) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"FullyShardedDataParallel wraps an nn.Module, not a {type(module).__name__}")
        # Everything is checked before the module is touched.
        self._fsdp_engine = chosen_engine()
        group = checked_group(given["process_group"])
        _options.check_options(given, group.size())
        parameters = _ownership.unowned_parameters(module, given["flatten_parameters"])
        by_name = {clean_path(slots[0].path): parameter for parameter, slots in parameters.items()}
        self._fsdp_dtype = _options.check_dtypes(by_name, given["mixed_precision"], given["compute_dtype"])

        for name, value in _options.with_defaults(given, group, self._fsdp_dtype).items():
            setattr(self, name, value)
        self._bundles = self._wrap_and_bundle(module, parameters)
        del parameters, by_name  # Frees the originals of a flat parameter before its shard is allocated.
        for bundle in self._bundles:
            bundle.split(self.rank, self.world_size)
            _ownership.mark_owned(bundle)
        self.numel_padded_per_param = [padding_of(each.numel, self.rank, self.world_size) for each in self._bundles]
        self.buffer_size = sum(bundle.numel for bundle in self._bundles)
        self._follow_parameters()

    def _wrap_and_bundle(self, module: nn.Module, parameters: Mapping[nn.Parameter, list[Slot]]) -> list[Bundle]:
        if len({parameter.requires_grad for parameter in parameters}) > 1:
            self.flatten_parameters = False  # One tensor cannot be partly frozen.
        to_flatten = list(parameters) if self.flatten_parameters else []
        self._fsdp_wrapped_module = FlattenParamsWrapper(module, [to_flatten])
        _ownership.mark_flattened(to_flatten)
        bundles = hand_over_to_unit(self._fsdp_wrapped_module)
        if not self.flatten_parameters:
            for parameter, slots in parameters.items():
                bundles.append(Bundle(parameter, [parameter.shape], [slots], flat=False))
        return bundles

    @property
    def module(self) -> FlattenParamsWrapper:
        """A wrapper, whose own `module` is the one that was given."""
        return self._fsdp_wrapped_module

    @property
    def params(self) -> list[nn.Parameter]:
        """This unit's shards, without those of inner units."""
        return [bundle.parameter for bundle in self._bundles]

    def non_shared_params(self) -> list[nn.Parameter]:
        """`params`, without those that `append_shared_param` added."""
        return self.params[: len(self.numel_padded_per_param)]

    def append_shared_param(self, p: nn.Parameter) -> None:
        """Let this unit use a parameter that another owns. Neither may be flattened."""
        if self._is_root is not None:
            raise AssertionError("append_shared_param must come before the first forward")
        bundle = _ownership.shared_bundle(self.module.module, p)
        if self.flatten_parameters or bundle is None:
            raise AssertionError(
                "append_shared_param takes a parameter that this unit's module holds and another unit has already "
                "sharded. Both units need flatten_parameters=False."
            )
        if all(p is not parameter for parameter in self.params):
            self._bundles.append(bundle)
            vars(p)["_is_shared"] = True

    @property
    def cpu_offload(self) -> bool:
        return self.move_params_to_cpu

    @property
    def compute_device(self) -> torch.device:
        return self._fsdp_device

    @compute_device.setter
    def compute_device(self, device: torch.device | str | None) -> None:
        self._asked_device = device
        if "_bundles" in vars(self):  # The constructor sets this before there are any.
            self._follow_parameters()

    @property
    def state_dict_device(self) -> torch.device:
        if self._state_dict_device is None:
            return self.compute_device
        return torch.device(self._state_dict_device)

    @state_dict_device.setter
    def state_dict_device(self, device: torch.device | str | None) -> None:
        self._state_dict_device = device

    @property
    def training_state(self) -> TrainingState:
        if self._summoned:
            return TrainingState.SUMMON_FULL_PARAMS
        runner = self._live_runner()
        return TrainingState.IDLE if runner is None else runner.state

    @property
    def has_full_params(self) -> bool:
        if self.training_state not in (TrainingState.IDLE, TrainingState.BACKWARD_POST):
            return True
        runner = self._live_runner()
        return runner is not None and runner.stays_unsharded

    def assert_state(self, state: TrainingState | Sequence[TrainingState]) -> None:
        allowed = [state] if isinstance(state, TrainingState) else state
        if self.training_state not in allowed:
            names = " or ".join(each.name for each in allowed)
            raise ValueError(
                f"This needs the FSDP unit to be in state {names}, but it is in {self.training_state.name}"
            )

    # The root and the engines.

    def _lazy_init(self) -> None:
        """Become a root, unless one has already claimed this unit."""
        if self._is_root is not None:
            return
        self._is_root = True
        if self.disable_reshard_on_root:
            vars(self)["reshard_after_forward"] = False  # Past `__setattr__`, which would take it for the user's wish.
        for unit in units_in(self)[1:]:
            unit._reset_lazy_init()
            unit._is_root = False
            is_expert = unit.world_size == 1 and self.world_size > 1
            if is_expert:
                unit.no_broadcast_optim_state = True

    def _reset_lazy_init(self) -> None:
        self._is_root = None
        vars(self)["reshard_after_forward"] = self._orig_reshard_after_forward

    def _free_full_params(self) -> None:
        runner = self._live_runner()
        if runner is not None:
            runner.reshard()

    def _live_model(self) -> _RunningModel | None:
        model = self._fsdp_model
        if model is None or model.tree.stopped:
            return None
        return model

    def _live_runner(self) -> Runner | None:
        if self._live_model() is None:
            return None
        return self._fsdp_runner

    def _stop_engines(self) -> None:
        if self._fsdp_model is not None:
            self._fsdp_model.tree.stop()

    def _prepare_forward(self) -> tuple[Tree, Runner]:
        """Engines are built, or built again, only before the outermost forward."""
        model, runner = self._live_model(), self._fsdp_runner
        if model is None or runner is None:
            self._start_engines_from_root()
        elif model.tree.is_running:
            if self._is_root is not False and self is not model.root:  # Old code resets inner units after a use.
                self._is_root = False
        elif self._has_outdated_engines(model, runner):
            model.tree.stop()
            self._start_engines_from_root()
        elif self is model.root:
            model.cast_buffers()  # fairscale does so before every forward, and the last one may have replaced some.
        assert self._fsdp_model is not None and self._fsdp_runner is not None
        return self._fsdp_model.tree, self._fsdp_runner

    def _has_outdated_engines(self, model: _RunningModel, runner: Runner) -> bool:
        if self._is_root is None:
            self._lazy_init()
        if model.tree.was_interrupted:
            return True
        is_tree_root = self is model.root
        runners = model.tree.runners if is_tree_root else [runner]
        if any(map(Runner.is_stale, runners)):  # A cast would have stopped the tree, so the user has set `.data`.
            differences.replaced_shard()
            return True
        if is_tree_root:
            return model.can_merge_trees()
        return bool(self._is_root)  # It was reset, and now has to be the root of a tree of its own.

    def _start_engines_from_root(self) -> None:
        """An inner unit that is called directly still runs under its last root, as long as that is one."""
        last = self._fsdp_model
        if last is not None and self._is_root is False and last.root._is_root:
            last.root._start_engines()
        if self._live_model() is None:
            self._start_engines()

    @torch.inference_mode(False)  # The engines must be fit for training afterwards.
    def _start_engines(self) -> None:
        """Build a tree for this unit and those inside it."""
        if self._is_root is not False:
            self._reset_lazy_init()
            self._lazy_init()
        all_units = units_in(self)
        inside = set(all_units)
        units, unmerged_trees = [], []
        for unit in all_units:
            other = unit._live_model()
            if other is None:
                units.append(unit)
            elif other.root not in inside and other.root._is_root:
                continue  # It stays with another root that also holds it.
            elif other.tree.awaits_backward:
                unmerged_trees.append(other.tree)
            else:
                other.tree.stop()
                units.append(unit)

        tree = Tree([(unit._bundles, unit._prepare_shards()) for unit in units])
        buffers = [Buffers(unit, unit.module.module) for unit in units]
        model = _RunningModel(tree, units, buffers, all_units, unmerged_trees)
        for unit, runner in zip(units, tree.runners, strict=True):
            unit._fsdp_model = model
            unit._fsdp_runner = runner
            runner.set_sync(unit._require_backward_grad_sync)
        model.cast_buffers()

    def _prepare_shards(self) -> Settings:
        """Check the shards, and put them where an engine with the returned settings needs them."""
        _ownership.refuse_borrowed(self.module.module, self._bundles)
        self._follow_parameters()
        settings = _options.settings_of(self, self._fsdp_engine, self._fsdp_dtype if self.params else None)
        for bundle in self._bundles:
            _ownership.refuse_replaced(bundle)
            shard = bundle.parameter
            if shard.is_meta:
                raise RuntimeError("The model is on the meta device. Call to_empty(device=...) and load weights first.")
            if settings.offload:
                shard.data = shard.data.cpu().pin_memory()
            elif shard.device != settings.device:
                shard.data = shard.data.to(settings.device)
            bundle.refresh()
        return settings

    # Changes from outside: conversions, assignments and copies.

    def _before_conversion(self) -> None:
        self.assert_state(TrainingState.IDLE)

    def _after_conversion(self) -> None:
        for bundle in self._bundles:
            if bundle.flat:  # The FlattenParamsWrapper has seen to it.
                continue
            module, attribute, _ = bundle.slots[0][0]
            current = own_parameters(module)[attribute]
            if current is not bundle.parameter:  # torch makes a new parameter when one leaves the meta device.
                vars(current).update(vars(bundle.parameter))
                bundle.parameter = current
            bundle.refresh()
        if self._fsdp_runner is not None and self._fsdp_runner.is_stale():
            self._stop_engines()
        self._follow_parameters()

    def _follow_parameters(self) -> None:
        """Take over what `.cuda()` or `.half()` did to the shards."""
        shards = self.params
        self._fsdp_device = _options.choose_device(self._asked_device, shards or self.parameters(), self.process_group)
        if shards and shards[0].dtype != self._fsdp_dtype:
            self._fsdp_dtype = shards[0].dtype
            if not self.mixed_precision:
                self.compute_dtype = self._fsdp_dtype

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _options.ENGINE_ATTRIBUTES and self._fsdp_model is not None and getattr(self, name) != value:
            self._stop_engines()
        if name == "reshard_after_forward":
            self._orig_reshard_after_forward = value
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts like a unit that has never run."""
        self.assert_state(TrainingState.IDLE)
        state = {}
        for name, value in super().__getstate__().items():  # type: ignore[no-untyped-call]
            if isinstance(value, dist.ProcessGroup):
                state[name] = CopyableGroup(value)
            elif name not in ("_fsdp_model", "_fsdp_runner", "_is_root"):
                state[name] = value
        state["reshard_after_forward"] = self._orig_reshard_after_forward
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, value in state.items():
            if isinstance(value, CopyableGroup):  # From a shallow copy.
                vars(self)[name] = value.group
        for bundle in self._bundles:
            if bundle.parameter.is_cpu and bundle.parameter.is_shared():  # Every spawned rank would train one memory.
                bundle.parameter.data = bundle.parameter.data.clone()
            _ownership.mark_owned(bundle)
            bundle.refresh()


def named_units_in(root: FSDPUnit) -> list[tuple[str, FSDPUnit]]:
    return [(path, module) for path, module in root.named_modules() if isinstance(module, FSDPUnit)]


def units_in(root: FSDPUnit) -> list[FSDPUnit]:
    """The unit itself, then those inside it."""
    return [unit for _, unit in named_units_in(root)]


def known_units_in(root: FSDPUnit) -> list[FSDPUnit]:
    """`units_in` for use at every step: a root that has run knows its units without a walk over all the modules."""
    model = root._live_model()
    if model is not None and model.root is root:
        return model.all_units
    return units_in(root)


def bundles_of(unit: FSDPUnit) -> Sequence[Bundle]:
    """Its own, then those that `append_shared_param` added."""
    return unit._bundles


def cast_buffers(unit: FSDPUnit) -> None:
    Buffers(unit, unit.module.module).cast()


@contextlib.contextmanager
def without_sync(unit: FSDPUnit) -> Iterator[None]:
    """Keep the unit's gradients whole and local."""

    def set_sync(sync: bool) -> None:
        vars(unit)["_require_backward_grad_sync"] = sync
        if unit._fsdp_runner is not None:
            unit._fsdp_runner.set_sync(sync)

    before = unit._require_backward_grad_sync
    set_sync(False)
    try:
        yield
    finally:
        set_sync(before)


def is_summoned(unit: FSDPUnit) -> bool:
    return unit._summoned


@contextlib.contextmanager
def summoned(unit: FSDPUnit, write_back: bool) -> Iterator[None]:
    """Show the unit's whole parameters. With `write_back`, each rank keeps the changes to its own part."""
    unit.assert_state(TrainingState.IDLE)
    cast_buffers(unit)
    unit._summoned = True
    try:
        with whole_parameters(unit, unit._bundles, unit.module, write_back):
            yield
    finally:
        unit._summoned = False
        if write_back:
            unit._free_full_params()  # What a forward left unsharded is now out of date.


def begin_writing(unit: FSDPUnit) -> None:
    """Enter `summoned` from a hook, where no `with` block can span the work."""
    unit._open_summon = contextlib.ExitStack()
    unit._open_summon.enter_context(summoned(unit, write_back=True))


def end_writing(unit: FSDPUnit) -> None:
    """The parameters have been written: after `begin_writing`, or else as shards."""
    summon = unit._open_summon
    if summon is not None:
        unit._open_summon = None
        summon.close()
    unit._free_full_params()
