"""An ordinary training script that shards, clips, accumulates, saves and resumes always ends on plain torch."""

from pathlib import Path

import pytest

from tests.support.before_and_after import assert_same_results, assert_same_savings, require_torch_for, rewrite
from tests.support.legacy_programs import TARGETS
from tests.support.runs import run_script

PROJECTS = sorted(path.parent for path in Path(__file__).parent.glob("ordinary/*/main.py"))


def stop_and_resume(project, workdir, **options):
    return [run_script(project, ["main.py", steps], workdir, **options) for steps in (2, 4)]


@pytest.fixture(scope="module", params=PROJECTS, ids=lambda project: project.name)
def original(request, tmp_path_factory):
    first, resumed = stop_and_resume(request.param, tmp_path_factory.mktemp("run"), with_fairscale=True)
    assert first.ranks[0].printed not in resumed.ranks[0].printed, "the second run began again"
    return request.param, [first, resumed]


@pytest.mark.parametrize("target", TARGETS)
def test_it_stops_and_resumes_alike_on_plain_torch(original, tmp_path, target):
    project, expected = original
    result = rewrite(project, tmp_path / "project", target)
    print(result)
    require_torch_for(target, result.report)
    for after, before in zip(stop_and_resume(result.project, tmp_path / "run"), expected, strict=True):
        assert_same_results(after, before)
        assert_same_savings(after, before)
    assert not result.libraries
