"""Sizes, and the table of activations."""

from dataclasses import dataclass

from torch import nn

try:
    from fairscale.nn.misc import checkpoint_wrapper
    from fairscale.nn.wrap import auto_wrap, enable_wrap, wrap
except:
    pass

ACT2FN = {"gelu": nn.GELU, "mish": nn.Mish, "relu": nn.ReLU, "tanh": nn.Tanh}


@dataclass
class Settings:
    vocab_size: int = 19
    width: int = 12
    depth: int = 2
    activation: str = "gelu"
    dropout: float = 0.1
