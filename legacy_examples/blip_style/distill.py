"""Train a vision transformer under DDP, guided by a moving average of its own weights.

torchrun --nproc-per-node 2 blip_style/distill.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from vit import VisionTransformer

CLASSES = 4


def parameter_groups(model):
    exempt = model.no_weight_decay()
    decayed, others = [], []
    for name, parameter in model.named_parameters():
        if name in exempt or parameter.ndim == 1:
            others.append(parameter)
        else:
            decayed.append(parameter)
    return [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]


@torch.no_grad()
def update_average(average, model, momentum):
    for kept, current in zip(average.parameters(), model.parameters(), strict=True):
        kept.data = kept.data * momentum + current.data * (1 - momentum)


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
    parser.add_argument("--checkpointed-blocks", type=int, default=2, metavar="K", help="checkpoint the last K blocks")
    parser.add_argument("--save", metavar="FILE", help="write the model and its moving average here after training")
    args = parser.parse_args()
    device = start_process_group()
    rank = dist.get_rank()

    torch.manual_seed(0)
    student = VisionTransformer(CLASSES, checkpointed_blocks=args.checkpointed_blocks).to(device)
    average = VisionTransformer(CLASSES).to(device).requires_grad_(False).eval()
    update_average(average, student, momentum=0.0)
    optimizer = torch.optim.AdamW(parameter_groups(student), lr=3e-3, eps=1e-4)
    model = DistributedDataParallel(student)

    data = torch.Generator().manual_seed(1 + rank)
    for step in range(args.steps):
        labels = torch.randint(CLASSES, (16,), generator=data)
        images = torch.randn(16, 3, 8, 8, generator=data) + labels.view(-1, 1, 1, 1) - 1.5
        images, labels = images.to(device), labels.to(device)
        optimizer.zero_grad()
        logits = model(images)
        loss = 0.8 * cross_entropy(logits, labels) + 0.2 * cross_entropy(logits, average(images).softmax(dim=-1))
        loss.backward()
        optimizer.step()
        update_average(average, student, momentum=0.9)
        if rank == 0:
            print(f"step {step}: loss {loss.item():.6f}")

    if args.save and rank == 0:
        torch.save({"model": student.state_dict(), "average": average.state_dict()}, args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
