"""Every block of the manual works as shown, and every link leads somewhere. `pages.py` says how to write a block."""

import copy
import re

import pytest
import torch
from torch import nn

from codemods.verify.environment import Environment
from tests.manual.pages import FENCED, PAGES, ROOT, File, steps_of
from tests.manual.terminal import Terminal
from tests.support.ranks import RankError, on_ranks

RECIPE = ROOT / "docs" / "moving-average.md"
# The findings show fragments, and the recipe has a test of its own.
FOLLOWED = [page for page in PAGES if page.name != "findings.md" and page != RECIPE]


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def environment():
    with Environment() as shared:
        assert shared.installed  # Asking starts it, so that every fork finds it running.
        yield shared


@pytest.fixture
def terminal(tmp_path, environment):
    return Terminal(tmp_path, environment)


def follow(markdown, terminal):
    steps = steps_of(markdown)
    for index, step in enumerate(steps):
        if isinstance(step, File) and step.name.endswith(".py"):
            module = step.name.removesuffix(".py")
            assert re.search(rf"{module}\.py|from {module} ", str(steps[index + 1 :])), f"nothing runs {step.name}"
        terminal.follow(step)


@pytest.mark.parametrize("page", [page for page in FOLLOWED if FENCED.search(read(page))], ids=name_of)
def test_the_blocks_work_as_shown(page, terminal):
    follow(read(page), terminal)


@pytest.mark.parametrize(
    "language, block, complaint",
    [
        ("sh", "fs-migrate --no-such-flag .", "exited with 2"),
        ("sh", "true  # exits 1", "exited with 0"),
        ("sh", "make no-such-target", "exited with 2"),
        ("sh", "python benchmarks/convert.py --no-such-flag", "exited with 2"),
        ("console", "$ seq 2\n2\n1", "did not print '1'"),
        ("console", "fs-migrate .", "does not start with a command"),
        ("python", "import torch\ntorch.no_such_name", "no_such_name"),
        ("python", "# unused.py\nimport torch", "nothing runs unused.py"),
        ("bash", "true", "nothing would check"),
    ],
)
def test_a_wrong_block_fails(language, block, complaint, terminal):
    with pytest.raises((AssertionError, RankError, ValueError), match=complaint):
        follow(f"```{language}\n{block}\n```\n", terminal)


def unsharded_average():
    """The recipe's training in one process, on both ranks' batches."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1))
    average = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    by_rank = [torch.randn(10, 4, 8, generator=torch.Generator().manual_seed(rank)) for rank in range(2)]
    for batch in torch.cat(by_rank, dim=1):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        for name, weight in model.state_dict().items():
            average[name] = 0.9 * average[name] + 0.1 * weight
    return average


def test_the_moving_average_is_that_of_an_unsharded_model(terminal):
    (expected,) = on_ranks(unsharded_average, 1)  # A backward pass here would spoil later forks.
    used_fs_compat = []
    for step in steps_of(read(RECIPE)):
        terminal.follow(step)
        saved = terminal.folder / "average.pt"
        if saved.exists():
            torch.testing.assert_close(dict(torch.load(saved)), dict(expected), rtol=0, atol=1e-6)
            used_fs_compat.append("fs_compat" in read(terminal.folder / "average.py"))
            saved.unlink()
    assert used_fs_compat == [True, False]


def headings(page):
    return re.findall(r"(?m)^#+ (.*)", FENCED.sub("", read(page)))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings(linked)]
            assert anchor in anchors, f"{target}#{anchor}"


def test_the_source_cites_pages_and_sections_that_exist():
    for source in [*(ROOT / "fs_compat").rglob("*.py"), *(ROOT / "codemods").rglob("*.py")]:
        for section, page in re.findall(r"(?:'([^'\n]+)' in )?(docs/[\w-]+\.md)", read(source)):
            assert (ROOT / page).exists(), source
            assert not section or section in headings(ROOT / page), source
