"""Train a sharded network with one checkpointed block inside another, then load its weights into a plain one.

torchrun --nproc-per-node 2 nested_wrap.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel as FSDP
from fairscale.nn import checkpoint_wrapper, enable_wrap, wrap
from torch import nn

WIDTH = 50


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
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


def build_sharded(device, mixed_precision):
    options = {
        "mixed_precision": mixed_precision,
        "flatten_parameters": True,
        "bucket_cap_mb": 25,
        "reshard_after_forward": False,
        "fp32_reduce_scatter": False,
        "cpu_offload": False,
        "move_grads_to_cpu": False,
        "process_group": dist.group.WORLD,
    }
    with enable_wrap(wrapper_cls=FSDP, **options):
        net = nn.Sequential(
            nn.Linear(WIDTH, WIDTH),
            wrap(
                checkpoint_wrapper(
                    nn.Sequential(
                        nn.Linear(WIDTH, WIDTH),
                        wrap(checkpoint_wrapper(nn.Linear(WIDTH, WIDTH), offload_to_cpu=True)),
                        checkpoint_wrapper(nn.GELU()),
                        nn.Linear(WIDTH, WIDTH),
                    ),
                    offload_to_cpu=True,
                )
            ),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4),
        ).to(device)
    return FSDP(net, **options)


def build_plain():
    """The same layers on one device: no wraps, and checkpointing in other places."""
    return nn.Sequential(
        checkpoint_wrapper(nn.Linear(WIDTH, WIDTH)),
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)),
        nn.LayerNorm(WIDTH),
        checkpoint_wrapper(nn.Linear(WIDTH, 4)),
    )


def make_batch(generator, device):
    inputs = torch.randn(16, WIDTH, generator=generator).to(device)
    return inputs, inputs[:, :4].tanh()


def main():
    args = parse_args()
    device = start_process_group()
    rank = dist.get_rank()

    torch.manual_seed(0)
    model = build_sharded(device, mixed_precision=args.precision == "fp16")
    if args.load:
        model.load_state_dict(torch.load(args.load, map_location="cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4, weight_decay=0.01)

    data = torch.Generator().manual_seed(1 + rank)
    for step in range(args.steps):
        inputs, targets = make_batch(data, device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs).float(), targets)
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.6f}")

    # Every rank takes part in gathering the weights.
    state_dict = model.state_dict()
    if rank == 0:
        plain = build_plain().to(device)
        plain.load_state_dict(state_dict, strict=True)
        inputs, targets = make_batch(data, device)
        with torch.no_grad():
            print(f"unsharded model: loss {nn.functional.mse_loss(plain(inputs), targets).item():.6f}")
        if args.save:
            torch.save(state_dict, args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
