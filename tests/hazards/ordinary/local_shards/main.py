"""Functions, data loaders, and fairscale's own recipe for checkpoints: each rank saves its shard."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fairscale.nn import FullyShardedDataParallel, checkpoint_wrapper, enable_wrap, wrap
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Residual(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)))))


def build_model(args):
    with enable_wrap(wrapper_cls=FullyShardedDataParallel, reshard_after_forward=not args.zero2):
        layers = [nn.Linear(8, args.width)]
        for _ in range(args.depth):
            layer = Residual(args.width, dropout=0.1)
            if args.checkpoint_activations:
                layer = checkpoint_wrapper(layer)
            layers.append(wrap(layer))
        layers.append(nn.Linear(args.width, 1))
        return wrap(nn.Sequential(*layers))


def save_checkpoint(path, model, optimizer, epoch):
    torch.save({"model": model.local_state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, path)


def load_checkpoint(path, model, optimizer):
    checkpoint = torch.load(path, map_location="cpu")
    model.load_local_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return checkpoint["epoch"] + 1


def train_one_epoch(model, loader, optimizer, args):
    model.train()
    for index, (inputs, targets) in enumerate(loader, 1):
        loss = F.mse_loss(model(inputs), targets)
        (loss / args.accumulate).backward()
        if index % args.accumulate == 0:
            if args.clip > 0:
                model.clip_grad_norm_(args.clip)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    return loss.item()


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    total = sum(F.mse_loss(model(inputs), targets) for inputs, targets in loader)
    dist.all_reduce(total)
    return total.item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("epochs", type=int)
    parser.add_argument("--width", type=int, default=10)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--clip", type=float, default=0.5)
    parser.add_argument("--zero2", action="store_true")
    parser.add_argument("--no-checkpoint-activations", dest="checkpoint_activations", action="store_false")
    args = parser.parse_args()
    dist.init_process_group("gloo")

    torch.manual_seed(0)
    inputs = torch.randn(16, 8)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=4, sampler=sampler)
    model = build_model(args)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)

    print("untrained", evaluate(model, loader))  # fairscale cannot load its shards before a first forward.
    path = Path(f"private-{dist.get_rank()}.pt")
    first_epoch = load_checkpoint(path, model, optimizer) if path.exists() else 0
    for epoch in range(first_epoch, args.epochs):
        torch.manual_seed(epoch)
        sampler.set_epoch(epoch)
        print(epoch, train_one_epoch(model, loader, optimizer, args), evaluate(model, loader))
        save_checkpoint(path, model, optimizer, epoch)

    weights = model.state_dict()
    if dist.get_rank() == 0:
        torch.save(weights, "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
