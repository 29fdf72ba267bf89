"""What only a GPU can show: placement, real offload and NCCL."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.runtime.suite import every_engine

GPUS = torch.cuda.device_count()  # Unlike is_available(), this does not spoil later forks.


@pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
@every_engine
def test_on_gpus(engine):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={min(GPUS, 2)}", "-m", "tests.runtime.on_gpu", engine]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
