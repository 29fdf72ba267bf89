"""Train a classifier under torch's DDP, with the optimizer's state sharded by OSS.

torchrun --nproc-per-node 2 oss_trainer.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from fairscale.optim import OSS
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES, CLASSES = 16, 4


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="train until this step")
    parser.add_argument("--save", metavar="FILE", help="write the model, optimizer and schedule here after training")
    parser.add_argument("--load", metavar="FILE", help="resume from this file")
    return parser.parse_args()


def start_process_group():
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def make_batch(step, device):
    generator = torch.Generator().manual_seed(1000 * step + dist.get_rank())
    inputs = torch.randn(32, FEATURES, generator=generator).to(device)
    return inputs, inputs[:, :CLASSES].argmax(dim=1)


def main():
    args = parse_args()
    device = start_process_group()

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(FEATURES, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, CLASSES)).to(device)
    model = DistributedDataParallel(net)
    groups = [
        {"params": [p for p in net.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in net.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = OSS(params=groups, optim=torch.optim.AdamW, lr=2e-2, eps=1e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.7)

    first_step = 0
    if args.load:
        saved = torch.load(args.load, map_location="cpu")
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        schedule.load_state_dict(saved["schedule"])
        first_step = saved["step"]

    for step in range(first_step, args.steps):
        inputs, labels = make_batch(step, device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}")

    if args.save:
        # Every rank sends its share of the state to rank 0.
        optimizer.consolidate_state_dict(recipient_rank=0)
        if dist.get_rank() == 0:
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "schedule": schedule.state_dict()}
            torch.save({**state, "step": args.steps}, args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
