"""Each example trains alike on fairscale and after every rewrite."""

import shutil

import pytest
import torch

from tests.support.before_and_after import assert_same_results, assert_same_savings, numbers_in
from tests.support.equality import TOLERANCE

TARGETS = ["compat", "fsdp2", "fsdp1"]
FIRST = ["nested_wrap.py", "fastformer"]
FURTHER = ["fastformer_helpers", "fastformer_research", "tango_style", "flava_style.py", "blip_style"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", FIRST)
def test_same_losses_and_weights(examples, name, world_size, target):
    before, after = examples.run(name, "fairscale", world_size), examples.run(name, target, world_size)
    assert_same_results(after, before)
    assert_same_savings(after, before)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "precision", "dtype"), [("nested_wrap.py", "fp16", torch.float16), ("fastformer", "bf16", torch.bfloat16)]
)
def test_same_under_mixed_precision(examples, name, precision, dtype, target):
    before, after = (examples.run(name, side, 2, "--precision", precision) for side in ["fairscale", target])
    assert after.ranks[1].linear_calls.keys() == {dtype}
    assert_same_results(after, before, TOLERANCE[dtype])
    assert_same_savings(after, before)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FURTHER)
def test_further_projects_train_alike(examples, name, target):
    before, after = examples.run(name, "fairscale", 2), examples.run(name, target, 2)
    assert_same_results(after, before, TOLERANCE[torch.bfloat16 if name == "flava_style.py" else torch.float32])
    assert_same_savings(after, before)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FIRST)
def test_each_rank_holds_its_share(examples, name, target):
    run = examples.run(name, target, 3)
    total = sum(tensor.numel() for tensor in run.saved["weights.pt"].values())
    assert [rank.units for rank in run.ranks] == [3, 3, 3]
    held = [rank.held for rank in run.ranks]
    assert sum(held) == pytest.approx(total, abs=6)  # Each flat unit is padded to a multiple of 3.
    assert max(held) <= total * 6 / 16  # FSDP2 gives out whole rows: 16 of them as 6, 6 and 4.


@pytest.mark.parametrize("target", ["fsdp2", "fsdp1"])
def test_activations_are_recomputed(examples, target):
    """fs_compat does not recompute a lone GELU, which would free nothing."""
    steps, activations_per_forward = 4, 8
    assert examples.run("fastformer", target, 2).ranks[0].gelu_calls == 2 * steps * activations_per_forward


@pytest.mark.parametrize("target", ["fsdp2", "fsdp1"])
def test_only_what_was_offloaded_is_offloaded(examples, target):
    steps, offloaded_blocks = 4, 2
    assert examples.run("nested_wrap.py", target, 2).ranks[1].offloads >= steps * offloaded_blocks
    assert examples.run("fastformer", target, 2).ranks[1].offloads == 0


@pytest.mark.parametrize("name", FIRST)
def test_the_loss_falls(examples, name):
    losses = numbers_in(examples.run(name, "fairscale", 1, "--steps", 20).ranks[0].printed)
    assert losses[19] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("right", "wrong", "check"),
    [
        ("model.clip_grad_norm_(1.0)", "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)", assert_same_results),
        ("weight_decay=0.01", "weight_decay=0.0", assert_same_results),
        ("checkpoint_wrapper(nn.Linear(WIDTH, WIDTH), offload_to_cpu=True)", "nn.Linear(50, 50)", assert_same_savings),
        ("nn.LayerNorm(WIDTH),\n            nn.L", "wrap(nn.LayerNorm(WIDTH)),\n            nn.L", assert_same_savings),
        ('"reshard_after_forward": False', '"reshard_after_forward": True', assert_same_savings),
    ],
    ids=["clipped per rank", "no weight decay", "not recomputed", "other units", "freed early"],
)
def test_a_planted_mistake_is_caught(examples, tmp_path, right, wrong, check):
    project = shutil.copytree(examples.original("nested_wrap.py"), tmp_path / "project")
    script = project / "nested_wrap.py"
    script.write_text(script.read_text().replace(right, wrong))
    mistaken = examples.run_project(project, "nested_wrap.py", 2, with_fairscale=True)
    original = examples.run("nested_wrap.py", "fairscale", 2)
    with pytest.raises(AssertionError):
        check(mistaken, original)
