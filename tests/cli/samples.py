IMPORT = "from fairscale.nn import checkpoint_wrapper\n"
MOVED = b"from fs_compat.nn import checkpoint_wrapper\n"
REQUIREMENT = "fs-compat @ git+https://example.com/fs-compat.git"

# One feature in two files: if only one of them moved, `wrap` would silently stop sharding.
HALVES = {
    "layers.py": """\
from torch import nn
from fairscale.nn import wrap


def build():
    return nn.Sequential(wrap(nn.Linear(4, 4)), nn.Linear(4, 1))
""",
    "train.py": """\
import torch
from fairscale.nn import FullyShardedDataParallel as FSDP, enable_wrap

from layers import build

with enable_wrap(wrapper_cls=FSDP):
    model = FSDP(build())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(4)).sum().backward()
optimizer.step()
""",
}
