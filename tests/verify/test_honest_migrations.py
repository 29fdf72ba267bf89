"""A right migration passes, whatever shards it."""

import pytest

from codemods.verify.result import Verdict
from tests.verify.projects import (
    FAIRSCALE,
    FSDP1,
    FSDP2,
    ORIGINAL_PARAMETERS,
    SINGLE,
    SMALL,
    TRAIN,
    assert_passes,
    both,
    edited,
)

NAMES = {
    f"{layer}.{kind}"
    for layer in ["stem", "block.0", "block.2", "attention.out_proj", "head"]
    for kind in ["weight", "bias"]
} | {"attention.in_proj_weight", "attention.in_proj_bias"}
UNFLATTENED = edited(FAIRSCALE, "flatten_parameters=True", "flatten_parameters=False")


def names(result, quantity):
    return {measure["name"] for measure in result.measures if measure["quantity"] == quantity}


@pytest.mark.parametrize(
    ("old", "new", "ranks", "dtype"),
    [
        (FAIRSCALE, FSDP2, 3, "float32"),
        (UNFLATTENED, ORIGINAL_PARAMETERS, 3, "float32"),
        (UNFLATTENED, FSDP2, 1, "float32"),
        (FAIRSCALE, FSDP1, 1, "float32"),
        (FAIRSCALE, FSDP2, 2, "float16"),
        (FAIRSCALE, FSDP2, 3, "bfloat16"),
    ],
    ids=["fsdp2", "unflattened", "fsdp2 alone", "fsdp1 alone", "float16", "bfloat16"],
)
def test_parameters_are_compared_under_their_own_names(prove, old, new, ranks, dtype):
    train = TRAIN
    if dtype != "float32":
        train = edited(TRAIN, "DTYPE = None", f"DTYPE = torch.{dtype}", "model(inputs)", "model(inputs.to(DTYPE))")
    result = prove(*both(train, old, new), ranks=ranks)
    assert_passes(result)
    assert (result.ranks, len(result.rows()), result.comparison["dtype"]) == (ranks, 3, dtype)
    assert names(result, "gradient after backward") == names(result, "weights") == NAMES
    assert names(result, "saved data") == {f"final.pt['model']['{name}']" for name in NAMES} | {"final.pt['step']"}
    assert result.not_compared == []


@pytest.mark.parametrize("flatten", [True, False])
def test_fs_compat_with_options_that_name_the_gpu(prove, flatten):
    options = f"flatten_parameters={flatten}, cpu_offload=True, compute_device=torch.device('cuda')"
    old = edited(FAIRSCALE, "flatten_parameters=True", options)
    result = prove(*both(old=old, new=edited(old, "fairscale", "fs_compat")))
    assert_passes(result)
    assert (names(result, "weights"), result.not_compared) == (NAMES, [])


def test_model_parallel_layers_and_their_random_streams(prove):
    old = """
from fairscale.nn.model_parallel import get_cuda_rng_tracker, initialize, layers, model_parallel_cuda_manual_seed

def checkpoint(module):
    initialize.initialize_model_parallel(2)
    model_parallel_cuda_manual_seed(1)
    with get_cuda_rng_tracker().fork():
        return layers.ColumnParallelLinear(4, 2)
"""
    train = edited(SINGLE, "BEFORE = None", "torch.distributed.init_process_group('nccl')")
    assert prove(*both(train, old, edited(old, "fairscale", "fs_compat"))).verdict is Verdict.IDENTICAL


def test_a_frozen_unit(prove):
    frozen = "self.stem = shard(nn.Linear(7, 12).requires_grad_(False), DTYPE)"
    result = prove(*both(edited(TRAIN, "self.stem = nn.Linear(7, 12)", frozen)))
    assert_passes(result)
    assert names(result, "weights") == NAMES


def test_the_same_arithmetic_is_identical(prove):
    result = prove(*both(edited(SMALL, "    clip(model, 0.5)\n", "")))
    assert result.verdict is Verdict.IDENTICAL


def test_tied_weights_accumulation_and_a_second_model(prove):
    train = edited(
        TRAIN,
        "        self.head =",
        "        self.twin = nn.Linear(7, 12)\n        self.twin.weight = self.stem.weight\n        self.head =",
        "self.stem(inputs))",
        "self.stem(inputs) + self.twin(-inputs.square()))",
        "optimizer = torch.optim.AdamW(model.parameters(),",
        "probe = nn.Linear(1, 1)\noptimizer = torch.optim.AdamW([*model.parameters(), *probe.parameters()],",
        "    loss.backward()\n",
        "    loss.backward()\n    probe(model(-inputs)).mean().backward()\n",
    )
    result = prove(*both(train, new=FSDP2))
    assert_passes(result)
    assert names(result, "weights") == NAMES | {"twin.weight", "twin.bias", "model 2: weight", "model 2: bias"}


def test_a_sharded_optimizer_is_compared_where_each_parameter_is_updated(prove):
    old = """
from fairscale.nn import ShardedDataParallel
from fairscale.optim import OSS

def prepare(model, kind, **options):
    optimizer = OSS(model.parameters(), kind, **options)
    return ShardedDataParallel(model, optimizer, reduce_buffer_size=0), optimizer
"""
    new = """
from torch.nn.parallel import DistributedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer as Zero

def prepare(model, kind, **options):
    return DistributedDataParallel(model, device_ids=[0]), Zero(model.parameters(), kind, **options)
"""
    train = edited(
        TRAIN,
        "from library import checkpoint, clip, full_state, shard",
        "from library import prepare\ncheckpoint = shard = clip = lambda x, *_: x\nfull_state = nn.Module.state_dict",
        "optimizer = torch.optim.AdamW(model.parameters(),",
        "model, optimizer = prepare(model, torch.optim.AdamW,",
    )
    result = prove(*both(train, old, new))
    assert_passes(result)
    assert (len(result.rows()), names(result, "gradient given to the optimizer")) == (3, NAMES)


def test_ranks_seeded_apart_are_compared_from_one_start(prove):
    result = prove(*both(edited(SMALL, "torch.manual_seed(0)", "torch.manual_seed(7 + rank)"), new=FSDP2), steps=1)
    assert_passes(result)
    assert "seeds each rank differently" in result.notes[0]


PER_RANK = 'torch.save({"model": local_state(model), "optimizer": optimizer.state_dict()}, f"rank{rank}.pt")\n'


def per_rank_files(new_lines):
    old = SMALL + "local_state = lambda model: model.local_state_dict()\n" + PER_RANK
    return both(old, new=FSDP2, new_train=SMALL + "local_state = lambda model: model.state_dict()\n" + new_lines)


def test_per_rank_files_may_change_their_format(prove):
    result = prove(*per_rank_files(PER_RANK))
    assert_passes(result)
    assert result.not_compared == [
        f"rank{rank}.pt[{key!r}]: {what} in another format, so only its size and norm over all ranks were compared."
        for rank in range(2)
        for key, what in [("model", "per-rank weights"), ("optimizer", "optimizer state")]
    ]


def test_per_rank_files_must_still_hold_everything(prove):
    result = prove(*per_rank_files("if rank == 0:\n    " + PER_RANK))
    assert result.verdict is Verdict.DIFFERENT
    assert [found["name"] for found in result.differences] == ["rank0.pt['model']", "rank0.pt['optimizer']"]
    assert "all ranks together save" in result.summary
