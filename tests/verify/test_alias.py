"""--alias runs an unchanged project whose library imports fairscale. test_real_libraries.py has real ones."""

import pytest

from tests.verify.projects import edited, write

LIBRARY = """
import copy, torch
from fairscale.nn import ShardedDataParallel, checkpoint_wrapper
from fairscale.optim import OSS

def fit(model):
    assert torch.cuda.is_available()
    torch.distributed.init_process_group("nccl")
    model[0] = checkpoint_wrapper(model[0])
    optimizer = OSS(model.parameters(), torch.optim.SGD, lr=0.1)
    wrapped = ShardedDataParallel(model.cuda(), optimizer, reduce_buffer_size=0)
    while True:
        optimizer.zero_grad()
        wrapped(torch.randn(8, 4).cuda()).square().mean().backward()
        optimizer.step()
"""
TRAIN = """
import sys
from torch import nn
sys.path.append(sys.argv[1])
import trainer
trainer.fit(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
"""
# On fairscale a copy of a checkpointed module runs the first one's weights.
COPYING = edited(LIBRARY, "    optimizer = ", "    model[1] = copy.deepcopy(model[0])\n    optimizer = ")


@pytest.fixture
def aliased(run, project, tmp_path):
    def call(library, train=TRAIN, ranks=1):
        write(tmp_path, {"installed/trainer.py": library, "project/train.py": train})
        status, output, _ = run(
            project, "--alias", "--steps", "2", "--ranks", ranks, "--", "train.py", tmp_path / "installed"
        )
        return status, output

    return call


def test_a_library_that_trains_alike(aliased):
    status, output = aliased(LIBRARY, ranks=2)
    assert status == 0, output
    assert output.startswith("train.py ") and "and the same under fs_compat.install()\n" in output
    assert "This rests on 2 steps on 2 ranks" in output and "still uses fairscale" not in output


@pytest.mark.parametrize("first", ["", "import fs_compat; fs_compat.install()"], ids=["unchanged", "calls install"])
def test_a_library_that_leans_on_a_fault_of_fairscale(aliased, first):
    status, output = aliased(COPYING, first + TRAIN)
    assert status == 1, output
    assert "A checkpointed Linear is copied" in output


def test_a_run_that_never_imports_fairscale_proves_nothing(aliased):
    status, output = aliased("import torch\ndef fit(model):\n    model(torch.ones(4))")
    assert status == 2
    assert "Nothing imports fairscale" in output
