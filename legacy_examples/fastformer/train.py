"""Teach the model to fill the gaps in runs of consecutive tokens.

torchrun --nproc-per-node 2 -m fastformer.train
"""

import argparse
import os

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import FullyShardedDataParallel as FSDP
from fairscale.nn.wrap import enable_wrap

from .config import Config
from .model import FastFormer

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MASK = 0


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--save", metavar="FILE", help="write the full state dict here after training")
    parser.add_argument("--load", metavar="FILE", help="start from this full state dict")
    return parser.parse_args()


def start_process_group():
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def make_batch(config, generator, device):
    starts = torch.randint(config.vocab_size, (8, 1), generator=generator)
    targets = 1 + (starts + torch.arange(config.max_length)) % (config.vocab_size - 1)
    tokens = targets.masked_fill(torch.rand(targets.shape, generator=generator) < 0.2, MASK)
    return tokens.to(device), targets.to(device)


def main():
    args = parse_args()
    device = start_process_group()
    rank = dist.get_rank()
    config = Config()

    fsdp_params = {
        "mixed_precision": args.precision != "fp32",
        "compute_dtype": DTYPES[args.precision],
        "flatten_parameters": True,
        "reshard_after_forward": True,
    }
    torch.manual_seed(0)
    with enable_wrap(wrapper_cls=FSDP, **fsdp_params):
        model = FSDP(FastFormer(config).to(device), **fsdp_params)
    if args.load:
        model.load_state_dict(torch.load(args.load, map_location="cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, eps=1e-4, weight_decay=0.01)

    data = torch.Generator().manual_seed(1 + rank)
    model.train()
    for step in range(args.steps):
        tokens, targets = make_batch(config, data, device)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), targets.flatten())
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.6f}")

    if args.save:
        state_dict = model.state_dict()  # Every rank takes part in gathering the weights.
        if rank == 0:
            torch.save(state_dict, args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
