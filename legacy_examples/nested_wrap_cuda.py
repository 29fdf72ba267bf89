"""nested_wrap.py as such scripts are often found: CUDA, NCCL, an address and 8 ranks are all written in.

python nested_wrap_cuda.py
"""

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from fairscale.nn import FullyShardedDataParallel as FSDP
from fairscale.nn import checkpoint_wrapper, enable_wrap, wrap
from torch import nn

GPUS = 8
STEPS = 5
WIDTH = 200


def build_plain():
    return nn.Sequential(
        checkpoint_wrapper(nn.Linear(WIDTH, WIDTH)),
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, 4),
    )


def train(rank):
    dist.init_process_group("nccl", init_method="tcp://127.0.0.1:29612", rank=rank, world_size=GPUS)
    torch.cuda.set_device(rank)
    options = {
        "mixed_precision": True,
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
        ).cuda()
    model = FSDP(net, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    for step in range(STEPS):
        inputs = torch.randn(16, WIDTH, device=f"cuda:{rank}")
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs).float(), inputs[:, :4].tanh())
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.6f}")

    state_dict = model.state_dict()
    if rank == 0:
        build_plain().cuda().load_state_dict(state_dict, strict=True)
        torch.save(state_dict, "nested_wrap.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(train, nprocs=GPUS)
