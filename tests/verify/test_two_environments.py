"""--original-python tells the upgrade from the migration.

Here both interpreters have one torch, and the script acts out what a release changes. See also test_old_torch.py.
"""

import json
import shlex
import sys

import pytest

from codemods.verify.environment import Environment
from tests.verify.projects import edited, migrate_by_hand, single

OTHER_NUMBERS = "if 'OLD_RELEASE' in os.environ: torch.rand(1)"
OTHER_ARITHMETIC = "if 'OLD_RELEASE' in os.environ: nn.Tanh.forward = lambda self, inputs: 1.1 * inputs.tanh()"


@pytest.fixture(scope="module")
def old_environment(tmp_path_factory):
    python = tmp_path_factory.mktemp("old") / "python"
    python.write_text(f'#!/bin/sh\nOLD_RELEASE=1 exec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    with Environment(str(python)) as old:
        yield old


@pytest.fixture
def started(environment, old_environment):
    return [environment, old_environment]


@pytest.fixture
def across(run, project, old_environment):
    def call(old, new, *mistake):
        migrate_by_hand(project, old, new | {"train.py": edited(new["train.py"], *mistake)})
        options = ["--against", "HEAD", "--original-python", old_environment.python, "--steps", "2"]
        return json.loads(run(project, *options, "--output-format", "json", "--", "train.py")[1])

    return call


def test_each_side_runs_in_its_own(across):
    result = across(*single("assert ('OLD_RELEASE' in os.environ) == ('fairscale' in checkpoint.__module__)"))
    assert (result["verdict"], result["cause"]) == ("identical", None)
    assert "with fairscale 0.4.13, and the rewrite on torch" in result["notes"][0]


@pytest.mark.parametrize("release", ["", OTHER_NUMBERS], ids=["alone", "among other random numbers"])
def test_a_mistake_is_laid_to_the_migration(across, release):
    result = across(*single(release), "lr=0.1", "lr=0.2")
    assert (result["verdict"], result["cause"]) == ("different", "migration")
    assert result["differences"][0]["detail"] == "its update is 2 times the original's size"


def test_other_random_numbers_are_no_fault_of_the_migration(across):
    result = across(*single(OTHER_NUMBERS))
    assert (result["verdict"], result["cause"]) == ("identical", "random numbers")
    assert result["not_compared"][0].startswith("The upgrade itself.")


@pytest.mark.parametrize(
    ("release", "cause"),
    [
        ("if 'OLD_RELEASE' in os.environ: nn.init.uniform_ = lambda bias, *_: bias.data.uniform_()", "random numbers"),
        (OTHER_ARITHMETIC, "upgrade"),
    ],
    ids=["other weights from the same draws", "other arithmetic"],
)
def test_the_cause_in_an_inference_script(across, release, cause):
    versions = single(release)
    for files in versions:
        files["train.py"] = files["train.py"].partition("optimizer = ")[0] + "model(torch.ones(4))"
    assert across(*versions)["cause"] == cause


def test_other_arithmetic_is_laid_to_the_upgrade(across):
    result = across(*single(OTHER_ARITHMETIC))
    assert (result["verdict"], result["cause"]) == ("different", "upgrade")


def test_an_entry_that_only_one_release_saves_is_left_out_and_named(across):
    result = across(
        *single(after="torch.save({'lr': 1, **dict.fromkeys(os.environ.keys() & {'OLD_RELEASE'})}, 'a.pt')")
    )
    assert result["verdict"] == "identical"
    assert result["not_compared"][0].startswith("a.pt['OLD_RELEASE']: it differs between torch")


@pytest.mark.parametrize(("release", "verdict"), [(OTHER_NUMBERS, "could not tell"), (OTHER_ARITHMETIC, "different")])
def test_no_cause_is_named_if_the_original_runs_only_in_its_own(across, release, verdict):
    (old, _), (_, new) = single(f"{release}\nos.environ['OLD_RELEASE']"), single()
    result = across(old, new)
    assert (result["verdict"], result["cause"]) == (verdict, None)
    assert "The cause may be the migration or the upgrade" in result["summary"]
