"""Fit a regressor whose submodules are chosen for sharding by regular expressions.

torchrun --nproc-per-node 2 tango_style/finetune.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from fsdp_config import FSDPConfig
from module_wrapping import wrap_matching_modules
from torch import nn


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.activation = nn.Tanh()

    def forward(self, hidden):
        return self.activation(self.linear(hidden))


class Regressor(nn.Module):
    def __init__(self, width=10):
        super().__init__()
        self.stem = nn.Linear(width, width)
        self.blocks = nn.Sequential(*[FeedForward(width) for _ in range(3)])
        self.head = nn.Linear(width, 1)

    def forward(self, inputs, targets):
        predictions = self.head(self.blocks(self.stem(inputs))).squeeze(-1)
        return {"loss": nn.functional.mse_loss(predictions.float(), targets.float())}


class Engine:
    def __init__(self, model, fsdp_config):
        self.model = fsdp_config.wrap(model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)

    def train_on(self, batch):
        self.optimizer.zero_grad()
        loss = self.model(**batch)["loss"]
        loss.backward()
        self.model.clip_grad_norm_(1.0)
        self.optimizer.step()
        return loss.item()

    def save_weights(self, path):
        state_dict = self.model.state_dict()
        if dist.get_rank() == 0:
            torch.save(state_dict, path)


def start_process_group():
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    parser.add_argument("--wrap", nargs="+", default=[r"blocks\.\d+"], metavar="REGEX", help="the submodules to shard")
    parser.add_argument("--no-checkpointing", action="store_true")
    parser.add_argument("--save", metavar="FILE", help="write the full state dict here after training")
    args = parser.parse_args()
    device = start_process_group()
    rank = dist.get_rank()

    fsdp_config = FSDPConfig(mixed_precision=args.precision == "fp16")
    torch.manual_seed(0)
    model = wrap_matching_modules(
        Regressor().to(device), args.wrap, fsdp_config, activation_checkpointing=not args.no_checkpointing
    )
    engine = Engine(model, fsdp_config)

    data = torch.Generator().manual_seed(1 + rank)
    for step in range(args.steps):
        inputs = torch.randn(32, 10, generator=data).to(device)
        loss = engine.train_on({"inputs": inputs, "targets": inputs[:, 0] - inputs[:, 1]})
        if rank == 0:
            print(f"step {step}: loss {loss:.6f}")

    if args.save:
        engine.save_weights(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
