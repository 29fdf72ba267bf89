"""Where fairscale trained wrongly without an error. fs_compat is right, and says that results will differ."""

from collections.abc import Sequence

import torch

from fs_compat._engines.protocol import Settings
from fs_compat._messages import warn_once


def _warn(difference: str) -> None:
    warn_once(f"{difference} Results will differ from fairscale's.")


def outdated_parameters() -> None:
    _warn(
        "Parameters changed while a unit was still gathered from an earlier forward. "
        "fairscale went on computing with the old values; fs_compat gathers the new ones."
    )


def branches_by_rank() -> None:
    _warn(
        "The ranks used different parameters of a unit that is not flattened. "
        "fairscale mixed up their gradients; fs_compat averages each with zeros from the other ranks."
    )


def replaced_shard() -> None:
    _warn(
        "The `.data` of a sharded parameter was replaced, not changed in place. fairscale dropped such a change after "
        "one forward at most; fs_compat keeps it, at the cost of setting up again (`p.data.copy_(...)` is quicker)."
    )


def offloaded_gradients_add_up() -> None:
    _warn("With offloaded parameters fairscale kept only the last backward's gradient; fs_compat adds them up.")


def check_before_backward(shards: Sequence[torch.Tensor], settings: Settings) -> None:
    if settings.world_size == 1:
        _check_one_rank(settings)
        return
    for shard in shards:
        if not shard.requires_grad and shard.grad is not None:
            _warn(
                "A frozen unit still has a gradient from before. fairscale hid it from zero_grad() "
                "and added it to the next one; fs_compat leaves it in `.grad`."
            )


def _check_one_rank(settings: Settings) -> None:
    is_mixed_precision = settings.compute_dtype is not None
    if not is_mixed_precision and settings.divisor != 1:
        _warn(
            "On one rank fairscale applied its gradient divide factors once more at every step; fs_compat does so once."
        )
    if is_mixed_precision and settings.reduce_dtype != torch.float32:
        _warn("On one rank fairscale left the gradients of mixed precision in half precision; fs_compat widens them.")
