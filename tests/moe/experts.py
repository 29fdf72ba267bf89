"""A small mixture of experts and its training, for the CPU and the GPU."""

import copy

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 4


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(WIDTH, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, WIDTH)
        )

    def forward(self, tokens):
        return self.layers(tokens.reshape(-1, WIDTH)).reshape(tokens.shape)


def mixture(lib, local_experts=2, group=None, seed=0):
    """The second layer is the mixture. Only its experts differ by rank, and so does the random state afterwards."""
    moe = lib.module("nn.moe")
    torch.manual_seed(seed)
    first, gate = nn.Linear(WIDTH, WIDTH), moe.Top2Gate(WIDTH, local_experts * dist.get_world_size(group))
    torch.manual_seed(seed + 1 + dist.get_rank())
    experts = nn.ModuleList(Expert() for _ in range(local_experts)) if local_experts > 1 else Expert()
    return nn.Sequential(first, moe.MOELayer(gate, experts, group))


def batch(step):
    return torch.randn(2, 6, WIDTH, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))


def train(net, steps=range(3), balance=0.1):
    """Each step's output, balancing loss and gradients, and the last state."""
    layer = next(module for module in net.modules() if hasattr(module, "num_local_experts"))
    optimizer, history = torch.optim.SGD(net.parameters(), lr=0.1), []
    for step in steps:
        optimizer.zero_grad()
        output = net(batch(step).to(next(net.parameters())))
        balancing_loss = layer.l_aux
        loss = output.square().mean()
        (loss + balance * balancing_loss if balance else loss).backward()
        history.append((output.detach(), balancing_loss.detach(), [p.grad.clone() for p in net.parameters()]))
        optimizer.step()
    return history, copy.deepcopy(dict(net.state_dict()))


def keep_experts_apart(net):
    net._ddp_params_and_buffers_to_ignore = [name for name in net.state_dict() if ".experts." in name]
    return net
