"""One small training script, and its sharding written by hand for each library."""

import subprocess
import textwrap

TRAIN = """
import os
import torch
import torch.distributed as dist
from torch import nn
from library import checkpoint, clip, full_state, shard

dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
torch.manual_seed(0)
DTYPE = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(7, 12)
        self.block = shard(checkpoint(nn.Sequential(nn.Linear(12, 13), nn.GELU(), nn.Linear(13, 12))), DTYPE)
        self.attention = nn.MultiheadAttention(12, 2, batch_first=True)
        self.head = nn.Linear(12, 1)

    def forward(self, inputs):
        hidden = self.block(self.stem(inputs))
        return self.head(hidden + self.attention(hidden, hidden, hidden)[0])


model = shard(Net().cuda(), DTYPE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
data = torch.Generator().manual_seed(rank)
for step in range(1000):
    inputs = torch.randn(8, 5, 7, generator=data).cuda()
    loss = (model(inputs).float() - 3 * inputs[..., :1] - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    clip(model, 0.5)
    optimizer.step()
state = full_state(model)
if rank == 0:
    torch.save({"model": state, "step": step}, "final.pt")
"""

FAIRSCALE = """
import torch
from fairscale.nn import FullyShardedDataParallel, checkpoint_wrapper as checkpoint

def shard(module, dtype):
    return FullyShardedDataParallel(module, flatten_parameters=True, mixed_precision=bool(dtype), compute_dtype=dtype)

def clip(model, limit):
    model.clip_grad_norm_(limit)

def full_state(model):
    return model.state_dict()
"""

FSDP1 = """
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper as checkpoint
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

def shard(module, dtype):
    precision = MixedPrecision(dtype, dtype, dtype)
    device = torch.cuda.current_device()
    return FullyShardedDataParallel(module, use_orig_params=False, mixed_precision=precision, device_id=device)

def clip(model, limit):
    model.clip_grad_norm_(limit)

def full_state(model):
    return model.state_dict()
"""

FSDP2 = """
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper as checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

def shard(module, dtype):
    return fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype, dtype))

def clip(model, limit):
    torch.nn.utils.clip_grad_norm_(model.parameters(), limit)

def full_state(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
"""

ORIGINAL_PARAMETERS = FSDP1.replace("use_orig_params=False", "use_orig_params=True")

# No process group: `BEFORE` and `AFTER` are places for a test's own lines.
SINGLE = """
import os, sys, time
import torch
from torch import nn
from library import checkpoint
BEFORE = None
model = nn.Sequential(nn.Linear(4, 4), checkpoint(nn.Sequential(nn.Tanh(), nn.Linear(4, 1))))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1000):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
AFTER = None
"""
OLD_CHECKPOINT = "from fairscale.nn import checkpoint_wrapper as checkpoint\n"
NEW_CHECKPOINT = (
    "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper as checkpoint\n"
)


def edited(source, *replacements):
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


# With few shapes, for each of which FSDP2 is slow once.
SMALL = edited(
    TRAIN,
    *("nn.Linear(12, 13), nn.GELU(), nn.Linear(13, 12)", "nn.Linear(7, 7), nn.GELU()"),
    *("        self.attention = nn.MultiheadAttention(12, 2, batch_first=True)\n", ""),
    *(" + self.attention(hidden, hidden, hidden)[0]", ""),
    *("(7, 12)", "(7, 7)", "(12, 1)", "(7, 7)"),
)


def single(before="", after=""):
    """Both versions of a project that only checkpoints."""
    train = edited(SINGLE, "BEFORE = None", textwrap.dedent(before), "AFTER = None", textwrap.dedent(after))
    return both(train, OLD_CHECKPOINT, NEW_CHECKPOINT)


def both(train=TRAIN, old=FAIRSCALE, new=FSDP1, new_train=None):
    """FSDP2 costs twice as much, since DTensors are slow to start. So a test asks for it only where it matters."""
    return {"train.py": train, "library.py": old}, {"train.py": new_train or train, "library.py": new}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            (folder / name).unlink()
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def migrate_by_hand(folder, original, rewritten):
    write(folder, original)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "--", *original], ["commit", "-qm", "Train on fairscale"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    write(folder, rewritten)


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def assert_passes(result):
    assert result.verdict.passes, "\n".join([result.summary, *(line for e in result.excerpts for line in e.lines)])


def first_difference(result):
    assert result.verdict.value == "different", (result.summary, result.excerpts)
    found = result.differences[0]
    return found["step"], found["quantity"], found["name"]
