"""--device cuda, on the simulated GPU where there is no real one."""

import json
import os
from pathlib import Path

import pytest

from codemods.verify.environment import Environment
from codemods.verify.request import Request, VerifyError
from codemods.verify.verification import verify
from tests.gpu.harness import require_gpus
from tests.gpu.simulator import build
from tests.verify.projects import SMALL, both, edited, migrate_by_hand, single

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    require_gpus(2)
    with pytest.MonkeyPatch.context() as patch, Environment(device="cuda") as environment:
        if not build.torch_has_cuda():
            build.library()
            folder = tmp_path_factory.mktemp("simulator")
            (folder / "sitecustomize.py").write_text("from tests.gpu import simulator\nsimulator.install()")
            patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT)]))
        assert environment.installed["gpus"] >= 2  # This starts it.
        patch.undo()
        yield environment


@pytest.fixture
def started(gpus):
    return [gpus]


@pytest.fixture
def on_gpus(run, project):
    def call(versions, *options):
        migrate_by_hand(project, *versions)
        return run(project, "--against", "HEAD", "--device", "cuda", "--steps", "2", *options, "--", "train.py")[:2]

    return call


def test_a_right_migration_with_its_costs_side_by_side(on_gpus, tmp_path):
    train = edited(SMALL, "    optimizer.zero_grad()", "    assert loss.is_cuda\n    optimizer.zero_grad()")
    status, output = on_gpus(both(train), "--report", tmp_path / "report.html")
    assert status == 0, output
    rows = {line[:15].strip(): line[15:].split() for line in output.splitlines()}
    assert rows["peak GPU memory"][1::2] == ["MiB", "KiB"]  # fairscale's buckets.
    assert rows["time for a step"][1::2] == ["ms", "ms"]
    assert "A CPU run cannot show" not in output
    assert "peak GPU memory" in (tmp_path / "report.html").read_text()


def on_one_gpu(*mistake):
    moves = ["optimizer = ", "model.cuda()\noptimizer = ", "torch.randn(8, 4)", "torch.randn(8, 4).cuda()"]
    old, new = single()
    old["train.py"] = edited(old["train.py"], *moves)
    return old, new | {"train.py": edited(old["train.py"], *mistake)}


def test_a_wrong_rate_and_the_memory_that_only_the_rewrite_takes(on_gpus):
    versions = on_one_gpu("lr=0.1)", "lr=0.2)\nkept = torch.zeros(1 << 20, device='cuda')")
    status, output = on_gpus(versions, "--output-format", "json")
    result = json.loads(output)
    assert (status, result["differences"][0]["quantity"]) == (1, "weights")
    old, new = (result["costs"][side]["peak_memory_bytes"] for side in ("original", "rewritten"))
    assert new - old == pytest.approx(4 << 20, rel=0.01)


def test_a_tensor_left_on_the_cpu_which_the_stand_ins_cannot_show(on_gpus):
    status, output = on_gpus(on_one_gpu("(8, 4).cuda()", "(8, 4)"))
    assert status == 2
    assert "The rewrite failed on rank 0" in output and "device" in output.partition("RuntimeError")[2]


def test_it_is_an_error_where_there_is_no_gpu(project, environment, monkeypatch):
    migrate_by_hand(project, *single())
    assert environment.installed["gpus"] == 0  # They are hidden from this one.
    monkeypatch.setattr(environment, "device", "cuda")
    with pytest.raises(VerifyError, match="needs a GPU"):
        verify(Request(project, ["train.py"], against="HEAD"), environment)
