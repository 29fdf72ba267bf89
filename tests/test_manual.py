"""The README and the guide say what the tool does."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from codemods import cli
from tests.rewrite.support import rewritten
from tests.support.before_and_after import require_torch_for

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "legacy_examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def test_the_readmes_diff_is_what_the_tool_writes(tmp_path):
    lines = blocks(PAGES[0], "diff")[0].splitlines()
    before, after = ("\n".join(line[1:] for line in lines if not line.startswith(sign)) for sign in "+-")
    package = "import net.train\n# file: net/__init__.py\n# file: net/train.py\n"
    result = rewritten(tmp_path, f"{package}import torch\nfrom torch import nn\n{before}\n# {'wide ' * 22}\n")
    assert after in result.text


def test_the_guides_commands_migrate_its_project(tmp_path, monkeypatch):
    require_torch_for("fsdp2")
    shutil.copytree(ROOT / "legacy_examples" / "tango_style", tmp_path / "project")
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(block) for block in blocks(ROOT / "docs" / "guide.md", "sh") if block.startswith("fs-")]
    assert [cli.main(command[1:]) for command in commands] == [1, 0, 0, 1]
    assert not any(re.search("fairscale|fs_compat", path.read_text()) for path in tmp_path.rglob("*.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


WITH_CODE = [page for page in PAGES if blocks(page, "python") and page.name != "findings.md"]  # It shows fragments.


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_python_blocks_import_names_that_exist(page):
    for block in blocks(page, "python"):
        compile(block, page.name, "exec")
        for line in re.findall(r"(?m)^from (?:torch|fs_compat)[\w.]* import [\w, ]+$", block):
            exec(line, {})
