"""Whatever keeps a comparison from meaning anything is said, and never passes."""

import pytest

from codemods.verify.request import VerifyError
from codemods.verify.result import Verdict
from tests.verify.projects import SMALL, assert_passes, both, edited, single


def summary(result):
    assert result.verdict is Verdict.UNKNOWN
    return result.summary


@pytest.mark.parametrize(
    ("fault", "sentence", "last_line"),
    [
        ("raise KeyError('lost')", "The rewrite failed on rank 1.", "KeyError: 'lost'"),
        ("os.kill(os.getpid(), 9)", "The rewrite was killed by SIGKILL on rank 1.", "about to fail"),
    ],
)
def test_a_crash_names_its_side_and_rank(prove, fault, sentence, last_line):
    wrong = edited(
        SMALL,
        "    loss.backward()",
        f"    if rank == 1:\n        print('about to fail')\n        {fault}\n    loss.backward()",
    )
    result = prove(*both(SMALL, new_train=wrong))
    assert summary(result) == sentence
    assert "about to fail" in result.excerpts[0].lines
    assert result.excerpts[0].lines[-1] == last_line


def test_a_crash_in_a_spawned_rank(prove):
    result = prove(*single("torch.multiprocessing.spawn(lambda rank: 1 / (2 - rank) and time.sleep(600), nprocs=3)"))
    assert summary(result) == "The original failed on rank 2."
    assert result.excerpts[0].lines[-1] == "ZeroDivisionError: division by zero"


def test_a_hang_shows_the_call_that_only_rank_0_makes(prove):
    train = edited(SMALL, "for step in", "if rank == 0:\n    full_state(model)\ndist.barrier()\nfor step in")
    result = prove(*both(train), ranks=3, timeout=20)
    assert summary(result) == "The original did not end within 20 seconds (--timeout)."
    stacks = {excerpt.title: [line.strip() for line in excerpt.lines] for excerpt in result.excerpts}
    assert list(stacks) == ["Rank 0", "Ranks 1, 2"]
    assert stacks["Rank 0"][1] == "full_state(model)"
    assert stacks["Ranks 1, 2"][1] == "dist.barrier()"


def test_a_call_after_the_loop_that_only_rank_0_makes(prove):
    result = prove(
        *both(edited(SMALL, "state = full_state(model)\nif rank == 0:", "if rank == 0:\n    state = full_state(model)"))
    )
    assert summary(result) == "The original failed on rank 0. It waited for rank 1, which had already finished."
    assert "    state = full_state(model)" in result.excerpts[0].lines


def test_a_script_that_never_steps(prove):
    assert "without a step" in summary(prove(*single("sys.exit()")))


def test_a_script_that_is_not_repeatable(prove):
    assert summary(prove(*single("torch.seed()"))).startswith("The script is not repeatable. Two runs of the original")


def test_a_saved_time_is_left_out_and_named(prove):
    result = prove(*single(after="torch.save({'at': time.time_ns(), 'model': model.state_dict()}, 'a.pt')"))
    assert result.verdict is Verdict.IDENTICAL
    assert result.not_compared == ["a.pt['at']: it differs between runs of the original."]


def test_a_parameter_with_no_match(prove):
    old, new = single()
    new["train.py"] = edited(
        new["train.py"], "optimizer = ", "model = nn.Sequential(model[0], nn.Identity(), model[1])\noptimizer = "
    )
    assert summary(prove(old, new)) == "1.1.weight exists only in the original."


def test_a_loss_that_is_not_a_number(prove):
    old, new = single("torch.randn = lambda *shape: torch.full(shape, torch.nan)")
    assert summary(prove(old, new)) == "The original's loss is not finite at step 1."


def test_a_script_that_runs_none_of_the_change(prove):
    old, _ = single()
    assert "imports none of the changed files" in summary(prove(old | {"other.py": "1"}, {"other.py": "2"}))


def test_a_script_that_wants_more_ranks(prove):
    result = prove(*single("torch.distributed.init_process_group('nccl', rank=0, world_size=4)"))
    assert result.excerpts[0].lines == ["fs-migrate verify: the script asks for 4 ranks, so pass --ranks 4"]


def test_the_rewrite_cannot_find_fairscale(prove):
    old, new = single()
    new["library.py"] += """
import importlib.metadata, importlib.util
name = "fair" + "scale"
assert importlib.util.find_spec(name) is None and not list(importlib.metadata.distributions(name=name))
importlib.import_module(name + ".nn")
"""
    result = prove(old, new)
    assert summary(result) == "The rewrite failed on rank 0."
    assert result.excerpts[0].lines[-1] == "ModuleNotFoundError: No module named 'fairscale'"
    assert "looked for fairscale" in result.notes[0]


def test_a_rewrite_that_is_known_to_need_fairscale_gets_it(prove):
    old, new = single("from fairscale.nn import PipeRPCWrapper")
    result = prove(old, new)
    assert_passes(result)
    assert "still uses fairscale" in result.notes[0]


def test_the_end_of_a_script_may_fail_for_want_of_training(prove):
    result = prove(*single(after="assert step == 999, 'trained too little'"))
    assert_passes(result)
    assert "the original then failed (AssertionError: trained too little)" in result.not_compared[0]


@pytest.mark.parametrize("original", ["", "assert step == 999", "os.system('true')"])
def test_but_not_in_a_way_of_the_rewrites_own(prove, original):
    (old, _), (_, new) = single(after=original), single(after="model.local_state_dict()")
    assert summary(prove(old, new)) == "The rewrite failed on rank 0."


def test_a_working_tree_without_changes(prove):
    with pytest.raises(VerifyError, match="nothing to compare"):
        prove(single()[0], {})
