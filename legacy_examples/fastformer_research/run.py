"""Predict each token's successor, with the blocks wrapped as a flag says.

torchrun --nproc-per-node 2 fastformer_research/run.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from funnel import *

try:
    from fairscale.nn.data_parallel import FullyShardedDataParallel as FSDP
    from fairscale.optim.grad_scaler import ShardedGradScaler
except:
    pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--wrapper", choices=WRAPPERS, default="sharded")
    parser.add_argument("--save", metavar="FILE", help="write the full state dict here after training")
    args = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpu else "gloo")
    device, rank, settings = "cuda" if has_gpu else "cpu", dist.get_rank(), Settings()

    set_wrapper(args.wrapper)
    torch.manual_seed(0)
    model = wrapped(TokenPredictor(settings).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, eps=1e-4)

    data = torch.Generator().manual_seed(1 + rank)
    for step in range(args.steps):
        tokens = torch.randint(settings.vocab_size, (8, 6), generator=data).to(device)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens + 1) % settings.vocab_size)
        loss.backward()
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
