"""The state of one FSDP unit, under the public methods of `FullyShardedDataParallel`."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from fs_compat._engines.runner import Runner, TrainingState
from fs_compat._shards.bundle import Bundle
from fs_compat._shards.metadata import padding_of
from fs_compat._tables.engines import chosen_engine
from fs_compat._tables.options import FSDP_OPTIONS
from fs_compat._torch.modules import Wrapper, own_parameters
from fs_compat.nn.data_parallel import _options, _ownership, _state
from fs_compat.nn.misc.flatten_params_wrapper import OUTER, FlattenParamsWrapper, clean_path

if TYPE_CHECKING:
    from fs_compat.nn.data_parallel._running import Model


class _Group:
    """Carries a process group through a deep copy. A pickle cannot, and gets fairscale's mark instead."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def __deepcopy__(self, memo: object) -> dist.ProcessGroup:
        return self.group

    def __reduce__(self) -> Any:
        return str, (_options.LOST_GROUP,)


class Unit(Wrapper):
    _inner_name = OUTER
    _fsdp_wrapped_module: FlattenParamsWrapper
    _fsdp_model: "Model | None" = None
    _fsdp_runner: Runner | None = None
    _is_root: bool | None = None
    _require_backward_grad_sync = True
    _summoned = False
    _local_form: bool | None = None  # Whether the present save or load is of shards. None if nothing has said.
    _reports_keys = False
    _loading: contextlib.ExitStack | None = None

    # Every option is an attribute. These are the ones that are read back.
    process_group: Any
    reshard_after_forward: bool
    disable_reshard_on_root: bool
    mixed_precision: bool
    fp32_reduce_scatter: bool
    flatten_parameters: bool
    move_params_to_cpu: bool
    compute_dtype: torch.dtype
    buffer_dtype: torch.dtype | None
    no_broadcast_optim_state: bool | None
    clear_autocast_cache: bool
    force_input_to_fp32: bool
    verbose: bool
    state_dict_on_rank_0_only: bool
    gradient_predivide_factor: float
    allow_reset_parameters: bool

    def __init__(self, module: nn.Module, given: dict[str, Any]) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"FullyShardedDataParallel wraps an nn.Module, not a {type(module).__name__}")
        # Everything is checked before the module is touched.
        self._fsdp_engine = chosen_engine()
        group = _options.checked_group(given["process_group"])
        self.rank: int = group.rank()
        self.world_size: int = group.size()
        _options.check_options(given, self.world_size)
        free = _ownership.free_parameters(module, given["flatten_parameters"])
        named = [(clean_path(slots[0].path), parameter) for parameter, slots in free.items()]
        dtype = _options.check_dtypes(named, given["mixed_precision"], given["compute_dtype"])

        for option in FSDP_OPTIONS:
            if option.name != "cpu_offload":
                setattr(self, option.name, given[option.name])
        self.process_group = group
        if isinstance(given["process_group_reduce_scatter"], str):
            self.process_group_reduce_scatter = group
        self.move_params_to_cpu = given["move_params_to_cpu"] or given["cpu_offload"]
        if given["move_grads_to_cpu"] is None:
            self.move_grads_to_cpu = self.move_params_to_cpu
        self.compute_dtype = given["compute_dtype"] or (torch.float16 if self.mixed_precision else dtype)
        if self.buffer_dtype is None and (given["compute_dtype"] or dtype == torch.float32):
            self.buffer_dtype = self.compute_dtype
        self.gradient_predivide_factor = self.gradient_predivide_factor or _options.default_predivide(self.world_size)
        self.gradient_postdivide_factor = self.world_size / self.gradient_predivide_factor
        self._orig_reshard_after_forward = self.reshard_after_forward
        if len({parameter.requires_grad for parameter in free}) > 1:
            self.flatten_parameters = False  # One tensor cannot be partly frozen.

        self._fsdp_wrapped_module = FlattenParamsWrapper(module, [list(free) if self.flatten_parameters else []])
        self.module._driven = True
        if self.flatten_parameters:
            _ownership.note_flattened(free)
            self._bundles = list(self.module._bundles)
        else:
            self._bundles = [Bundle(parameter, [parameter.shape], [free[parameter]], flat=False) for parameter in free]
        del free, named
        for bundle in self._bundles:
            bundle.split(self.rank, self.world_size)
            _ownership.mark_owned(bundle)
        self.numel_padded_per_param = [padding_of(b.numel, self.rank, self.world_size) for b in self._bundles]
        self.buffer_size = sum(bundle.numel for bundle in self._bundles)
        self._fsdp_dtype = dtype
        self._follow_parameters()
        self.register_load_state_dict_post_hook(_state.after_load)  # type: ignore[no-untyped-call]

    @property
    def module(self) -> FlattenParamsWrapper:
        """A wrapper, whose own `module` is the one that was given."""
        return self._fsdp_wrapped_module

    @property
    def params(self) -> list[nn.Parameter]:
        """This unit's shards, without those of inner units."""
        return [bundle.parameter for bundle in self._bundles]

    @property
    def cpu_offload(self) -> bool:
        return self.move_params_to_cpu

    @property
    def compute_device(self) -> torch.device:
        return self._fsdp_device

    @compute_device.setter
    def compute_device(self, device: Any) -> None:
        self._asked_device = device
        if "_bundles" in vars(self):
            self._follow_parameters()

    @property
    def state_dict_device(self) -> torch.device:
        return self.compute_device if self._state_dict_device is None else torch.device(self._state_dict_device)

    @state_dict_device.setter
    def state_dict_device(self, device: Any) -> None:
        self._state_dict_device = device

    @property
    def training_state(self) -> TrainingState:
        if self._summoned:
            return TrainingState.SUMMON_FULL_PARAMS
        runner = self._live_runner()
        return TrainingState.IDLE if runner is None else runner.state

    @property
    def has_full_params(self) -> bool:
        runner = self._live_runner()
        in_use = self.training_state not in (TrainingState.IDLE, TrainingState.BACKWARD_POST)
        return in_use or (runner is not None and runner.writes_when_gathered is not None)

    def assert_state(self, state: TrainingState | Sequence[TrainingState]) -> None:
        allowed = [state] if isinstance(state, TrainingState) else state
        if self.training_state not in allowed:
            names = " or ".join(each.name for each in allowed)
            raise ValueError(
                f"This needs the FSDP unit to be in state {names}, but it is in {self.training_state.name}"
            )

    def _live_runner(self) -> Runner | None:
        runner = self._fsdp_runner
        return None if runner is None or runner.tree.stopped else runner

    def _named_units(self) -> list[tuple[str, "Unit"]]:
        return [(path, module) for path, module in self.named_modules() if isinstance(module, Unit)]

    def _units(self) -> list["Unit"]:
        """This unit, then those inside it."""
        return [unit for _, unit in self._named_units()]

    def _lazy_init(self) -> None:
        """Become a root, unless one has already claimed this unit."""
        if self._is_root is not None:
            return
        self._is_root = True
        if self.disable_reshard_on_root:
            vars(self)["reshard_after_forward"] = False
        for unit in self._units()[1:]:
            unit._reset_lazy_init()
            unit._is_root = False
            if unit.world_size == 1 < self.world_size:  # An expert.
                unit.no_broadcast_optim_state = True

    def _reset_lazy_init(self) -> None:
        self._is_root = None
        vars(self)["reshard_after_forward"] = self._orig_reshard_after_forward

    def _free_full_params(self) -> None:
        if (runner := self._live_runner()) is not None:
            runner.free()

    def _stop_engines(self) -> None:
        if self._fsdp_runner is not None:
            self._fsdp_runner.tree.stop()

    def _follow_parameters(self) -> None:
        """Take over what `.cuda()` or `.half()` did to the shards."""
        self._fsdp_device = _options.choose_device(
            self._asked_device, self.params or self.parameters(), self.process_group
        )
        if self.params and self.params[0].dtype != self._fsdp_dtype:
            self._fsdp_dtype = self.params[0].dtype
            if not self.mixed_precision:
                self.compute_dtype = self._fsdp_dtype

    def _before_conversion(self) -> None:
        self.assert_state(TrainingState.IDLE)

    def _after_conversion(self) -> None:
        for bundle in self._bundles:
            if not bundle.flat:  # torch makes a new parameter when one leaves the meta device.
                module, attribute, _ = bundle.slots[0][0]
                if (current := own_parameters(module)[attribute]) is not bundle.parameter:
                    vars(current).update(vars(bundle.parameter))
                    bundle.parameter = current
                bundle.refresh()
        if self._fsdp_runner is not None and self._fsdp_runner.is_stale():
            self._stop_engines()
        self._follow_parameters()

    def _before_load(self, state: dict[str, Any], prefix: str) -> None:
        _state.begin_load(self, state, prefix)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _options.ENGINE_ATTRIBUTES and self._fsdp_runner is not None and getattr(self, name) != value:
            self._stop_engines()
        if name == "reshard_after_forward":
            self._orig_reshard_after_forward = value
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self.assert_state(TrainingState.IDLE)
        state = {
            name: _Group(value) if isinstance(value, dist.ProcessGroup) else value
            for name, value in super().__getstate__().items()
            if name not in ("_fsdp_model", "_fsdp_runner", "_is_root")
        }
        return {**state, "reshard_after_forward": self._orig_reshard_after_forward}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: v.group if isinstance(v, _Group) else v for name, v in state.items()})
        for bundle in self._bundles:
            if bundle.parameter.is_cpu and bundle.parameter.is_shared():  # Every spawned rank would train one memory.
                bundle.parameter.data = bundle.parameter.data.clone()
            _ownership.mark_owned(bundle)
            bundle.refresh()
