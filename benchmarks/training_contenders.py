"""Load the contenders of training.py: each is a copy of the same models, on another library."""

import contextlib
import dataclasses
import importlib
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from fairscale.internal.reduce_scatter_bucketer import ReduceScatterBucketer
from fairscale.nn.data_parallel import fully_sharded_data_parallel
from training_models import text_batch

import fs_compat

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "legacy_examples"
COPIED_MODULES = ("training_legacy", "nested_wrap", "fastformer")

FAIRSCALE, UNBUCKETED = "fairscale", "fairscale without buckets"
CONTROL, CODEMOD = "torch FSDP1 again", "`fs-migrate`'s output"
COMPAT = {engine: f"fs_compat on {engine.upper()}" for engine in ("fsdp1", "fsdp2")}
TORCH = {engine: f"torch {engine.upper()}" for engine in COMPAT}
# The hand-written torch that runs on the same engine.
PEERS = {CONTROL: TORCH["fsdp1"], **{COMPAT[engine]: TORCH[engine] for engine in COMPAT}, CODEMOD: TORCH["fsdp2"]}
MODELS = {"nested": "`nested_wrap.py`", "fastformer": "FastFormer", "transformer": "Transformer"}


@dataclasses.dataclass
class Contender:
    models: object
    engine: str = "fsdp1"

    def build(self, model: str, *arguments) -> tuple[Callable, Callable]:
        fs_compat.set_engine(self.engine)
        torch.manual_seed(0)
        return getattr(self.models, model)(*arguments)


class Unbucketed(Contender):
    """On small models fairscale's buckets for gradients outweigh everything else, so it also runs without them."""

    def build(self, model: str, *arguments) -> tuple[Callable, Callable]:
        with mock.patch.object(
            fully_sharded_data_parallel, "ReduceScatterBucketer", lambda _: ReduceScatterBucketer(0)
        ):
            return super().build(model, *arguments)


def write_sources(folder: Path) -> None:
    """Copy the legacy code three times, and let the real command rewrite two of the copies."""
    for target, gone in {"fairscale": None, "compat": "fairscale", "fsdp2": "fairscale|fs_compat"}.items():
        copy = folder / target
        shutil.copytree(EXAMPLES / "fastformer", copy / "fastformer")
        for path in (EXAMPLES / "nested_wrap.py", HERE / "training_legacy.py", HERE / "training_models.py"):
            shutil.copy(path, copy)
        if gone:
            command = [sys.executable, "-m", "codemods", "--target", target, str(copy)]
            report = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
            if any(re.search(rf"(from|import) ({gone})\b", path.read_text()) for path in copy.rglob("*.py")):
                sys.exit(f"fs-migrate did not reach --target {target}:\n{report.stdout}{report.stderr}")


@contextlib.contextmanager
def _importing_from(copy: Path):
    sys.path.insert(0, str(copy))
    try:
        yield importlib.import_module
    finally:
        sys.path.remove(str(copy))
        for name in [name for name in sys.modules if name.partition(".")[0] in COPIED_MODULES]:
            del sys.modules[name]


def load(folder: Path) -> tuple[dict[str, Contender], dict[str, Callable]]:
    """The contenders, and for each model a function that makes a batch from a generator and a device."""
    with _importing_from(folder / "fairscale") as module:
        legacy = module("training_legacy")
    with _importing_from(folder / "fsdp2") as module:
        rewritten = module("training_legacy")
    with _importing_from(folder / "compat") as module:
        compat, by_hand, fastformer = module("training_legacy"), module("training_torch"), module("fastformer.train")
        batches = {
            "nested": module("nested_wrap").make_batch,
            "fastformer": lambda *arguments: fastformer.make_batch(fastformer.Config(), *arguments),
            "transformer": text_batch,
        }
    contenders = {
        FAIRSCALE: Contender(legacy),
        UNBUCKETED: Unbucketed(legacy),
        COMPAT["fsdp1"]: Contender(compat, "fsdp1"),
        TORCH["fsdp1"]: Contender(by_hand.Fsdp1()),
        CONTROL: Contender(by_hand.Fsdp1()),
        COMPAT["fsdp2"]: Contender(compat, "fsdp2"),
        TORCH["fsdp2"]: Contender(by_hand.Fsdp2()),
        CODEMOD: Contender(rewritten),
    }
    return contenders, batches
