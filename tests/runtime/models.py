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
    """Data parallelism by hand, for a model without FSDP. One collective, because each takes a while."""
    parameters = list(model.parameters())
    pieces = [p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters]
    pieces.append(parameters[0].new_tensor([p.grad is not None for p in parameters]))
    total = torch.cat(pieces)
    dist.all_reduce(total)
    *sums, users = total.split([piece.numel() for piece in pieces])
    for parameter, summed, used in zip(parameters, sums, users.tolist(), strict=True):
        if used:
            parameter.grad = torch.empty_like(parameter).copy_(summed.view_as(parameter) / dist.get_world_size())
