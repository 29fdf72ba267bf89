"""What a mixture of experts needs: a differentiable all-to-all, and a look at the DDP around it."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import TorchVersion

from fs_compat._torch.release import RELEASE
from fs_compat._torch.support import private

IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"
running_ddp: Callable[[], DistributedDataParallel | None] = private(
    "torch.nn.parallel", "DistributedDataParallel._get_active_ddp_module"
)

# torch 2.13 deprecates the public function for a private one, which had no gradient in 2.8.
_IS_FUNCTIONAL = TorchVersion(RELEASE) >= "2.13"
_HOME = "torch.distributed._functional_collectives" if _IS_FUNCTIONAL else "torch.distributed.nn.functional"
_all_to_all: Callable[..., torch.Tensor] = private(_HOME, "all_to_all_single")
_wait: Callable[..., torch.Tensor] = private("torch.distributed._functional_collectives", "wait_tensor")


def all_to_all(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Cut the first dimension evenly, send each rank its part, and join the parts that arrive."""
    tensor = tensor.contiguous()
    if _IS_FUNCTIONAL:
        return _wait(_all_to_all(tensor, None, None, group))  # Without waiting, experts would get a subclass.
    return _all_to_all(torch.empty_like(tensor), tensor, group=group)
