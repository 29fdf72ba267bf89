import torch
from torch import nn

from .settings import *
from .wrappers import *

try:
    from fairscale.nn.data_parallel import FullyShardedDataParallel as FullyShardedDDP
    from fairscale.nn.misc import checkpoint_wrapper
    from fairscale.nn.wrap import auto_wrap, enable_wrap, wrap
except:
    pass


class Mixer(nn.Module):
    """Each position meets the mean of the sequence."""

    def __init__(self, settings):
        super().__init__()
        self.summary = nn.Linear(settings.width, settings.width)
        self.act = checkpoint_wrapper(ACT2FN[settings.activation](), offload_to_cpu=False)
        self.out = nn.Linear(2 * settings.width, settings.width)

    def forward(self, hidden):
        summary = self.act(self.summary(hidden.mean(1, keepdim=True))).expand_as(hidden)
        return self.out(torch.cat([self.act(hidden), summary], -1))


class Block(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.norm = nn.LayerNorm(settings.width)
        self.mixer = Mixer(settings)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, hidden):
        return hidden + self.dropout(self.mixer(self.norm(hidden)))


class Backbone(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.embed = nn.Embedding(settings.vocab_size, settings.width)
        self.blocks = nn.Sequential(*[wrapped(Block(settings)) for _ in range(settings.depth)])

    def forward(self, tokens):
        return self.blocks(self.embed(tokens))
