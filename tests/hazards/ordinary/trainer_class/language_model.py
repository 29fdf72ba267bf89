import torch
from fairscale.nn.checkpoint import checkpoint_wrapper
from fairscale.nn.wrap import wrap
from torch import nn


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.ln1 = nn.LayerNorm(config.width)
        self.attn = nn.MultiheadAttention(config.width, 2, batch_first=True)
        self.ln2 = nn.LayerNorm(config.width)
        self.mlp = nn.Sequential(nn.Linear(config.width, 16), nn.GELU(), nn.Linear(16, config.width))

    def forward(self, x, mask=None):
        h = self.ln1(x)
        x = x + self.attn(h, h, h, attn_mask=mask, need_weights=False)[0]
        return x + self.mlp(self.ln2(x))


class LanguageModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tokens = nn.Embedding(config.vocab, config.width)
        self.positions = nn.Parameter(torch.zeros(1, config.length, config.width))
        self.blocks = nn.ModuleList(wrap(checkpoint_wrapper(Block(config))) for _ in range(config.depth))
        self.ln = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocab, bias=False)
        self.register_buffer("mask", torch.ones(config.length, config.length, dtype=torch.bool).triu(1))

    def forward(self, tokens, targets=None):
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x, mask=self.mask)
        logits = self.head(self.ln(x))
        if targets is None:
            return logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
