"""torch's ZeroRedundancyOptimizer, with fairscale's partition and broadcasts. Slow to import."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fs_compat._messages import warn_once
from fs_compat._torch.broadcast import broadcast_together
from fs_compat._torch.support import private

with warnings.catch_warnings():
    # Other optimizers of that package use TorchScript, which our users can do nothing about.
    warnings.filterwarnings("ignore", ".*torch.jit", DeprecationWarning)
    from torch.distributed.optim import ZeroRedundancyOptimizer

# If torch renamed a method that is replaced below, it would silently use its own.
for _name in ("_partition_parameters", "_verify_and_init_params", "_verify_same_dense_param_type", "_local_step"):
    private("torch.distributed.optim", f"ZeroRedundancyOptimizer.{_name}")


class PartitionedOptimizer(ZeroRedundancyOptimizer):
    """Gives each parameter to the rank that fairscale chose, so that per-rank state and norms stay the same."""

    broadcast_fp16 = False
    # torch's type stubs leave these out.
    _all_state_dicts: list[dict[str, Any]]
    _get_is_trainable_mask: Callable[[], list[bool]]
    _param_to_rank: dict[torch.Tensor, int]
    _partition_parameters_cache: list[list[dict[str, Any]]]
    _sync_param_groups: Callable[..., None]

    def __init__(self, params: Any, optimizer_class: Any, group: Any, defaults: dict[str, Any]) -> None:
        self._owners: dict[torch.Tensor, int] = {}
        self._ever_trainable: set[torch.Tensor] = set()
        super().__init__(params, optimizer_class, group, **defaults)
        self.refresh_trainable()

    def partition_parameters(self) -> list[list[dict[str, Any]]]:
        """For each rank, the parameter groups with only the parameters that it owns."""
        return self._partition_parameters()

    def refresh_trainable(self) -> None:
        """Take note of parameters that were unfrozen or moved. `step` does so too, which fairscale's did not."""
        self._note_trainable()
        self._default_device = self._all_params[0].device
        # fairscale sent the memory that the trainable parameters had at this point, and no other.
        self._addresses = {p: p.data_ptr() for p in self._all_params if p.requires_grad}

    def step(self, closure: Callable[[], float] | None = None, **kwargs: Any) -> float | None:  # type: ignore[override]
        """Update this rank's parameters, and exchange them. Keywords go to the wrapped optimizer."""
        if self._default_device.type != self._all_params[0].device.type:  # The one change that fairscale noticed.
            self.refresh_trainable()
        self._note_trainable()
        loss = self._local_step(closure=closure, **kwargs)
        self._sync_params()
        self._warn_if_fairscale_drifted()
        return loss

    def _note_trainable(self) -> None:
        self._is_trainable_mask = self._get_is_trainable_mask()
        # One that is frozen again still moves while its owner has a gradient for it.
        self._ever_trainable.update(parameter for parameter in self._all_params if parameter.requires_grad)

    def _warn_if_fairscale_drifted(self) -> None:
        if self.world_size == 1:
            return
        for parameter in self._ever_trainable:
            if parameter.grad is not None and self._addresses.get(parameter) != parameter.data_ptr():
                warn_once(
                    "OSS sends every updated parameter to all ranks. fairscale left out those that were unfrozen, cast"
                    " or given new data since refresh_trainable(), and those frozen with a gradient, and the ranks"
                    " drifted apart. So results will differ from a run there."
                )

    def _owner_of_each(self) -> dict[torch.Tensor, int]:
        return self._param_to_rank

    def _own_state(self) -> dict[str, Any]:
        self._sync_param_groups(self.param_groups, self.optim.param_groups)
        return dict(self.optim.state_dict())

    def _gather_state(self, own: dict[str, Any], recipient: int | None) -> None:
        """torch's own returns before its copies reach the CPU, and unpacks each rank's state on the GPU."""
        self._all_state_dicts = []
        first = self._all_params[0]
        device = first.device if first.is_cuda else None  # Otherwise torch picks one that the backend takes.
        for rank in range(self.world_size):
            box = [own]
            if rank != recipient:
                source = dist.get_global_rank(self.process_group, rank)
                dist.broadcast_object_list(box, source, self.process_group, device)
            if recipient in (None, self.rank):
                self._all_state_dicts.append(box[0])

    def _has_gathered_state(self) -> bool:
        return bool(self._all_state_dicts)

    def _adopt_state(self, state: dict[torch.Tensor, Any]) -> None:
        """The wrapped optimizer's own loading would cast fp32 state to the dtype of fp16 parameters."""
        self._sync_param_groups(self.param_groups, self.optim.param_groups)
        self.optim.state.clear()
        self.optim.state.update(state)
        self.optim.__setstate__({"state": self.optim.state, "param_groups": self.optim.param_groups})  # Old formats.
        self._sync_param_groups(self.optim.param_groups, self.param_groups)

    # The rest replaces private methods of torch's.

    @property
    def _all_params(self) -> list[torch.Tensor]:
        parameters = []
        for group in self.param_groups:
            parameters += group["params"]
        return parameters

    def _verify_and_init_params(self, params: Any) -> Any:
        return params  # torch's would use up a generator inside a group. Optimizer checks them again.

    def _verify_same_dense_param_type(self) -> None:
        """Our broadcasts can mix dtypes."""

    def _partition_parameters(self, params_per_rank: Any = None) -> list[list[dict[str, Any]]]:
        if not self._partition_parameters_cache:
            loads = [0] * self.world_size
            for parameter in self._all_params:
                # An owner is for good, since it holds the state.
                owner = self._owners.setdefault(parameter, loads.index(min(loads)))
                loads[owner] += parameter.numel() if parameter.requires_grad else 1
            self._partition_parameters_cache = list(map(self._groups_of, range(self.world_size)))
        return self._partition_parameters_cache

    def _groups_of(self, rank: int) -> list[dict[str, Any]]:
        groups = []
        for group in self.param_groups:
            owned = [parameter for parameter in group["params"] if self._owners[parameter] == rank]
            groups.append({**group, "params": owned})
        return groups

    def _sync_params(self) -> None:
        shards: list[list[torch.Tensor]] = [[] for _ in range(self.world_size)]
        for parameter, owner in self._param_to_rank.items():
            if parameter in self._ever_trainable:
                shards[owner].append(parameter.data)
        for owner, shard in enumerate(shards):
            sent = [tensor.half() for tensor in shard] if self.broadcast_fp16 else shard
            broadcast_together(sent, owner, self.process_group)
            if self.broadcast_fp16:  # The owner takes the rounded values too, so that all ranks agree.
                for tensor, rounded in zip(shard, sent, strict=True):
                    tensor.copy_(rounded)
