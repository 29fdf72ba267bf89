"""A full state dict saved by any side loads strictly on any other, and training goes on alike."""

import pytest
import torch

from tests.support.before_and_after import assert_same_results
from tests.support.equality import assert_same
from tests.support.runs import run_script

SIDES = ["fairscale", "compat", "fsdp2", "fsdp1"]
NAMES = ["nested_wrap.py", "fastformer"]

# Builds an example's model with every wrapper taken out, loads each file named, and saves it again.
UNWRAPPED = """
import sys, types, torch

names = types.ModuleType("names")
names.checkpoint_wrapper = names.wrap = lambda module, **options: module
names.FullyShardedDataParallel = names.enable_wrap = None
sys.modules.update(dict.fromkeys(["fairscale", "fairscale.nn", "fairscale.nn.misc", "fairscale.nn.wrap"], names))
sys.path.append(sys.argv[1])
if sys.argv[2] == "fastformer":
    from fastformer.config import Config
    from fastformer.model import FastFormer
    model = FastFormer(Config())
else:
    from nested_wrap import build_plain
    model = build_plain()
model.load_state_dict(torch.load(sys.argv[3]), strict=True)
torch.save(model.state_dict(), "weights.pt")
"""


def form_of(state_dict):
    return [(key, type(value), value.dtype, value.shape, value.device) for key, value in state_dict.items()]


@pytest.fixture(scope="module")
def through_unwrapped(examples):
    def load_and_save(name, state_dict):
        folder = examples.new_folder("unwrapped")
        (folder / "unwrapped.py").write_text(UNWRAPPED)
        torch.save(state_dict, folder / "given")
        run = run_script(folder, ["unwrapped.py", examples.original(name), name, "given"], folder, world_size=1)
        return run.saved["weights.pt"], folder / "weights.pt"

    return load_and_save


@pytest.fixture(scope="module", params=NAMES)
def relay(request, examples, through_unwrapped):
    """An example, the weights that fairscale trained at 3 ranks, and an unwrapped model's file of them."""
    trained = examples.run(request.param, "fairscale", 3).saved["weights.pt"]
    return request.param, trained, through_unwrapped(request.param, trained)[1]


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", NAMES)
def test_an_unwrapped_model_loads_what_each_side_saves(examples, through_unwrapped, name, side):
    saved = examples.run(name, side, 3).saved["weights.pt"]
    again, _ = through_unwrapped(name, saved)
    assert form_of(saved) == form_of(again)
    assert_same(saved, again)


def test_every_side_loads_every_other_sides_file_exactly(examples, relay, tmp_path):
    name, trained, file = relay
    # Each of the twelve ordered pairs of sides is adjacent once in this walk. Two examples share it.
    walk = [SIDES[index] for index in [0, 1, 2, 3, 0, 2, 0, 3, 1, 3, 2, 1, 0]]
    for turn, side in enumerate(walk[:7] if name == NAMES[0] else walk[6:]):
        saved = examples.run(name, side, 1 + (turn + 1) % 3, "--load", file, "--steps", 0).saved["weights.pt"]
        assert_same(saved, trained, where=f"the file that {side} saved")
        file = tmp_path / f"{turn}.pt"
        torch.save(saved, file)


@pytest.mark.parametrize("target", SIDES[1:])
def test_training_goes_on_alike_after_a_load(examples, relay, target):
    name, _, file = relay
    before, after = (examples.run(name, side, 2, "--load", file) for side in ["fairscale", target])
    assert after.ranks[0].printed != examples.run(name, target, 2).ranks[0].printed
    assert_same_results(after, before)
