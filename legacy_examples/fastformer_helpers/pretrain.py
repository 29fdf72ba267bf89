# ruff: noqa: F403, F405
"""Predict the next token of a cycle, with all sharding done by a helper module.

torchrun --nproc-per-node 2 fastformer_helpers/pretrain.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from gated_encoder import GatedEncoder
from shard_helpers import *

VOCAB_SIZE = 19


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
    parser.add_argument("--save", metavar="FILE", help="write the full state dict here after training")
    args = parser.parse_args()
    device = start_process_group()
    rank = dist.get_rank()

    store_fsdp_options(mixed_precision=args.precision == "fp16")
    torch.manual_seed(0)
    model = shard_root(GatedEncoder(VOCAB_SIZE).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, eps=1e-4)

    data = torch.Generator().manual_seed(1 + rank)
    for step in range(args.steps):
        tokens = torch.randint(VOCAB_SIZE, (32,), generator=data).to(device)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % VOCAB_SIZE)
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.6f}")

    if args.save:
        state_dict = model.state_dict()
        if rank == 0:
            torch.save(state_dict, args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
