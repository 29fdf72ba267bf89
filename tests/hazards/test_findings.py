"""What no rewrite can mend is reported at its line, and the nearest sound code is not."""

import pytest

from tests.support.before_and_after import assert_same_results, rewrite, sources
from tests.support.legacy_programs import TARGETS, Program, assert_reported
from tests.support.ranks import RankError

RANK0_ONLY = """
def rank0_only(function):
    def on_rank_0(*args, **kwargs):
        if dist.get_rank() == 0:
            return function(*args, **kwargs)

    return on_rank_0
"""
# Each hangs on fairscale, so none is run. The finding may point at either of the lines marked "here".
HANGS = {
    "a forward": "if dist.get_rank() == 0:  # here\n    print(model(batch(0)))  # here",
    "a state dict": "rank = dist.get_rank()\nif rank == 0:  # here\n    torch.save(model.state_dict(), 'file')  # here",
    "a clip": "if not dist.get_rank():  # here\n    print(model.clip_grad_norm_(1.0))  # here",
    "an else branch": "if dist.get_rank() != 0:\n    pass\nelse:\n    print(model.state_dict())  # here",
    "an early return": (
        "def store(model):\n    if dist.get_rank() > 0:  # here\n        return\n"
        "    torch.save(model.state_dict(), 'file')  # here\n\nstore(model)"
    ),
    "a call of a helper": (
        "def evaluate(net):\n    return net(batch(0))  # here\n\nif dist.get_rank() == 0:\n    evaluate(model)  # here"
    ),
    "a decorator": (
        f"{RANK0_ONLY}\n@rank0_only  # here\ndef evaluate(net):  # here\n    return net(batch(0))  # here\n\n"
        "evaluate(model)  # here"
    ),
}
SOUND = {
    "only the write": "weights = model.state_dict()\nif dist.get_rank() == 0:\n    torch.save(weights, 'file')",
    "a plain model": "plain = mlp()\nif dist.get_rank() == 0:\n    print(plain(batch(0)), plain.state_dict())",
    "a step count": "for step in range(4):\n    if step == 0:\n        print(model.state_dict())",
    "a decorated logger": f"{RANK0_ONLY}\n@rank0_only\ndef log(value):\n    print(value)\n\nlog(model(batch(0)))",
}


def rewritten(tmp_path, source, target, *options):
    original = Program("program", source).write(tmp_path / "original")
    return original, rewrite(original, tmp_path / "rewritten", target, *options)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", HANGS)
def test_a_collective_call_on_rank_0_only_is_reported(tmp_path, name, target):
    original, result = rewritten(tmp_path, f"model = FSDP(mlp())\n{HANGS[name]}", target)
    assert_reported(result, original, "# here")
    assert result.exit_code == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SOUND)
def test_sound_work_on_rank_0_is_not_reported(tmp_path, name, target):
    _, result = rewritten(tmp_path, f"model = FSDP(mlp())\n{SOUND[name]}", target)
    assert (result.libraries, result.exit_code) == (set(), 0), result


SEEDED_BY_RANK = """
    torch.manual_seed(1 + dist.get_rank())
    model = FSDP(mlp())
    model.load_state_dict({name: torch.full_like(value, 0.1) for name, value in mlp().state_dict().items()})
    fit(model)
    """


def test_a_seed_that_differs_by_rank_gets_a_note_and_holds_nothing_back(bench):
    bench.check(Program("seeded", SEEDED_BY_RANK, reports="manual_seed"), "fsdp2")


@pytest.mark.parametrize("target", ["compat", *TARGETS])
def test_a_try_that_would_hide_a_missing_fs_compat_is_reported(tmp_path, target):
    source = """
        try:  # here
            from fairscale.nn import FullyShardedDataParallel as FSDP  # here
        except:  # here
            pass

        class Custom(FSDP):
            pass
        """
    original, result = rewritten(tmp_path, source, target)
    assert result.libraries == {"fs_compat"}
    assert_reported(result, original, "# here")


RESUMING = """
    model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))
    optimizer = sgd(model.parameters())
    file = f"../../optimizer{dist.get_rank()}"
    if os.path.exists(file):
        model.load_state_dict(torch.load("../../model"))
        optimizer.load_state_dict(torch.load(file))  # here
    train(model, optimizer)
    weights, state = model.state_dict(), optimizer.state_dict()  # here
    dist.barrier()
    torch.save(state, file)
    if dist.get_rank() == 0:
        torch.save(weights, "../../model")
    """


@pytest.mark.parametrize("target", TARGETS)
def test_an_old_optimizer_file_resumes_exactly_or_fails_loudly(bench, tmp_path, target):
    original, result = rewritten(tmp_path, RESUMING, target)

    def resume(project, with_fairscale):
        folder = bench.new_folder("resume")
        bench.ranks[True].run(original, ["main.py"], folder / "first" / "run")
        return bench.ranks[with_fairscale].run(project, ["main.py"], folder / "second" / "run")

    expected = resume(original, with_fairscale=True)
    try:
        after = resume(result.project, with_fairscale=False)
    except RankError:
        assert_reported(result, original, "# here")
        assert "convert" in result.report
    else:
        assert_same_results(after, expected)


DOUBTFUL = """
    model = FSDP(mlp())
    print([p.data.sum().item() for p in model.parameters()])
    """


def test_a_feature_that_is_held_back_names_the_line(tmp_path):
    original, result = rewritten(tmp_path, DOUBTFUL, "fsdp2")
    assert result.libraries == {"fs_compat"}
    assert_reported(result, original, "p.data")


def test_unsafe_goes_to_plain_torch_and_marks_the_doubt(tmp_path):
    _, result = rewritten(tmp_path, DOUBTFUL, "fsdp2", "--unsafe")
    assert not result.libraries
    lines = sources(result.project)["main.py"].splitlines()
    [doubt] = [index for index, line in enumerate(lines) if line.startswith("print(")]
    assert "# TODO(fs-migrate)" in "".join(lines[doubt - 1 : doubt + 1])
