"""fairscale's FullyShardedDataParallel, on torch's FSDP. docs/support.md says what becomes of each option."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fs_compat._engines.runner import TrainingState
from fs_compat._shards.merge import merge_weights
from fs_compat._tables.options import BY_NAME
from fs_compat._torch.recomputation import BatchNorm
from fs_compat.fair_dev.testing.testing import DummyProcessGroup
from fs_compat.internal.parallel import ProcessGroupName
from fs_compat.internal.params import calc_grad_norm
from fs_compat.nn._exports import lazy_exports
from fs_compat.nn.data_parallel import _optim_state, _state
from fs_compat.nn.data_parallel._casting import cast_inputs
from fs_compat.nn.data_parallel._helpers import alloc_storage_, cast_floats_to_right_precision, free_storage_, p_assert
from fs_compat.nn.data_parallel._process_groups import Group, have_same_ranks, live_group
from fs_compat.nn.data_parallel._state import no_pre_load_state_dict_hook
from fs_compat.nn.data_parallel._unit import FSDPUnit, known_units_in, summoned, units_in, without_sync
from fs_compat.nn.misc.flatten_params_wrapper import clean_path
from fs_compat.nn.wrap import auto_wrap, config_auto_wrap_policy, enable_wrap

__all__ = [
    "FullyShardedDataParallel",
    "TrainingState",
    "alloc_storage_",
    "auto_wrap_bn",
    "cast_floats_to_right_precision",
    "free_storage_",
    "get_fsdp_instances",
    "no_pre_load_state_dict_hook",
    "p_assert",
]
_NOT_SUMMONED = [state for state in TrainingState if state is not TrainingState.SUMMON_FULL_PARAMS]


class FullyShardedDataParallel(FSDPUnit):
    """Split the parameters of `module` that no inner unit owns among the ranks. Build the optimizer afterwards."""

    def __init__(
        self,
        module: nn.Module,
        process_group: Group | None = None,
        process_group_reduce_scatter: Group | str = ProcessGroupName.reduce_scatter,
        reshard_after_forward: bool = True,
        disable_reshard_on_root: bool = True,
        mixed_precision: bool = False,
        fp32_reduce_scatter: bool = False,
        flatten_parameters: bool = True,
        move_params_to_cpu: bool = False,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        move_grads_to_cpu: bool | None = None,
        bucket_cap_mb: int = 25,
        compute_device: torch.device | None = None,
        no_broadcast_optim_state: bool | None = False,
        state_dict_device: torch.device | None = None,
        clear_autocast_cache: bool = False,
        force_input_to_fp32: bool = False,
        verbose: bool = False,
        cpu_offload: bool = False,
        state_dict_on_rank_0_only: bool = False,
        gradient_predivide_factor: float | None = None,
        allow_reset_parameters: bool = False,
        offload_config: object = None,
    ) -> None:
        arguments = locals()
        super().__init__(module, {name: arguments[name] for name in BY_NAME})
        self.register_load_state_dict_post_hook(_state.after_load)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Swapping and freeing memory cannot be traced.
            return torch.compiler.disable(FullyShardedDataParallel.forward)(self, *args, **kwargs)
        if self._summoned:
            if torch.is_grad_enabled():
                raise ValueError("A forward inside summon_full_params() cannot be trained. Run it under no_grad().")
            return self.module(*args, **kwargs)
        tree, runner = self._prepare_forward()
        if self.mixed_precision:
            if self._is_root:  # As in fairscale, inner units take their inputs as they come.
                args, kwargs = cast_inputs(args, kwargs, torch.float32, self.compute_dtype, detach=True)
        elif self.force_input_to_fp32:
            args, kwargs = cast_inputs(args, kwargs, torch.float16, torch.float32, detach=False)
        result = tree.forward(runner, functools.partial(self._fsdp_wrapped_module, *args, **kwargs))
        if self.clear_autocast_cache:
            torch.clear_autocast_cache()
        return result

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep whole, local gradients inside the block. The first backward after it reduces them."""
        self._require_idle_root("no_sync")
        with contextlib.ExitStack() as stack:
            for unit in units_in(self):
                stack.enter_context(without_sync(unit))
            yield

    @property
    def params_with_grad(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.grad is not None]

    @property
    def children_share_process_group(self) -> bool:
        return all(have_same_ranks(unit, self) for unit in known_units_in(self))

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm. Every rank must call it."""
        self._require_idle_root("clip_grad_norm_")
        if not self.children_share_process_group:
            raise NotImplementedError(
                "clip_grad_norm_ needs all units on one process group. Compute the norm yourself, or clip by value."
            )
        parameters = self.params_with_grad
        norm = self._norm_over_ranks(calc_grad_norm(parameters, float(norm_type)), float(norm_type))
        if self.move_params_to_cpu:
            norm = norm.cpu()
        scale = norm.new_tensor(float(max_norm)) / (norm + 1e-6)
        if scale < 1:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(scale.to(parameter.grad.device))
        return norm

    def _norm_over_ranks(self, local_norm: torch.Tensor, power: float) -> torch.Tensor:
        """These are fairscale's operations even on one rank, so that the last bits are too."""
        norm = local_norm.to(self.compute_device)
        if power == math.inf:
            if self.world_size > 1:
                dist.all_reduce(norm, dist.ReduceOp.MAX, live_group(self))
            return norm
        total = norm**power
        if self.world_size > 1:
            dist.all_reduce(total, dist.ReduceOp.SUM, live_group(self))
        return total ** (1 / power)

    def set_gradient_divide_factors(self, pre: float, post: float, recursive: bool) -> None:
        """Divide gradients by `pre` before they are summed over the ranks, and by `post` after."""
        self.assert_state(TrainingState.IDLE)
        units = units_in(self) if recursive else [self]
        for unit in units:
            unit.gradient_predivide_factor = pre
            unit.gradient_postdivide_factor = post

    @contextlib.contextmanager
    def summon_full_params(self, recurse: bool = True, volatile: bool = False) -> Iterator[None]:
        """Show whole parameters inside the block. Unless `volatile`, each rank keeps the changes to its own part."""
        self._lazy_init()
        units = units_in(self) if recurse else [self]
        with contextlib.ExitStack() as stack:
            for unit in units:
                stack.enter_context(summoned(unit, write_back=not volatile))
            yield

    def apply(self, fn: Callable[[nn.Module], None]) -> "FullyShardedDataParallel":
        """`nn.Module.apply`, with each unit summoned in turn."""
        with summoned(self, write_back=True):
            return super().apply(fn)

    def reset_parameters(self) -> None:
        if not self.allow_reset_parameters:
            raise RuntimeError(
                "reset_parameters() would initialise shards, not weights. Call it before wrapping, or pass "
                "allow_reset_parameters=True and call it inside summon_full_params()."
            )
        self.module.reset_parameters()

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """As in fairscale, names are free of wrappers only if this unit is summoned or not flattened."""
        named = super().named_parameters(*args, **kwargs)
        if self.flatten_parameters and not self._summoned:
            return named
        return ((clean_path(name), parameter) for name, parameter in named)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        # Not through `named_parameters`, which would clean every name for nothing.
        for _, parameter in nn.Module.named_parameters(self, recurse=recurse):
            yield parameter

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """A copy of the state of the model without FSDP. Every rank must call it."""
        return _state.save(self, super().state_dict, destination, prefix, keep_vars)

    def local_state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """This rank's shards and buffers."""
        self.assert_state(_NOT_SUMMONED)
        with _state.state_dict_type(self, local=True):  # Not self.state_dict: a subclass's may call this method.
            return FullyShardedDataParallel.state_dict(self, destination, prefix, keep_vars)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:  # type: ignore[override]
        """Load the state of the model without FSDP, one unit at a time. Every rank must call it."""
        return _state.load(self, super().load_state_dict, state_dict, strict, local=False)

    def load_local_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load what `local_state_dict()` gave on this rank, at this world size."""
        self.assert_state(_NOT_SUMMONED)
        return _state.load(self, super().load_state_dict, state_dict, strict, local=True)

    def _before_load(self, state: dict[str, Any], prefix: str) -> None:
        _state.before_load(self, state, prefix)

    def local_metadata_dict(self) -> dict[str, Any]:
        """What `consolidate_shard_weights` needs to know about this rank's `local_state_dict()`."""
        return _state.describe(self)

    @staticmethod
    def consolidate_shard_weights(
        shard_weights: Sequence[Mapping[str, torch.Tensor]],
        shard_metadata: Sequence[Mapping[str, Any]],
        with_module_buffers: bool = True,
        strict: bool = True,
    ) -> dict[str, torch.Tensor]:
        """Merge all ranks' local state dicts, given in rank order. Needs no process group."""
        return merge_weights(shard_weights, shard_metadata, with_module_buffers, strict)

    def gather_full_optim_state_dict(self, optim: torch.optim.Optimizer, **ignored: object) -> dict[str, Any] | None:
        """The optimizer's state for whole parameters on rank 0, and None elsewhere. Every rank must call it."""
        self._lazy_init()
        return _optim_state.gather_state(self, optim)

    def get_shard_from_optim_state_dict(self, full_optim_state_dict: dict[str, Any]) -> dict[str, Any]:
        """Turn a gathered state, from any world size, into this rank's. The argument is changed in place."""
        return _optim_state.shard_state(self, full_optim_state_dict)

    def extra_repr(self) -> str:
        if self.verbose:
            names = ["rank", "world_size", *(name for name in BY_NAME if "group" not in name)]
        else:
            names = ["world_size", "flatten_parameters", "mixed_precision"]
        shown = "".join(f"{name}={getattr(self, name)}, " for name in names)
        if self.verbose:
            return f"self={id(self)} is_root={self._is_root}, {shown}engine={self._fsdp_engine}"
        return shown

    def _require_idle_root(self, method: str) -> None:
        self._lazy_init()
        if not self._is_root:
            raise AssertionError(f"{method} must be called on the outermost FSDP unit")
        self.assert_state(TrainingState.IDLE)


def auto_wrap_bn(
    module: nn.Module,
    single_rank_pg: bool = False,
    process_group: Group | None = None,
    fsdp_config: dict[str, Any] | None = None,
    wrap_it: bool = True,
    assert_on_collision: bool = True,
) -> nn.Module:
    """Give each BatchNorm a full-precision unit of its own. Without `wrap_it`, only set its `wrapper_config`."""
    if fsdp_config is None:
        if single_rank_pg:
            process_group = DummyProcessGroup(rank=0, size=1)
        fsdp_config = {
            "process_group": process_group,
            "mixed_precision": False,
            "flatten_parameters": False,
            "reshard_after_forward": False,
            "bucket_cap_mb": 0,
            "force_input_to_fp32": False,
        }
    norms = {name: child for name, child in module.named_modules() if isinstance(child, BatchNorm)}
    for name, norm in norms.items():
        if assert_on_collision and hasattr(norm, "wrapper_config"):
            raise AssertionError(
                f"{name!r} already has a wrapper_config. Pass assert_on_collision=False to replace it."
            )
    for norm in norms.values():
        vars(norm)["wrapper_config"] = fsdp_config
    if not wrap_it:
        return auto_wrap(module)  # By the policy of the caller's own enable_wrap block, if there is one.
    with enable_wrap(config_auto_wrap_policy, wrapper_cls=FullyShardedDataParallel):
        return auto_wrap(module)


def get_fsdp_instances(mod: nn.Module, skip_empty: bool = False) -> list[FullyShardedDataParallel]:
    """The units in `mod`, itself included. `skip_empty` leaves out those that own no parameter."""
    units = []
    for module in mod.modules():
        if isinstance(module, FullyShardedDataParallel) and (module.non_shared_params() or not skip_empty):
            units.append(module)
    return units


__getattr__, __dir__ = lazy_exports(__name__, __all__)
