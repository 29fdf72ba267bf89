"""The report puts first what must be done, and can be brought to exit 0."""

import json

import pytest

TRAIN = "from fairscale.nn import FullyShardedDataParallel as FSDP, checkpoint_wrapper\nimport torch\n"
TRAIN += "checkpoint_wrapper(torch.nn.GELU())\n" + "".join(f"class Unit{n}(FSDP): ...\n" for n in range(15))


def test_actions_then_main_reasons_then_notes(project, run):
    project(
        {"train.py": TRAIN.encode(), "stages.py": b"from fairscale.nn import PipeRPCWrapper\nPipeRPCWrapper(net)\n"}
    )
    text = run("--check", ".").out
    order = [text.index(part) for part in ("FS101", "Held back on fs_compat", "FS201", "and 14 more", "FS458")]
    assert order == sorted(order)
    assert run("--check", "--verbose", ".").out.count("FS201 action") == 15
    findings = json.loads(run("--check", "--output-format", "json", ".").out)["findings"]
    assert sum(finding["code"] == "FS201" for finding in findings) == 15


@pytest.mark.parametrize("by_setting", [False, True])
def test_an_accepted_feature_stays_on_fs_compat_and_runs_exit_0(project, run, by_setting):
    settings = b'[tool.fs-migrate]\naccept = ["sharding"]\n' if by_setting else b""
    root = project({"train.py": TRAIN.encode(), "pyproject.toml": settings})
    flags = [] if by_setting else ["--accept", "sharding"]
    assert [run(*flags, ".").code, run(*flags, "--check", ".").code] == [0, 0]
    text = (root / "train.py").read_text()
    assert "from fs_compat.nn import FullyShardedDataParallel" in text and "def checkpoint_wrapper" in text


def test_an_unknown_feature_is_refused(project, run):
    project({"train.py": b"", "pyproject.toml": b'[tool.fs-migrate]\naccept = ["fsdp"]\n'})
    result = run(".")
    assert result.code == 2 and "sharding" in result.err and "'fsdp'" in result.err


def test_an_install_line_in_the_docs_is_reported_and_left_alone(project, run):
    readme = b"Built on fairscale.\n\n    pip install torch fairscale==0.4.4\n"
    root = project({"train.py": b"from fairscale.nn import PipeRPCWrapper\nprint(1)\n", "README.md": readme})
    result = run(".")
    assert result.code == 0 and result.out.count("FS040") == 1 and "README.md:3:" in result.out
    assert (root / "README.md").read_bytes() == readme
