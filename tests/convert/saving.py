"""Models, and the checkpoints that real fairscale saves of them."""

import random

import torch
import torch.distributed as dist
from torch import nn

from tests.support.libraries import on_fairscale


class RandomModel(nn.Module):
    """Seeded sizes, nesting and ties. `wrap(module)` makes a unit; with none it is the plain model."""

    def __init__(self, seed, wrap=None):
        super().__init__()
        choose, wrap = random.Random(seed), wrap or (lambda module: module)
        torch.manual_seed(seed)
        width = choose.randint(2, 7)

        def block(depth):
            hidden = choose.randint(1, 9)
            layers = nn.Sequential(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, width))
            nn.init.normal_(layers[1].running_mean)
            if choose.random() < 0.5:
                layers.extend([nn.Linear(width, width), nn.Linear(width, width)])
                layers[4].weight = layers[3].weight
            if depth and choose.random() < 0.6:
                layers.insert(0, block(depth - 1))
            return wrap(layers) if choose.random() < 0.8 else layers

        self.scale = nn.Parameter(torch.rand(1))
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.Sequential(*(block(2) for _ in range(choose.randint(1, 3))))
        self.head = nn.Linear(width, 11)
        self.head.weight = self.embed.weight
        self.offset = self.head.bias  # a tie between attributes of different names
        self.register_buffer("mask", torch.rand(3, 2) > 0.5)
        self.register_buffer("cache", torch.rand(2), persistent=False)


class Network(nn.Module):
    """A small language model with tied embeddings, and blocks of one size that only their order tells apart."""

    def __init__(self, wrap=None):
        super().__init__()
        torch.manual_seed(1)
        wrap = wrap or (lambda module: module)
        self.embed = nn.Embedding(11, 7)
        self.blocks = nn.Sequential(*(wrap(nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 7))) for _ in "ab"))
        self.norm = nn.LayerNorm(7)
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def sharded(lib, build=Network, **options):
    def wrap(module):
        return lib.FSDP(module, **options)

    return wrap(build(wrap))


def adamw(model, grouped=False):
    if not grouped:
        return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    groups = [[], []]
    for name, parameter in model.named_parameters():
        groups["bias" in name or "norm" in name].append(parameter)
    return torch.optim.AdamW([{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "lr": 0.02}], lr=0.01)


def train(model, optimizer, steps):
    """Each step's batch is the same at any number of ranks."""
    for step in steps:
        tokens = torch.randint(11, (12, 2), generator=torch.Generator().manual_seed(step))
        own = tokens.chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(own[:, 0]), own[:, 1]).backward()
        optimizer.step()


def local(model):
    return {"weights": model.local_state_dict(), "meta": model.local_metadata_dict()}


def save_rank(value, folder):
    folder.mkdir(exist_ok=True)
    torch.save(value, folder / f"rank{dist.get_rank()}.pt")


def save_all(values, folder, name="rank{}.pt", **options):
    folder.mkdir(exist_ok=True)
    for rank, value in enumerate(values):
        torch.save(value, folder / name.format(rank), **options)
    return folder


def edit(path, change):
    change(saved := torch.load(path))
    torch.save(saved, path)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def trained(world_size, **options):
    """Each rank's `weights`, `meta`, `optimizer` and `step`, and the full state dict."""

    def job(lib):
        model = sharded(lib, **options)
        train(model, optimizer := adamw(model), range(2))
        return {**local(model), "optimizer": optimizer.state_dict(), "step": 2}, model.state_dict()

    results = on_fairscale(job, world_size)
    return [saved for saved, _ in results], results[0][1]
