"""A file's layout, comments and line ends do not change what its rewrite means."""

import ast
import itertools
import random
from pathlib import Path

import pytest

from codemods.analysis.outcomes import Target
from codemods.migrate import Settings, apply, plan
from tests.cli.layouts import relaid
from tests.files.helpers import read_tree, write_tree

EXAMPLES = Path(__file__).parents[2] / "legacy_examples"
PROGRAMS = sorted(path.name for path in EXAMPLES.iterdir() if path.suffix == ".py" or any(path.glob("*.py")))


def meaning(data):
    """The tree, with each run of imports as a set: where a new one goes rightly depends on the blank lines."""
    tree = ast.parse(data)
    for node in ast.walk(tree):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list):
                runs = itertools.groupby(block, lambda statement: isinstance(statement, ast.Import | ast.ImportFrom))
                block[:] = [each for is_import, run in runs for each in (one_by_one(run) if is_import else run)]
    return [line.strip() for line in ast.unparse(tree).splitlines()]  # A helper's docstring follows the indentation.


def one_by_one(imports):
    singles = [type(each)(**{**vars(each), "names": [alias]}) for each in imports for alias in each.names]
    return sorted(singles, key=ast.dump)


def migrated(root, files, target):
    migration = apply(plan([write_tree(root, files)], Settings(target)))
    assert plan([root], Settings(target)).changes == []
    return read_tree(root), sorted({finding.kind.code for finding in migration.findings})


def check(tmp_path, files, target, seeds):
    expected, codes = migrated(tmp_path / "clean", files, target)
    assert expected != files
    for seed in seeds:
        generator = random.Random(seed)
        variants = {name: relaid(data.decode(), generator) for name, data in files.items()}
        result, found = migrated(tmp_path / str(seed), {name: data for name, (data, _) in variants.items()}, target)
        assert found == codes, f"seed {seed}"
        for name, (data, comments) in variants.items():
            assert meaning(result[name]) == meaning(expected[name]), f"seed {seed}"
            assert [each for each in comments if each.encode() not in result[name]] == [], f"seed {seed}"
            if data.count(b"\r\n") == data.count(b"\n") > 0:
                assert result[name].count(b"\r\n") == result[name].count(b"\n"), f"seed {seed}"


@pytest.mark.parametrize("target", Target, ids=lambda target: target.value)
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_examples_in_random_layouts(tmp_path, program, target):
    paths = [path for path in EXAMPLES.rglob("*.py") if path.is_relative_to(EXAMPLES / program)]
    files = {path.relative_to(EXAMPLES).as_posix(): path.read_bytes() for path in paths}
    check(tmp_path, files, target, seeds=[f"{program}-{target.value}-{number}" for number in range(3)])
