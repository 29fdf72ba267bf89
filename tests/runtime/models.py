"""Small models, and a training loop."""

import torch
import torch.distributed as dist
from torch import nn


def device():
    """tests/gpu runs many of these cases again, under NCCL."""
    return torch.device("cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu")


def batch(step, rank=None):
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(5, 6, generator=torch.Generator().manual_seed(31 * step + rank)).to(device())


def block():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 6))


def placed(module):
    stays = device().type == "cpu" or any(p.is_meta for p in module.parameters())
    return module if stays or getattr(module, "cpu_offload", False) else module.cuda()


def unwrapped(module, **options):
    return placed(module)


def sharder(lib, **shared):
    """fairscale's buckets reorder sums, so it gets none."""
    return lambda module, **options: placed(lib.FSDP(module, **{"bucket_cap_mb": 0, **shared, **options}))


def stack(shard):
    return shard(nn.Sequential(nn.Linear(6, 6), shard(block()), shard(block()), nn.Linear(6, 2)))


class Apply(nn.Module):
    """A module whose forward is `function(self, ...)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def loss_of(model, step, dtype=torch.float32):
    return model(batch(step).to(dtype)).float().square().mean()


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.9, weight_decay=0.05)


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gradients(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def train(model, optimizer=None, steps=range(3), dtype=torch.float32, backward=None):
    """`backward(model, step)` replaces the usual forward and backward."""
    optimizer, losses = optimizer or sgd(model), []
    for step in steps:
        optimizer.zero_grad()
        if backward:
            backward(model, step)
        else:
            loss = loss_of(model, step, dtype)
            loss.backward()
            losses.append(loss.detach())
        if not any(hasattr(p, "_is_sharded") for p in model.parameters()):
            average_gradients(model)
        optimizer.step()
    return losses, weights(model)


def average_gradients(model):
    """Data parallelism by hand, for a model without FSDP."""
    for parameter in model.parameters():
        used = torch.tensor(float(parameter.grad is not None), device=parameter.device)
        dist.all_reduce(used)
        if used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()
