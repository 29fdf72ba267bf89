"""What `fs-migrate verify` costs on the 8-rank CUDA example, beside one run of it with a real spawn. Linux only.

python benchmarks/verify_cost.py [--repeats 3] [--target fsdp2]
"""

import argparse
import contextlib
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = "nested_wrap_cuda.py"

# A spawned rank imports the main module again, so each gets the stand-ins, and nothing is recorded.
WITH_STAND_INS = f"""
import os
import torch
from codemods.verify.probe import cuda_on_cpu, fairscale_on_cpu, local_group

cuda_on_cpu.install(os.getcwd(), 8)
local_group.install(os.getcwd(), lambda rank, size: "world")
fairscale_on_cpu.install()
import {SCRIPT.removesuffix(".py")} as script

if __name__ == "__main__":
    torch.multiprocessing.spawn(script.train, nprocs=script.GPUS)
"""


def memory_of_family(root: int) -> int:
    """The proportional set size of a process and its descendants, in bytes: a shared page counts once."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    family, total = [root], 0
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid]
        with contextlib.suppress(OSError, IndexError):
            total += 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total


def measure(arguments: list[str]) -> tuple[float, int]:
    """CPU seconds and peak memory of Python with these arguments, in a folder that holds the example."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "project")
        folder.mkdir()
        shutil.copy(ROOT / "legacy_examples" / SCRIPT, folder)
        if arguments == ["spawned.py"]:
            (folder / "spawned.py").write_text(WITH_STAND_INS)
        variables = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        before, peak = resource.getrusage(resource.RUSAGE_CHILDREN), 0
        with open(Path(name, "output"), "w") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=folder, env=variables, stdout=output, stderr=output
            )
            while process.poll() is None:
                peak = max(peak, memory_of_family(process.pid))
                time.sleep(0.1)
        if process.returncode:
            sys.exit(Path(name, "output").read_text())
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--target", default="fsdp2")
    options = parser.parse_args()
    commands = {
        "verify, both sides": ["-m", "codemods", "verify", ".", "--target", options.target, "--", SCRIPT],
        "one run with a real spawn": ["spawned.py"],
    }
    rounds = [[measure(command) for command in commands.values()] for _ in range(options.repeats)]
    medians = []
    for label, results in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, peaks = zip(*results, strict=True)
        medians.append(statistics.median(seconds))
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"{label:<26} {medians[-1]:5.1f} CPU s ({spread})  {max(peaks) / 1e9:.2f} GB")
    print(f"ratio of CPU time: {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    main()
