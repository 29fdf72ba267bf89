"""Check the helpers against fairscale on an old torch, which needs no fs-compat.

    python benchmarks/old_torch.py OLD_ENV/bin/python

That Python needs torch 1.12 or later, and fairscale. Each case trains on fairscale and on the helpers, at 2 ranks on
the CPU. Exits 1 unless all agree bit for bit.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

NAMES = [
    *("checkpoint_wrapper", "offload_to_cpu", "initialize_model_parallel", "vocab_parallel_cross_entropy"),
    *("ColumnParallelLinear", "RowParallelLinear", "ParallelEmbedding", "VocabParallelEmbedding"),
]
FAIRSCALE = ["nn", "nn.model_parallel", "nn.model_parallel.layers"]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
        self.unused = nn.Linear(8, 8)

    def forward(self, x, *, scale):
        return x + self.used(x) * scale, self.unused(x), None


def checkpointing(names, offload):
    wrap = names["checkpoint_wrapper"]
    net = nn.ModuleList([wrap(nn.Embedding(8, 8)), wrap(TwoHeads(), offload_to_cpu=offload)])
    wrap(net[1].used[3])
    return net, lambda tokens: net[1](net[0](tokens), scale=torch.rand(8))[0].pow(2).mean()


def model_parallel(names, embedding):
    net = nn.Sequential(
        names[embedding](8, 4),
        names["ColumnParallelLinear"](4, 12, stride=3),
        names["RowParallelLinear"](12, 4),
        names["ColumnParallelLinear"](4, 8, gather_output=False),
    )
    return net, lambda tokens: names["vocab_parallel_cross_entropy"](net(tokens), tokens.flip(0)).mean()


CASES = [
    (checkpointing, False),
    (checkpointing, True),
    (model_parallel, "ParallelEmbedding"),
    (model_parallel, "VocabParallelEmbedding"),
]


def trained(case, names, option):
    torch.manual_seed(0)
    net, loss_of = case(names, option)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(torch.arange(8)).backward()
        optimizer.step()
    return net.state_dict()


def compare(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    sys.path.insert(0, folder)
    ours, theirs = vars(importlib.import_module("_torch_helpers")), {}
    for module in FAIRSCALE:
        theirs.update(vars(importlib.import_module(f"fairscale.{module}")))
    for names in (ours, theirs):
        names["initialize_model_parallel"](2)
    for case, option in CASES:
        new, old = trained(case, ours, option), trained(case, theirs, option)
        assert list(new) == list(old) and all(torch.equal(new[key], old[key]) for key in old), (case, option)
    if rank == 0:
        versions = f"Python {sys.version.split()[0]}, torch {torch.__version__}"
        print(f"{versions}, fairscale {sys.modules['fairscale'].__version__}: {len(CASES)} cases agree bit for bit")


def main(python):
    from codemods.editing.helper_module import HelperModule

    with tempfile.TemporaryDirectory() as folder:
        module = HelperModule(Path(folder))
        module.wanted.update(NAMES)
        module.path.write_bytes(module.contents()[1])
        return subprocess.run([python, "-I", __file__, "--compare", folder]).returncode


if __name__ == "__main__":
    if sys.argv[1:2] == ["--compare"]:
        torch.multiprocessing.spawn(compare, args=(sys.argv[2],), nprocs=2)
    else:
        sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
