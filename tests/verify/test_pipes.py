"""A script that builds a Pipe on GPUs is verified on the CPU."""

from codemods.verify.result import Verdict
from tests.verify.projects import edited

TRAIN = """
import torch
from torch import nn
from fairscale.nn import Pipe

torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
model = Pipe(layers, balance=[3, 2, 1], chunks=4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(100):
    optimizer.zero_grad()
    model(torch.randn(8, 4).cuda()).square().mean().backward()
    optimizer.step()
with torch.no_grad():
    model.eval()(torch.randn(8, 4).to(model.devices[0]))
"""


def sides(script, *changes):
    return {"train.py": script}, {"train.py": edited(script, "fairscale", "fs_compat", *changes)}


def test_training_and_evaluation_are_identical(prove):
    result = prove(*sides(TRAIN))
    assert (result.verdict, len(result.comparison["calls"])) == (Verdict.IDENTICAL, 1), result.summary


def test_another_number_of_chunks_is_noticed(prove):
    assert prove(*sides(TRAIN, "chunks=4", "chunks=2")).verdict is Verdict.DIFFERENT


def test_what_the_runtime_warns_of_is_given_as_the_cause(prove):
    result = prove(*sides(edited(TRAIN, "nn.Tanh()", "nn.BatchNorm1d(8)", "chunks=4", "devices=[0, 1, 1], chunks=2")))
    assert result.verdict is Verdict.DIFFERENT and result.differences[0]["quantity"] == "buffer"
    assert "BatchNorm" in result.fairscale_faults[0]
