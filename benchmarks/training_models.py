"""The plain parts of the models that training.py times: the transformer, the batches and the losses."""

import torch
from torch import nn

VOCABULARY, WIDTH, DEPTH, LENGTH = 256, 128, 3, 96
ADAMW = {"lr": 1e-3, "eps": 1e-4}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden):
        query, key, value = self.project(self.attention_norm(hidden)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def text_batch(generator, device):
    tokens = torch.randint(VOCABULARY, (4, LENGTH), generator=generator).to(device)
    return tokens, (tokens + 1) % VOCABULARY


def token_loss(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
