"""Fine-tune a pretrained language model on two CPU ranks with the default policy, and compare with no sharding.

    pip install transformers
    python benchmarks/finetune_pretrained.py [--model distilbert/distilgpt2] [--engines fsdp1 fsdp2]

Exits with 1 if a sharded run leaves the unsharded one, or its state dict does not load back into transformers.
"""

import argparse
import codecs
import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from transformers import AutoModelForCausalLM, AutoTokenizer

from fs_compat.policies import apply_policy, default_policy

RANKS, LENGTH = 2, 32
LOSS_TOLERANCE, UPDATE_TOLERANCE = 1e-4, 1e-2


def text() -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return codecs.decode(this.s, "rot13")


def train(model: Any, batch: torch.Tensor, steps: int) -> torch.Tensor:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def load(name: str) -> Any:
    """In evaluation mode, since dropout would draw other numbers for another batch size."""
    return AutoModelForCausalLM.from_pretrained(name, use_cache=False).eval()


def run_rank(rank: int, options: argparse.Namespace, batch: torch.Tensor, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    model = apply_policy(load(options.model), checkpoint=True)
    losses = train(model, batch.chunk(RANKS)[rank], options.steps)
    dist.all_reduce(losses)
    result = {"losses": losses / RANKS, "state": model.state_dict()}
    if rank == 0:
        torch.save(result, folder / "result.pt")
    dist.barrier()
    dist.destroy_process_group()


def distance(first: Any, second: Any) -> float:
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return float(torch.stack([(left - right).detach().norm() for left, right in pairs]).norm())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--engines", nargs="+", default=["fsdp1", "fsdp2"])
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model)(text(), return_tensors="pt").input_ids
    batch = tokens[0, : 2 * RANKS * LENGTH].view(-1, LENGTH)
    plain = load(options.model)
    print("units:", *default_policy().units(plain))
    losses = train(plain, batch, options.steps)
    update = distance(plain, load(options.model))
    print(f"unsharded: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    followed = True
    for engine in options.engines:
        os.environ.update(FS_COMPAT_ENGINE=engine, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
        with tempfile.TemporaryDirectory() as name:
            torch.multiprocessing.spawn(run_rank, (options, batch, Path(name)), nprocs=RANKS)
            result = torch.load(Path(name, "result.pt"))
            tuned = load(options.model)
            tuned.load_state_dict(result["state"], strict=True)
            tuned.save_pretrained(Path(name, "tuned"))
            weights_off = distance(load(str(Path(name, "tuned"))), plain) / update
        loss_off = float((result["losses"] - losses).abs().max())
        print(
            f"{engine}: loss {result['losses'][0]:.4f} -> {result['losses'][-1]:.4f}, off by at most {loss_off:.1e}; "
            f"weights, reloaded by transformers, off by {weights_off:.1e} of their change"
        )
        followed &= loss_off < LOSS_TOLERANCE and weights_off < UPDATE_TOLERANCE
    return 0 if followed else 1


if __name__ == "__main__":
    sys.exit(main())
