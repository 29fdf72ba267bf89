"""On the CPU, Pipe gives fairscale's numbers bit for bit, and has nothing to warn of."""

import copy
import inspect
import pickle
import random

import pytest
import torch
from fairscale.nn.pipe.balance.blockpartition import solve
from torch import nn

from fs_compat.nn.pipe.balance import _even_blocks
from tests.pipe.models import MODES, Apply, blocks, pipe_of, rows, sentences, train, train_and_evaluate, translator
from tests.support.equality import assert_same
from tests.support.libraries import Library, on_fairscale, on_fs_compat

pytestmark = pytest.mark.usefixtures("no_warnings")
every_mode = pytest.mark.parametrize("mode", MODES)


def compare(job):
    results = []
    for library in ["fs_compat", "fairscale"]:
        torch.manual_seed(0)
        results.append((job(Library(library)), torch.get_rng_state()))
    assert_same(*results)
    return results[0][0]


@every_mode
@pytest.mark.parametrize(("balance", "chunks"), [([4, 4, 4], 4), ([1, 9, 2], 3), ([12], 4), ([6, 6], 1)])
def test_dropout(mode, balance, chunks):
    compare(lambda lib: train_and_evaluate(pipe_of(lib, blocks(), balance, chunks=chunks, checkpoint=mode)))


@every_mode
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}])
def test_deferred_batch_norm(mode, options):
    def job(lib):
        model = blocks(norm=lambda width: nn.BatchNorm1d(width, **options))
        return train_and_evaluate(pipe_of(lib, model, [5, 7], chunks=4, checkpoint=mode, deferred_batch_norm=True))

    compare(job)


@every_mode
@pytest.mark.parametrize("tied", [False, True])
def test_tuples_with_masks_and_tokens(mode, tied):
    def job(lib):
        return train_and_evaluate(pipe_of(lib, translator(tied), [1, 2, 2, 1], chunks=4, checkpoint=mode), sentences)

    compare(job)


def test_batch_norm_without_recomputation():
    def job(lib):
        return train_and_evaluate(pipe_of(lib, blocks(2, nn.BatchNorm1d), [3, 5], chunks=4, checkpoint="never"))

    compare(job)


def train_one_head(lib, mode, chunks, used):
    fork = Apply(lambda x, left, right: (left(x), right(x)), nn.Linear(6, 6), nn.Linear(6, 6))
    heads = Apply(lambda pair, left, right: [left(pair[0]), right(pair[0])], nn.Linear(6, 2), nn.Linear(6, 2))
    pipe = pipe_of(lib, nn.Sequential(fork, heads, Apply(tuple)), [1, 2], chunks=chunks, checkpoint=mode)
    return train(pipe, sizes=[8], loss_of=lambda outputs: outputs[used].square().mean())


@pytest.mark.parametrize("chunks", [1, 4])
@pytest.mark.parametrize(("mode", "used"), [*((mode, 0) for mode in MODES), ("except_last", 1), ("never", 1)])
def test_unused_outputs_get_zeros_or_none_alike(mode, chunks, used):
    compare(lambda lib: train_one_head(lib, mode, chunks, used))


def test_a_loss_without_the_first_output_where_fairscale_forgot_to_recompute():
    with pytest.raises(IndexError, match="empty deque"):
        train_one_head(Library("fairscale"), "always", chunks=4, used=1)
    compare(lambda lib: train_one_head(lib, "always" if lib.name == "fs_compat" else "except_last", chunks=4, used=1))


@every_mode
def test_a_frozen_partition_and_an_input_without_gradient(mode):
    def job(lib):
        model = blocks(2)
        model[0].requires_grad_(False)
        pipe = pipe_of(lib, model, [4, 4], chunks=4, checkpoint=mode)
        return train(pipe, lambda count, device: rows(count, device).detach(), sizes=[8])

    compare(job)


@every_mode
def test_checkpointed_layers(mode):
    def job(lib):
        model = nn.Sequential(*(lib.checkpoint_wrapper(blocks(1)) for _ in range(3)))
        pipe = pipe_of(lib, model, [2, 1], chunks=4, checkpoint=mode)
        pipe(rows(11, "cpu")).square().mean().backward()
        return [parameter.grad for parameter in pipe.parameters()]

    compare(job)


@every_mode
def test_a_retained_graph_and_autograd_grad(mode):
    def job(lib):
        pipe, batch = pipe_of(lib, blocks(2), [4, 4], chunks=2, checkpoint=mode), rows(4, "cpu")
        loss = pipe(batch).sum()
        loss.backward(retain_graph=True)
        return torch.autograd.grad(loss, batch), [parameter.grad for parameter in pipe.parameters()]

    compare(job)


@every_mode
def test_the_order_of_passes_and_their_flags(mode):
    def job(lib):
        flags, calls = lib.module("nn.pipe"), []

        def spy(stage):
            def note(x):
                calls.append((stage, x[0].item(), flags.is_checkpointing(), flags.is_recomputing()))
                calls.append(
                    (torch.is_grad_enabled(), lib.module("nn.checkpoint.checkpoint_activations").is_recomputing())
                )
                return x * 1

            return Apply(note)

        pipe = pipe_of(lib, nn.Sequential(spy(0), spy(1), spy(2)), [1, 1, 1], chunks=3, checkpoint=mode)
        batch = torch.arange(3.0, requires_grad=True)
        pipe(batch).sum().backward()
        with torch.no_grad():
            pipe(batch)
        pipe.eval()(batch).sum().backward()
        with torch.inference_mode():
            pipe(batch.detach())
        return calls, flags.is_checkpointing(), flags.is_recomputing()

    compare(job)


def test_a_partition_that_starts_in_place():
    def job(lib):
        model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 6))
        return train(pipe_of(lib, model, [1, 2], chunks=2, checkpoint="never"), sizes=[4])

    compare(job)


def test_members():
    def job(lib):
        model = blocks(1)
        model.add_module("head", nn.Linear(6, 2))
        pipe = pipe_of(lib, model, iter([2, 3]), ["cpu"] * 3, chunks="2")
        assert list(pipe) == list(model) == [pipe[at] for at in range(5)] == [pipe[at] for at in range(-5, 0)]
        for index in [5, -6]:
            with pytest.raises(IndexError):
                pipe[index]
        members = len(pipe), pipe.balance, pipe.devices, pipe.chunks, pipe.checkpoint, type(pipe.partitions)
        return members, repr(pipe), pipe.to(torch.float64).state_dict(), pipe.to(dtype=torch.half).state_dict()

    compare(job)


def test_an_empty_module():
    compare(lambda lib: pipe_of(lib, nn.Sequential(), [])(rows(2, "cpu")))


def test_a_subclass():
    def job(lib):
        class Scaled(lib.module("nn.pipe").Pipe):
            def __init__(self):
                super().__init__(blocks(2), [4, 4], devices=["cpu", "cpu"], chunks=2)
                self.scale = nn.Parameter(torch.ones(6))

            def forward(self, x):
                return super().forward(x) * self.scale

        return train_and_evaluate(Scaled())

    compare(job)


def test_split_module():
    def job(lib):
        partitions, balance, devices = lib.module("nn.pipe.pipe").split_module(blocks(1), (1, 3), ["cpu"] * 3)
        return partitions.state_dict(), balance, devices

    compare(job)


@pytest.mark.parametrize(
    "path",
    [
        "pipe.Pipe",
        "pipe.split_module",
        "pipe.verify_module",
        "pipe.verify_splitting",
        "pipe.recommend_auto_balance",
        "balance.balance_by_time",
        "balance.balance_by_size",
        "batchnorm.DeferredBatchNorm",
    ],
)
def test_signatures(path):
    def job(lib):
        module, name = path.split(".")
        parameters = inspect.signature(getattr(lib.module(f"nn.pipe.{module}"), name)).parameters
        return [(one.name, one.kind, one.default) for one in parameters.values()]

    compare(job)


@pytest.mark.parametrize("libraries", [("fairscale", "fs_compat"), ("fs_compat", "fairscale")])
def test_saved_state_loads_in_the_other_library(libraries, tmp_path):
    old, new = (
        pipe_of(Library(name), blocks(2, nn.BatchNorm1d), [3, 5], chunks=2, deferred_batch_norm=True)
        for name in libraries
    )
    train(old, sizes=[8])
    torch.save(old.state_dict(), tmp_path / "state.pt")
    new.load_state_dict(torch.load(tmp_path / "state.pt"))
    batch = rows(4, "cpu")
    assert_same(new.eval()(batch), old.eval()(batch))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_trains_its_own_weights(duplicate):
    """fairscale's Pipe cannot be copied, so there the original trains."""

    def job(lib):
        pipe = pipe_of(lib, blocks(2, nn.BatchNorm1d), [3, 5], chunks=2, deferred_batch_norm=True)
        pipe(rows(4, "cpu"))
        return train_and_evaluate(pipe if lib.name == "fairscale" else duplicate(pipe))

    compare(job)


def uneven_costs():
    chance = random.Random(0)
    for _ in range(200):
        yield [chance.choice([0, 1, 5, chance.randrange(1000)]) for _ in range(chance.randint(1, 20))]


def test_costs_are_cut_at_the_same_places():
    """With more partitions, fairscale's search may leave one empty, which Pipe refuses, or never end."""
    for costs in uneven_costs():
        for count in range(1, len(costs) // 4 + 1):
            theirs = [len(block) for block in solve(costs, count)]
            assert _even_blocks(costs, count) == theirs or 0 in theirs, (costs, count)


def test_every_partition_gets_a_layer():
    for costs in uneven_costs():
        for count in range(1, len(costs) + 1):
            balance = _even_blocks(costs, count)
            assert len(balance) == count and sum(balance) == len(costs) and min(balance) > 0, (costs, count)


def test_balance_by_time_gives_the_slow_layers_partitions_of_their_own(monkeypatch):
    now = [0.0]
    for clock in ["time", "perf_counter"]:
        monkeypatch.setattr(f"time.{clock}", lambda: now[0])

    def taking(seconds):
        def work(x, layer):
            now[0] += seconds
            return layer(x)

        return Apply(work, nn.Linear(6, 6))

    def job(lib):
        model = nn.Sequential(*map(taking, [1, 1, 1, 1, 1, 1, 9, 9, 9]))
        balance = lib.module("nn.pipe.balance").balance_by_time(3, model, rows(2, "cpu"), timeout=50, device="cpu")
        return balance, [parameter.grad for parameter in model.parameters()]

    assert compare(job)[0][0] > 3


def data_parallel(lib):
    def run(wrap, mode, sharded):
        torch.manual_seed(0)
        pipe = pipe_of(lib, blocks(2), [4, 4], chunks=4, checkpoint=mode)
        optimizer = torch.optim.Adam(pipe.parameters())
        if sharded:
            optimizer = lib.module("optim.oss").OSS(pipe.parameters(), torch.optim.Adam)
        model = wrap(pipe, optimizer)
        torch.manual_seed(torch.distributed.get_rank())
        for _ in range(2):
            optimizer.zero_grad()
            model(rows(11, "cpu")).square().mean().backward()
            optimizer.step()
        return pipe.state_dict()

    def ddp(pipe, optimizer):
        return nn.parallel.DistributedDataParallel(pipe)

    def sharded_ddp(pipe, optimizer):
        return lib.ShardedDataParallel(pipe, optimizer, reduce_buffer_size=0)  # fairscale's buckets miss zero_grad().

    results = [run(ddp, "never", False), run(ddp, "never", True), run(sharded_ddp, "never", True)]
    results.append(run(lambda pipe, optimizer: pipe, "except_last", True))
    with pytest.raises(RuntimeError, match="ready only once"):
        run(ddp, "except_last", False)
    return results


def test_inside_data_parallelism_and_under_oss():
    assert_same(on_fs_compat(data_parallel, 2), on_fairscale(data_parallel, 2))
