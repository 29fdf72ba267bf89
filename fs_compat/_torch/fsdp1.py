"""The insides of torch's FullyShardedDataParallel."""

from typing import Any

from torch import nn

from fs_compat._torch.support import private, require_attributes

_RUNTIME = "torch.distributed.fsdp._runtime_utils"
_reduce_and_reshard = private(_RUNTIME, "_post_backward_hook")
_reshard_frozen = private(_RUNTIME, "_post_backward_reshard_only_hook")
_reshard = private(_RUNTIME, "_reshard")
_queue_final_callback = private(_RUNTIME, "_register_post_backward_final_callback")
_State = private(_RUNTIME, "TrainingState")
_HandleState = private(_RUNTIME, "HandleTrainingState")
_FlatParameter = private("torch.distributed.fsdp._flat_param", "FlatParameter")

_STATE_NAMES = ["_handle", "_sync_gradients", "_gradient_predivide_factor", "_gradient_postdivide_factor"]
_HANDLE_NAMES = ["flat_param", "_training_state", "_needs_pre_backward_unshard", "_prefetched", "needs_unshard"]


class Unit:
    """One FSDP instance, whose flat parameter is replaced by a shard that the user's optimizer already holds."""

    def __init__(self, state: Any, shard: nn.Parameter | None) -> None:
        require_attributes(state, _STATE_NAMES)
        self.state: Any = state
        self.root = self
        self._handle = self.state._handle
        self._shard: Any = shard
        self._earlier: list[Any] = []
        self._reduced = False
        if shard is not None:
            require_attributes(self._handle, _HANDLE_NAMES)
            require_attributes(self._handle.flat_param, ["_post_backward_called", "_unpadded_unsharded_size"])
            attributes = vars(self._handle.flat_param)
            self._lent = {*attributes, *_FlatParameter.__annotations__}
            vars(shard).update(attributes)
            self._handle.flat_param = self.state.params[0] = self.state.module._parameters["_flat_param"] = shard

    def disown(self) -> None:
        if self._handle:
            for name in self._lent:
                vars(self._shard).pop(name, None)

    def set_divisors(self, before: float, after: float) -> None:
        self.state._gradient_predivide_factor, self.state._gradient_postdivide_factor = before, after

    def set_sync(self, sync: bool) -> None:
        self.state._sync_gradients = sync

    def forward(self, body: object) -> None:
        """Keep torch from hooking the gradient, which it does once a step, missing a second backward. See `reduce`."""
        if not self._handle:
            self.state(body)
            return
        self._shard._post_backward_hook_state = ()
        try:
            self.state(body)
        finally:
            vars(self._shard).pop("_post_backward_hook_state", None)

    @property
    def in_backward(self) -> bool:
        return self._handle._training_state is _HandleState.BACKWARD_PRE

    def rearm(self) -> None:
        """Make torch's next pre-backward hook act, whichever forward it came from and whatever ran since."""
        self.state.training_state = _State.IDLE
        _queue_final_callback(self.root.state, self.root.state)
        if self._handle:
            self._handle._ran_pre_backward_hook = False
            self._handle._needs_pre_backward_unshard = True

    def keep_offloaded_gradient(self) -> None:
        """torch overwrites an offloaded gradient, and shows the last one again after a pass that gave none."""
        shard, gradient = self._shard, self._shard.grad
        if not self._earlier:
            self._earlier.append(gradient)
        if gradient is not None and gradient.shape == shard._sharded_size and not hasattr(shard, "_saved_grad_shard"):
            shard._saved_grad_shard = gradient.to(self._handle.device, copy=True)

    def reduce(self) -> None:
        shard = self._shard
        if shard.grad is not None and shard.grad.shape == shard._unpadded_unsharded_size:
            self.state.training_state = _State.FORWARD_BACKWARD
            self._handle._training_state = _HandleState.BACKWARD_PRE
            _reduce_and_reshard(self.state, self._handle, shard)
            self._reduced = True
        elif self.in_backward and not shard.requires_grad:
            _reshard_frozen(self.state, self._handle)
        if shard.requires_grad and hasattr(shard, "_saved_grad_shard"):
            shard._post_backward_called = True  # Or torch drops the earlier gradient of a pass that added none.

    def restore_gradient(self) -> None:
        """torch sets a gradient aside during backward, and does not hand it back to a frozen shard."""
        if self.state._sync_gradients:
            if (gradient := vars(self._shard).pop("_saved_grad_shard", None)) is not None:
                self._shard.grad = gradient.to(self._shard.device)
            elif self._earlier and not self._reduced:
                self._shard.grad = self._earlier[0]
        self._earlier, self._reduced = [], False

    def free(self) -> None:
        if self._handle and not self._handle.needs_unshard():
            _reshard(self.state, self._handle, True)
