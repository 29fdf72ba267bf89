"""Dead imports go, nothing is left behind, and new names and imports stand where they change nothing."""

import subprocess
import sys

import pytest

from tests.rewrite.support import assert_becomes, assert_unchanged, clean, rewritten

FSDP = "from fairscale.nn import FullyShardedDataParallel as FSDP"
USE = "model = FSDP(torch.nn.Linear(2, 2))\n"

DEAD = {
    "at the top": ("import os\nfrom fairscale.nn import Pipe\n\nos.getcwd()\n", "import os\n\nos.getcwd()\n"),
    "in a function": ("def f():\n    from fairscale.nn import Pipe\n    return 1\n", "def f():\n    return 1\n"),
    "a function's only line": ("def f():\n    import fairscale.nn.moe\n", "def f():\n    pass\n"),
    "under try": (
        "import os\n\ntry:\n    from fairscale.nn import Pipe, wrap\n    from fairscale.optim import OSS\n"
        "except:\n    pass\n\nos.getcwd()\n",
        "import os\n\nos.getcwd()\n",
    ),
    "with a fallback": (
        "x = 1\ntry:\n    from fairscale.nn import Pipe\nexcept ImportError:\n    Pipe = None\nprint(x)\n",
        "x = 1\nprint(x)\n",
    ),
    "with a flag": (
        "try:\n    from fairscale.nn import Pipe\n\n    # found\n    HAS = True\nexcept ImportError:\n    HAS = False\n"
        "else:\n    print(HAS)\n",
        "# found\nHAS = True\nprint(HAS)\n",
    ),
    "between wide gaps": (
        "x = 1\n\n\ntry:\n    from fairscale.nn import Pipe\nexcept:\n    pass\n\n\ndef f(): ...\n",
        "x = 1\n\n\ndef f(): ...\n",
    ),
    "under if": ("x = 1\nif x:\n    from fairscale.nn import Pipe\nprint(x)\n", "x = 1\nprint(x)\n"),
    "beside another library": (
        "try:\n    import apex\n    from fairscale.nn import Pipe\nexcept ImportError:\n    apex = None\n",
        "try:\n    import apex\nexcept ImportError:\n    apex = None\n",
    ),
}
PIPE = "from fairscale.nn import PipeRPCWrapper\nprint(1)\n"
NOT_DEAD = {
    "another file takes it": f"from library import PipeRPCWrapper\n# file: library.py\n{PIPE}",
    "through a star": f"from library import *\nPipeRPCWrapper(x)\n# file: library.py\n{PIPE}",
    "as an attribute": f"import library\nlibrary.PipeRPCWrapper(x)\n# file: library.py\n{PIPE}",
    "by getattr": f"import library\ngetattr(library, 'PipeRPCWrapper')\n# file: library.py\n{PIPE}",
    "by a computed getattr": f"import library\ngetattr(library, name)\n# file: library.py\n{PIPE}",
    "through sys.modules": f"{PIPE}getattr(sys.modules[__name__], name)\n",
    "by a patch": f"patch('library.PipeRPCWrapper')\n# file: library.py\n{PIPE}",
    "a package offers it": f"# file: a/__init__.py\n{PIPE}",
    "in __all__": f"{PIPE}__all__ = ['PipeRPCWrapper']\n",
    "by eval": f"{PIPE}eval(name)\n",
    "a quoted annotation": f"{PIPE}model: 'PipeRPCWrapper | None'\n",
    "it may have failed": "try:\n    import fairscale.fused_adam_cuda\n    FUSED = 1\nexcept:\n    FUSED = 0\n",
}


@pytest.mark.parametrize("name", DEAD)
def test_an_unused_import_goes(tmp_path, name):
    before, after = DEAD[name]
    result = rewritten(tmp_path, before)
    assert (result.text, result.codes, result.analysis.needs_fairscale) == (after, [], False)


@pytest.mark.parametrize("name", NOT_DEAD)
def test_an_import_that_may_be_used_stays(tmp_path, name):
    assert assert_unchanged(tmp_path, NOT_DEAD[name]).analysis.needs_fairscale


def test_a_probe_follows_what_is_held_back_and_its_message_is_reported(tmp_path):
    source = f"""
        try:
            import fairscale
        except ImportError:
            raise SystemExit("Please install fairscale")
        {FSDP}
        class FullyShardedDataParallel(FSDP): ...
        """
    result = assert_becomes(
        tmp_path,
        source,
        source.replace("import fairscale", "import fs_compat").replace("from fairscale", "from fs_compat"),
    )
    assert result.codes == ["FS201", "FS462"]
    assert "extends fairscale's" in result.analysis.findings[0].message


@pytest.mark.parametrize("file", ["main.py", "a/model.py"])
def test_a_try_with_nothing_left_to_guard_goes(tmp_path, file):
    source = """
        import torch

        try:
            from fairscale.nn import checkpoint_wrapper
        except ImportError:
            checkpoint_wrapper = None

        block = checkpoint_wrapper(torch.nn.GELU(), offload_to_cpu=False)
        """
    text = rewritten(tmp_path, f"# file: a/__init__.py\n# file: {file}\n{clean(source)}").text
    assert "ImportError" not in text and "checkpoint_wrapper = None" not in text
    assert "offload" not in text and "save_on_cpu" not in text


@pytest.mark.parametrize(
    ("legacy", "name", "use"),
    [
        ("from fairscale.nn import checkpoint_wrapper", "checkpoint_wrapper", "checkpoint_wrapper"),
        ("import fairscale", "fairscale", "fairscale.nn.checkpoint_wrapper"),
    ],
)
@pytest.mark.parametrize(
    "demand", ["assert {} is not None, MESSAGE", "if {} is None:\n        raise ImportError(MESSAGE)"]
)
def test_a_demand_for_fairscale_that_can_no_longer_fail_goes(tmp_path, legacy, name, use, demand):
    source = f"import torch\n\ntry:\n    {legacy}\nexcept ImportError:\n    {name} = None\n\n\ndef build(block):\n"
    source += f"    {demand.format(name).replace('MESSAGE', repr('Install fairscale'))}\n    return {use}(block)\n"
    result = rewritten(tmp_path, source)
    assert result.text.endswith("def build(block):\n    return checkpoint_wrapper(block)\n")
    assert "fairscale" not in result.text and "ImportError" not in result.text and not result.analysis.needs_compat


def test_a_name_from_an_earlier_star_import_is_not_replaced(tmp_path):
    source = "from settings import *\nfrom fairscale.nn import checkpoint_wrapper\ncheckpoint_wrapper(block, partial)\n"
    assert "import partial as _partial" in rewritten(tmp_path, f"{source}# file: settings.py\npartial = True\n").text


def test_options_that_all_went_leave_no_empty_dict(tmp_path):
    before = f"""
        import torch
        {FSDP}

        options = {{
            "flatten_parameters": True,  # faster
        }}
        model = FSDP(torch.nn.Linear(2, 2), **options)
        """
    after = """
        import torch
        from torch.distributed.fsdp import fully_shard


        def shard(): ...


        # faster
        model = shard(torch.nn.Linear(2, 2))
        """
    assert_becomes(tmp_path, before, after)


@pytest.mark.parametrize(
    "code",
    [
        "model = FSDP(net\n  , flatten_parameters=True  # kept, too\n  , bucket_cap_mb=1\n  , )",
        "model = FSDP(net)\nmodel.state_dict \\\n  ()  # kept, too",
        "model = FSDP(net)\n(model.state_dict  # kept, too\n  ())",
    ],
    ids=["commas first", "a backslash before the call", "a comment before the call"],
)
def test_unusual_line_breaks(tmp_path, code):
    text = rewritten(tmp_path, f"import torch\n{FSDP}\n\nnet = torch.nn.Linear(2, 2)\n{code}\n").text
    assert "# kept, too" in text and "model = shard(" in text and "bucket_cap_mb" not in text


@pytest.mark.parametrize(
    "guard",
    [
        "try: {}; found = True\nexcept ImportError: found = False  # kept",
        "try:\n    {}\nexcept ImportError:\n    found = False\nelse: found = True  # kept",
        "try \\\n:\n    {}\n    found = True  # kept\nexcept ImportError:\n    found = False",
        "found = True\ntry:\n    {}\nexcept ImportError:\n    pass  # kept",
    ],
)
def test_a_guard_in_an_unusual_layout_keeps_its_statements_and_comments(tmp_path, guard):
    guard = guard.format("from fairscale.nn import checkpoint_wrapper")
    text = rewritten(tmp_path, f"import torch\n{guard}\nprint(found, checkpoint_wrapper(torch.nn.ReLU()))\n").text
    assert "found = True" in text and "# kept" in text and "fairscale.nn" not in text


@pytest.mark.parametrize("legacy", [FSDP, f"{FSDP}, checkpoint_wrapper\ncheckpoint_wrapper(torch.nn.GELU(), True)"])
def test_no_import_of_torch_moves_above_code_that_ran_first(tmp_path, legacy):
    setting = "os.environ['TORCH_LOGS'] = 'all'\n"
    text = rewritten(tmp_path, f"import os\nimport torch\n{setting}{legacy}\n{USE}model.state_dict()\n").text
    assert text.partition(setting)[0].count("torch") == 1


def test_a_late_conditional_import_puts_nothing_above_the_first_import_of_torch(tmp_path):
    source = "import os\nos.environ['A'] = '1'\nimport torch\nblock = torch.nn.GELU()\nif block:\n"
    text = rewritten(
        tmp_path, f"{source}    from fairscale.nn import checkpoint_wrapper\n    checkpoint_wrapper(block)\n"
    ).text
    assert "def checkpoint_wrapper" in text and "torch" not in text.partition("os.environ")[0]


def test_a_file_that_loads_torch_late_goes_on_doing_so(tmp_path):
    source = f"import os\n\n\ndef main():\n    os.environ['A'] = '1'\n    import torch\n    {FSDP}\n    {USE}"
    text = rewritten(tmp_path, f"{source}    print(model.state_dict())\n\n\nmain()\n").text
    assert "full_state_dict(model)" in text and "torch" not in text.partition("os.environ")[0]


@pytest.mark.parametrize("star", ["library", "other_package"])
def test_a_later_star_import_cannot_replace_a_new_name(tmp_path, star):
    library = "# file: library.py\ndef shard(): ...\n"
    text = rewritten(tmp_path, f"import torch\n{FSDP}\nfrom {star} import *\n{USE}{library}", unsafe=True).text
    assert "model = _shard(" in text


@pytest.mark.parametrize("width", [79, 88, 110])
def test_a_file_that_ruff_had_formatted_stays_formatted(tmp_path, width):
    def ruff_format(text):
        command = [sys.executable, "-m", "ruff", "format", "--no-cache", "--stdin-filename=main.py"]
        return subprocess.run(command, input=text, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    (tmp_path / "ruff.toml").write_text(f"line-length = {width}\n[format]\nquote-style = 'single'\n")
    source = f"import torch\n{FSDP}, checkpoint_wrapper\n"
    source += "model = FSDP(checkpoint_wrapper(torch.nn.Linear(2, 2), offload_to_cpu=False), mixed_precision=True)\n"
    source += "print([value.sum().item() for value in model.state_dict().values()])\n"
    text = rewritten(tmp_path, ruff_format(source)).text
    assert "fully_shard(" in text and ruff_format(text) == text
