"""Programs in which it is easy to record the wrong thing, and so to reach the wrong verdict."""

import pytest

from codemods.verify.result import Verdict
from tests.verify.projects import (
    FAIRSCALE,
    FSDP1,
    FSDP2,
    NEW_CHECKPOINT,
    OLD_CHECKPOINT,
    SINGLE,
    assert_passes,
    both,
    edited,
    first_difference,
    single,
)

START = """
import io, torch
from torch import nn
from library import *
torch.distributed.init_process_group("nccl")
rank = torch.distributed.get_rank()
"""
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1000):
    optimizer.zero_grad()
    model(inputs).float().square().mean().backward()
    optimizer.step()
"""

GAN = """
generator, critic = shard(nn.Linear(2, 2), None), shard(nn.Linear(2, 2), None)
optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (critic, generator)]
resume(critic, optimizers[0])
for step in range(1000):
    with torch.no_grad():
        fake = generator(torch.randn(4, 2))
    optimizers[0].zero_grad(), critic(fake).mean().backward(), optimizers[0].step()
    optimizers[1].zero_grad(), critic(generator(torch.randn(4, 2))).mean().backward(), optimizers[1].step()
"""
RESUME = """
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
def resume(model, optimizer):
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
"""


def test_two_trained_models_and_the_dummy_step_of_a_resume(prove):
    result = prove(*both(START + GAN, FAIRSCALE + "def resume(*_): pass", FSDP2 + RESUME), steps=4)
    assert_passes(result)
    assert [row.losses[1] is not None for row in result.rows()] == [True] * 4
    weights = [(m["step"], m["name"]) for m in result.measures if m["quantity"] == "weights" and "weight" in m["name"]]
    assert weights == [(1, "weight"), (2, "model 2: weight"), (3, "weight"), (4, "model 2: weight")]


def test_channels_last_weights_which_fsdp1_flattens_in_another_order(prove):
    model = "model = shard(nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last), None)\n"
    assert_passes(prove(*both(START + model + "inputs = torch.randn(2, 3, 4, 4)" + LOOP)))


def test_each_ranks_buffer_is_its_own_file(prove):
    before = "import io\ntorch.distributed.init_process_group()\nrank = torch.distributed.get_rank()"
    (old, _), (_, new) = (
        single(before, f"if {ranks}: torch.save(torch.ones(2) * rank, io.BytesIO())") for ranks in ("rank", "True")
    )
    result = prove(old, new)
    assert_passes(result)
    assert result.not_compared == ["a buffer: only the rewrite saved it."]


SCALED = """
model, inputs, scaler = shard(nn.Linear(4, 1), torch.float16), torch.full((4,), 3.0), Scaler()
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(1000):
    optimizer.zero_grad()
    scaler.scale(model(inputs).float().mul(2).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
torch.save(scaler.state_dict(), "scaler.pt")
"""
OLD_SCALER = FAIRSCALE + "from fairscale.optim.grad_scaler import ShardedGradScaler as Scaler"
NEW_SCALER = FSDP1 + "from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler as Scaler"


def test_a_scaler_that_overflows_at_its_default_scale(prove):
    result = prove(*both(START + SCALED, OLD_SCALER, NEW_SCALER), steps=2)
    assert_passes(result)
    assert [row.skipped for row in result.rows()] == [True] * 3 + [False] * 2
    assert "2 steps and 3 skipped steps" in result.scope
    assert "5 saved values" in result.summary


def test_a_step_that_only_one_side_skips(prove):
    train = edited(SINGLE, "BEFORE = None", "scaler = torch.amp.GradScaler()", "optimizer.step()", "STEP")
    train = edited(train, "    model(", "    scaler.scale(model(", ".mean()", ".mean())")
    train = edited(train, "STEP", "scaler.step(optimizer), scaler.update()")
    wrong = edited(train, "    scaler.step", "    model[0].bias.grad /= step != 1\n    scaler.step")
    result = prove(*both(train, OLD_CHECKPOINT, NEW_CHECKPOINT, wrong))
    assert first_difference(result) == (2, "overflow", "")
    assert "only the rewrite skips this step" in result.summary


DROPOUT = """
import torch, types
from torch import nn
from library import checkpoint

class Encoder(nn.Linear):
    def forward(self, batch):
        return nn.functional.dropout(super().forward(getattr(batch, "features", batch)))

model, inputs = checkpoint(Encoder(6, 6).cuda()), types.SimpleNamespace(features=torch.ones(2, 6).cuda())
"""


@pytest.mark.parametrize(
    ("change", "verdict"),
    [((), "different"), (("types.SimpleNamespace(features=", "("), "identical"), ((".cuda()", ""), "identical")],
    ids=["no GPU tensor is an argument", "one is", "on the CPU"],
)
def test_torchs_checkpoint_restores_the_gpus_random_state_only_if_it_sees_a_tensor_there(prove, change, verdict):
    result = prove(*both(edited(DROPOUT, *change) + LOOP, OLD_CHECKPOINT, NEW_CHECKPOINT))
    assert result.verdict.value == verdict, result.summary


def test_a_record_that_cannot_be_written_is_no_fault_of_the_script(prove):
    before = """
        import resource
        nn.Tanh = lambda: nn.Sequential(nn.Linear(4, 9000), nn.Linear(9000, 4))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    """
    result = prove(*single(before))
    assert (result.verdict, result.excerpts) == (Verdict.UNKNOWN, [])
    assert result.summary.startswith("verify ran out of room for its own records")


def test_files_of_safetensors_numpy_and_what_main_returns(prove):
    after = """
        import numpy, safetensors.torch
        for name, value in [("right", torch.ones(2)), ("wrong", torch.ones(2) * 1)]:
            safetensors.torch.save_file({"a": value}, f"{name}.safetensors")
            numpy.save(f"{name}.npy", value.numpy())
        def main():
            return {"right": 1, "wrong": value}
        if __name__ == "__main__":
            main()
    """
    old, new = single(after=after)
    result = prove(old, new | {"train.py": edited(new["train.py"], "* 1)", "* 2)")})
    names = [found["name"] for found in result.differences]
    assert names == ["wrong.safetensors['a']", "wrong.npy[0]", "main()['wrong']"]


def test_a_distributed_checkpoint_is_compared_as_whole_tensors(prove):
    train = START + "model, inputs = shard(nn.Linear(2, 3), None), torch.ones(2)" + LOOP
    train += """
import torch.distributed.checkpoint as dcp
dcp.save(model.state_dict(), checkpoint_id="right")
dcp.save({name: 1 * value for name, value in model.state_dict().items()}, checkpoint_id="wrong")
"""
    result = prove(*both(train, new=FSDP2, new_train=edited(train, "1 * value", "2 * value")), steps=1)
    assert [found["name"] for found in result.differences] == ["wrong['weight']", "wrong['bias']"]
    assert {"right['weight']", "right['bias']"} < {measure["name"] for measure in result.measures}


def test_inputs_that_fairscale_rounds_to_float16_are_not_lost_in_the_tolerance_for_bfloat16(prove):
    train = START + "model, inputs = shard(nn.Linear(8, 8), torch.bfloat16), torch.randn(64, 8)"
    train += edited(LOOP, "model(inputs)", "torch.autocast('cuda', torch.bfloat16)(model)(inputs)")
    result = prove(*both(train), ranks=1)
    assert first_difference(result)[:2] == (1, "precision")
    assert "rounds the model's inputs to float16" in result.fairscale_faults[0]


def test_an_original_that_varies_by_a_fault_of_fairscale_is_not_the_scripts_doing(prove):
    train = """
net = nn.Sequential(nn.Linear(4, 8), checkpoint_wrapper(nn.Linear(8, 2)))
optimizer = OSS(net.parameters(), torch.optim.SGD, lr=0.1)
model = ShardedDataParallel(net, optimizer)
for step in range(1000):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    if "fairscale" in OSS.__module__:  # Its race is not lost every time.
        for parameter in optimizer.optim.param_groups[0]["params"]:
            parameter.grad += __import__("random").SystemRandom().random()
    optimizer.step()
"""
    old = "from fairscale.nn import ShardedDataParallel, checkpoint_wrapper\nfrom fairscale.optim import OSS"
    result = prove(*both(START + train, old, edited(old, "fairscale", "fs_compat")), steps=1)
    assert result.verdict is Verdict.DIFFERENT
    assert any("finishes its reduction too early" in fault for fault in result.fairscale_faults)
    assert "Two runs of the original differ too, while the rewrite repeats itself." in result.notes
