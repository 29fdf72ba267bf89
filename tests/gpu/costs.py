"""What training costs on a GPU, for each set of options: peak memory, and modelled time."""

import dataclasses
import functools
import itertools

import torch
from torch import nn

from tests.gpu import simulator
from tests.gpu.harness import checked, peak_of, run_each
from tests.gpu.plain_torch import PlainTorch, whole_state
from tests.gpu.ranks import SIMULATED

BLOCKS = 8
WIDTH = 64 if SIMULATED else 1024  # A real allocator rounds each tensor up.
BLOCK_BYTES = 4 * WIDTH * WIDTH
PEAKS = ["first forward", "step", "saving"]
SCALARS = 0.02  # Blocks of memory that are allowed for a few scalars.


@dataclasses.dataclass
class Setup:
    """Equal blocks, each a unit, under a root with one block of its own."""

    options: dict
    root_options: dict = dataclasses.field(default_factory=dict)
    one_unit: bool = False
    checkpointed: bool = False
    keeps_gradients: bool = False  # zero_grad(set_to_none=False)

    def build(self, lib, block):
        blocks = [block() for _ in range(BLOCKS)]
        if self.checkpointed:
            blocks = [lib.checkpoint_wrapper(each) for each in blocks]
        if not self.one_unit:
            blocks = [lib.FSDP(each, bucket_cap_mb=0, **self.options) for each in blocks]
        model = lib.FSDP(nn.Sequential(block(), *blocks), bucket_cap_mb=0, **self.options | self.root_options)
        return model if self.options.get("move_params_to_cpu") else model.cuda()

    def engine_under(self, engine):
        """Units that are not flattened always run on fully_shard."""
        return engine if (self.options | self.root_options).get("flatten_parameters", True) else "fsdp2"


def _setups():
    half, offload, unflattened = {"mixed_precision": True}, {"move_params_to_cpu": True}, {"flatten_parameters": False}
    choices = [
        {"": {}, "unflattened": unflattened},
        {"": {}, "no reshard": {"reshard_after_forward": False}},
        {"": {}, "offload": offload},
        {
            "": {},
            "fp16": half,
            "fp16, fp32 reduce": half | {"fp32_reduce_scatter": True},
        },
    ]
    for combination in itertools.product(*(choice.items() for choice in choices)):
        name = ", ".join(word for word, _ in combination if word) or "defaults"
        yield name, Setup({key: value for _, options in combination for key, value in options.items()})
    yield "bf16", Setup(half | {"compute_dtype": torch.bfloat16})
    yield "one unit", Setup({}, one_unit=True)
    yield "one unit, fp16", Setup(half, one_unit=True)
    yield "one unit, offload, fp16", Setup(offload | half, one_unit=True)
    yield "unflattened root", Setup({}, root_options=unflattened)
    yield "checkpointed", Setup({}, checkpointed=True)
    yield "gradients kept", Setup({}, keeps_gradients=True)
    yield "gradients kept, offload", Setup(offload, keeps_gradients=True)
    yield "gradients kept, offload, unflattened", Setup(offload | unflattened, keeps_gradients=True)


SETUPS = dict(_setups())


def measure(lib, setup):
    """The peaks, in float32 blocks, and the modelled time of the second step."""
    torch.ones(2, 2, device="cuda", requires_grad=True).matrix_power(2).sum().backward()  # cuBLAS's workspaces.
    in_use = torch.cuda.memory_allocated()
    model = setup.build(lib, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()))
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.1, foreach=False
    )  # On one rank fairscale's gradients may be float16.
    inputs = torch.ones(1, WIDTH, device="cuda", dtype=setup.options.get("compute_dtype"))
    losses, costs = [], {}

    def step():
        model(inputs).float().mean().backward()
        optimizer.step()

    first_forward = peak_of(lambda: losses.append(model(inputs).float().mean()))
    losses.pop().backward()
    optimizer.zero_grad(set_to_none=not setup.keeps_gradients)
    start = simulator.modelled_time() if SIMULATED else None
    later_step = peak_of(step)
    if SIMULATED:
        costs["time"] = simulator.modelled_time() - start
    optimizer.zero_grad()
    saving = peak_of(lambda: whole_state(model))
    for name, peak in zip(PEAKS, [first_forward, later_step, saving], strict=True):
        costs[name] = (peak - in_use) / BLOCK_BYTES
    return costs


def _measure_plain_torch(lib, setup, engine):
    return measure(PlainTorch(engine), setup)


@functools.cache
def _outcomes(library, world_size, by_hand):
    jobs = {}
    for name, setup in SETUPS.items():
        if not by_hand:
            jobs[name] = functools.partial(measure, setup=setup)
        elif setup.engine_under(library) == library:
            jobs[name] = functools.partial(_measure_plain_torch, setup=setup, engine=library)
    return dict(zip(jobs, run_each(list(jobs.values()), library, world_size), strict=True))


def _worst(outcomes):
    return {cost: max(outcome.value[cost] for outcome in outcomes) for cost in checked(outcomes)[0].value}


def costs_of(name, library, world_size):
    """The most that any rank needs, on "fairscale" or on an engine of fs_compat."""
    outcomes = _outcomes(library, world_size, by_hand=False)[name]
    assert library == "fairscale" or not any(outcome.races for outcome in outcomes), outcomes
    return _worst(outcomes)


def costs_by_hand(name, engine, world_size):
    """The same on the FSDP of torch that this engine would use, without fs_compat."""
    return _worst(_outcomes(SETUPS[name].engine_under(engine), world_size, by_hand=True)[name])


def target(cost, on_fairscale):
    """The most that fs_compat may need, unless torch itself needs more."""
    if cost == "time":
        return 1.05 * on_fairscale
    return on_fairscale + SCALARS
