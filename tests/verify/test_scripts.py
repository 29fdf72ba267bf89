"""Scripts run unedited, however they name their GPUs and start their ranks."""

import socket

import pytest

from codemods.verify.request import Request
from codemods.verify.verification import verify
from tests.verify.projects import (
    FAIRSCALE,
    FSDP1,
    FSDP2,
    NEW_CHECKPOINT,
    OLD_CHECKPOINT,
    SMALL,
    assert_passes,
    both,
    edited,
    first_difference,
    single,
    write,
)

FSDP1_OFFLOADED = edited(FSDP1, "use_orig_params=False", "cpu_offload=torch.distributed.fsdp.CPUOffload(True)")
FSDP1_OFFLOADED += "from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler as Scaler"
FSDP2_OFFLOADED = edited(FSDP2, "(module, mp_policy", "(module, offload_policy=CPUOffloadPolicy(), mp_policy")
FSDP2_OFFLOADED += "from torch.distributed.fsdp import CPUOffloadPolicy\nfrom torch.amp import GradScaler as Scaler"

CUDA_HABITS = """
import threading
import torch.distributed as dist
assert torch.cuda.is_available() and torch.cuda.device_count() == 2 and dist.is_nccl_available()
rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", rank)
assert device.type == "cuda" and torch.device(rank) == device
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
dist.barrier(group=dist.new_group(backend="nccl"), device_ids=[rank])
mean = torch.tensor([float(rank)], device=torch.cuda.current_device())
dist.all_reduce(mean, op=dist.ReduceOp.AVG)
assert mean.item() == 0.5
torch.distributed.device_mesh.init_device_mesh("cuda", (2,))
generator = torch.Generator(device="cuda").manual_seed(1)
assert isinstance(generator, torch.Generator)
made = [torch.randn(2, generator=generator, device=device), torch.ones(2).to(rank), torch.cuda.FloatTensor(2)]
made += [torch.ones(2, pin_memory=True).to("cuda:1", torch.half), torch.ones(2).type("torch.cuda.HalfTensor")]
with torch.device("cuda"), torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
    nn.Linear(2, 2).to(device).to(device=rank).cuda(rank)
worker = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda")))
worker.start()
worker.join()
assert len(made) == 6
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record(), end.record(), torch.cuda.synchronize(), start.elapsed_time(end)
torch.cuda.reset_peak_memory_stats(), torch.cuda.max_memory_allocated(), torch.cuda.empty_cache()
torch.cuda.set_rng_state(torch.cuda.get_rng_state()), torch.cuda.manual_seed_all(0), torch.cuda.get_device_name(0)
torch.save(made[0], f"{rank}.pt"), torch.load(f"{rank}.pt", map_location=f"cuda:{rank}")
loader = torch.utils.data.DataLoader(range(4), num_workers=1, pin_memory=True, multiprocessing_context="spawn")
assert len(list(loader)) == 4

scripted = torch.jit.script(nn.Linear(2, 2)) if hasattr(torch.jit, "script") else nn.Linear(2, 2)
if rank == 0 and "fairscale" not in sys.modules:  # Once, since it is slow to import.
    torch.compile(nn.Sequential(scripted))(made[0])

class Masked(nn.Tanh):
    def forward(self, inputs):  # Runs again in the backward pass.
        return inputs.tanh() * torch.ones(4, device="cuda")
nn.Tanh = Masked

whole = torch.randn(6, 3, 2, generator=torch.Generator().manual_seed(0), requires_grad=True)
synced, plain = nn.SyncBatchNorm(3), nn.BatchNorm1d(3)
torch.testing.assert_close(synced(whole[3 * rank :][:3]), plain(whole)[3 * rank :][:3])
torch.testing.assert_close(synced.state_dict(), plain.state_dict())
"""


def test_the_habits_of_cuda_scripts(prove):
    result = prove(*single(CUDA_HABITS))
    assert_passes(result)
    assert result.ranks == 2


def test_autocast_and_the_scaler_stay_on_and_the_loss_is_unscaled(prove):
    old, new = single("scaler = torch.cuda.amp.GradScaler(init_scale=2.0**20)\ninputs = torch.randn(8, 4)")
    old["train.py"] = new["train.py"] = edited(
        old["train.py"],
        "    model(torch.randn(8, 4)).square().mean().backward()\n    optimizer.step()",
        "    with torch.autocast('cuda'):\n        loss = model(inputs).float().mean().add(5).square()\n"
        "    scaler.scale(loss).backward()\n    scaler.step(optimizer)\n    scaler.update()",
    )
    old["train.py"] += "assert scaler.get_scale() < 2.0**20"
    result = prove(old, new)
    assert_passes(result)
    assert (result.comparison["dtype"], result.not_compared) == ("float16", [])
    assert 9 < result.rows()[0].losses[0] < 49


BODY = "".join(f"    {line}\n" for line in SMALL[SMALL.index("rank = dist.get_rank()") :].splitlines())
OWN_RANKS = f"""
{SMALL[: SMALL.index("dist.init_process_group")]}
def train(index):
    assert "RANK" not in os.environ
    INIT
{BODY}
"""
WITH_ADDRESS = "dist.init_process_group('nccl', init_method='tcp://127.0.0.1:PORT', rank=index, world_size=3)"
WITH_STORE = (
    "dist.init_process_group('nccl', store=dist.TCPStore('127.0.0.1', PORT, 3, index == 0), rank=index, world_size=3)"
)
PROCESSES = """
context = torch.multiprocessing.get_context("spawn")
ranks = [context.Process(target=train, args=[index]) for index in range(3)]
[process.start() for process in ranks], [process.join() for process in ranks]
"""


@pytest.mark.parametrize(
    ("init", "start"),
    [(WITH_ADDRESS, "torch.multiprocessing.spawn(train, nprocs=3)"), (WITH_STORE, PROCESSES)],
    ids=["spawn", "processes"],
)
def test_a_script_keeps_its_own_ranks_and_never_uses_its_address(prove, init, start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        train = edited(OWN_RANKS, "INIT", init, "PORT", str(listener.getsockname()[1])) + start
        result = prove(
            *both(edited(train, '    assert "RANK" not in os.environ\n', "") if "Process" in start else train)
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert_passes(result)
    assert (result.ranks, len(result.rows())) == (3, 3)


def test_a_script_that_starts_another_interpreter(environment, project):
    old, _ = single("torch.distributed.init_process_group('nccl', rank=0, world_size=1)\ntorch.ones(1).cuda()")
    old["launch.py"] = "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'], check=True)"
    write(project, old)
    assert_passes(verify(Request(project, ["launch.py"], steps=1), environment))


@pytest.mark.parametrize("new", [FSDP1_OFFLOADED, FSDP2_OFFLOADED], ids=["fsdp1", "fsdp2"])
def test_offloading_and_a_sharded_scaler(prove, new):
    old = edited(FAIRSCALE, "flatten_parameters=True", "cpu_offload=True")
    old += "from fairscale.optim.grad_scaler import ShardedGradScaler as Scaler"
    train = edited(
        SMALL,
        "data = ",
        "from library import Scaler\nscaler = Scaler()\ndata = ",
        "loss.backward()",
        "scaler.scale(loss).backward()\n    scaler.unscale_(optimizer)",
        "optimizer.step()",
        "scaler.step(optimizer)\n    scaler.update()\n    assert scaler.get_scale() == 2**16",
    )
    result = prove(*both(train, old, new))
    assert_passes(result)
    assert result.rows()[0].losses[0] < 100


def test_a_module_with_arguments_and_an_unseeded_start(prove):
    before = "import random, numpy\nassert sys.argv[1:] == ['--width', '4']\n"
    before += "torch.save([random.random(), numpy.random.rand(2), numpy.random.default_rng().random()], 'drawn.pt')"
    old, new = (
        {f"pkg/{name}": text.replace("from library", "from .library") for name, text in files.items()}
        for files in single(before)
    )
    result = prove(old | {"pkg/__init__.py": ""}, new, command=["-m", "pkg.train", "--width", "4"])
    assert (result.verdict.value, result.not_compared) == ("identical", [])


def test_unseeded_ranks_draw_different_batches(prove):
    train = edited(SMALL, "torch.manual_seed(0)\n", "", ", generator=data", "")
    train += "torch.save(inputs, f'{rank}.pt')\ndist.barrier()\nassert not torch.load('0.pt').equal(torch.load('1.pt'))"
    result = prove(*both(train))
    assert_passes(result)
    assert result.not_compared == []


def test_loops_end_after_the_last_step_and_the_code_after_them_runs(prove):
    train = """
import itertools, torch
from library import checkpoint
model = checkpoint(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def epoch():
    for _ in itertools.count():
        model(torch.ones(2)).backward()
        optimizer.step()
    torch.save([number for number in range(2)], "epoch.pt")

while True:
    epoch()
for number in range(3):
    torch.save(number, f"{number}.pt")
"""
    result = prove(
        *both(train, OLD_CHECKPOINT, NEW_CHECKPOINT, edited(train, "torch.save(number,", "torch.save(number % 2,"))
    )
    assert first_difference(result) == (3, "saved data", "2.pt")


def test_changed_code_that_never_ran_is_listed(prove):
    old, new = single()
    new["library.py"] += "def resume():\n    return 1\n"
    result = prove(old | {"other.py": "import fairscale"}, new | {"other.py": ""})
    assert_passes(result)
    assert result.not_compared == [
        "Rewritten code that did not run: library.py:3; 1 file that the script does not import (other.py)."
    ]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("# coding: latin-1" + text.replace("    ", "\t")).encode("latin-1"),
    ],
    ids=["CRLF and BOM", "latin-1 and tabs"],
)
def test_files_as_people_save_them(prove, resave):
    old, new = single("assert len('é') == 1")
    old["träin me.py"] = resave(old["train.py"])
    assert prove(old, new, command=["träin me.py"]).verdict.value == "identical"
