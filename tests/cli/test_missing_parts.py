"""What fs_compat lacks keeps fairscale no more than it must, and the report says for what."""

import json
import subprocess
import sys

import pytest

from fs_compat._tables import missing

OFFLOAD = "from fairscale.experimental.nn import OffloadModel"
GUARDED = f"try:\n    {OFFLOAD}\n    FOUND = True\nexcept ImportError:\n    FOUND = False\n"
ADAM = "try:\n    from fairscale.optim import Adam\nexcept ImportError:\n    from torch.optim import Adam\n"


@pytest.fixture(params=["fsdp2", "compat"])
def migrate(request, project, run):
    """Gives the messages by their codes."""

    def messages(files):
        project({"requirements.txt": "torch\nfairscale\n", **files})
        flags = ["--target", request.param, "--requirement", "fs-compat @ git+https://example.com/fs-compat.git"]
        findings = json.loads(run(*flags, "--output-format", "json", ".").out)["findings"]
        return {finding["code"]: finding["message"] for finding in findings}

    return messages


@pytest.mark.parametrize(
    "code",
    [
        f"{ADAM}print(Adam.__module__)\n",
        "try:\n    from fairscale.optim.adam import Adam, Precision\n    FUSED = True\nexcept:\n    FUSED = False\n"
        "print(FUSED)\n",
        "import contextlib\nAdam = None\nwith contextlib.suppress(ImportError):\n"
        "    from fairscale.optim import Adam\nprint(Adam)\n",
        "def pick():\n    try:\n        from fairscale.optim import Adam as Fused\n        return Fused\n"
        "    except (OSError, Exception):\n        return 'plain'\nprint(pick())\n",
    ],
)
def test_a_guarded_fused_adam_goes_on_failing_and_fairscale_goes(migrate, project, code):
    root = project({"train.py": code})
    before = subprocess.check_output([sys.executable, "train.py"], cwd=root)
    assert list(migrate({})) == ["FS108"]
    assert (root / "train.py").read_text() == code.replace("fairscale", "fs_compat")
    assert (root / "requirements.txt").read_text() == "torch\n"
    assert subprocess.check_output([sys.executable, "train.py"], cwd=root) == before


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": "from fairscale.optim import Adam\nAdam(weights)\n"},
        {"train.py": ADAM.replace("from torch.optim import Adam", "raise SystemExit('build it')") + "Adam(weights)\n"},
        {"train.py": ADAM.replace("ImportError", "ModuleNotFoundError") + "Adam(weights)\n"},
        {"train.py": ADAM + "Adam(weights)\n", "setup.sh": "BUILD_CUDA_EXTENSIONS=1 pip install fairscale\n"},
    ],
)
def test_a_fused_adam_that_is_relied_on_stays_with_advice(migrate, project, files):
    message = migrate(files)["FS101"]
    assert "BUILD_CUDA_EXTENSIONS=1" in message and missing.FUSED_ADAM.advice in message
    assert (project({}) / "train.py").read_text() == files["train.py"]


@pytest.mark.parametrize(
    ("code", "option"),
    [
        (f"def build(args):\n    if args.offload:\n        {OFFLOAD}\n        OffloadModel(net)\n", "`args.offload`"),
        (f"class Job:\n    def slice(self):\n        {OFFLOAD}\n        OffloadModel(net)\n", "`Job.slice` is called"),
        (f"if SMALL_GPU:\n    {OFFLOAD}\n    OffloadModel(net)\n", "`SMALL_GPU`"),
        (
            f"{GUARDED}def build(mode):\n    if mode == 'ddp':\n        pass\n    elif mode == 'offload':\n"
            "        if FOUND:\n            OffloadModel(net)\n        if verbose:\n            print(OffloadModel)\n",
            "`mode == 'offload'`",
        ),
        (f"{GUARDED}match mode:\n    case 'cpu':\n        OffloadModel(net)\n", "`mode` matches `'cpu'`"),
        (
            "def build():\n    import fairscale.experimental.nn\n    fairscale.experimental.nn.OffloadModel(net)\n",
            "`build` is called",
        ),
    ],
)
def test_an_optional_import_names_its_option(migrate, code, option):
    messages = migrate({"train.py": f"from fairscale.nn import checkpoint_wrapper\ncheckpoint_wrapper(net)\n{code}"})
    assert f"needed only when {option}. To do without it, use " in messages["FS101"]
    assert messages["FS107"] == (
        f"fairscale is now needed only for OffloadModel (when {option}). The rest of the code runs without it"
    )


USED = "def build(args):\n    if args.offload:\n        OffloadModel(net)\n"


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": f"{OFFLOAD}\n{USED}"},
        {"train.py": f"{GUARDED}class Mine(OffloadModel): ...\n"},
        {"train.py": f"if __name__ == '__main__':\n    {OFFLOAD}\n    OffloadModel(net)\n"},
        {"train.py": GUARDED.replace("FOUND = True", "from fairscale.nn import wrap") + USED + "wrap(net)\n"},
        {"train.py": GUARDED + USED, "other.py": "from fairscale.nn.pipe import AsyncPipe\nAsyncPipe(net)\n"},
        {"train.py": GUARDED + USED, "conf.yaml": "_target_: fairscale.optim.OSS\n"},
        {"train.py": f"import importlib.util\nsharded = importlib.util.find_spec('fairscale')\n{GUARDED}{USED}"},
    ],
)
def test_nothing_is_promised_while_other_code_may_need_fairscale(migrate, files):
    messages = migrate(files)
    assert "FS101" in messages and "FS107" not in messages


REPOSITORY = "https://example.com/lab/fairscale"


@pytest.mark.parametrize(
    ("files", "is_reported"),
    [
        ({"requirements.txt": f"git+{REPOSITORY}.git@faster\n"}, True),
        ({"requirements.txt": f"fairscale @ git+{REPOSITORY}\n"}, True),
        ({"requirements.txt": f"{REPOSITORY}/archive/main.zip\n"}, True),
        ({"pyproject.toml": f'[tool.poetry.dependencies]\nfairscale = {{ git = "{REPOSITORY}.git" }}\n'}, True),
        ({"Dockerfile": f"RUN git clone -b prefetch {REPOSITORY}.git && pip install ./fairscale\n"}, True),
        ({"README.md": f"```\r\ngit clone {REPOSITORY}\r\n```\r\n"}, True),
        ({"requirements.txt": f"git+{REPOSITORY}.git@v0.4.6\n"}, False),
        ({"requirements.txt": f"fairscale\ngit+{REPOSITORY}-examples.git\n"}, False),
        ({"README.md": f"Built on [fairscale]({REPOSITORY}).\n"}, False),
    ],
)
def test_an_install_from_a_branch_is_reported(migrate, files, is_reported):
    code = "from fairscale.nn import checkpoint_wrapper\ncheckpoint_wrapper(net)\n"
    assert ("FS041" in migrate({"train.py": code, **files})) == is_reported
