"""Small models in the shapes that policies are written for."""

import torch
from torch import nn


class Stem(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.GELU())


class ConvBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(6, 6, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(6)

    def forward(self, images):
        return images + self.norm(self.conv(images)).relu()


class AttentionBlock(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.attention, self.mlp = nn.MultiheadAttention(width, 2, batch_first=True), nn.Linear(width, width)

    def forward(self, tokens):
        return tokens + self.mlp(self.attention(tokens, tokens, tokens)[0])


class Head(nn.Linear):
    pass


class Hybrid(nn.Module):
    """Convolutions with BatchNorm, then attention."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = Stem()
        self.convolutions = nn.Sequential(ConvBlock(), ConvBlock())
        self.position = nn.Parameter(torch.randn(16, 6))
        self.blocks = nn.ModuleList([AttentionBlock(), AttentionBlock()])
        self.head = Head(6, 5)

    def forward(self, images):
        tokens = self.convolutions(self.stem(images)).flatten(2).transpose(1, 2) + self.position
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens.mean(1))


class Language(nn.Module):
    """Tied embeddings, and a list of classes as Hugging Face's models have."""

    _no_split_modules = ("AttentionBlock", "OfAnotherVariant")

    def __init__(self, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(31, 6)
        self.layers = nn.Sequential(*(AttentionBlock() for _ in range(layers)))
        self.head = Head(6, 31)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))).mean(1)


def flava():
    """Three towers of 10 billion parameters in all."""

    def tower(layers):
        return nn.Sequential(*(nn.TransformerEncoderLayer(2048, 32, 10240) for _ in range(layers)))

    return nn.ModuleDict({"image": tower(64), "text": tower(64), "multimodal": tower(40)})
