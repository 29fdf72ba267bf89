"""Each set of options gives fairscale's numbers, on fairscale's devices. test_costs.py has their memory and time."""

import functools

import pytest
import torch

from tests.gpu.costs import SETUPS
from tests.gpu.harness import Cases, assert_like_fairscale, every_engine
from tests.runtime.models import loss_of, sharder, stack
from tests.support.equality import TOLERANCE

OPTIONS = {name: setup.options for name, setup in SETUPS.items() if setup == type(setup)(setup.options)} | {
    "root reshards": {"disable_reshard_on_root": False},
    "state on the CPU": {"state_dict_device": torch.device("cpu")},
    "offload, state on the GPU": {"cpu_offload": True, "state_dict_device": torch.device("cuda")},
    "bf16, offload": {"mixed_precision": True, "compute_dtype": torch.bfloat16, "cpu_offload": True},
    "bf16, unflattened": {"mixed_precision": True, "compute_dtype": torch.bfloat16, "flatten_parameters": False},
}
cases = Cases()


def training(lib, options):
    model = stack(sharder(lib, **options))
    # On one rank fairscale's gradients may be float16, which foreach refuses.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    steps = []
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 1)
        loss = loss_of(model, step, options.get("compute_dtype", torch.float32))
        loss.backward()
        steps.append((loss, model.clip_grad_norm_(0.2).float()))
        optimizer.step()
    shards = [(p.detach().clone(), p.grad.float()) for p in model.parameters()]
    saved = model.state_dict()
    model.load_state_dict({name: tensor * 2 for name, tensor in saved.items()})
    return steps, shards, saved, model.local_state_dict()


for name, options in OPTIONS.items():
    cases(functools.partial(training, options=options), name)


@pytest.mark.parametrize("name", OPTIONS)
@every_engine
@pytest.mark.parametrize("world_size", [1, 2])
def test_same_as_fairscale(name, engine, world_size):
    options = OPTIONS[name]
    tolerance = TOLERANCE[options.get("compute_dtype", torch.float16)] if "mixed_precision" in options else 0.0
    ours, theirs = (cases.outcomes(name, library, world_size) for library in [engine, "fairscale"])
    assert_like_fairscale(ours, theirs, tolerance)
