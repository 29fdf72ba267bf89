"""Where each example ends, and how its source reads."""

import io
import re
import subprocess
import sys
import tokenize

import pytest

from tests.examples.conftest import COMMANDS, LEGACY_EXAMPLES
from tests.support.before_and_after import rewrite, sources

TORCH_TARGETS = ["fsdp2", "fsdp1"]
ON_COMPAT = {
    "fastformer_helpers": ["fastformer_helpers/shard_helpers.py"],
    "fastformer_research": ["fastformer_research/funnel/wrappers.py"],
}


def comments(source):
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return [token.string for token in tokens if token.type == tokenize.COMMENT and "noqa" not in token.string]


@pytest.mark.parametrize(("target", "call"), [("fsdp2", "fully_shard("), ("fsdp1", "FSDP(")])
@pytest.mark.parametrize("name", ["nested_wrap.py", "fastformer"])
def test_the_first_examples_end_on_plain_torch(examples, name, target, call):
    result = examples.rewritten(name, target)
    assert (result.libraries, result.exit_code) == (set(), 0), result.report
    assert call in "".join(sources(result.project).values())


@pytest.mark.parametrize("name", COMMANDS)
def test_compat_changes_the_imports_and_nothing_else(examples, name):
    expected = {
        path: source.replace("from fairscale", "from fs_compat")
        for path, source in sources(examples.original(name)).items()
    }
    assert sources(examples.rewritten(name, "compat").project) == expected


@pytest.mark.parametrize("target", TORCH_TARGETS)
@pytest.mark.parametrize("name", COMMANDS)
class TestEveryExample:
    def test_ends_on_plain_torch_but_for_one_function(self, examples, name, target):
        result = examples.rewritten(name, target)
        on_compat = [path for path, source in sources(result.project).items() if "fs_compat" in source]
        assert "fairscale" not in result.libraries
        assert on_compat == ON_COMPAT.get(name, [])

    def test_a_second_run_changes_nothing(self, examples, tmp_path, name, target):
        once = examples.rewritten(name, target).project
        assert sources(rewrite(once, tmp_path / "twice", target).project) == sources(once)

    def test_going_through_compat_leaves_only_checkpointing_there(self, examples, tmp_path, name, target):
        def others(result):
            imports = re.findall(r"from fs_compat\S* import (.*)", "".join(sources(result.project).values()))
            return set(re.findall(r"\w+", " ".join(imports))) - {"checkpoint_wrapper"}

        in_two_steps = rewrite(examples.rewritten(name, "compat").project, tmp_path / "second", target)
        assert others(in_two_steps) == others(examples.rewritten(name, target))
        assert "FS460" in in_two_steps.report

    def test_sharding_may_follow_later(self, examples, tmp_path, name, target):
        first = rewrite(examples.original(name), tmp_path / "first", target, "--accept", "sharding")
        assert (
            rewrite(first.project, tmp_path / "second", target).libraries == examples.rewritten(name, target).libraries
        )

    def test_comments_are_kept(self, examples, name, target):
        after = sources(examples.rewritten(name, target).project)
        for path, source in sources(examples.original(name)).items():
            assert set(comments(source)) <= set(comments(after[path]))

    def test_no_unused_import_undefined_name_or_long_line(self, examples, name, target):
        rules = ["--isolated", "--no-cache", "--select", "F,E501", "--ignore", "F403,F405", "--line-length", "120"]
        command = [sys.executable, "-m", "ruff", "check", *rules, examples.rewritten(name, target).project]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("fastformer_helpers", "shard_helpers.py", "with enable_wrap(stored_options()):"),
        ("fastformer_helpers", "shard_helpers.py", "wrap()"),
        ("tango_style", "module_wrapping.py", "for name in names:"),
        ("flava_style.py", "flava_style.py", "logits = self.model("),
    ],
)
def test_each_planted_fault_is_reported_at_its_line(examples, name, file, text):
    [source] = [source for path, source in sources(examples.original(name)).items() if path.endswith(file)]
    [line] = [number for number, line in enumerate(source.splitlines(), 1) if line.strip().startswith(text)]
    result = examples.rewritten(name, "fsdp2")
    assert f"{file}:{line}:" in result.report
    assert result.exit_code == 1


def test_the_readme_lists_every_example():
    commands = re.findall(r"^\| `(?:-m )?(\w+)", (LEGACY_EXAMPLES / "README.md").read_text(), re.MULTILINE)
    present = {path.relative_to(LEGACY_EXAMPLES).parts[0] for path in LEGACY_EXAMPLES.rglob("*.py")}
    assert sorted(commands) == sorted(name.removesuffix(".py") for name in present)
