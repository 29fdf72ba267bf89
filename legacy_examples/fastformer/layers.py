"""The blocks. Their activation functions are recomputed in the backward pass, not stored."""

import torch
from fairscale.nn.misc import checkpoint_wrapper
from torch import nn

from .config import ACT2FN


class GroupedConv(nn.Module):
    """A grouped convolution along a sequence of shape (batch, length, channels)."""

    def __init__(self, config, channels_in, channels_out, kernel_size=1):
        super().__init__()
        self.conv = nn.Conv1d(channels_in, channels_out, kernel_size, padding=kernel_size // 2, groups=config.groups)

    def forward(self, hidden):
        return self.conv(hidden.transpose(1, 2)).transpose(1, 2)


class Embeddings(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.words = nn.Embedding(config.vocab_size, config.width)
        self.positions = nn.Embedding(config.max_length, config.width)
        self.neighbours = GroupedConv(config, config.width, config.width, kernel_size=3)
        self.act = checkpoint_wrapper(ACT2FN[config.activation](), offload_to_cpu=False)
        self.norm = nn.LayerNorm(config.width)

    def forward(self, tokens):
        hidden = self.words(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        return self.norm(hidden + self.act(self.neighbours(hidden)))


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.heads
        self.query = GroupedConv(config, config.width, config.width, kernel_size=3)
        self.key = GroupedConv(config, config.width, config.width, kernel_size=3)
        self.value = nn.Linear(config.width, config.width)
        self.act = checkpoint_wrapper(ACT2FN[config.activation](), offload_to_cpu=False)
        self.out = nn.Linear(config.width, config.width)

    def split_heads(self, hidden):
        return hidden.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(self, hidden):
        query = self.split_heads(self.act(self.query(hidden)))
        key = self.split_heads(self.act(self.key(hidden)))
        mixed = nn.functional.scaled_dot_product_attention(query, key, self.split_heads(self.value(hidden)))
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.expand = GroupedConv(config, config.width, 4 * config.width)
        self.act = checkpoint_wrapper(ACT2FN[config.activation](), offload_to_cpu=False)
        self.contract = nn.Linear(4 * config.width, config.width)

    def forward(self, hidden):
        return self.contract(self.act(self.expand(hidden)))


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = Attention(config)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = FeedForward(config)

    def forward(self, hidden):
        hidden = hidden + self.attention(self.attention_norm(hidden))
        return hidden + self.feed_forward(self.feed_forward_norm(hidden))
