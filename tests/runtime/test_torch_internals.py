"""torch's private names and version checks stay in fs_compat/_torch, and a torch that we cannot use says so."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp._flat_param import FlatParameter, FlatParamHandle

import fs_compat
from fs_compat._torch import support
from tests.runtime.suite import run

PACKAGE = Path(fs_compat.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def attributes_of(cls):
    """Those that the class or its instances have, as far as its source shows."""
    source = ast.parse(Path(importlib.import_module(cls.__module__).__file__).read_text(encoding="utf-8"))
    stored = {
        node.attr for node in ast.walk(source) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    return {*dir(cls), *stored}


def torchs_private_attributes():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    classes = [torch.Tensor, nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, ZeroRedundancyOptimizer]
    found = set().union(*map(attributes_of, [*classes, nn.parallel.DistributedDataParallel]))
    found.remove("_lazy_init")  # fairscale's FSDP has one too, and old code calls it.
    return set(filter(is_private, found)) | {"_handle", "_flat_param", "_local_tensor", "_get_fsdp_state"}


def offences(source, attributes):
    tree, from_torch = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch":
                    from_torch.add(alias.asname or alias.name.partition(".")[0])
                    if any(map(is_private, parts)) or "__version__" in parts:
                        yield ".".join(parts)
    own = {
        n.attr for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store) and is_self(n)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            on_torch = ast.unparse(node).partition(".")[0] in from_torch
            if (on_torch and (is_private(node.attr) or node.attr == "__version__")) or node.attr in attributes - own:
                yield ast.unparse(node)
        elif isinstance(node, ast.FunctionDef) and node.name in attributes and node not in tree.body:
            yield node.name
        elif isinstance(node, ast.Compare) and any(word in ast.unparse(node) for word in ("torch_version(", "RELEASE")):
            yield ast.unparse(node)


def is_self(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def test_private_names_and_version_checks_are_in_one_place():
    attributes = torchs_private_attributes()
    found = {
        str(path.relative_to(PACKAGE)): sorted(set(offences(path.read_text(encoding="utf-8"), attributes)))
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "_torch"
    }
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch.distributed._composable import checkpoint",
        "import torch.distributed as dist; dist._all_gather_base",
        "import torch; torch.__version__",
        "module._parameters",
        "class A:\n def _apply(self): ...",
        "torch_version() < (2, 9)",
    ],
)
def test_the_search_finds(source):
    assert list(offences(source, {"_parameters", "_apply"}))


@pytest.mark.parametrize("name", sorted(path.stem for path in (PACKAGE / "_torch").glob("[a-z]*.py")))
def test_this_torch_has_the_names_that_we_use(name):
    assert importlib.import_module(f"fs_compat._torch.{name}").__doc__


def test_one_message_for_a_torch_that_we_cannot_use():
    with pytest.raises(
        support.UnsupportedTorchError, match=r"torch 2.4.1\+cu121, which is too old. Install a torch from 2.8"
    ):
        support.require_release("2.4.1+cu121")
    support.require_release("2.10.0a0+git")
    with pytest.raises(support.UnsupportedTorchError, match=r"needs torch.nn._gone, which torch .* does not have"):
        support.private("torch.nn", "_gone")
    with pytest.raises(support.UnsupportedTorchError, match=r"needs Linear._gone"):
        support.require_attributes(nn.Linear(1, 1), ["weight", "_gone"])


def renaming(name):
    """Make it look as if torch called one of FSDP1's short-lived attributes something else."""
    if name in FlatParameter.__annotations__:
        del FlatParameter.__annotations__[name]
    else:
        setattr(FlatParamHandle, name, property(fset=lambda handle, value: None))


@pytest.mark.parametrize("name", ["_post_backward_hook_state", "_saved_grad_shard", "_ran_pre_backward_hook"])
def test_a_renamed_attribute_of_fsdp1_is_noticed(name):
    def job(lib):
        renaming(name)
        with pytest.raises(support.UnsupportedTorchError, match=rf"\.{name}, which torch .* does not have"):
            lib.FSDP(nn.Linear(2, 2))(torch.ones(2))

    run(job, "fsdp1", 2)


TOO_OLD = """
import torch.utils.checkpoint
torch.__version__ = "1.12.1"
del torch.autograd.graph.Node, torch.utils.checkpoint.CheckpointError
"""
WITHOUT_DISTRIBUTED = """
import sys
class Finder:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":  # These are what its is_available() functions look for.
            for mark in ["_c10d_init", "_rpc_init", "_dist_autograd_init"]:
                delattr(sys.modules["torch._C"], mark)
sys.meta_path.insert(0, Finder())
import torch
"""
TRY_EACH = """
for attempt in {!r}:
    try:
        exec(attempt)
        print("works")
    except Exception as error:
        print(type(error).__name__, error)
"""
FSDP = "from fs_compat.nn.data_parallel.fully_sharded_data_parallel import FullyShardedDataParallel as FSDP"
ALWAYS = ["import fs_compat.nn.model_parallel", "from fs_compat.nn import wrap"]
CHECKPOINT = "from fs_compat.nn import checkpoint_wrapper as c; c(torch.nn.Linear(1, 1))(torch.ones(1)).backward()"


@pytest.mark.parametrize(
    ("prelude", "working", "refused", "cause"),
    [
        (TOO_OLD, ALWAYS, [FSDP, CHECKPOINT], "which is too old"),
        (
            WITHOUT_DISTRIBUTED,
            [*ALWAYS, CHECKPOINT, FSDP],
            ["FSDP(torch.nn.Linear(1, 1))", "from fs_compat.optim import OSS; OSS(torch.nn.Linear(1, 1).parameters())"],
            "built without torch.distributed",
        ),
    ],
    ids=["too old", "without distributed"],
)
def test_a_torch_that_cannot_shard_says_why(prelude, working, refused, cause):
    command = [sys.executable, "-c", prelude + TRY_EACH.format(working + refused)]
    lines = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[: len(working)] == ["works"] * len(working)
    for _, line in zip(refused, lines[len(working) :], strict=True):
        assert line.startswith("UnsupportedTorchError") and cause in line
