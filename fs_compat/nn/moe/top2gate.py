"""Route each token to two experts, as in GShard (Lepikhin et al., 2020)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

__all__ = ["Top2Gate", "gumbel_map", "gumbel_rsample", "one_hot", "top2gating"]

# A sampler for each device. Building one checks its arguments, which waits for the device.
gumbel_map: dict[torch.device, Callable[[torch.Size], Tensor]] = {}


def gumbel_rsample(shape: Sequence[int], device: torch.device) -> Tensor:
    """Standard Gumbel noise, from the device's own generator."""
    if device not in gumbel_map:
        location, scale = torch.zeros((), device=device), torch.ones((), device=device)
        gumbel_map[device] = torch.distributions.Gumbel(location, scale).rsample
    return gumbel_map[device](torch.Size(shape))


def one_hot(tensor: Tensor, num_classes: int) -> Tensor:
    """Like torch's, but it never waits for the device to check the indices."""
    if num_classes < 1:
        raise AssertionError(f"one_hot needs at least one class, not {num_classes}.")
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)


def top2gating(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From logits of shape (tokens, experts), give the balancing loss, the weights, and where those are not zero.

    The last two have the shape (tokens, experts, slots). An expert has twice its even share of slots, and drops the
    tokens that come after those are full. A token's second expert is drawn at random.
    """
    tokens, experts = logits.shape
    if tokens == 0 or tokens % experts:
        raise AssertionError(f"The number of tokens, {tokens}, must be a positive multiple of the {experts} experts.")
    capacity = 2 * tokens // experts

    probabilities = logits.softmax(1, dtype=torch.float32)
    first = one_hot(probabilities.argmax(1), experts)
    # The largest logit after Gumbel noise is a sample from the softmax.
    noisy = logits + gumbel_rsample(logits.shape, logits.device)
    second = one_hot(noisy.masked_fill(first.bool(), -torch.inf).argmax(1), experts)
    balancing_loss = (probabilities.mean(0) * first.float().mean(0)).mean()

    # Second choices queue behind all first ones.
    second, second_slots = _take_slots(second, capacity, taken=first.sum(0))
    first, first_slots = _take_slots(first, capacity, taken=0)

    first_weight, second_weight = (probabilities * first).sum(1), (probabilities * second).sum(1)
    total = (first_weight + second_weight).clamp(min=torch.finfo(torch.float32).eps)  # Both may have been dropped.
    weights = _spread(first_weight / total, first, first_slots) + _spread(second_weight / total, second, second_slots)
    return balancing_loss.to(logits.dtype), weights.to(logits.dtype), weights.bool()


def _take_slots(choices: Tensor, capacity: int, taken: Tensor | int) -> tuple[Tensor, Tensor]:
    """The choices that find room, and each token's slot. All are one-hot."""
    places = choices.cumsum(0) - 1 + taken
    admitted = choices * (places < capacity)
    return admitted, one_hot((places * admitted).sum(1), capacity)


def _spread(weight: Tensor, choices: Tensor, slots: Tensor) -> Tensor:
    """Put each token's weight at its expert and slot."""
    return (weight[:, None] * choices)[:, :, None] * slots[:, None, :]


class Top2Gate(nn.Module):
    """A linear layer and `top2gating`. As on fairscale, it draws random numbers in eval mode too."""

    def __init__(self, model_dim: int, num_experts: int) -> None:
        super().__init__()
        self.wg = nn.Linear(model_dim, num_experts, bias=False)

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return top2gating(self.wg(input))
