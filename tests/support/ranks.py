"""Run a function on real CPU ranks. They are forked after torch is imported, so a run costs a fraction of a second."""

import datetime
import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it on first use; here that is paid once, before any fork.
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp


class RankError(Exception):
    """A rank raised, died or hung."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _destroy_and_keep(destroy, kept, group=None):
    """A gloo group can hang in its destructor, so it must outlive the program that made it."""
    kept.append(group or dist.group.WORLD)
    destroy(group)


def torchrun_environment(rank, world_size, port):
    """Give this rank torchrun's variables. With a `port`, its program can start the process group itself."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    if port:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        dist.destroy_process_group = functools.partial(_destroy_and_keep, dist.destroy_process_group, [])


def run_until_one_fails(processes, seconds):
    for process in processes:
        process.start()
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline and not any(process.exitcode for process in processes):
            if not (running := [process.sentinel for process in processes if process.exitcode is None]):
                break
            multiprocessing.connection.wait(running, deadline - time.monotonic())
    finally:
        for process in processes:
            process.kill()
            process.join()


def _run_rank(job, rank, world_size, folder, port):
    gc.freeze()  # The parent's garbage is its own: a Pipe of fairscale's would wait for threads that a fork lacks.
    torchrun_environment(rank, world_size, port)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        if not port:
            dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(minutes=2), world_size, rank)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(job()))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def on_ranks(job, world_size, *, init_group=True, seconds=180):
    """Return what `job()` returns on each rank.

    With `init_group=False` the job finds torchrun's variables, and starts the process group itself.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), None if init_group else free_port()
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_run_rank, args=(job, r, world_size, folder, port)) for r in range(world_size)]
        run_until_one_fails(ranks, seconds)
        if errors := sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns):
            raise RankError("\n".join(path.read_text() for path in errors))
        results = [folder / f"{rank}.result" for rank in range(world_size)]
        if not all(path.exists() for path in results):
            raise RankError("a rank died or hung")
        return [pickle.loads(path.read_bytes()) for path in results]
