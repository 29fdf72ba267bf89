"""Never names fairscale. The whole optimizer state goes in one file, so that any number of ranks can resume."""

import os

import torch
import torch.distributed as dist


def save(model, optimizer, scheduler, step):
    weights = model.state_dict()
    optimizer_state = model.gather_full_optim_state_dict(optimizer)
    if dist.get_rank() == 0:
        torch.save(weights, "weights.pt")
        torch.save({"optimizer": optimizer_state, "scheduler": scheduler.state_dict(), "step": step}, "private.pt")
    dist.barrier()


def resume(model, optimizer, scheduler):
    if not os.path.isfile("private.pt"):
        return 0
    model.load_state_dict(torch.load("weights.pt"), strict=True)
    state = torch.load("private.pt")
    optimizer.load_state_dict(model.get_shard_from_optim_state_dict(state["optimizer"]))
    scheduler.load_state_dict(state["scheduler"])
    return state["step"]
