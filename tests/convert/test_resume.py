"""A run that stops on fairscale and goes on through `convert` follows the run that never stopped."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from fs_compat._messages import CompatibilityWarning
from fs_compat.convert import convert
from fs_compat.convert._matching import assignments
from tests.convert.saving import Network, adamw, local, save_all, save_rank, sharded, train
from tests.support.before_and_after import averaging_fully_shard
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import on_fairscale, on_fs_compat
from tests.support.ranks import on_ranks

FULL = StateDictOptions(full_state_dict=True)
BEFORE, AFTER = range(3), range(3, 6)
# How the model was wrapped, and what of it and of the optimizer was saved.
CASES = [
    *(f"{wrapping} {model} per-rank" for wrapping in ("flat", "unflat") for model in ("local", "full", "full+meta")),
    *(f"flat {model} gathered" for model in ("local", "full", "full+meta")),
    "grouped local per-rank",
]


def start(lib, wrapping):
    model = sharded(lib, flatten_parameters=wrapping == "flat")
    return model, adamw(model, grouped=wrapping == "grouped")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The folder of three ranks' checkpoints, and each wrapping's weights at the end of the uninterrupted run."""
    folder = tmp_path_factory.mktemp("stopped")

    def job(lib):
        ends = {}
        for wrapping in ("flat", "unflat", "grouped"):
            model, optimizer = start(lib, wrapping)
            train(model, optimizer, BEFORE)
            for case in (case for case in CASES if case.split()[0] == wrapping):
                _, weights, state = case.split()
                saved = local(model) if weights == "local" else {"weights": model.state_dict()}
                if weights == "full+meta":
                    saved["meta"] = model.local_metadata_dict()
                saved["optimizer"] = optimizer.state_dict()
                if state == "gathered":
                    intact = copy.deepcopy(saved["optimizer"])
                    saved["optimizer"] = model.gather_full_optim_state_dict(optimizer)
                    optimizer.load_state_dict(intact)  # Gathering turns the live optimizer's step into a number.
                if weights == "local" or state == "per-rank" or dist.get_rank() == 0:
                    save_rank({**saved, "step": len(BEFORE)}, folder / case)
            train(model, optimizer, AFTER)
            ends[wrapping] = model.state_dict()
        return ends

    return folder, on_fairscale(job, 3)[0]


def on_fully_shard(case):
    model = averaging_fully_shard(Network(averaging_fully_shard))
    return model, adamw(model, grouped=case.startswith("grouped"))


def test_three_ranks_of_fairscale_go_on_as_two_of_fully_shard(stopped, tmp_path):
    folder, ends = stopped
    for case in CASES:
        convert(folder / case, tmp_path / f"{case}.pt")
        convert(folder / case, tmp_path / case)

    def from_file(case, with_optimizer=True):
        model, optimizer = on_fully_shard(case)
        checkpoint = torch.load(tmp_path / f"{case}.pt")
        set_model_state_dict(model, checkpoint["weights"], options=FULL)
        if with_optimizer:
            set_optimizer_state_dict(model, optimizer, checkpoint["optimizer"], options=FULL)
        train(model, optimizer, range(checkpoint["step"], AFTER.stop))
        return get_model_state_dict(model, options=FULL)

    def from_folder(case):
        model, optimizer = on_fully_shard(case)
        checkpoint = dict(zip(("weights", "optimizer"), get_state_dict(model, optimizer), strict=True), step=0)
        dcp.load(checkpoint, checkpoint_id=tmp_path / case)
        set_state_dict(
            model, optimizer, model_state_dict=checkpoint["weights"], optim_state_dict=checkpoint["optimizer"]
        )
        train(model, optimizer, range(checkpoint["step"], AFTER.stop))
        return get_model_state_dict(model, options=FULL)

    def job():
        return {case: [from_file(case), from_folder(case)] for case in CASES}, from_file(CASES[0], with_optimizer=False)

    resumed, forgetful = on_ranks(job, 2)[0]
    ends = {wrapping: {key: end[key] for key in forgetful} for wrapping, end in ends.items()}
    assert_same(resumed, {case: [ends[case.split()[0]]] * 2 for case in CASES}, TOLERANCE[torch.float32])
    with pytest.raises(AssertionError, match="not close"):
        assert_same(forgetful, ends["flat"], TOLERANCE[torch.float32])


@pytest.mark.parametrize("ranks", [1, 2])
def test_three_ranks_of_fairscale_go_on_as_another_number(stopped, ranks, tmp_path):
    folder, ends = stopped
    for case in CASES:
        convert(folder / case, tmp_path / case, ranks=ranks)

    def resume(lib, case):
        wrapping, weights, state = case.split()
        model, optimizer = start(lib, wrapping)
        checkpoint = torch.load(tmp_path / case / f"rank{dist.get_rank()}.pt")
        model.local_state_dict()  # Without a first use, fairscale cannot load nested units.
        model._lazy_init()
        (model.load_local_state_dict if weights == "local" else model.load_state_dict)(checkpoint["weights"])
        if state == "gathered":
            gathered = torch.load(tmp_path / case / "rank0.pt")["optimizer"]
            checkpoint["optimizer"] = model.get_shard_from_optim_state_dict(gathered)
        optimizer.load_state_dict(checkpoint["optimizer"])
        train(model, optimizer, AFTER)
        return model.state_dict()

    resumed = on_fairscale(lambda lib: {case: resume(lib, case) for case in CASES}, ranks)[0]
    assert_same(resumed, {case: ends[case.split()[0]] for case in CASES}, TOLERANCE[torch.float32])


@pytest.mark.parametrize("wrapping", ["flat", "unflat"])
def test_the_files_of_fs_compat_convert_as_those_of_fairscale(stopped, wrapping, command, tmp_path):
    def job(lib):
        model, optimizer = start(lib, wrapping)
        train(model, optimizer, BEFORE)
        save_rank({**local(model), "optimizer": optimizer.state_dict()}, tmp_path / "in")
        save_rank(model.local_state_dict(), tmp_path / "bare")

    def merged(folder):
        convert(folder, tmp_path / "out.pt", force=True)
        checkpoint = torch.load(tmp_path / "out.pt")
        return dict(sorted(checkpoint["weights"].items())), checkpoint["optimizer"]

    on_fs_compat(job, 3)
    assert_same(merged(tmp_path / "in"), merged(stopped[0] / f"{wrapping} local per-rank"), TOLERANCE[torch.float32])
    assert "--metadata" in command(tmp_path / "bare/rank0.pt")[1]


def test_a_step_that_was_saved_as_a_number_becomes_a_tensor_for_each_name(saved, tmp_path):
    for file in saved:
        for entry in file["optimizer"]["state"].values():
            entry["step"] = 2
    convert(save_all(saved, tmp_path / "in"), tmp_path / "out.pt")
    state = torch.load(tmp_path / "out.pt")["optimizer"]["state"]
    assert sorted(state) == sorted(name for name, _ in Network().named_parameters())
    assert_same([entry["step"] for entry in state.values()], [torch.tensor(2.0)] * len(state))
    assert len({entry["step"].data_ptr() for entry in state.values()}) == len(state)


def test_an_optimizer_in_files_of_its_own(saved, tmp_path):
    convert(save_all(saved, tmp_path / "together"), tmp_path / "together.pt")
    save_all([file.pop("optimizer") for file in saved], tmp_path / "apart", "worker{}_optimizer.pt")
    save_all(saved, tmp_path / "apart", "worker{}_model.pt")
    convert(tmp_path / "apart/*_model.pt", tmp_path / "apart.pt", optimizer_files=tmp_path / "apart/*_optimizer.pt")
    assert_same(*(torch.load(tmp_path / name)["optimizer"] for name in ("apart.pt", "together.pt")))


def test_units_of_one_size_in_two_groups_are_not_guessed_at(saved, command, tmp_path):
    convert(save_all(saved, tmp_path / "one"), tmp_path / "one.pt")
    for file in saved:  # as if the second block had been given a group of its own, listed first
        (group,), state = file["optimizer"]["param_groups"], file["optimizer"]["state"]
        file["optimizer"] = {
            "state": {0: state[2], 1: state[0], 2: state[1]},
            "param_groups": [{**group, "params": [0]}, {**group, "params": [1, 2]}],
        }
    status, text = command(save_all(saved, tmp_path / "two"), "-o", tmp_path / "two.pt")
    assert status == 1 and "more than one way" in text and "--param-order" in text
    assert list(torch.load(tmp_path / "two.pt")) == ["weights", "step"]

    names = ["blocks.1._fsdp_wrapped_module.flat_param_0", "flat_param_0", "blocks.0.flat_param_0", ""]
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "order.txt").write_bytes("\r\n".join(names).encode(encoding))
        assert (
            command(tmp_path / "two", "-o", tmp_path / "two.pt", "--force", "--param-order", tmp_path / "order.txt")[0]
            == 0
        )
    one, two = (torch.load(tmp_path / name)["optimizer"] for name in ("one.pt", "two.pt"))
    assert_same({name: two["state"][name] for name in one["state"]}, one["state"])
    assert two["param_groups"][0]["params"][0] == "blocks.1.0.weight"


def test_a_buffer_that_could_hide_in_the_padding_is_not_taken_for_a_parameter(saved, full, tmp_path):
    full["blocks.0.scale"] = torch.tensor([0.5])  # 202 elements over 3 ranks leave room for two more
    save_all([{"model": full, "optimizer": file["optimizer"]} for file in saved], tmp_path / "in")
    with pytest.warns(CompatibilityWarning, match="'optimizer' is left out.*--metadata"):
        convert(tmp_path / "in", tmp_path / "out.pt")


def test_one_share_of_an_optimizer_is_not_passed_off_as_the_whole(saved, full, command, tmp_path):
    torch.save({"model": full, "optimizer": saved[0]["optimizer"]}, tmp_path / "in.pt")
    assert command(tmp_path / "in.pt", "-o", tmp_path / "out.pt")[0] == 1
    assert_same(torch.load(tmp_path / "out.pt"), {"model": full})


@pytest.mark.parametrize(
    ("groups", "slots", "expected"),
    [
        ([[4, 4], [2, 2]], [4, 2, 4, 2], [((0, 2), (1, 3))]),
        ([[4, None]], [9, 4, 2], [((1, 2),)]),
        ([[2, 4]], [4, 2], []),
        ([[4]], [4, 3, 4], [((0,),), ((2,),)]),
        ([[1]] * 40, [1] * 40, None),
    ],
)
def test_matching_positions_to_parameters(groups, slots, expected):
    found = assignments(groups, slots)
    assert (found and sorted(found)) == expected
