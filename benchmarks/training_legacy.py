"""The models of training.py, written against fairscale. It runs this file as it is, and as fs-migrate rewrites it.

Each function builds a model and takes its first step, since every library leaves part of the building until then.
It returns a function that trains one more step, and one that gathers the weights.
"""

import torch
from fairscale.nn import FullyShardedDataParallel as FSDP
from fairscale.nn import enable_wrap, wrap
from fastformer.config import Config
from fastformer.model import FastFormer
from nested_wrap import build_sharded
from torch import nn
from training_models import ADAMW, DEPTH, VOCABULARY, WIDTH, Block, token_loss


def train(model, criterion, first_batch):
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def step(inputs, targets):
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        return loss.detach()

    def save():
        return model.state_dict()

    step(*first_batch)
    return step, save


def nested(device, batch):
    model = build_sharded(device, mixed_precision=False)
    return train(model, nn.functional.mse_loss, batch)


def fastformer(device, batch):
    with enable_wrap(wrapper_cls=FSDP):
        model = FSDP(FastFormer(Config()).to(device))
    return train(model, token_loss, batch)


def transformer(device, batch):
    with enable_wrap(wrapper_cls=FSDP):
        net = nn.Sequential(
            nn.Embedding(VOCABULARY, WIDTH),
            *[wrap(Block()) for _ in range(DEPTH)],
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, VOCABULARY),
        )
    model = FSDP(net.to(device))
    return train(model, token_loss, batch)


def chain(device, batch, units):
    with enable_wrap(wrapper_cls=FSDP):
        net = nn.Sequential(*[wrap(nn.Linear(8, 8)) for _ in range(units)])
    model = FSDP(net.to(device))
    return train(model, nn.functional.mse_loss, batch)
