"""The legacy examples verify, each for one target.

`VERIFY_EVERY_EXAMPLE=1 pytest tests/verify/test_examples.py` runs each for every target.
"""

import functools
import itertools
import os
import re
from pathlib import Path

import pytest

from codemods.migrate import Settings, Target, plan
from codemods.verify import versions
from codemods.verify.request import Request
from codemods.verify.verification import verify
from tests.support.before_and_after import require_torch_for
from tests.verify.projects import assert_passes

EXAMPLES = Path(__file__).parents[2] / "legacy_examples"
COMMANDS = re.findall(r"^\| `([^`]+)` \|", (EXAMPLES / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
CASES = list(zip(COMMANDS, itertools.cycle([Target.FSDP2, Target.FSDP1, Target.COMPAT])))
if os.environ.get("VERIFY_EVERY_EXAMPLE"):
    CASES = list(itertools.product(COMMANDS, Target))


@pytest.fixture(scope="module", autouse=True)
def plan_once_for_each_target():
    """Every example is in the one folder, and so in the one plan."""
    planned = functools.cache(lambda settings: plan([EXAMPLES], settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(versions, "plan", lambda paths, settings: planned(settings))
        yield


def test_every_example_is_listed():
    named = {command.removeprefix("-m ").replace("/", ".").partition(".")[0] for command in COMMANDS}
    assert named == {path.stem for path in EXAMPLES.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}


@pytest.mark.parametrize(("command", "target"), CASES, ids=[f"{command} {target.value}" for command, target in CASES])
def test_an_example_verifies(environment, command, target):
    require_torch_for(target.value)
    result = verify(Request(EXAMPLES, command.split(), Settings(target=target), steps=2), environment)
    assert_passes(result)
    assert (result.ranks, len(result.rows())) == (8 if command == "nested_wrap_cuda.py" else 2, 2)
    assert not any("fairscale" in note for note in result.notes)


def test_the_llama_example_verifies_as_an_inference_script(environment):
    result = verify(Request(EXAMPLES, ["llama_style.py", "--generate", "30"]), environment)
    assert result.summary == "Outputs are the same bit for bit, over 20 calls on 2 ranks."
    assert {call["module"] for call in result.comparison["calls"]} == {"Decoder"}
