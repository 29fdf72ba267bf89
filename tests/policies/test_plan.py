import math
import re
import sys

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from codemods.cli import main
from fs_compat.plan.building import BuildError, build_on_meta
from fs_compat.plan.costs import Setup, make_plan
from fs_compat.policies import any_of, apply_policy, by_class, by_name, by_size
from tests.policies.models import Hybrid, Language
from tests.support.ranks import on_ranks

MODELS = "tests.policies.models"


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        status = main(["plan", *map(str, arguments)])
        return status, re.sub(r"(?<=\S)  +", " ", "".join(capsys.readouterr()))

    return run


@pytest.mark.parametrize("per_parameter", [False, True], ids=["fs_compat", "fully_shard"])
def test_the_bytes_of_a_rank_are_those_of_a_real_run(per_parameter):
    policy = by_class("ConvBlock", "AttentionBlock", "Head")

    def held(tensors):
        return sum((tensor.to_local() if per_parameter else tensor).nbytes for tensor in tensors)

    def job():
        model = apply_policy(Hybrid(), policy, shard=fully_shard if per_parameter else True)
        optimizer = torch.optim.AdamW(model.parameters())
        with torch.profiler.profile(record_shapes=True) as profile:
            model(torch.randn(2, 3, 4, 4)).sum().backward()
        optimizer.step()
        gathers, reductions = (  # Each event's first tensor is one rank's third.
            [3 * 4 * math.prod(event.input_shapes[0]) for event in profile.events() if event.name == name]
            for name in ("gloo:all_gather", "c10d::_reduce_scatter_base_")
        )
        return {
            "parameter_bytes": held(model.parameters()),
            "gradient_bytes": held(parameter.grad for parameter in model.parameters()),
            "optimizer_bytes": held(t for state in optimizer.state.values() for t in state.values() if t.dim()),
            "buffer_bytes": sum(buffer.nbytes for buffer in model.buffers()),
            "largest_gather_bytes": max(gathers),
            "gather_traffic": sum(gathers) * 2 // 3,
            "reduce_traffic": sum(reductions) * 2 // 3,
            "collectives": len(gathers) + len(reductions),
        }

    measured = on_ranks(job, 3)[0]  # Rank 0's shards are never short.
    planned = make_plan(Hybrid(), policy, Setup(ranks=3, per_parameter=per_parameter, optimizer_slots=2))
    assert {key: getattr(planned, key) for key in measured} == measured


@pytest.mark.parametrize(("ranks", "parameters"), [(8, "4.93 GB"), (512, "77.11 MB")])
def test_ten_billion_parameters(plan, ranks, parameters):
    status, text = plan(f"{MODELS}:flava", "--ranks", ranks)
    assert status == 0 and "9,869,819,904 parameters in 169 units" in text
    for tower, count in {"image": 64, "text": 64, "multimodal": 40}.items():
        assert f"  {tower}.* TransformerEncoderLayer {count} 58,748,928 235.00 MB" in text
    assert f"parameters {parameters}" in text and "Activations are not counted" in text
    assert "warning" not in text


def test_small_units_a_heavy_root_and_ties_are_flagged(plan):
    _, text = plan(f"{MODELS}:Language", "--ranks", 2, "--name", r".*\.mlp", "head")
    assert "layers.*.mlp is too small" in text
    assert "the root holds 87% of the parameters" in text
    assert "'head.weight' is tied to 'embed.weight'" in text


def test_frozen_parameters_and_mixed_precision():
    model = Language()
    model.layers.requires_grad_(False)
    setup = Setup(ranks=1, per_parameter=False, optimizer_slots=1, in_half_precision=True)
    planned = make_plan(model, by_class("AttentionBlock"), setup)
    assert planned.optimizer_bytes == planned.gradient_bytes == 4 * (31 * 6 + 31) == 2 * planned.largest_gather_bytes
    assert (planned.gather_traffic, planned.collectives) == (0, 0)


@pytest.mark.parametrize("target", [[], ["--fully-shard"]])
def test_the_printed_code_runs(plan, target):
    options = ["--class", "Stem", "--name", r"blocks\.\d", "--min-params", "0.2k", "--mixed-precision", "bfloat16"]
    _, text = plan(f"{MODELS}:Hybrid", "--ranks", 2, *options, "--no-reshard", *target)
    code = "\n".join(line.strip() for line in text.partition("The code")[2].splitlines())

    def job():
        exec(code, names := {"model": Hybrid()})
        return names["policy"].units(Hybrid())

    expected = any_of(by_class("Stem"), by_name(r"blocks\.\d"), by_size(200)).units(Hybrid())
    assert on_ranks(job, 1) == [expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere:build"], "nowhere cannot be imported"),
        ([f"{MODELS}:missing"], "no function or class 'missing'"),
        ([f"{MODELS}:Head"], "called with no arguments"),
        (["builtins:dict"], "returned a dict"),
        (["torch.nn:ReLU"], "has no parameters"),
        (["./nowhere"], "no such folder"),
        (["someone/model"], "pip install transformers"),
        ([f"{MODELS}:Hybrid", "--class", "Steam"], "Nearest: Stem"),
        ([f"{MODELS}:Hybrid", "--name", "("], "not a regular expression"),
    ],
)
def test_bad_input(plan, arguments, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, text = plan(*arguments, "--ranks", 2)
    assert status == 2 and message in text and text.count("\n") == 1


class Habits(nn.Module):
    """What real constructors do."""

    def __init__(self, width):
        super().__init__()
        rates = [x.item() for x in torch.linspace(0, 0.3, 4)]
        sizes = torch.tensor([2, 3]).cumsum(0).tolist()
        self.blocks = nn.Sequential(*(nn.Dropout(rate) for rate in rates), nn.Linear(*sizes))
        grid = torch.stack(torch.meshgrid(torch.arange(3), torch.arange(3), indexing="ij")).flatten(1)
        self.register_buffer("index", grid.unique())
        self.table = nn.Parameter(torch.zeros(int(grid.max()) + 1, width))
        nn.init.trunc_normal_(self.table, std=0.02)
        self.table.data[0].copy_(torch.from_numpy(numpy.arange(7.0))[3])
        self.table.data[self.index > 1] *= torch.ones(1)
        self.square = nn.Parameter(torch.Tensor(width, width))
        nn.init.xavier_normal_(self.square)
        self.gain = self.same_gain = nn.Parameter(torch.ones(5, device="cpu"))
        self.gain.data = torch.rand(5)
        self.stem = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
        self.head = nn.LazyLinear(2)
        self.head(self.stem(torch.zeros(1, 3, 8, 8)).flatten(1))
        self.register_buffer("cache", torch.zeros(width, width).cpu())
        self.register_buffer("mask", torch.ones(1, 3).repeat(width, width))
        self.register_buffer("average", torch.zeros_like(self.square, device="cpu"))
        self.late = nn.Linear(width, width, device="meta").to_empty(device="cpu")
        self.blocks.to("cpu", torch.float64)


def test_real_constructors_are_built_with_no_memory_for_weights():
    def described(model):
        tensors = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
        return tensors, repr(model), len(list(model.parameters()))

    assert described(build_on_meta(lambda: Habits(6))) == described(Habits(6))
    model = build_on_meta(lambda: Habits(10**6).cuda().to(torch.device("cuda:1")).to(0))
    assert all(tensor.is_meta for tensor in [*model.parameters(), model.cache])
    with pytest.raises(BuildError, match="must not read their values"):
        build_on_meta(lambda: nn.Linear(2, 2).bias.sum().item())
    assert not nn.Linear(2, 2).weight.is_meta


def test_a_factory_in_a_script_is_built_without_running_the_script(plan, tmp_path):
    script = "import torch\ndef build():\n    return torch.nn.Linear(10**6, 10**6)\nassert __name__ != '__main__'\n"
    (tmp_path / "train.py").write_text(script)
    assert "1,000,001,000,000 parameters" in plan(f"{tmp_path}/train.py:build", "--ranks", 4)[1]
