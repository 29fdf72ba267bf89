"""The simulator sees each kind of fault, stays quiet on its cure, and runs what ordinary programs need."""

import copy
import functools
import io
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.gpu import harness, simulator
from tests.gpu.harness import Cases, assert_like_fairscale, peak_of, run_script, simulated_only
from tests.support.ranks import RankError

cases = Cases()
SYMPTOMS = {}


def fault(symptom):
    def register(job):
        SYMPTOMS[job.__name__] = symptom
        cases(functools.partial(job, cured=False), job.__name__)
        cases(functools.partial(job, cured=True), f"{job.__name__}, cured")
        return job

    return register


@fault("same device")
def cpu_with_gpu(lib, cured):
    torch.ones(2).cuda() + torch.ones(2, device="cuda" if cured else "cpu")


@fault("same device")
def two_gpus(lib, cured):
    torch.ones(2).cuda(0) + torch.ones(2).cuda(0 if cured else 1)


@fault("No backend type")
def cpu_tensor_in_nccl(lib, cured):
    dist.all_reduce(torch.ones(2, device="cuda" if cured else "cpu"))


@fault("illegal memory access")
def freed_storage(lib, cured):
    tensor = torch.ones(2, device="cuda")
    tensor.untyped_storage().resize_(8 if cured else 0)
    tensor + 1


@fault("not written")
def fresh_memory_read(lib, cured):
    tensor = (torch.zeros if cured else torch.empty)(2, device="cuda")
    assert tensor.isfinite().all(), "not written"


@fault("unordered with")
def stream_does_not_wait(lib, cured):
    tensor, stream = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if cured:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        tensor + 1


@fault("was freed while")
def memory_reused_too_soon(lib, cured):
    tensor, stream = torch.ones(4, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        tensor + 1
    if cured:
        tensor.record_stream(stream)
    del tensor
    torch.zeros(4, device="cuda")


@fault("not arrived")
def read_before_it_arrives(lib, cured):
    host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    if cured:
        torch.cuda.synchronize()
    assert host.tolist() == [1, 1], "not arrived"


@fault("changed pinned memory")
def pinned_memory_overwritten(lib, cured):
    host = torch.ones(2).pin_memory()
    host.to("cuda", non_blocking=True)
    if cured:
        torch.cuda.synchronize()
    host.add_(1)


@simulated_only
@pytest.mark.parametrize("name", SYMPTOMS)
def test_a_planted_fault_is_seen_and_its_cure_is_not(name):
    assert [outcome.races for outcome in cases.outcomes(f"{name}, cured", "fairscale")] == [[], []]
    with pytest.raises((RankError, AssertionError), match=SYMPTOMS[name]):
        outcomes = cases.outcomes(name, "fairscale")
        assert_like_fairscale(outcomes, outcomes)


works = Cases()


@works
def ordinary_layers_train(lib):
    text = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(), nn.TransformerEncoderLayer(8, 2, 8)).cuda()
    text(torch.arange(6).view(2, 3).cuda()).sum().backward()
    torch.optim.Adam(text.parameters()).step()
    image = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)).cuda()
    image(torch.randn(2, 1, 5, 5, device="cuda")).sum().backward()
    assert all(p.grad.is_cuda and p.grad.isfinite().all() for p in [*text.parameters(), *image.parameters()])


@works
def autocast_casts(lib):
    with torch.autocast("cuda"):
        assert nn.Linear(2, 2).cuda()(torch.ones(1, 2).cuda()).dtype == torch.float16


@works
def backward_has_its_own_thread(lib):
    threads = []
    result = torch.ones(2, device="cuda", requires_grad=True) * 2
    result.register_hook(lambda _: threads.append(threading.current_thread()))
    result.sum().backward()
    assert threads and threading.current_thread() not in threads


@works
def collectives_work(lib):
    tensor, box = torch.ones(2, device="cuda"), [dist.get_rank()]
    dist.all_reduce(tensor)
    dist.broadcast_object_list(box, 1)
    assert (dist.get_backend(), tensor.tolist(), box) == ("nccl", [2, 2], [1])


@works
def distributed_data_parallel_averages(lib):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda())
    for _ in range(2):
        model(torch.full((1,), float(dist.get_rank())).cuda()).backward()
    assert model.module.weight.grad.item() == 1


@works
def tensors_save_and_copy(lib):
    tensor, file = torch.ones(3, device="cuda"), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    assert torch.equal(torch.load(file), tensor) and torch.equal(copy.deepcopy(tensor), tensor)


@works
def random_state_is_separate(lib):
    gpu, cpu = torch.cuda.get_rng_state(), torch.get_rng_state()
    first = torch.rand(2, device="cuda")
    assert torch.equal(cpu, torch.get_rng_state())
    torch.cuda.set_rng_state(gpu)
    assert torch.equal(first, torch.rand(2, device="cuda"))


@works
def peak_memory_is_counted(lib):
    before = torch.cuda.memory_allocated()
    assert peak_of(lambda: torch.empty(100, device="cuda")) == before + 400
    assert torch.cuda.memory_allocated() == before


@works
def host_waits_are_counted(lib):
    simulator.host_waits.clear()
    tensor = torch.ones(1).pin_memory().cuda(non_blocking=True)
    assert not simulator.host_waits
    tensor.item()
    assert simulator.host_waits.total() == 1


@works
def streams_overlap(lib):
    matrix, other = torch.ones(40, 40, device="cuda"), torch.ones(40, 40, device="cuda")
    for stream, expected in [(None, 2), (torch.cuda.Stream(), 1)]:
        start = simulator.modelled_time()
        matrix @ matrix
        with torch.cuda.stream(stream):
            dist.all_reduce(other)
        assert simulator.modelled_time() - start == expected


@simulated_only
@pytest.mark.parametrize("name", works.jobs)
def test_it_works(name):
    assert [outcome.races for outcome in works.outcomes(name, "fairscale")] == [[], []]


SCRIPT = """
import os, sys, torch
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
total = torch.ones(256).to(sys.argv[1])
print(torch.distributed.get_rank())
if torch.distributed.get_rank() == 0:
    torch.save(total, "total.pt")
torch.distributed.destroy_process_group()
"""


def test_a_program_is_compared_by_its_devices_too(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    on_gpu, on_cpu = (run_script(tmp_path, ["main.py", device], tmp_path / device) for device in ["cuda", "cpu"])
    assert [(rank.value["printed"], rank.peak) for rank in on_gpu] == [("0\n", 1024), ("1\n", 1024)]
    with pytest.raises(AssertionError, match="is 'cpu', not 'cuda:0'"):
        assert_like_fairscale(on_cpu, on_gpu)


@pytest.mark.parametrize(("required", "ending"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_without_gpus_a_test_skips_with_the_reason_unless_it_is_required(monkeypatch, required, ending):
    monkeypatch.setenv("REQUIRE_GPU_TESTS", required)
    monkeypatch.setattr(simulator.build, "COMPILER", "no-such-compiler")
    with pytest.raises(ending, match="the simulated GPU needs"):
        harness.require_gpus(99)
