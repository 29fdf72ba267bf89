"""Average each gradient onto the rank that owns its parameter, during backward, and free it on the others.

torch's DistributedDataParallel would keep every gradient on every rank, so this is built from the same hooks instead.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from fs_compat._messages import warn_once
from fs_compat._torch.autograd import after_this_pass, current_pass
from fs_compat._torch.recomputation import times_written

# Set on an owner's gradient while it holds an average. The value is its write count at that time.
_AVERAGED = "_fs_compat_averaged"
_MOST_IN_FLIGHT = 2
_FEWEST_BUCKETS = 8


class ReductionSettings(NamedTuple):
    group: dist.ProcessGroup
    bucket_size: int
    fp16: bool


class _Message(NamedTuple):
    bucket: list[torch.Tensor]
    flat: torch.Tensor
    work: dist.Work


class OwnerReduction:
    """Buckets leave in one order on every rank, whatever parameters each rank used."""

    _open: ClassVar["weakref.WeakSet[OwnerReduction]"] = weakref.WeakSet()

    def __init__(
        self, owners: dict[torch.Tensor, int], settings: ReductionSettings, is_paused: Callable[[], bool]
    ) -> None:
        self.has_unreduced = False
        self.checkpointed: set[torch.Tensor] | None = None  # Until a forward has shown them.
        self._owners, self._settings, self._is_paused = owners, settings, is_paused
        self._rank, self._world_size = settings.group.rank(), settings.group.size()
        self._fill_buckets(list(reversed(owners)))
        self._order_is_measured = False
        self._in_flight: collections.deque[_Message] = collections.deque()
        self._start_round()
        self._end_is_queued = self._has_looked = False

        # A model that is wrapped again must not be reduced twice.
        for other in list(self._open):
            if not other._owners.keys().isdisjoint(owners):
                other.close()
        self._open.add(self)
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in owners]
        hooks = contextlib.ExitStack()
        for parameter, node in zip(owners, self._nodes, strict=True):
            hooks.enter_context(node.register_prehook(_weak_hook(self._before_accumulation, parameter)))
            hooks.enter_context(node.register_hook(_weak_hook(self._after_accumulation, parameter)))
        self._remove_hooks = weakref.finalize(self, hooks.close)

    @property
    def is_open(self) -> bool:
        return self._remove_hooks.alive

    def close(self) -> None:
        self._remove_hooks()
        self._open.discard(self)

    def expect_backward(self, outputs: list[torch.Tensor]) -> None:
        """Learn of the outermost backward pass; a parameter's own hook may run in a reentrant checkpoint's."""
        self.has_unreduced, self._end_is_queued = True, False
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(_weak_hook(self._queue_end))

    def note_checkpoints(self, inside: set[torch.Tensor], reused: set[torch.Tensor]) -> None:
        """On fairscale each checkpoint had a backward pass of its own, and only a weight's first gradient was sent."""
        self.checkpointed = inside
        if not reused.isdisjoint(self._owners):
            self._warn_of_checkpoints("left out part of the gradient of a weight that is used again outside one")

    def reduce_remaining(self) -> None:
        """Send the buckets that are still here, with zeros for the gradients that this rank lacks."""
        while self._next < len(self._buckets):
            self._send_next()
        while self._in_flight:
            self._receive_oldest()
        self._drop_unused()
        if not self._order_is_measured and self._arrived:
            self._adopt_first_ranks_order()
        self._start_round()
        self.has_unreduced = False

    def _start_round(self) -> None:
        self._next = 0
        self._arrived: dict[torch.Tensor, None] = {}
        self._arrivals = [0] * len(self._buckets)
        self._lacking: set[torch.Tensor] = set()

    def _before_accumulation(self, parameter: torch.Tensor) -> None:
        if parameter in self._arrived:  # Reentrant checkpoints deliver a reused weight's gradient in parts.
            self.reduce_remaining()
        gradient = parameter.grad
        if gradient is None:
            if self._order_is_measured and self._owners[parameter] == self._rank:
                self._warn_of_fairscales_buckets()
        elif (writes := vars(gradient).pop(_AVERAGED, None)) is not None and self._world_size > 1:
            if writes == times_written(gradient):
                self._warn_unless_cleared(gradient)
            gradient.detach().mul_(self._world_size)  # It will be averaged again, with the other ranks' zeros.

    def _after_accumulation(self, parameter: torch.Tensor) -> None:
        self.has_unreduced = True
        if self._is_paused():
            return
        self._queue_end()
        if not self._arrived and (parameter in (self.checkpointed or ()) or current_pass() != self._outermost_pass):
            self._warn_of_checkpoints("finished too early when the first gradient came from inside one")
        self._arrived[parameter] = None
        self._arrivals[self._bucket_of[parameter]] += 1
        while self._next < len(self._buckets) and self._arrivals[self._next] == len(self._buckets[self._next]):
            self._send_next()

    def _queue_end(self) -> None:
        if not self._end_is_queued:
            self._end_is_queued, self._outermost_pass = True, current_pass()
            after_this_pass(self._end_backward)

    def _end_backward(self) -> None:
        self._end_is_queued = False
        if self._arrived:
            self.reduce_remaining()

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket = self._buckets[self._next]
        self._next += 1
        parts = [self._contribution(parameter) for parameter in bucket]
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self._settings.fp16:
            flat = flat.half()
        group = self._settings.group
        work = dist.reduce(flat, dist.get_global_rank(group, self._owners[bucket[0]]), group=group, async_op=True)
        self._in_flight.append(_Message(bucket, flat, work))
        while len(self._in_flight) > _MOST_IN_FLIGHT:
            self._receive_oldest()

    def _contribution(self, parameter: torch.Tensor) -> torch.Tensor:
        gradient = parameter.grad
        if gradient is None:
            self._lacking.add(parameter)
            return parameter.new_zeros(parameter.numel())
        if gradient.is_sparse:
            raise RuntimeError("ShardedDataParallel cannot reduce sparse gradients. Use sparse=False in embeddings.")
        if self._owners[parameter] != self._rank:
            parameter.grad = None
        if not hasattr(gradient, _AVERAGED):
            gradient.mul_(1 / self._world_size)
        return gradient.reshape(-1)

    @torch.no_grad()
    def _receive_oldest(self) -> None:
        bucket, flat, work = self._in_flight.popleft()
        work.wait()
        if self._owners[bucket[0]] == self._rank:
            for parameter, average in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                parameter.grad.copy_(average.view_as(parameter))
                setattr(parameter.grad, _AVERAGED, times_written(parameter.grad))

    def _drop_unused(self) -> None:
        """As under DDP, a parameter that no rank used has no gradient."""
        used = self._shared_list([parameter not in self._lacking for parameter in self._owners])
        dist.all_reduce(used, group=self._settings.group)
        if self._lacking:  # Only then is it worth waiting for the device.
            for parameter, users in zip(self._owners, used.tolist(), strict=True):
                if not users:
                    parameter.grad = None
                    self._warn_of_fairscales_buckets()
                elif users < self._world_size:
                    warn_once(
                        "The ranks used different parameters, and ShardedDataParallel averages each with zeros from"
                        " the other ranks. fairscale could hang or mix up their gradients, so results may differ."
                    )

    def _adopt_first_ranks_order(self) -> None:
        """A bucket that is late holds up those behind it, and their memory with them."""
        parameters = list(self._owners)
        position = {parameter: index for index, parameter in enumerate(parameters)}
        order = self._shared_list([position[parameter] for parameter in self._arrived | dict.fromkeys(parameters)])
        dist.broadcast(order, dist.get_global_rank(self._settings.group, 0), self._settings.group)
        self._fill_buckets([parameters[index] for index in order.tolist()])
        self._order_is_measured = True

    def _fill_buckets(self, parameters: list[torch.Tensor]) -> None:
        buckets: list[list[torch.Tensor]] = []
        filling: dict[object, tuple[list[torch.Tensor], int]] = {}
        # A bucket is a copy. With a small model it must not hold, and so double, most of the gradients.
        limit = min(self._settings.bucket_size, sum(map(torch.numel, parameters)) // _FEWEST_BUCKETS)
        for parameter in parameters:
            kind = (self._owners[parameter], parameter.dtype, parameter.device)
            bucket, size = filling.get(kind, ([], 0))
            if not bucket or size + parameter.numel() > limit:
                bucket, size = [], 0
                buckets.append(bucket)
            bucket.append(parameter)
            filling[kind] = bucket, size + parameter.numel()
        position = {parameter: index for index, parameter in enumerate(parameters)}
        self._buckets = sorted(buckets, key=lambda bucket: position[bucket[-1]])
        self._bucket_of: dict[torch.Tensor, int] = {}
        for index, bucket in enumerate(self._buckets):
            self._bucket_of.update(dict.fromkeys(bucket, index))

    def _shared_list(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu").to(self._buckets[0][0].device, non_blocking=True)

    def _warn_unless_cleared(self, gradient: torch.Tensor) -> None:
        # Clearing through `.data` is not counted as a write. Looking waits for the device, so it is done once.
        if not self._has_looked and gradient.any():
            warn_once(
                "ShardedDataParallel adds this gradient to the average of an earlier backward pass, as torch's DDP"
                " does. Outside no_sync() fairscale got that sum wrong, so results will differ from a run there."
            )
        self._has_looked = True

    def _warn_of_checkpoints(self, fault: str) -> None:
        if self._world_size > 1:
            warn_once(
                f"ShardedDataParallel averages every gradient around checkpoints. fairscale's {fault},"
                " so results may differ from a run there."
            )

    def _warn_of_fairscales_buckets(self) -> None:
        if self._settings.bucket_size > 0 and self._world_size > 1:
            warn_once(
                "ShardedDataParallel treats gradients that are None as torch's DDP does. fairscale's buckets stopped"
                " averaging after optimizer.zero_grad() and gave unused parameters zeros, so results will differ from a"
                " run there, unless it had reduce_buffer_size=0."
            )


def _weak_hook(method: Callable[..., None], *args: Any) -> Callable[..., None]:
    """Python cannot collect a cycle that runs through the autograd graph."""
    return functools.partial(_call_if_alive, weakref.WeakMethod(method), [weakref.ref(arg) for arg in args])


def _call_if_alive(method: Any, args: list[Any], *gradients: Any) -> None:
    if (bound := method()) is not None:
        bound(*[arg() for arg in args])
