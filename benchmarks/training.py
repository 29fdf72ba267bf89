"""Time training on fairscale, fs_compat, hand-written torch and fs-migrate's output, in turns, on 2 ranks.

python benchmarks/training.py [--only PART ...] [--scale 1] [--steps-per-build 10]

It uses two GPUs if there are that many, and the CPU otherwise. docs/speed.md has the method.
"""

import argparse
import compileall
import gc
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import checkpoint_overhead
import torch
import torch.distributed as dist
import training_contenders
from training_contenders import COMPAT, FAIRSCALE, MODELS, PEERS, TORCH, UNBUCKETED
from training_measures import FEW_UNITS, MANY_UNITS, OWNERS, REST, measure_growth, measure_model

import fs_compat
from codemods.verify.probe import fairscale_on_cpu

RANKS = 2
ROUNDS = {"nested": 100, "fastformer": 40, "transformer": 30, "units": 3, "checkpoint": 20, "import": 3}

# Each statement is timed after the ones before it, in one new interpreter.
IMPORTS = {
    "torch's FSDP": "import torch.distributed.fsdp",
    "`import fs_compat.nn`": "import fs_compat.nn",
    "with FSDP, `checkpoint_wrapper` and both engines loaded": (
        "from fs_compat.nn import FullyShardedDataParallel, checkpoint_wrapper;"
        "import fs_compat._engines.fsdp1, fs_compat._engines.fsdp2"
    ),
}


def run_rank(rank, folder, rounds, steps_per_build, on_gpus):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="fairscale|torch")
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    else:
        fairscale_on_cpu.install()
    dist.init_process_group("nccl" if on_gpus else "gloo", (folder / "store").as_uri(), world_size=RANKS, rank=rank)
    contenders, batches = training_contenders.load(folder)
    gc.freeze()  # Or a full collection of torch's own objects lands on whoever's turn it is.
    results = {
        model: measure_model(contenders, model, batches[model], device, rounds[model], steps_per_build)
        for model in MODELS
        if model in rounds
    }
    if "units" in rounds:
        results["units"] = measure_growth(contenders, device, rounds["units"])
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()
    os._exit(0)  # A gloo group can hang in its destructor.


def run_ranks(rounds, steps_per_build, on_gpus):
    os.environ.update({} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""})
    if sys.platform == "linux":
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training_contenders.write_sources(folder)
        torch.multiprocessing.spawn(run_rank, (folder, rounds, steps_per_build, on_gpus), RANKS)
        return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(RANKS)]


class Times:
    """A turn's wall time is the slower rank's, and its CPU time is the ranks' mean."""

    def __init__(self, by_rank):
        self._seconds = {
            key: list(map(max if key[-1] == "wall" else statistics.mean, zip(*(r[key] for r in by_rank), strict=True)))
            for key in by_rank[0]
        }

    def milliseconds(self, name, activity):
        return f"{1000 * statistics.median(self._seconds[name, activity, 'wall']):.1f}"

    def quartiles(self, name, activity):
        low, _, high = statistics.quantiles(self._seconds[name, activity, "wall"], method="inclusive")
        return f"{1000 * low:.1f} to {1000 * high:.1f}"

    def ratios(self, name, base, activity, digits=2):
        """The median of the rounds' own ratios, by the wall clock and then in CPU time."""
        wall, cpu = (
            statistics.median(
                a / b for a, b in zip(self._seconds[name, activity, c], self._seconds[base, activity, c], strict=True)
            )
            for c in ("wall", "cpu")
        )
        return f"{wall:.{digits}f} ({cpu:.{digits}f})"


def print_table(header, rows):
    print()
    for cells in (header, None, *rows):
        print("| " + " | ".join(cells) + " |" if cells else "|---" * len(header) + "|", flush=True)


def peak_of(by_rank, name):
    """The ranks do the same work, but gloo's threads sometimes hold a buffer a moment longer on one."""
    return min(rank.watched[name].peak for rank in by_rank)


def print_ratios(models):
    times = {model: Times([rank.seconds for rank in by_rank]) for model, by_rank in models.items()}
    to_fairscale = [(name, base) for base in (FAIRSCALE, UNBUCKETED) for name in COMPAT.values()]
    steps = [
        [f"{name} / {base}", *(each.ratios(name, base, "step") for each in times.values())]
        for name, base in [*PEERS.items(), *to_fairscale, (TORCH["fsdp1"], UNBUCKETED)]
    ]
    peaks = [
        [f"{name} / {base}", *(f"{peak_of(each, name) / peak_of(each, base):.3f}" for each in models.values())]
        for name, base in to_fairscale
    ]
    print_table(["Step time", *map(MODELS.get, models)], steps)
    print_table(["Peak memory", *map(MODELS.get, models)], peaks)


def print_model(model, by_rank):
    times = Times([rank.seconds for rank in by_rank])
    rows = [
        [
            name,
            times.milliseconds(name, "step"),
            times.quartiles(name, "step"),
            f"{peak_of(by_rank, name) / 1024:,.0f}",
            str(watched.collectives),
            *(times.milliseconds(name, activity) for activity in ("build", "save")),
        ]
        for name, watched in by_rank[0].watched.items()
    ]
    print_table([MODELS[model], "Step, ms", "Quartiles", "Peak, KiB", "Collectives", "Build, ms", "Save, ms"], rows)


def print_profiles(models):
    owners = [*OWNERS, REST]
    rows = [
        [f"{MODELS[model]}, {name}", *(f"{seconds[owner] / seconds.total():.0%}" for owner in owners)]
        for model, by_rank in models.items()
        for name, seconds in by_rank[0].profiles.items()
    ]
    print_table(["Share of a step", *owners], rows)


def print_growth(by_rank):
    times = Times(by_rank)
    rows = [
        [name, *(times.ratios((name, MANY_UNITS), (name, FEW_UNITS), activity, 1) for activity in ("build", "save"))]
        for name in (FAIRSCALE, *COMPAT.values())
    ]
    print_table([f"{MANY_UNITS} units / {FEW_UNITS} units", "Build", "`state_dict()`"], rows)


def print_imports(rounds):
    compileall.compile_dir(Path(fs_compat.__file__).parent, quiet=2)  # As pip has done for torch.
    clock = "print(time.process_time())"
    code = "\n".join(["import time", *(f"{statement}; {clock}" for statement in IMPORTS.values())])
    runs = [list(map(float, subprocess.check_output([sys.executable, "-c", code]).split())) for _ in range(rounds)]
    rows = [
        [
            name,
            f"{1000 * statistics.median(run[index] - run[0] * bool(index) for run in runs):.0f}",
            f"{statistics.median(run[index] / run[0] - 1 for run in runs):.1%}" if index else "",
        ]
        for index, name in enumerate(IMPORTS)
    ]
    print_table(["Import", "CPU ms", "Beyond torch's FSDP"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=ROUNDS, default=list(ROUNDS), help="run just these parts")
    parser.add_argument("--scale", type=float, default=1, help="multiply the number of rounds")
    parser.add_argument("--steps-per-build", type=int, default=10, help="build new models after this many timed steps")
    arguments = parser.parse_args()
    if arguments.steps_per_build < 1:
        parser.error("--steps-per-build must be at least 1")
    rounds = {part: max(2, round(arguments.scale * ROUNDS[part])) for part in arguments.only}
    on_gpus = torch.cuda.device_count() >= RANKS
    print(f"torch {torch.__version__}, {RANKS} ranks on {torch.cuda.get_device_name() if on_gpus else 'the CPU'}.")
    print("A ratio of times is by the wall clock, then in brackets in CPU time.", flush=True)
    if rounds.keys() & {*MODELS, "units"}:
        results = run_ranks(rounds, arguments.steps_per_build, on_gpus)
        if models := {model: [rank[model] for rank in results] for model in MODELS if model in rounds}:
            print_ratios(models)
            for model, by_rank in models.items():
                print_model(model, by_rank)
            print_profiles(models)
        if "units" in rounds:
            print_growth([rank["units"] for rank in results])
    if "checkpoint" in rounds:
        print_table(*checkpoint_overhead.table(rounds["checkpoint"]))
    if "import" in rounds:
        print_imports(rounds["import"])


if __name__ == "__main__":
    main()
