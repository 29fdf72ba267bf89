"""What an optimizer needs that stands in for another, and reads the gradients when a backward pass is over."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from fs_compat._messages import warn_once
from fs_compat._torch.autograd import after_this_pass, current_node


class OptimizerWrapper(Optimizer):
    """An `Optimizer`, since schedulers insist on one, whose groups, state and hooks are all those of `_optimizer`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":
            raise AttributeError(f"This {type(self).__name__} has no optimizer. To copy one, use its state_dict().")
        return getattr(self._optimizer, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._optimizer.__setstate__(state)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups  # Loading a state replaces the list.

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._optimizer.param_groups = groups

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If true, a scaler would leave its scale on the wrapper, where a fused optimizer does not look."""
        if getattr(self._optimizer, "_step_supports_amp_scaling", False):
            warn_once(
                f"A gradient scaler unscales the gradients of a fused optimizer inside {type(self).__name__}, and skips"
                " steps that overflow. On fairscale it did not, so results will differ from a run there."
            )
        return False


def after_outermost_pass(callback: Callable[[], None], if_nested: Callable[[], None]) -> None:
    """Call back when `backward()` is about to return, after data-parallel wrappers have reduced the gradients."""

    def at_end_of_pass() -> None:
        node = current_node()
        if node is None:
            # Callbacks run in the order of queueing. DDP ends in the first round, and FSDP in the second.
            after_this_pass(lambda: after_this_pass(callback))
            return

        # This pass ran inside that node, a reentrant checkpoint's. The node's hooks run in the pass around it.
        def in_outer_pass(*gradients: object) -> None:
            handle.remove()
            after_this_pass(at_end_of_pass)

        handle = node.register_hook(in_outer_pass)
        if_nested()

    after_this_pass(at_end_of_pass)
