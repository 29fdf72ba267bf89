"""A small model and training loop for the optimizer tests."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import fs_compat.optim.oss  # noqa: F401  Slow to import, so done once, before any fork.


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 3))


def batch(step, rank=None):
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(net, step, rank=None):
    return net(batch(step, rank).to(next(net.parameters()).dtype)).float().pow(2).mean()


def weights(net):
    return copy.deepcopy(dict(net.state_dict()))


def gradients(net):
    return [None if p.grad is None else p.grad.clone() for p in net.parameters()]


def train(net, optimizer, steps=range(3), before_step=lambda: None):
    """Return each step's loss and what `before_step` gave, and the last weights."""
    history = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(net, step)
        loss.backward()
        history.append((loss.detach(), before_step()))
        optimizer.step()
    return history, weights(net)
