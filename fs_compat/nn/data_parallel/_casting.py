"""Cast a unit's buffers and inputs. torch's FSDP never sees them, and its rules differ from fairscale's."""

from typing import Any

import torch
from torch import nn

from fs_compat._messages import warn_once
from fs_compat._torch.modules import own_buffers
from fs_compat.internal.containers import apply_to_tensors
from fs_compat.nn.data_parallel._options import Options
from fs_compat.nn.data_parallel._ownership import own_modules


class Buffers:
    """The buffers of one unit, without those of the units inside it."""

    def __init__(self, unit: Options, module: nn.Module) -> None:
        self._unit = unit
        # The live tables, which also show a buffer that is registered or replaced later.
        self._tables = [own_buffers(each) for _, each in own_modules(module)]

    def cast(self) -> None:
        for table in self._tables:
            for name, buffer in table.items():
                if buffer is not None and not buffer.is_meta:
                    table[name] = self._cast(buffer)

    def _cast(self, buffer: torch.Tensor) -> torch.Tensor:
        device, dtype = self._unit.compute_device, self._unit.buffer_dtype
        if dtype is None or not buffer.is_floating_point():
            dtype = buffer.dtype
        if buffer.device.type == device.type and buffer.dtype == dtype:
            return buffer
        with torch.inference_mode(False):  # The copy must be fit for training afterwards.
            return buffer.to(device, dtype)


def cast_inputs(args: Any, kwargs: Any, source: torch.dtype, target: torch.dtype, detach: bool) -> tuple[Any, Any]:
    """Cast the tensors that are of dtype `source`. With `detach`, no gradient goes back through the cast."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != source:
            return tensor
        if not detach:
            return tensor.to(target)
        if source == torch.float32 and target != torch.float16 and torch.is_autocast_enabled(tensor.device.type):
            warn_once(
                f"fairscale rounded a mixed-precision model's inputs to float16 even with compute_dtype={target}. "
                "fs_compat casts them to compute_dtype, so results will differ slightly."
            )
        # As in fairscale, the copy of a leaf that wants a gradient wants one too.
        return tensor.detach().to(target).requires_grad_(tensor.is_leaf and tensor.requires_grad)

    return apply_to_tensors(cast, args), apply_to_tensors(cast, kwargs)
