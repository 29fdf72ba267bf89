from dataclasses import dataclass

from torch import nn

ACT2FN = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU}


@dataclass
class Config:
    vocab_size: int = 23
    max_length: int = 12
    width: int = 16
    heads: int = 2
    groups: int = 4
    depth: int = 2
    activation: str = "gelu"
