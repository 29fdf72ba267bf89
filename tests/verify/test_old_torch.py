"""Verify across a real upgrade. VERIFY_OLD_PYTHON names an environment with an old torch and fairscale, such as:

micromamba create -p old -c conda-forge python=3.9 "pytorch=1.12.*=cpu*" "numpy<2" pip
old/bin/pip install --no-build-isolation --no-deps fairscale==0.4.6
"""

import os
from pathlib import Path

import pytest

from codemods.verify.environment import Environment
from codemods.verify.request import Request
from codemods.verify.verification import verify
from tests.verify.projects import FSDP2, TRAIN, assert_passes, both, edited, migrate_by_hand, single

EXAMPLES = Path(__file__).parents[2] / "legacy_examples"


@pytest.fixture(scope="module")
def old_environment():
    with Environment(os.environ["VERIFY_OLD_PYTHON"]) as old:
        yield old


@pytest.fixture
def across(environment, old_environment, project):
    def call(old, new):
        migrate_by_hand(project, old, new)
        request = Request(project, ["train.py"], against="HEAD", steps=3)
        return verify(request, environment, original_environment=old_environment)

    return call


@pytest.mark.parametrize("script", ["nested_wrap.py", "oss_trainer.py"])
def test_an_example_verifies(environment, old_environment, script):
    result = verify(Request(EXAMPLES, [script]), environment, original_environment=old_environment)
    assert_passes(result)
    assert (result.cause, len(result.rows())) == (None, 5)


def test_a_cuda_script_with_a_dropped_clip(across):
    result = across(*both(new=edited(FSDP2, "torch.nn.utils.clip_grad_norm_(model.parameters(), limit)", "pass")))
    assert (result.verdict.value, result.cause) == ("different", "migration")


def test_mixed_precision_and_dropout(across):
    train = edited(TRAIN, "DTYPE = None", "DTYPE = torch.float16", "nn.GELU()", "nn.GELU(), nn.Dropout()")
    assert_passes(across(*both(train, new=FSDP2)))


def test_model_parallel_layers_in_inference_mode(across):
    train = """
import torch
from fairscale.nn.model_parallel import initialize_model_parallel, layers
torch.distributed.init_process_group("nccl")
initialize_model_parallel(2)
model = torch.nn.Sequential(layers.ColumnParallelLinear(4, 4), layers.RowParallelLinear(4, 4)).cuda().half()
with torch.inference_mode():
    model(torch.ones(4).cuda().half())
"""
    result = across({"train.py": train}, {"train.py": edited(train, "fairscale", "fs_compat")})
    assert_passes(result)
    assert len(result.comparison["calls"]) == 1


def test_a_start_that_the_releases_draw_differently(across):
    result = across(*single("torch.randn(int(torch.__version__.split('.')[1]))"))
    assert_passes(result)
    assert result.cause == "random numbers"
