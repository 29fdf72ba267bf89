"""Make a checkpoint one node of the graph, as fairscale's was.

Backward then reaches all of the checkpoint or none of it. The weights behind an unused output get zeros instead of
None, so optimizers go on decaying them and DDP does not wait for them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fs_compat._containers import with_children
from fs_compat._torch.recomputation import storage_owner


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.inputs = len(tensors) - count
        outputs = tensors[:count]
        # Returned as they are, they may not be changed in place. That is right only if one is a view of another.
        if count > 1 and len(_distinct([storage_owner(output) for output in outputs])) < count:
            return outputs
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *gradients, *[None] * ctx.inputs  # Autograd has filled in zeros for the unused outputs.


def join_outputs(result: Any, inputs: Sequence[torch.Tensor]) -> Any:
    """Return `result` with its outermost tensors, the only ones that fairscale saw, behind one node.

    That node also leads to `inputs`, so an earlier checkpoint whose output this one ignores gets zeros too.
    """
    is_sequence = isinstance(result, (tuple, list))  # The compiler of torch 2.9 cannot trace a union.
    parts = result if is_sequence else [result]
    outputs = _distinct([part for part in parts if isinstance(part, torch.Tensor) and part.requires_grad])
    if not outputs:
        return result
    apply: Callable[..., tuple[torch.Tensor, ...]] = _Join.apply
    joined = apply(len(outputs), *outputs, *inputs)
    if not is_sequence:
        return joined[0]
    new_parts = dict(enumerate(parts))
    for index, part in enumerate(parts):
        for place, output in enumerate(outputs):
            if part is output:
                new_parts[index] = joined[place]
    return with_children(result, new_parts)


def _distinct(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The compiler of torch 2.9 can trace `is`, but not `id`."""
    found: list[torch.Tensor] = []
    for tensor in tensors:
        if not any(tensor is other for other in found):
            found.append(tensor)
    return found
