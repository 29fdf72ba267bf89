"""Make every process group meet on this machine, whatever address the script names, and on the CPU use gloo."""

from __future__ import annotations

import datetime
import inspect
import os
import sys
import urllib.parse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import old_torch, torch_private
from .patching import Function, around, change_arguments, replace

_NEVER = datetime.timedelta(days=7)  # The command's own timeout comes first, and shows every rank's stack.
REDUCTIONS = [
    name
    for name in ["all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"]
    if hasattr(dist, name)
]


def install(folder: str, join: Callable[[int, int], str], on_cpu: bool = True) -> None:
    """Ranks meet through files in `folder`. `join(rank, size)` names the file for a new default group."""
    kept: list[object] = []  # A gloo group can hang in its destructor.
    signature = inspect.signature(dist.init_process_group)

    def store(name: str) -> Any:
        file_store = vars(dist)["FileStore"](os.path.join(folder, f"store-{name}"), -1)
        file_store.set_timeout(_NEVER)
        kept.append(file_store)
        return file_store

    class LocalStore:
        def __new__(cls, host_name: str, port: int, *args: Any, **kwargs: Any) -> Any:
            return store(f"port-{port}")

    @around(dist, "init_process_group")
    def init_locally(init: Function, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        rank, size = (_number(name, given) for name in ("rank", "world_size"))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        options = {"backend": "gloo"} if on_cpu else {**given, "init_method": None}
        init(**{**options, "store": store(join(rank, size)), "rank": rank, "world_size": size, "timeout": _NEVER})
        kept.append(dist.group.WORLD)

    @around(dist, "new_group")
    def keep_group(new_group: Function, *args: Any, **kwargs: Any) -> Any:
        kept.append(new_group(*args, **kwargs))
        return kept[-1]

    change_arguments(dist, "new_group", timeout=lambda _: _NEVER)
    replace(dist, "TCPStore", LocalStore)
    if on_cpu:
        _stand_in_for_nccl()


def _stand_in_for_nccl() -> None:
    change_arguments(dist, "new_group", **dict.fromkeys(["backend", "pg_options", "device_id"], lambda _: None))
    change_arguments(dist, "barrier", device_ids=lambda _: None)
    if torch_private.RELEASE < (2, 8):
        old_torch.add_collectives()
    for name in REDUCTIONS:
        _average_by_summing(name)
    around(torch.nn.SyncBatchNorm, "forward")(_sync_batch_norm)


def _number(name: str, given: dict[str, Any]) -> int:
    query = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(given.get("init_method") or "").query))
    for value in (given.get(name), query.get(name), os.environ.get(name.upper())):
        if value not in (None, -1):
            return int(value)
    raise ValueError(f"init_process_group was given no {name}, and {name.upper()} is not set")


def _average_by_summing(name: str) -> None:
    """Depending on the release, gloo refuses ReduceOp.AVG or silently sums."""
    signature = inspect.signature(getattr(dist, name))

    @around(dist, name)
    def reduce(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("op", dist.ReduceOp.SUM) != dist.ReduceOp.AVG:
            return original(*args, **kwargs)
        if work := original(**{**given, "op": dist.ReduceOp.SUM}):
            work.wait()
        next(iter(given.values())).detach().div_(dist.get_world_size(given.get("group")))
        return work


def _sync_batch_norm(forward: Function, layer: Any, batch: torch.Tensor) -> Any:
    """torch's own has only GPU kernels. Normalizing the batches of all ranks together is the same sum."""
    from torch.distributed.nn.functional import all_reduce

    if not (layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1):
        return forward(layer, batch)
    group = layer.process_group or dist.group.WORLD
    channels = batch.float().transpose(0, 1).flatten(1)
    sums = all_reduce(torch.stack([channels.sum(1), torch.ones_like(channels).sum(1)]), group=group)
    count, mean = sums[1].detach(), sums[0] / sums[1].detach()
    variance = all_reduce((channels - mean[:, None]).square().sum(1), group=group) / count
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), momentum)
    output = (batch.movedim(1, -1) - mean) * (variance + layer.eps).rsqrt()
    return (output * layer.weight + layer.bias if layer.affine else output).movedim(-1, 1).to(batch.dtype)
