"""Time fs-migrate beside ruff and django-upgrade on the fairseq wheel, and again on ten times as much code.

    python benchmarks/codemod_speed.py WHEELS

The tools take turns, each on a fresh copy that it may rewrite. Times are CPU seconds, user and system, with start-up.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from corpus import unpack, wheel_of

COPIES = 10


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def find_program(name: str) -> str:
    path = shutil.which(name, path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]))
    return path or sys.exit(f"{name} is not installed; this benchmark needs fs-migrate, ruff and django-upgrade")


def run(command: list[str], folder: Path, cache: Path) -> Cost:
    # Installed tools have their bytecode cached, so a setting that forbids caching would only slow a checkout.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
    child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in (0, 1):
        sys.exit(f"{' '.join(command[:4])} failed with exit code {child.returncode}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10)))


def measure(commands: Mapping[str, list[str]], tree: Path, rounds: int) -> dict[str, list[Cost]]:
    """An extra first round fills the caches and is dropped."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, command in commands.items():
            copy = shutil.copytree(tree, tree.with_name("copy"))
            costs[name].append(run(command, copy, tree.with_name("bytecode")))
            shutil.rmtree(copy)
    return {name: measured[1:] for name, measured in costs.items()}


def multiply(tree: Path, larger: Path) -> Path:
    """Each copy gets package names of its own, so that its imports lead to its own files."""
    for index in range(COPIES):
        for path in filter(Path.is_file, tree.rglob("*")):
            target = larger / str(path.relative_to(tree)).replace("fairseq", f"fairse{index}")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(path.read_bytes().replace(b"fairseq", b"fairse%d" % index))
    return larger


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", type=Path, metavar="WHEELS", help="where the wheel is, or is downloaded to")
    parser.add_argument("--rounds", type=int, default=5, help="(default: 5)")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        tree = unpack(wheel_of("fairseq", arguments.wheels), Path(scratch, "fairseq"))
        files = [str(path.relative_to(tree)) for path in tree.rglob("*.py")]
        ours = {
            f"fs-migrate --target {t}": [find_program("fs-migrate"), "--target", t, "."] for t in ("compat", "fsdp2")
        }
        peers = {
            "ruff check --no-cache --select F": [find_program("ruff"), "check", "--no-cache", "--select", "F", "."],
            "django-upgrade": [find_program("django-upgrade"), "--target-version", "5.0", *files],
        }
        costs = measure(peers | ours, tree, arguments.rounds)
        ruff, django = (median(costs[name]).seconds for name in peers)
        print(f"| On fairseq ({len(files)} files) | CPU seconds | Peak MiB | / ruff | django-upgrade / |")
        print("|---|--:|--:|--:|--:|")
        for name, measured in costs.items():
            seconds, memory = median(measured)
            spread = f"{min(measured).seconds:.2f} to {max(measured).seconds:.2f}"
            ratios = f"{seconds / ruff:.2f} | {django / seconds:.1f}"
            print(f"| `{name}` | {seconds:.2f} ({spread}) | {memory:.0f} | {ratios} |")

        print(
            f"\n| On {COPIES} times fairseq | CPU seconds | Growth | Peak MiB | Growth |\n|---|--:|--:|--:|--:|",
            flush=True,
        )
        for name, measured in measure(ours, multiply(tree, Path(scratch, "larger")), min(arguments.rounds, 3)).items():
            small, large = median(costs[name]), median(measured)
            time_growth, memory_growth = large.seconds / small.seconds, large.mebibytes / small.mebibytes
            print(
                f"| `{name}` | {large.seconds:.2f} | {time_growth:.1f} | {large.mebibytes:.0f} | {memory_growth:.1f} |"
            )


if __name__ == "__main__":
    main()
