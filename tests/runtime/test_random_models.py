"""Random module trees, wrap placements and options train as on fairscale."""

import contextlib
import functools
import random

import torch
from torch import nn

from tests.runtime.models import Apply, loss_of, sgd, weights
from tests.runtime.suite import Suite, every_engine
from tests.support.equality import TOLERANCE, assert_same

case = Suite()


def leaf(draw):
    hidden = draw.randint(1, 9)
    norm = draw.choice([nn.LayerNorm, nn.BatchNorm1d, nn.Identity])(hidden + 3)
    return nn.Sequential(
        nn.Linear(6, hidden + 3, bias=isinstance(norm, nn.Identity)), norm, nn.Tanh(), nn.Linear(hidden + 3, 6)
    )


def tree(draw, lib, depth):
    if depth == 0 or draw.random() < 0.2:
        return leaf(draw)
    children = [subtree(draw, lib, depth - 1) for _ in range(2)]
    forward = draw.choice(
        [lambda m, x: m.b(m.a(x)), lambda m, x: x + m.a(m.b(x)), lambda m, x: m.a(x) * m.b(x).sigmoid() + m.shift]
    )
    module = Apply(lambda m, x: forward(m, x) * m.shift, a=children[0], b=children[1])
    module.shift = nn.Parameter(torch.rand(6))
    return module


def subtree(draw, lib, depth):
    module = tree(draw, lib, depth)
    if draw.random() < 0.4:
        return module
    if isinstance(module, nn.Sequential):
        if draw.random() < 0.15:
            module.requires_grad_(False)
        elif draw.random() < 0.3 and not isinstance(module[1], nn.BatchNorm1d):
            module = lib.checkpoint_wrapper(module)
    overrides = {name: draw.random() < 0.5 for name in ("flatten_parameters", "reshard_after_forward")}
    return lib.wrap(module, **{name: value for name, value in overrides.items() if draw.random() < 0.4})


def random_run(seed, lib):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    names = ["flatten_parameters", "reshard_after_forward", "disable_reshard_on_root"]
    options = {name: draw.random() < 0.6 for name in names}
    if is_half(seed):
        options.update(mixed_precision=True, fp32_reduce_scatter=True)
    with lib.enable_wrap(wrapper_cls=lib.FSDP, **options):
        model = lib.wrap(nn.Sequential(nn.Linear(6, 6), tree(draw, lib, 2)))
    optimizer, accumulation, norms = sgd(model), draw.choice([None, contextlib.nullcontext, model.no_sync]), []
    for step in range(2):
        optimizer.zero_grad()
        if accumulation and not is_half(seed):
            with accumulation():
                loss_of(model, step + 9).backward()
        loss_of(model, step).backward()
        norms.append(model.clip_grad_norm_(0.2))
        optimizer.step()
    return norms, weights(model), dict(model.local_state_dict()), model.local_metadata_dict()


def is_half(seed):
    return seed % 4 == 3


for seed in range(24):
    case(functools.partial(random_run, seed), name=f"seed{seed}", ranks=[1 + seed % 3], half=is_half(seed))


@every_engine
@case.parametrize([1, 2, 3])
def test_random_model(name, world_size, engine):
    tolerance = TOLERANCE[torch.float16 if case.cases[name].marks["half"] else torch.float32]
    assert_same(case.values(name, engine, world_size), case.values(name, "fairscale", world_size), tolerance)
