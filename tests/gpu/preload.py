"""What the process that forks the ranks imports: the simulator before torch, and then all that is slow to import."""

import gc
import importlib
import warnings

from tests.gpu import simulator

SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "fairscale.nn",
    "fairscale.optim.grad_scaler",
    "fs_compat._engines.fsdp1",
    "fs_compat._engines.fsdp2",
    "fs_compat.nn.data_parallel.fully_sharded_data_parallel",
    "tests.gpu.harness",
]

if not simulator.build.torch_has_cuda():
    simulator.install()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
gc.freeze()  # Or every collection in a rank walks, and so copies, all of torch.
