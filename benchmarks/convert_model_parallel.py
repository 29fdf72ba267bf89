"""Compare `fs_compat.convert` on a Llama's parts with a plain `torch.load`, `cat` and `torch.save`. Linux only.

    python benchmarks/convert_model_parallel.py [--gigabytes 2] [--repeats 3]

It then merges ever more FSDP shards, to show what memory each tensor in the files costs. Time and memory are
measured as in `convert.py`.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path

import torch
from convert import measure_process, timed

import fs_compat.convert

PARTS, DIM, HIDDEN, VOCABULARY, UNITS = 2, 4096, 11008, 32000, 100
# The whole shape of each tensor, and the dimension along which it is cut.
ENDS = {"tok_embeddings": ((VOCABULARY, DIM), 1), "output": ((VOCABULARY, DIM), 0)}
BLOCK = {
    **{f"attention.w{name}": ((DIM, DIM), int(name == "o")) for name in "qkvo"},
    **{f"feed_forward.w{name}": ((HIDDEN, DIM), 0) for name in "13"},
    "feed_forward.w2": ((DIM, HIDDEN), 1),
}


def cuts(layers: int) -> dict[str, tuple[tuple[int, int], int]]:
    blocks = {f"layers.{layer}.{name}": cut for layer in range(layers) for name, cut in BLOCK.items()}
    return {f"{name}.weight": cut for name, cut in {**ENDS, **blocks}.items()}


def write_parts(folder: Path, gigabytes: float) -> None:
    def size(layers: int) -> int:
        return sum(2 * rows * columns for (rows, columns), _ in cuts(layers).values())

    layers = max(1, round((gigabytes * 1e9 - size(0)) / (size(1) - size(0))))
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps({"dim": DIM, "n_heads": 32, "n_layers": layers, "vocab_size": -1}))
    for part in range(PARTS):
        state = {"norm.weight": torch.ones(DIM, dtype=torch.bfloat16)}
        for name, (whole, dim) in cuts(layers).items():
            shape = list(whole)
            shape[dim] //= PARTS
            state[name] = torch.rand(shape, dtype=torch.bfloat16)
        torch.save(state, folder / f"consolidated.0{part}.pth")
    print(
        f"{size(layers) / 1e9:.2f} GB in {PARTS} parts. The largest tensor has {2 * VOCABULARY * DIM / 1e6:.0f} MB.\n"
    )


def write_shards(folder: Path, ranks: int) -> None:
    """Small units with Adam's state: four tensors for each, in each file."""
    flat = {"names": ["weight"], "shapes": [(ranks, 64)], "numels": [ranks * 64], "padding": 0}
    units = [{"fsdp_path": str(n), "params": {"flat_param_0": flat}, "shared_param_info": []} for n in range(UNITS)]
    folder.mkdir()
    for rank in range(ranks):
        weights, state = {}, {}
        for n in range(UNITS):
            weights[f"{n}.flat_param_0"] = torch.rand(64)
            state[n] = {"step": torch.tensor(2.0), "exp_avg": torch.rand(64), "exp_avg_sq": torch.rand(64)}
        optimizer = {"state": state, "param_groups": [{"params": list(state)}]}
        torch.save({"weights": weights, "meta": {"param_metadata": units}, "adam": optimizer}, folder / f"{rank}.pt")


def plain(folder: Path, count: int) -> None:
    parts = [torch.load(file) for file in sorted(folder.glob("in/*.pth"))]
    dims = cuts(json.loads((folder / "in/params.json").read_text())["n_layers"])
    whole = {name: torch.cat([part[name] for part in parts], dim) for name, (_, dim) in dims.items()}
    (folder / "out").mkdir()
    for index in range(count):
        state = {**parts[0], **whole}
        if count > 1:
            state.update({name: whole[name].chunk(count, dim)[index].clone() for name, (_, dim) in dims.items()})
        torch.save(state, folder / f"out/consolidated.0{index}.pth")


def run_job(job: str, count: int, folder: Path) -> None:
    with timed():
        if job == "plain":
            plain(folder, count)
        else:
            fs_compat.convert.convert(folder / "in", folder / "out", model_parallel=count)


def measure(job: str, count: int, folder: Path) -> tuple[float, float, int]:
    result = measure_process([__file__, "--job", job, str(count), str(folder)])
    shutil.rmtree(folder / "out")
    return result


def compare(folder: Path, repeats: int) -> None:
    print("| Parts | With | CPU seconds | Ratio | Seconds | Ratio | Private memory added |\n" + "|---" * 7 + "|")
    for count in (1, 4):
        rounds = [{job: measure(job, count, folder) for job in ("plain", "convert")} for _ in range(repeats)]
        for job in ("plain", "convert"):
            cells = [f"{PARTS} to {count}", job]
            for clock in (0, 1):
                own, peer = (statistics.median(each[name][clock] for each in rounds) for name in (job, "plain"))
                cells += [f"{own:.2f}", f"{own / peer:.2f}"]
            print(f"| {' | '.join(cells)} | {max(each[job][2] for each in rounds) / 1e6:,.0f} MB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return run_job(options.job[0], int(options.job[1]), Path(options.job[2]))
    with tempfile.TemporaryDirectory() as name:
        write_parts(Path(name, "in"), options.gigabytes)
        compare(Path(name), options.repeats)
    print("\n| Ranks | Tensors in the files | Private memory added |\n|---|---|---|")
    for ranks in (4, 64, 256):
        with tempfile.TemporaryDirectory() as name:
            write_shards(Path(name, "in"), ranks)
            print(
                f"| {ranks} | {4 * UNITS * ranks:,} | {measure('convert', 1, Path(name))[2] / 1e6:.1f} MB |", flush=True
            )


if __name__ == "__main__":
    main()
