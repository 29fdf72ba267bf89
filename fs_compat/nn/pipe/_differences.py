"""Say so, once, where being right gives other numbers than fairscale's Pipe gave."""

from collections.abc import Sequence

import torch

from fs_compat._messages import warn_once


def _warn(now: str, then: str) -> None:
    warn_once(f"Pipe: {now} On fairscale {then}, so results will differ from a run there.")


def statistics_move_once() -> None:
    _warn("Running statistics, such as BatchNorm's, move once for each micro-batch.", "a recomputation moved them too")


def autocast_reaches_partitions() -> None:
    _warn("An autocast around the Pipe applies to every partition.", "they ran in threads that it did not reach")


def check_devices(devices: Sequence[torch.device]) -> None:
    if {device.type for device in devices} == {"cpu", "cuda"}:
        _warn("A partition on the CPU waits for what a GPU sends it.", "it could read a copy that had not arrived")


def check_complex(tensors: Sequence[torch.Tensor]) -> None:
    if any(tensor.is_complex() and tensor.requires_grad for tensor in tensors):
        _warn("Gradients pass through complex tensors between partitions.", "they stopped there")


def check_gradient_order(outputs: Sequence[torch.Tensor]) -> None:
    """fairscale left out the outputs that need no gradient, but not their places among the gradients."""
    needs = [output.requires_grad for output in outputs]
    if needs != sorted(needs, reverse=True):
        _warn(
            "Each output of a checkpointed partition gets its own gradient.",
            "one that came after an output without a gradient got another's",
        )
