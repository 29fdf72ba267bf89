"""Compare `fs_compat.convert` with fairscale's `consolidate_shard_weights` plus `torch.save`. Linux only.

    python benchmarks/convert.py [--gigabytes 0.2 2] [--repeats 3]

Each run is a fresh process. Imports are not measured, but for the part of torch that only a DCP folder needs: its
memory is counted. Private memory is the peak growth of `RssAnon`, which leaves out pages of mapped files.
"""

import argparse
import importlib
import json
import math
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

RANKS, WIDTH = 4, 1024
BLOCK = {"up.weight": (4 * WIDTH, WIDTH), "up.bias": (4 * WIDTH,), "down.weight": (WIDTH, 4 * WIDTH), "scale": (3,)}
JOBS = {"fairscale": "peer.pt", "pt": "out.pt", "safetensors": "out.safetensors", "dcp": "out"}


def write_shards(folder: Path, gigabytes: float) -> None:
    numels = [math.prod(shape) for shape in BLOCK.values()]
    blocks, chunk = round(gigabytes * 1e9 / 4 / sum(numels)), math.ceil(sum(numels) / RANKS)
    folder.mkdir()
    for rank in range(RANKS):
        padding = max(0, chunk * (rank + 1) - sum(numels))
        flat = {"names": list(BLOCK), "shapes": list(BLOCK.values()), "numels": numels, "padding": padding}
        unit = {"params": {"flat_param_0": flat}, "shared_param_info": [], "no_broadcast_optim_state": False}
        metadata = {"param_metadata": [{"fsdp_path": str(n), **unit} for n in range(blocks)], "buffer_names": []}
        weights = {f"{n}.flat_param_0": torch.rand(chunk) for n in range(blocks)}
        torch.save({"weights": weights, "meta": metadata}, folder / f"rank{rank}.pt")


def private_bytes(process: object) -> int:
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


@contextmanager
def timed(memory_before: int | None = None) -> Iterator[None]:
    """In the child process: tell `measure_process` what the block cost."""
    print(memory_before or private_bytes("self"), flush=True)
    cpu, wall = cpu_seconds(), time.perf_counter()
    yield
    print(json.dumps([cpu_seconds() - cpu, time.perf_counter() - wall]), flush=True)


def measure_process(arguments: list[str]) -> tuple[float, float, int]:
    """CPU seconds, seconds, and the private bytes added."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        before = peak = int(child.stdout.readline())
        while child.poll() is None:
            peak = max(peak, private_bytes(child.pid))
            time.sleep(0.002)
        cpu, wall = json.loads(child.stdout.readline())
    return cpu, wall, peak - before


def run_job(job: str, folder: Path) -> None:
    library = importlib.import_module("fairscale.nn" if job == "fairscale" else "fs_compat.convert")
    memory_before = private_bytes("self")
    if job == "dcp":
        importlib.import_module("torch.distributed.checkpoint")
    with timed(memory_before):
        if job == "fairscale":
            files = [torch.load(folder / f"in/rank{rank}.pt") for rank in range(RANKS)]
            weights, metadata = ([file[key] for file in files] for key in ("weights", "meta"))
            merged = library.FullyShardedDataParallel.consolidate_shard_weights(weights, metadata)
            torch.save(merged, folder / JOBS[job])
        else:
            library.convert(folder / "in", folder / JOBS[job])


def measure(job: str, folder: Path) -> tuple[float, int]:
    seconds, _, memory = measure_process([__file__, "--job", job, str(folder)])
    output = folder / JOBS[job]
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    return seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.2, 2])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return run_job(options.job[0], Path(options.job[1]))
    print("| Size | Merge | CPU seconds | Ratio | Private memory added |\n|---|---|---|---|---|")
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory() as name:
            write_shards(Path(name, "in"), gigabytes)
            rounds = [{job: measure(job, Path(name)) for job in JOBS} for _ in range(options.repeats)]
        seconds = {job: statistics.median(results[job][0] for results in rounds) for job in JOBS}
        for job in JOBS:
            memory = max(results[job][1] for results in rounds) / 1e6
            ratio = seconds[job] / seconds["fairscale"]
            print(f"| {gigabytes:g} GB | {job} | {seconds[job]:.2f} | {ratio:.2f} | {memory:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
