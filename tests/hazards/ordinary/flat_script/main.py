"""Everything at module level, with one checkpoint file for each rank."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn as nn
from fairscale.nn.data_parallel import FullyShardedDataParallel as FSDP

STEPS = int(sys.argv[-1])
ACCUMULATE = 2

dist.init_process_group("gloo")
rank = dist.get_rank()
path = f"private-{rank}.pt"

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), FSDP(nn.Linear(16, 16)), nn.ReLU(), nn.Linear(16, 3))
print("parameters are built")
model = FSDP(model, flatten_parameters=True)
criterion = nn.CrossEntropyLoss()
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

start = 0
if os.path.exists(path):
    ckpt = torch.load(path)
    model.load_state_dict(ckpt["model"])
    opt.load_state_dict(ckpt["opt"])
    start = ckpt["step"]

for step in range(start, STEPS):
    torch.manual_seed(100 * step + rank)
    for _ in range(ACCUMULATE):
        x = torch.randn(6, 8)
        loss = criterion(model(x), x[:, :3].argmax(1)) / ACCUMULATE
        loss.backward()
    grad_norm = model.clip_grad_norm_(0.2)
    opt.step()
    model.zero_grad()
    print(f"step {step} loss {loss.item():.7f} norm {grad_norm:.7f}")

torch.save({"model": model.state_dict(), "opt": opt.state_dict(), "step": STEPS}, path)
final = model.state_dict()
if rank == 0:
    torch.save(final, "weights.pt")
dist.barrier()
dist.destroy_process_group()
