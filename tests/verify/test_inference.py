"""Module calls outside training are compared by their outputs."""

import json

import pytest

from codemods.verify.result import Verdict
from tests.verify.projects import (
    NEW_CHECKPOINT,
    OLD_CHECKPOINT,
    SINGLE,
    assert_passes,
    both,
    edited,
    first_difference,
    migrate_by_hand,
    single,
)

GENERATE = """
import torch
from torch import nn
from library import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), checkpoint(nn.Linear(4, 9))

    def forward(self, tokens):
        return {"logits": self.head(self.embed(tokens).mean(0))}

model, tokens = Net(), torch.tensor([0])
with torch.no_grad():
    for position in range(1000):
        tokens = torch.cat([tokens, model(tokens)["logits"].softmax(-1).multinomial(1)])
torch.save(tokens, "tokens.pt")
"""


def generating(*mistake, script=GENERATE):
    return both(script, OLD_CHECKPOINT, NEW_CHECKPOINT, edited(script, *mistake))


def test_a_script_with_no_optimizer_ends_after_its_calls_and_goes_on_to_save(run, project):
    migrate_by_hand(project, *generating())
    status, output, _ = run(project, "--against", "HEAD", "--calls", "3", "--", "train.py")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0
    assert lines[1].startswith("Identical. This rests on 3 calls on 1 rank. Later events")
    assert lines[4:7] == [f"{number} 0 Net, train.py:17" for number in (1, 2, 3)]
    assert lines[-1] == "Identical. Outputs and 1 saved value are the same bit for bit, over 3 calls on 1 rank."


def test_a_wrong_output_names_its_call(run, project, tmp_path):
    migrate_by_hand(project, *generating("self.embed(tokens)", "self.embed(tokens[-3:])"))
    options = ["--against", "HEAD", "--output-format", "json", "--report", tmp_path / "report.html"]
    status, output, _ = run(project, *options, "--", "train.py")
    result = json.loads(output)
    assert (status, result["differences"][0]["name"]) == (1, "call 4 (Net, train.py:17)['logits']")
    assert [call["error"] > 0 for call in result["calls"][:4]] == [False, False, False, True]
    assert "call 4 (Net, train.py:17)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "habit",
    [("model(tokens)", "model.forward(tokens)"), ("torch.no_grad()", "torch.enable_grad()")],
    ids=["forward", "gradients left on"],
)
def test_other_ways_to_call_a_model(prove, habit):
    result = prove(*generating("mean(0)", "sum(0)", script=edited(GENERATE, *habit)), calls=3)
    assert first_difference(result) == (0, "output", "call 2 (Net, train.py:17)['logits']")


def test_another_precision_is_a_difference_even_within_the_tolerance(prove):
    script = edited(GENERATE, "Net(),", "Net().bfloat16(),", ".mean(0))}", ".mean(0)).float()}")
    assert "computes in float16 in place of bfloat16" in prove(*generating("bfloat16", "half", script=script)).summary


def test_calls_with_no_match_never_pass(prove):
    script = edited(GENERATE, "1000", "3", 'torch.save(tokens, "tokens.pt")', "")
    result = prove(*generating("range(3)", "range(2)", script=script))
    assert result.verdict is Verdict.UNKNOWN
    assert "calls a module 2 times in place of 3" in result.summary


@pytest.mark.parametrize(("output", "words"), [("torch.nan * self.embed(tokens)", "is all NaN"), ("None", "is None")])
def test_outputs_that_would_agree_whatever_the_model_did(prove, output, words):
    script = edited(GENERATE, "self.head(self.embed(tokens).mean(0))", output).partition("with ")[0] + "model(tokens)"
    result = prove(*generating(script=script))
    assert result.verdict is Verdict.UNKNOWN
    assert result.summary == f"The output of call 1 (Net, train.py:15) {words} on both sides."


def test_the_forward_inside_a_checkpoint_function_is_training(prove):
    train = edited(SINGLE, "checkpoint(nn.Seq", "(nn.Seq", "model(torch", "checkpoint(model[1], model[0](torch")
    train = edited(train, "(8, 4))", "(8, 4)))", "BEFORE = None", "torch.distributed.init_process_group()\nprepare()")
    old = """
from fairscale.nn.model_parallel import initialize_model_parallel, model_parallel_cuda_manual_seed
from fairscale.nn.model_parallel.random import checkpoint
prepare = lambda: (initialize_model_parallel(1), model_parallel_cuda_manual_seed(0))
"""
    train = edited(train, "import checkpoint", "import checkpoint, prepare")
    result = prove(*both(train, old, edited(old, "fairscale", "fs_compat")), ranks=1)
    assert (result.verdict, result.comparison["calls"]) == (Verdict.IDENTICAL, [])


def test_an_evaluation_before_training_is_not_taken_for_inference(prove):
    before = """
        teacher = nn.Linear(1, 1).requires_grad_(False)
        with torch.no_grad():
            for done in range(6):
                teacher(torch.ones(1))
        assert done == 5
    """
    result = prove(*single(before), calls=2)
    assert_passes(result)
    assert "3 steps and 2 calls" in result.scope
    assert result.not_compared == ["The outputs of module calls after the first 2 in a row (--calls)."]


CACHED = """
import torch
from torch import nn
from library import shard

class Net(nn.Linear):
    def forward(self, inputs, cache):
        cache["sum"] = cache.get("sum", 0) + inputs
        return super().forward(cache["sum"])

torch.distributed.init_process_group("nccl")
model = shard(Net(3, 3), None)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(3), {}).sum().backward()
optimizer.step()
cache = {}
with torch.no_grad():
    for _ in range(3):
        model(torch.ones(3), cache)
"""


def test_a_cache_that_is_copied_shows_in_generation_after_training(prove):
    result = prove(*both(CACHED, new_train=CACHED.replace("(3), cache)", "(3), dict(cache))")), ranks=1)
    assert first_difference(result) == (1, "output", "call 2 (Net, train.py:19)")
    assert result.summary.startswith("First after step 1")
