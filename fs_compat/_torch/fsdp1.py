"""The insides of torch's FullyShardedDataParallel."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FlatParameter

from fs_compat._torch.support import private, require_attributes, require_declared

_RUNTIME = "torch.distributed.fsdp._runtime_utils"
_reduce_and_reshard = private(_RUNTIME, "_post_backward_hook")
_reshard_frozen = private(_RUNTIME, "_post_backward_reshard_only_hook")
_reshard = private(_RUNTIME, "_reshard")
_queue_final_callback = private(_RUNTIME, "_register_post_backward_final_callback")
_State = private(_RUNTIME, "TrainingState")
_HandleState = private(_RUNTIME, "HandleTrainingState")

_STATE_NAMES = [
    "_handle",
    "_flat_param",
    "training_state",
    "_sync_gradients",
    "_gradient_predivide_factor",
    "_gradient_postdivide_factor",
]
_HANDLE_NAMES = [
    "flat_param",
    "_training_state",
    "_needs_pre_backward_unshard",
    "_use_unsharded_views",
    "needs_unshard",
]
_PARAMETER_NAMES = ["_post_backward_called", "_sharded_size", "_unpadded_unsharded_size"]
_LATER_PARAMETER_NAMES = ["_post_backward_hook_state", "_saved_grad_shard"]  # They exist only during a step.


class FlatParamDriver:
    """Drives one FSDP instance, whose flat parameter is replaced by a shard that the user's optimizer already holds."""

    def __init__(self, module: nn.Module, shard: nn.Parameter) -> None:
        state: Any = module  # torch keeps the state on the wrapper itself.
        require_attributes(state, _STATE_NAMES)
        require_attributes(state._handle, _HANDLE_NAMES)
        require_attributes(state._handle.flat_param, _PARAMETER_NAMES)
        require_declared(FlatParameter, _LATER_PARAMETER_NAMES)
        self._state = state
        self._handle = state._handle
        self._root: Any = None
        self._shard: Any = shard
        self._shard_data = shard.data
        self._reduced_in_pass = False

        # torch keeps its books in attributes of the flat parameter, so the shard borrows them, with its own sizes.
        attributes = vars(self._handle.flat_param)
        self._borrowed_names = {*attributes, *FlatParameter.__annotations__}
        vars(shard).update(attributes)
        whole_size = torch.Size([shard.numel() * state.world_size])
        vars(shard).update(_sharded_size=shard.shape, _unpadded_unsharded_size=whole_size)
        self._handle.flat_param = state.params[0] = state.module._parameters["_flat_param"] = shard
        self._handle._use_unsharded_views = lambda as_params: None  # The stand-in has no use for its weight.

    def release_shard(self) -> None:
        """Leave the shard as it was found."""
        if self._shard.shape != self._shard_data.shape:  # A backward pass failed half way.
            self._shard.data = self._shard_data
        for name in self._borrowed_names:
            vars(self._shard).pop(name, None)

    def set_root(self, root: nn.Module) -> None:
        self._root = root

    def set_divisors(self, before: float, after: float) -> None:
        self._state._gradient_predivide_factor = before
        self._state._gradient_postdivide_factor = after

    def set_sync(self, sync: bool) -> None:
        self._state._sync_gradients = sync

    def forward(self, body: object) -> None:
        # torch hooks the gradient once a step, which misses a second backward. It adds no hook while this attribute
        # exists, and `post_backward` is called instead.
        self._shard._post_backward_hook_state = ()
        try:
            self._state(body)
        finally:
            vars(self._shard).pop("_post_backward_hook_state", None)
        if torch.is_grad_enabled():  # Only such a forward makes this attribute, which is written below.
            require_attributes(self._handle, ["_ran_pre_backward_hook"])

    def arm_pre_backward_hook(self) -> None:
        """Make torch's next pre-backward hook act, whichever forward it came from and whatever ran since."""
        self._state.training_state = self._root.training_state = _State.IDLE  # torch asserts this of both.
        _queue_final_callback(self._root, self._root)  # The root has no output whose hook would do it.
        self._handle._ran_pre_backward_hook = False
        self._handle._needs_pre_backward_unshard = True

    def post_backward(self) -> None:
        """Reduce a whole gradient and reshard, as torch's own hook would."""
        shard = self._shard
        has_whole_gradient = shard.grad is not None and shard.grad.shape == shard._unpadded_unsharded_size
        if has_whole_gradient:
            # torch asserts these states, which a forward in between has reset.
            self._state.training_state = _State.FORWARD_BACKWARD
            self._handle._training_state = _HandleState.BACKWARD_PRE
            _reduce_and_reshard(self._state, self._handle, shard)
            self._reduced_in_pass = True
        elif self._handle._training_state is _HandleState.BACKWARD_PRE and not shard.requires_grad:
            _reshard_frozen(self._state, self._handle)
        if shard.requires_grad and hasattr(shard, "_saved_grad_shard"):
            shard._post_backward_called = True  # Or torch drops the earlier gradient of a pass that added none.

    def restore_gradient(self) -> None:
        """Mend what torch's last step of the pass has left in `.grad`."""
        was_reduced = self._reduced_in_pass
        self._reduced_in_pass = False
        if not self._state._sync_gradients:
            return
        # torch sets a gradient aside during backward, and does not hand it back to a frozen shard.
        set_aside = vars(self._shard).pop("_saved_grad_shard", None)
        if set_aside is not None:
            self._shard.grad = set_aside.to(self._shard.device)
        elif self._state.cpu_offload.offload_params and not was_reduced:
            self._shard.grad = None  # torch shows the last offloaded gradient again.

    def reshard(self) -> None:
        if not self._handle.needs_unshard():
            _reshard(self._state, self._handle, True)  # True frees the memory.
