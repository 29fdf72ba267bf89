"""What the CPU lacks in releases of torch before 2.8: kernels and collectives are made up, and the rest is refused."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .patching import Function, around

_ADVICE = "Pass --device cuda, or give the script arguments that turn it off."


def with_half_kernels(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Compute in float32 and round the result, as a GPU does."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if "not implemented for 'Half'" not in str(error):
            raise
    result = function(*_cast(args, torch.half, torch.float), **_cast(kwargs, torch.half, torch.float))
    name = getattr(function, "__name__", "")
    if name.endswith("_") and not name.endswith("__") and args:
        return args[0].copy_(result)
    return _cast(result, torch.float, torch.half)


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(item, source, target) for item in value)
    if isinstance(value, dict):
        return {key: _cast(item, source, target) for key, item in value.items()}
    return value.to(target) if isinstance(value, torch.Tensor) and value.dtype == source else value


def map_autocast() -> None:
    """For releases whose autocast takes no device, and so cannot put CUDA's float16 and scaler on the CPU."""

    @around(torch.autocast, "__init__")
    def on_cpu(
        init: Function, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, **more: Any
    ) -> None:
        if enabled and device_type == "cuda" and dtype != torch.bfloat16:
            raise SystemExit(
                f"fs-migrate verify: a CPU run on torch {torch.__version__} has no float16 autocast. {_ADVICE}"
            )
        init(self, "cpu", torch.bfloat16, enabled, **more)

    @around(torch.cuda.amp.GradScaler, "__init__")
    def refuse_scaler(init: Function, /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("enabled", True):
            raise SystemExit(f"fs-migrate verify: a CPU run on torch {torch.__version__} has no scaler. {_ADVICE}")
        init(*args, **kwargs)


def add_collectives() -> None:
    """gloo had no bfloat16, no reduce-scatter, and no gather into one tensor."""

    @around(dist, "all_reduce")
    def all_reduce(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.dtype != torch.bfloat16:
            return original(tensor, *args, **kwargs)
        wide = tensor.detach().float()
        work = _finished(original(wide, *args, **kwargs))
        tensor.data.copy_(wide)
        return work

    @around(dist, "all_gather")
    def all_gather(original: Function, tensor_list: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.dtype == torch.bfloat16:  # Only the bytes matter.
            tensor_list, tensor = [part.data.view(torch.half) for part in tensor_list], tensor.data.view(torch.half)
        if not torch.is_inference_mode_enabled():
            return original(tensor_list, tensor, *args, **kwargs)
        with torch.inference_mode(False):  # gloo's threads are outside it, and may not write to its tensors.
            ordinary = [part.clone() for part in tensor_list]
            work = _finished(original(ordinary, tensor.clone(), *args, **kwargs))
        for part, gathered in zip(tensor_list, ordinary):
            part.copy_(gathered)
        return work

    def gather_into(output: torch.Tensor, part: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
        parts = list(output.data.view(-1).chunk(dist.get_world_size(group)))
        return dist.all_gather(parts, part.reshape(-1), group, async_op)

    def reduce_scatter(
        output: torch.Tensor, parts: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        whole = torch.cat([part.detach().reshape(-1) for part in parts])
        work = _finished(dist.all_reduce(whole, op, group, async_op))
        output.data.copy_(whole.chunk(dist.get_world_size(group))[dist.get_rank(group)].view_as(output))
        return work

    def reduce_scatter_tensor(output: torch.Tensor, whole: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return reduce_scatter(output, [whole], *args, **kwargs)

    vars(dist).update(
        _all_gather_base=gather_into,
        all_gather_into_tensor=gather_into,
        reduce_scatter=reduce_scatter,
        _reduce_scatter_base=reduce_scatter_tensor,
        reduce_scatter_tensor=reduce_scatter_tensor,
    )


def _finished(work: Any) -> Any:
    if work:
        work.wait()
    return work
