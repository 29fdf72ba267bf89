"""The insides of torch's FullyShardedDataParallel."""

from typing import Any

import torch
from torch import nn

from fs_compat._torch.support import private, require_attributes, require_declared

_RUNTIME = "torch.distributed.fsdp._runtime_utils"
_reduce_and_reshard = private(_RUNTIME, "_post_backward_hook")
_reshard_frozen = private(_RUNTIME, "_post_backward_reshard_only_hook")
_reshard = private(_RUNTIME, "_reshard")
_queue_final_callback = private(_RUNTIME, "_register_post_backward_final_callback")
_State = private(_RUNTIME, "TrainingState")
_HandleState = private(_RUNTIME, "HandleTrainingState")
_FlatParameter = private("torch.distributed.fsdp._flat_param", "FlatParameter")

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


class Unit:
    """One FSDP instance, whose flat parameter is replaced by a shard that the user's optimizer already holds."""

    root: Any

    def __init__(self, state: Any, shard: nn.Parameter) -> None:
        require_attributes(state, _STATE_NAMES)
        require_attributes(state._handle, _HANDLE_NAMES)
        require_attributes(state._handle.flat_param, _PARAMETER_NAMES)
        require_declared(_FlatParameter, _LATER_PARAMETER_NAMES)
        self._state, self._handle = state, state._handle
        self._shard: Any = shard
        self._reduced = False

        attributes = vars(self._handle.flat_param)
        self._lent = {*attributes, *_FlatParameter.__annotations__}
        vars(shard).update(attributes)
        whole_size = torch.Size([shard.numel() * state.world_size])
        vars(shard).update(_sharded_size=shard.shape, _unpadded_unsharded_size=whole_size)
        self._handle.flat_param = state.params[0] = state.module._parameters["_flat_param"] = shard
        self._handle._use_unsharded_views = lambda as_params: None  # The stand-in has no use for its weight.

    def disown(self) -> None:
        for name in self._lent:
            vars(self._shard).pop(name, None)

    def set_divisors(self, before: float, after: float) -> None:
        self._state._gradient_predivide_factor, self._state._gradient_postdivide_factor = before, after

    def set_sync(self, sync: bool) -> None:
        self._state._sync_gradients = sync

    def forward(self, body: object) -> None:
        """Keep torch from hooking the gradient, which it does once a step, missing a second backward. See `reduce`."""
        self._shard._post_backward_hook_state = ()
        try:
            self._state(body)
        finally:
            vars(self._shard).pop("_post_backward_hook_state", None)
        if torch.is_grad_enabled():  # Only such a forward makes this attribute, which `rearm` writes.
            require_attributes(self._handle, ["_ran_pre_backward_hook"])

    def rearm(self) -> None:
        """Make torch's next pre-backward hook act, whichever forward it came from and whatever ran since."""
        self._state.training_state = self.root.training_state = _State.IDLE
        _queue_final_callback(self.root, self.root)
        self._handle._ran_pre_backward_hook = False
        self._handle._needs_pre_backward_unshard = True

    def reduce(self) -> None:
        shard = self._shard
        if shard.grad is not None and shard.grad.shape == shard._unpadded_unsharded_size:
            self._state.training_state = _State.FORWARD_BACKWARD
            self._handle._training_state = _HandleState.BACKWARD_PRE
            _reduce_and_reshard(self._state, self._handle, shard)
            self._reduced = True
        elif self._handle._training_state is _HandleState.BACKWARD_PRE and not shard.requires_grad:
            _reshard_frozen(self._state, self._handle)
        if shard.requires_grad and hasattr(shard, "_saved_grad_shard"):
            shard._post_backward_called = True  # Or torch drops the earlier gradient of a pass that added none.

    def restore_gradient(self) -> None:
        if self._state._sync_gradients:
            if (gradient := vars(self._shard).pop("_saved_grad_shard", None)) is not None:
                # torch sets a gradient aside during backward, and does not hand it back to a frozen shard.
                self._shard.grad = gradient.to(self._shard.device)
            elif self._state.cpu_offload.offload_params and not self._reduced:
                self._shard.grad = None  # torch shows the last offloaded gradient again.
        self._reduced = False

    def free(self) -> None:
        if not self._handle.needs_unshard():
            _reshard(self._state, self._handle, True)
