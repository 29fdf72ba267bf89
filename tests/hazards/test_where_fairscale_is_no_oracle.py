"""Programs that fairscale 0.4.13 gets wrong or cannot run. Each is compared with one that means the same."""

import re

import pytest

from tests.support.before_and_after import assert_same_results, require_torch_for, rewrite
from tests.support.legacy_programs import TARGETS, Program, safe

TORCH_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
BLOCKS = """
class Block(nn.Linear):
    def forward(self, hidden, scale=1.0):
        return super().forward(hidden).tanh() * scale

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = mlp()
        self.blocks = nn.ModuleList([Block(8, 8), Block(8, 8)])

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, scale=2.0)
        return x

model = Net()
"""


def run_both(bench, legacy, meaning, target):
    folder = bench.new_folder("program")
    result = rewrite(Program("legacy", legacy).write(folder / "legacy"), folder / "rewritten", target)
    print(result)
    assert "fairscale" not in result.libraries
    require_torch_for(target, result.report)
    expected = bench.run(Program("meaning", meaning).write(folder / "meaning"), with_fairscale=True)
    return result, bench.run(result.project), expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("wrapping", "offloads"),
    [
        ("", False),
        (", checkpoint_wrapper_fn=partial(checkpoint_wrapper, offload_to_cpu=False, checkpoint_impl=IMPL)", False),
        (", checkpoint_wrapper_fn=partial(checkpoint_wrapper, offload_to_cpu=True, checkpoint_impl=IMPL)", True),
        (", checkpoint_wrapper_fn=lambda block: checkpoint_wrapper(block, offload_to_cpu=True)", True),
    ],
    ids=["default", "partial", "partial with offload", "call with offload"],
)
def test_torchs_spellings_of_2022(bench, target, wrapping, offloads):
    legacy = (
        f"from {TORCH_WRAPPER} import apply_activation_checkpointing_wrapper, checkpoint_wrapper, CheckpointImpl\n"
        f"{BLOCKS}IMPL = CheckpointImpl.REENTRANT\n"
        f"apply_activation_checkpointing_wrapper(model{wrapping}, check_fn=lambda module: isinstance(module, Block))\n"
        "fit(model)\n"
    )
    result, after, expected = run_both(bench, legacy, f"{BLOCKS}fit(model)\n", target)
    assert not result.libraries
    assert_same_results(after, expected)
    assert bool(after.ranks[0].offloads) == offloads
    if not offloads:  # In 2022 an offloading wrapper recomputed nothing.
        assert after.ranks[0].linear_calls.total() == expected.ranks[0].linear_calls.total() + 3 * 2


OLD_AND_NEW = {
    "the old path of checkpoint_wrapper": (
        """
        from fairscale.nn.misc.checkpoint_activations import checkpoint_wrapper
        fit(nn.Sequential(mlp(), checkpoint_wrapper(mlp(), offload_to_cpu=False, maintain_forward_counter=True)))
        """,
        "fit(nn.Sequential(mlp(), checkpoint_wrapper(mlp())))",
    ),
    "enable_wrap with no wrapper class": (
        """
        with enable_wrap(flatten_parameters=True):
            model = wrap(nn.Sequential(wrap(mlp()), mlp()))
        fit(model)
        """,
        "fit(FSDP(nn.Sequential(FSDP(mlp()), mlp())))",
    ),
    "wrap with cls and activation_checkpoint": (
        """
        with enable_wrap():
            model = wrap(nn.Sequential(mlp(), wrap(mlp(), cls=FSDP, activation_checkpoint=True)))
        fit(model)
        """,
        "fit(FSDP(nn.Sequential(mlp(), FSDP(checkpoint_wrapper(mlp())))))",
    ),
    "auto_wrap with min_num_params": (
        """
        with enable_wrap():
            net = auto_wrap(nn.Sequential(mlp(), nn.Linear(8, 8)), min_num_params=100)
        fit(FSDP(net))
        """,
        "fit(FSDP(nn.Sequential(FSDP(mlp()), nn.Linear(8, 8))))",
    ),
    "a policy with no module_is_root": (
        """
        def policy(module, recurse, unwrapped_params):
            return recurse or unwrapped_params >= 100

        with enable_wrap(wrapper_cls=FSDP, auto_wrap_policy=policy):
            net = auto_wrap(nn.Sequential(mlp(), nn.Linear(8, 8)))
        fit(FSDP(net))
        """,
        "fit(FSDP(nn.Sequential(FSDP(mlp()), nn.Linear(8, 8))))",
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", OLD_AND_NEW)
def test_fairscales_older_spellings(bench, name, target):
    _, after, expected = run_both(bench, *OLD_AND_NEW[name], target)
    assert_same_results(after, expected)
    assert (after.ranks[0].units, after.ranks[0].linear_calls) == (
        expected.ranks[0].units,
        expected.ranks[0].linear_calls,
    )


# WRAP is checkpoint_wrapper in the legacy program, and nothing in the one that shows what it means.
WRONG_ON_FAIRSCALE = {
    "a deep copy": """
        net = nn.Sequential(WRAP(mlp()), mlp())
        average = copy.deepcopy(net)
        fit(net)
        print(average(batch(0)).sum().item())
        """,
    "a deep copy of a module changed in place": """
        net = nn.Sequential(mlp(), mlp())
        WRAP(net[0])
        average = copy.deepcopy(net)
        fit(net)
        print(average(batch(0)).sum().item())
        """,
    "a pickled module that was changed in place": """
        net = nn.Sequential(mlp(), mlp())
        WRAP(net[0])
        torch.save(net, f"model{dist.get_rank()}")
        fit(torch.load(f"model{dist.get_rank()}", weights_only=False))
        """,
    "a first block in a flat unit, which never trained": """
        fit(FSDP(nn.Sequential(WRAP(mlp()), mlp())))
        """,
    "a block among the other weights of a unit, which raised": """
        fit(FSDP(nn.Sequential(mlp(), WRAP(mlp()), mlp())))
        """,
    "a dict as the output": """
        class Block(nn.Linear):
            def forward(self, x):
                return {"hidden": super().forward(x)}

        block = WRAP(Block(8, 8))
        block(batch(0))["hidden"].sum().backward()
        print(block.weight.grad.sum().item())
        """,
}
# fairscale gave these no gradient. fs_compat gives them one, and the helper keeps to what fairscale did.
STORED_LOSSES = {
    "an auxiliary loss stored on self": """
        class Gate(nn.Linear):
            def forward(self, x):
                output = super().forward(x)
                self.penalty = output.pow(2).mean()
                return output

        gate = WRAP(Gate(8, 8))
        (gate(batch(0)).mean() + gate.penalty).backward()
        print(gate.weight.grad.sum().item())
        """,
    "an auxiliary loss stored on an argument": """
        class Gate(nn.Linear):
            def forward(self, x, context):
                output = super().forward(x)
                context.penalty = output.pow(2).mean()
                return output

        gate, context = WRAP(Gate(8, 8)), argparse.Namespace()
        (gate(batch(0), context).mean() + context.penalty).backward()
        print(gate.weight.grad.sum().item())
        """,
    "an auxiliary loss on features from a hook": """
        inner, features = mlp(), []
        inner[0].register_forward_hook(lambda module, inputs, output: features.append(output))
        (WRAP(inner)(batch(0)).mean() + features[0].pow(2).mean()).backward()
        print(inner[0].weight.grad.sum().item())
        """,
}


def with_and_without(source):
    return source.replace("WRAP", "checkpoint_wrapper"), source.replace("WRAP", "")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", WRONG_ON_FAIRSCALE)
def test_right_where_fairscale_is_wrong(bench, name, target):
    _, after, expected = run_both(bench, *with_and_without(WRONG_ON_FAIRSCALE[name]), target)
    assert_same_results(after, expected)


@pytest.mark.parametrize("target", TARGETS)
def test_statistics_move_once_under_a_pipe_and_a_checkpoint(bench, target):
    source = """
        from fairscale.nn import Pipe

        block = WRAP(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
        fit(Pipe(nn.Sequential(mlp(), block, mlp()), [2, 1], devices=["cpu"] * 2, chunks=2, checkpoint="always"))
        """
    legacy, unwrapped = with_and_without(source)
    result, after, expected = run_both(bench, legacy, unwrapped.replace("always", "never"), target)
    assert_same_results(after, expected)
    assert "FS467" in result.report


@pytest.mark.parametrize("name", STORED_LOSSES)
def test_a_stored_loss_trains_as_it_did_on_fairscale(bench, name):
    bench.check(safe(name, with_and_without(STORED_LOSSES[name])[0]), "fsdp2")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("a deep copy", "FS405"),
        ("a deep copy of a module changed in place", "FS405"),
        ("a first block in a flat unit, which never trained", "FS407"),
    ],
)
def test_results_that_change_are_reported_at_their_line(tmp_path, name, code):
    original = Program(name, with_and_without(WRONG_ON_FAIRSCALE[name])[0]).write(tmp_path / "original")
    result = rewrite(original, tmp_path / "rewritten", "fsdp2")
    assert re.search(rf"main.py:\d+:\d+: {code}", result.report) and "FS458" in result.report
