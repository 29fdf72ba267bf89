"""The checks of test_on_gpu.py. Each rank is a process of its own, since CUDA cannot be forked."""

import functools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import fs_compat
from fs_compat.nn import FullyShardedDataParallel as FSDP
from tests.runtime.models import batch, stack, train, unwrapped
from tests.support.equality import TOLERANCE, assert_same

WIDTH, LAYERS = 1024, 16
LAYER_BYTES = 4 * WIDTH * WIDTH


def accumulate(model, step):
    for offset in range(2):
        model(batch(step + offset).cuda()).float().square().mean().backward()


def trained(shard, move):
    torch.manual_seed(0)
    model = stack(shard)
    model = model.cuda() if move else model
    return model, train(model, backward=accumulate)[1]


def check_training(flatten):
    expected = {name: tensor.cpu() for name, tensor in trained(unwrapped, move=True)[1].items()}
    rows = [
        ({}, True, "cuda", "cuda"),  # .cuda() after wrapping
        ({}, False, "cuda", "cuda"),  # never silently on the CPU
        ({"state_dict_device": torch.device("cpu")}, True, "cuda", "cpu"),
        ({"move_params_to_cpu": True}, False, "cpu", "cpu"),
        ({"mixed_precision": True}, True, "cuda", "cuda"),
        ({"mixed_precision": True, "cpu_offload": True}, False, "cpu", "cpu"),
    ]
    for options, move, shards_on, state_on in rows:
        model, state = trained(functools.partial(FSDP, flatten_parameters=flatten, **options), move)
        assert {tensor.device.type for p in model.parameters() for tensor in (p, p.grad)} == {shards_on}, options
        assert {tensor.device.type for tensor in state.values()} == {state_on}, options
        tolerance = TOLERANCE[torch.float16 if "mixed_precision" in options else torch.float32]
        assert_same({name: tensor.cpu() for name, tensor in state.items()}, expected, tolerance, str(options))


def check_inputs_stay_where_they_are():
    class Probe(nn.Linear):
        def forward(self, x, lengths):
            assert lengths.is_cpu
            return super().forward(x)

    FSDP(Probe(6, 6)).cuda()(batch(0).cuda(), torch.ones(5))


def held_after_forward(**options):
    before = torch.cuda.memory_allocated()
    model = FSDP(
        nn.Sequential(*(FSDP(nn.Linear(WIDTH, WIDTH, bias=False), **options) for _ in range(LAYERS))), **options
    )
    loss = model(torch.ones(WIDTH, device="cuda")).sum()
    held = torch.cuda.memory_allocated() - before
    loss.backward()
    return held, model  # Kept, so that a later measurement does not see it being freed.


def check_memory():
    share = LAYERS * LAYER_BYTES // dist.get_world_size()
    sharded, offloaded = held_after_forward(), held_after_forward(move_params_to_cpu=True)
    assert share <= sharded[0] < share + LAYER_BYTES
    assert offloaded[0] < LAYER_BYTES


if __name__ == "__main__":
    fs_compat.set_engine(sys.argv[1])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    check_training(flatten=True)
    check_training(flatten=False)
    check_inputs_stay_where_they_are()
    check_memory()
    dist.destroy_process_group()
