"""Print peak memory and modelled time for each set of options. docs/simulated-gpu.md has the summary.

PYTHONPATH=. python benchmarks/simulated_gpu.py
"""

import collections
import sys

import torch

from tests.gpu import simulator
from tests.gpu.costs import PEAKS, SCALARS, SETUPS, costs_by_hand, costs_of, target


def cell(costs, on_fairscale=None):
    """With `on_fairscale`, a figure that misses its target is in bold."""
    figures = []
    for cost in [*PEAKS, "time"]:
        text = f"{costs[cost]:.0f}" if cost == "time" else f"{costs[cost]:.1f}"
        misses = on_fairscale and costs[cost] > target(cost, on_fairscale[cost])
        figures.append(f"**{text}**" if misses else text)
    return " / ".join(figures)


def verdict(cost, needed, on_fairscale, by_hand):
    if needed <= target(cost, on_fairscale):
        return "meet the target"
    return "are at torch's floor" if needed <= by_hand + SCALARS else "are above both"


def print_table(world_size, engines):
    titles = ["Options", "fairscale"]
    for engine in engines:
        titles += [f"`{engine}`" if world_size > 1 else "fs_compat", "by hand"]
    print(f"\n### {world_size} rank{'s' * (world_size > 1)}\n\n| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    verdicts = collections.defaultdict(collections.Counter)
    for name in SETUPS:
        on_fairscale = costs_of(name, "fairscale", world_size)
        cells = [name, cell(on_fairscale)]
        for engine in engines:
            ours, by_hand = costs_of(name, engine, world_size), costs_by_hand(name, engine, world_size)
            cells += [cell(ours, on_fairscale), cell(by_hand)]
            for cost in ours:
                verdicts[engine, cost][verdict(cost, ours[cost], on_fairscale[cost], by_hand[cost])] += 1
        print(f"| {' | '.join(cells)} |")
    print()
    for (engine, cost), counts in verdicts.items():
        print(f"- {engine}, {cost}: " + ", ".join(f"{count} {text}" for text, count in sorted(counts.items())))


def main():
    if obstacle := simulator.build.obstacle():
        sys.exit(obstacle)
    print(f"torch {torch.__version__} on the simulated GPU. Each cell is: {' / '.join(PEAKS)} / time.")
    print_table(2, ["fsdp1", "fsdp2"])
    print_table(1, ["fsdp1"])  # One rank needs no engine.


if __name__ == "__main__":
    main()
