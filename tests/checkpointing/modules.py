"""Modules to checkpoint, and what training makes of them."""

import collections
import copy
import dataclasses

import torch
from torch import nn

Pair = collections.namedtuple("Pair", "hidden extras")


@dataclasses.dataclass(frozen=True)
class Record:
    states: list
    label: str = "record"


class Bag:
    def __init__(self, hidden):
        self.hidden = hidden


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 8))


def batch(seed=0, requires_grad=False):
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(seed)).requires_grad_(requires_grad)


class Custom(nn.Module):
    """A linear layer whose forward is `body(self, ...)`."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.linear, self.body = nn.Linear(8, 8), body
        vars(self).update(attributes)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def gradients(*owners):
    tensors = [t for owner in owners for t in (owner.parameters() if isinstance(owner, nn.Module) else [owner])]
    return [tensor.grad for tensor in tensors]


def train(net, call=lambda net, x: net(x), seed=0):
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1, momentum=0.9)
    losses = []
    for step in range(3):
        optimizer.zero_grad()
        loss = call(net, batch(seed + step)).pow(2).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses, copy.deepcopy(dict(net.state_dict()))
