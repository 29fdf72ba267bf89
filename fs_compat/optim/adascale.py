"""Raise the learning rate by as much as a larger batch lowers the gradient's noise: AdaScale (Johnson et al., 2020)."""

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import SGD, Optimizer
from torch.utils.hooks import RemovableHandle

from fs_compat._messages import warn_once
from fs_compat._torch.autograd import NO_PASS, current_pass
from fs_compat._torch.optimizer_wrapper import OptimizerWrapper, after_outermost_pass
from fs_compat.nn.checkpoint._call import CheckpointCall
from fs_compat.optim import _estimates
from fs_compat.optim._estimates import SQUARE, VARIANCE, Array, Estimates

__all__ = ["AdaScale", "AdaScaleWrapper"]

_KEY: Any = "adascale"  # Of the estimates, in the wrapped optimizer's state, whose other keys are parameters.


def _warn(now: str, then: str) -> None:
    warn_once(f"AdaScale {now} On fairscale {then}, so results will differ from a run there.")


class AdaScale(OptimizerWrapper):
    """Steps `optimizer` with each group's learning rate multiplied by its `gain`.

    Args:
        world_size: How many ranks average their gradients; all of them by default.
        scale: How many times larger the whole batch is than the one that the learning rate was tuned for. By default,
            the number of batches in a step: `world_size * num_gradients_to_accumulate`.
        smoothing: The weight of the past in the moving averages. By default, 1 less a thousandth for each batch.
        num_gradients_to_accumulate: The backward passes in a step.
        is_scaled_loss: Whether each loss is divided by that number.
        debias_ewma: Correct the averages for their start at zero. Otherwise they begin as plain means.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        world_size: int | None = None,
        scale: float | None = None,
        smoothing: float | None = None,
        num_gradients_to_accumulate: int = 1,
        is_scaled_loss: bool = True,
        debias_ewma: bool = True,
    ) -> None:
        super().__init__(optimizer)
        if world_size is None:
            world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self._world_size, self._is_scaled_loss, self._debias_ewma = world_size, is_scaled_loss, debias_ewma
        self._estimates = _estimates.initial(len(self.param_groups))
        self._local_squares: torch.Tensor | None = None  # By group, from a step's first backward pass to its last.
        self._passes_done = 0
        self._open_pass = NO_PASS
        self._recomputations_before = CheckpointCall.recomputations
        self._loaded_rates: list[float] | None = None
        self._hook_handles: list[RemovableHandle] = []

        self.set_num_gradients_to_accumulate(num_gradients_to_accumulate)
        if self._batches < 2:
            raise RuntimeError(
                "AdaScale compares the gradients of several batches, so it needs more than one rank, or"
                " num_gradients_to_accumulate above 1."
            )
        if smoothing is not None:
            self._smoothing = smoothing
        self._scale = 1.0
        self.set_scale(self._batches if scale is None else scale)
        self._hook()
        _estimates.allow_loading()

    @property
    def scale(self) -> float:
        return self._scale

    @property
    def smoothing(self) -> float:
        return self._smoothing

    def gain(self, pg_idx: int | None = None) -> float:
        """How many steps at scale 1 this step is worth, from 1 to `scale`: for one group, or for all together."""
        variance, square = self._grad_var_avg(pg_idx), self._grad_sqr_avg(pg_idx)
        return (variance + square) / (variance / self.scale + square)

    def set_scale(self, scale: float, update_estimate: bool = True) -> None:
        """Say that the batch has a new size. With `update_estimate`, the variance so far is converted to it."""
        self._require_whole_step("set_scale")
        if not scale >= 1:
            raise AssertionError(f"AdaScale's scale must be at least 1, not {scale}.")
        if update_estimate:
            _estimates.rescale_variance(self._state, self._scale / scale, self._debias_ewma)
        self._scale = scale

    def set_num_gradients_to_accumulate(self, num_gradients_to_accumulate: int, update_smoothing: bool = True) -> None:
        """Change the number of backward passes in a step. The scale stays until `set_scale` changes it."""
        self._require_whole_step("set_num_gradients_to_accumulate")
        if num_gradients_to_accumulate < 1:
            raise AssertionError(f"num_gradients_to_accumulate must be at least 1, not {num_gradients_to_accumulate}.")
        self._num_grads_to_accum = num_gradients_to_accumulate
        if update_smoothing:
            self._smoothing = max(1 - self._batches / 1000, 0)

    def scale_grad_by_num_grads_to_accum(self) -> None:
        """With `is_scaled_loss=False`, turn the sum of a step's gradients into their mean."""
        self._require_whole_step("scale_grad_by_num_grads_to_accum")
        if self._is_scaled_loss or self._num_grads_to_accum == 1:
            raise AssertionError(
                "scale_grad_by_num_grads_to_accum needs is_scaled_loss=False and num_gradients_to_accumulate above 1."
            )
        for _, parameter in self._grouped_parameters():
            if parameter.grad is not None:
                parameter.grad.div_(self._num_grads_to_accum)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Step the wrapped optimizer with these arguments. The learning rates are as before afterwards."""
        self._require_whole_step("step")
        rates = [group["lr"] for group in self.param_groups]
        self._warn_of_rates(rates)
        try:
            for index, group in enumerate(self.param_groups):
                group["lr"] = rates[index] * self.gain(index)
            return self._optimizer.step(*args, **kwargs)
        finally:
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = rate

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._require_whole_step("zero_grad")
        self._optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, pg: dict[str, Any]) -> None:
        """Add a group to the wrapped optimizer. Its gain starts at 1."""
        self._require_whole_step("add_param_group")
        self._optimizer.add_param_group(pg)
        _estimates.add_group(self._state)
        self._hook()

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The wrapped optimizer's state, with the estimates in it."""
        self._require_whole_step("state_dict")
        estimates = self._state
        del self.state[_KEY]  # OSS sorts the keys, and the others are numbers.
        try:
            saved = self._optimizer.state_dict(*args, **kwargs)
        finally:
            self.state[_KEY] = estimates
        saved["state"][_KEY] = _estimates.to_save(estimates)
        return saved

    def load_state_dict(self, data: dict[str, Any]) -> None:
        """Load a saved state. If it is a plain optimizer's, the estimates start anew."""
        self._require_whole_step("load_state_dict")
        self._optimizer.load_state_dict(data)
        saved = data["state"].get(_KEY) or _estimates.initial(len(self.param_groups))
        self.state[_KEY] = {name: np.array(values) for name, values in saved.items()}
        self._loaded_rates = [group["lr"] for group in self.param_groups]

    def unhook(self) -> None:
        """Stop watching the gradients. Until then, the parameters keep this object alive and at work."""
        while self._hook_handles:
            self._hook_handles.pop().remove()

    @property
    def _state(self) -> Estimates:
        # An OSS around this optimizer empties its state when it loads one.
        estimates: Estimates = self.state.setdefault(_KEY, self._estimates)
        self._estimates = estimates
        return estimates

    @property
    def _batches(self) -> int:
        return self._world_size * self._num_grads_to_accum

    def _grad_sqr_avg(self, pg_idx: int | None = None) -> float:
        return _estimates.read(self._state, SQUARE, pg_idx)

    def _grad_var_avg(self, pg_idx: int | None = None) -> float:
        return _estimates.read(self._state, VARIANCE, pg_idx)

    def _grouped_parameters(self) -> list[tuple[int, torch.Tensor]]:
        """Each parameter, after the index of its group."""
        return [(index, p) for index, group in enumerate(self.param_groups) for p in group["params"]]

    def _require_whole_step(self, method: str) -> None:
        if self._local_squares is not None:
            raise AssertionError(
                f"AdaScale.{method} was called after {self._passes_done} of a step's {self._num_grads_to_accum}"
                " backward passes. For a shorter step, call set_num_gradients_to_accumulate before its first."
            )

    def _warn_of_rates(self, rates: list[Any]) -> None:
        if any(map(torch.is_tensor, rates)):
            _warn("leaves a learning rate that is a tensor as it was.", "each step multiplied it by the gain for good")
        elif self._loaded_rates is not None and rates[: len(self._loaded_rates)] != self._loaded_rates:
            _warn(
                "follows the learning rate after load_state_dict.",
                "a rate that was then set through AdaScale, by a scheduler or by hand, was ignored",
            )

    def _hook(self) -> None:
        self.unhook()
        if not all(parameter.requires_grad for _, parameter in self._grouped_parameters()):
            raise RuntimeError(
                "AdaScale cannot watch a frozen parameter. Leave it out of the optimizer, and use add_param_group when"
                " you unfreeze it."
            )
        for index, parameter in self._grouped_parameters():
            self._hook_handles.append(parameter.register_hook(functools.partial(self._note_gradient, index)))

    def _note_gradient(self, group: int, gradient: torch.Tensor) -> None:
        """A tensor's hook sees one batch's gradient, before it is added to others or averaged."""
        if self._local_squares is None:
            self._local_squares = torch.zeros(len(self.param_groups), device=gradient.device)
        self._local_squares[group] += gradient.detach().pow(2).sum().to(self._local_squares.device)
        if self._open_pass != current_pass():
            self._open_pass = current_pass()
            after_outermost_pass(self._end_pass, if_nested=self._warn_of_checkpoints)

    def _warn_of_checkpoints(self) -> None:
        if self._num_grads_to_accum > 1:  # Otherwise fairscale was right, or raised.
            _warn("counts each call of backward() once.", "the backward of each checkpoint counted as one more")

    def _end_pass(self) -> None:
        if self._open_pass == NO_PASS or self._local_squares is None:  # Reentrant checkpoints each ask for this call.
            return
        self._open_pass = NO_PASS
        if CheckpointCall.recomputations > self._recomputations_before:  # Non-reentrant ones start no inner pass.
            self._warn_of_checkpoints()
        self._passes_done += 1
        if self._passes_done < self._num_grads_to_accum:
            return
        local, self._local_squares, self._passes_done = self._local_squares, None, 0
        if self._world_size > 1:
            dist.all_reduce(local)
        self._update_estimates(local.cpu().numpy(), self._squares_of_average(local.device))

    def _squares_of_average(self, device: torch.device) -> Array:
        """For each group, the squared norm of the gradient that the step will use."""
        parameters = [parameter for _, parameter in self._grouped_parameters()]
        squares = _squared_norms(parameters, device)
        if self._world_size > 1:
            squares = _across_shards(squares, parameters, self._optimizer)
        by_group: list[list[float]] = [[] for _ in self.param_groups]
        for (index, _), square in zip(self._grouped_parameters(), squares.tolist(), strict=True):
            by_group[index].append(square)
        return np.array([sum(group) for group in by_group], dtype=np.float64)

    def _update_estimates(self, of_batches: Array, of_average: Array) -> None:
        """Appendix B.3 of the paper, from the sum of the batches' squared norms and the squared norm of their mean."""
        if not (np.isfinite(of_batches).all() and np.isfinite(of_average).all()):
            _warn("leaves gradients that overflow out of its estimates.", "they made the gain NaN from then on")
            return
        if self._is_scaled_loss:
            of_batches = of_batches * self._num_grads_to_accum**2
        else:
            of_average = of_average / self._num_grads_to_accum**2
        scale, batches = self._scale, self._batches
        variance = of_batches * (scale / batches) / (batches - 1) - of_average * scale / (batches - 1)
        square = of_average - variance / scale
        average = _estimates.add_debiased if self._debias_ewma else _estimates.add_after_plain_mean
        average(self._state, SQUARE, np.maximum(square, 0.0), self.smoothing)
        average(self._state, VARIANCE, np.maximum(variance, 1e-6), self.smoothing)


def _squared_norms(parameters: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    squares = torch.zeros(len(parameters), dtype=torch.float64, device=device)
    for index, parameter in enumerate(parameters):
        if parameter.grad is not None:
            squares[index] = parameter.grad.detach().pow(2).sum()
    return squares


def _across_shards(squares: torch.Tensor, parameters: list[torch.Tensor], optimizer: Any) -> torch.Tensor:
    """Complete the squared norms where a rank has only its part: under FSDP, and under ShardedDataParallel."""
    is_sharded = [getattr(parameter, "_is_sharded", False) for parameter in parameters]
    if any(is_sharded):
        is_counted, group = [sharded or dist.get_rank() == 0 for sharded in is_sharded], None
    elif hasattr(optimizer, "_owner_of_each"):  # OSS, which is slow to import.
        owners = optimizer._owner_of_each()
        is_counted, group = [owners[parameter] == optimizer.rank for parameter in parameters], optimizer.group
    else:
        return squares
    whole = squares * torch.tensor(is_counted, device=squares.device)
    dist.all_reduce(whole, group=group)
    if (whole > squares).any():
        _warn("gives every rank the gain of the whole gradient.", "each took its shard for the whole")
    return whole


class AdaScaleWrapper(AdaScale):
    """An `AdaScale` that builds its own optimizer, so that it can be the `optim` of an `OSS`.

    Each rank then has a gain of its own, for the parameters that it owns. `AdaScale(OSS(...))` has one for all.
    """

    def __init__(
        self,
        params: Any,
        world_size: int | None = None,
        scale: float | None = None,
        smoothing: float | None = None,
        num_gradients_to_accumulate: int = 1,
        debias_ewma: bool = True,
        optim_cls: type[Optimizer] = SGD,
        **additional_optim_args: Any,
    ) -> None:
        if not debias_ewma:
            _warn("follows AdaScaleWrapper's debias_ewma=False.", "it meant is_scaled_loss=False instead")
        optimizer = optim_cls(params, **additional_optim_args)
        super().__init__(optimizer, world_size, scale, smoothing, num_gradients_to_accumulate, debias_ewma=debias_ewma)
