# ruff: noqa: F403, F405
from shard_helpers import *
from torch import nn


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 2 * width)
        self.value = nn.Linear(width, 2 * width)
        self.act = checkpoint_wrapper(nn.GELU(), offload_to_cpu=False)
        self.out = nn.Linear(2 * width, width)

    def forward(self, hidden):
        normed = self.norm(hidden)
        return hidden + self.out(self.act(self.gate(normed)) * self.value(normed))


class GatedEncoder(nn.Module):
    def __init__(self, vocab_size, width=12, depth=2):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.blocks = nn.Sequential(*[shard_and_checkpoint(GatedBlock(width)) for _ in range(depth)])
        self.decoder = nn.Linear(width, vocab_size)

    def forward(self, tokens):
        return self.decoder(self.blocks(self.embed(tokens)))
