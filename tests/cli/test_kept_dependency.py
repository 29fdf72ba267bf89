"""fairscale's entry stays while something out of the rewrite's reach may need it."""

import json

import pytest

from tests.files.helpers import read_tree

NEW = "fs-compat @ git+https://example.com/fs-compat.git"
LIGHTNING = "import pytorch_lightning as pl\n"
OWN_USE = "from fairscale.nn import checkpoint_wrapper\n"
GITMODULES = '[submodule "lib"]\n\tpath = third party/lib\n\turl = https://example.com/lib.git\n'

OPTIONS = [
    {"train.py": LIGHTNING + 'pl.Trainer(strategy="fsdp")\n'},
    {"train.py": LIGHTNING, "conf/big.yaml": "trainer:\n  strategy: fsdp\n"},
    {"train.py": LIGHTNING, "options.py": 'parser.add_argument("--strategy", default="ddp_sharded")\n'},
    {"train.py": LIGHTNING, "run.sh": "python train.py --trainer.strategy fsdp\n"},
    {"train.py": "import transformers\n", "arguments.json": '{"sharded_ddp": "simple"}'},
    {"train.py": "import transformers\n", "arguments.json": '{\n "sharded_ddp": [\n  "zero_dp_2"\n ]\n}'},
]
LIBRARIES = [
    {"train.py": LIGHTNING},
    {"train.py": "from detectron2.modeling import ViT\n"},
    {"train.py": "", "run.sh": "fairseq-train $OPTIONS\n"},
    {"train.py": "", "requirements-gpu.txt": "transformers==4.30.2\n"},
    {"train.py": "", "requirements-gpu.txt": "git+https://example.com/lab/tagger.git\n"},
]


@pytest.fixture
def migrate(run):
    def codes(*paths):
        report = json.loads(run("--target", "compat", "--requirement", NEW, "--output-format", "json", ".", *paths).out)
        return [finding["code"] for finding in report["findings"]]

    return codes


@pytest.mark.parametrize("files", [*OPTIONS, *LIBRARIES])
def test_a_library_keeps_the_entry_until_the_alias_is_installed(project, migrate, files):
    root = project({"requirements.txt": "torch\nfairscale\n", **files})
    before = read_tree(root)
    assert (migrate(), read_tree(root)) == (["FS036"], before)

    project({"train.py": "import fs_compat\n\nfs_compat.install()\n" + files["train.py"]})
    before = read_tree(root)
    assert (migrate(), read_tree(root)) == ([], before | {"requirements.txt": f"torch\n{NEW}\n".encode()})


@pytest.mark.parametrize(
    ("files", "codes"),
    [
        ({"run.sh": "torchrun -m fs_compat train.py\n"}, []),
        ({"main.py": "from fs_compat import install\ninstall()\n"}, []),
        ({"tests/conftest.py": "import fs_compat\nfs_compat.install()\n"}, ["FS036"]),
        ({"main.py": "import fs_compat\n# fs_compat.install()\n"}, ["FS036"]),
    ],
)
def test_only_an_alias_that_the_program_uses_clears_the_finding(project, migrate, files, codes):
    root = project({"requirements.txt": "torch\nfairscale\n", **OPTIONS[0], **files})
    assert migrate() == codes
    assert ("fairscale" in (root / "requirements.txt").read_text()) == bool(codes)


@pytest.mark.parametrize("files", OPTIONS)
def test_an_option_keeps_the_entry_when_the_projects_own_use_moves(project, migrate, files):
    root = project({"requirements.txt": "torch\nfairscale\n", "model.py": OWN_USE, **files})
    assert migrate() == ["FS036"]
    assert (root / "requirements.txt").read_text() == f"torch\n{NEW}\nfairscale\n"


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": "import torch\n", "conf.yaml": "strategy: fsdp\nmodel: llama\n"},
        {**OPTIONS[0], "requirements-gpu.txt": "pytorch-lightning>=2.1\n"},
        {"train.py": "import transformers\n", "requirements-gpu.txt": "transformers==4.35.0\n"},
        {"train.py": LIGHTNING + 'pl.Trainer(strategy="fsdp_native")\n' + OWN_USE},
    ],
)
def test_the_entry_goes_when_nothing_can_need_it(project, migrate, files):
    root = project({"requirements.txt": "torch\nfairscale\n", **files})
    assert migrate() == []
    assert "fairscale" not in (root / "requirements.txt").read_text()


def test_a_saved_report_is_no_use_of_fairscale(project, run, migrate):
    project({"requirements.txt": "fairscale==0.4.13\n", "a.py": "from fairscale.nn import PipeRPCWrapper\n"})
    project({"report.json": run("--output-format", "json", ".").out, "a.py": ""})
    assert migrate() == []


def test_a_submodule_is_rewritten_only_when_it_is_named(project, migrate):
    inner = {"third party/lib/.git": "gitdir: x", "third party/lib/a.py": OWN_USE}
    inner["third party/lib/requirements.txt"] = "torch\nfairscale\n"
    root = project({".gitmodules": GITMODULES, "requirements.txt": "torch\nfairscale\n", "train.py": OWN_USE, **inner})
    before = read_tree(root / "third party")
    assert sorted(migrate()) == ["FS020", "FS039"]
    assert read_tree(root / "third party") == before
    assert (root / "requirements.txt").read_text() == f"torch\n{NEW}\nfairscale\n"

    assert migrate("third party/lib") == []
    assert not any(b"fairscale" in data for data in read_tree(root).values())


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_submodule_that_is_not_checked_out_keeps_the_entry(project, migrate, has_folder):
    root = project({".gitmodules": GITMODULES, "requirements.txt": "torch\nfairscale\n", "train.py": "import torch\n"})
    if has_folder:
        (root / "third party/lib").mkdir(parents=True)
    before = read_tree(root)
    assert "FS039" in migrate()
    assert read_tree(root) == before

    project({"third party/lib/a.py": "import torch\n"})
    assert migrate() == ["FS020"]
    assert (root / "requirements.txt").read_text() == "torch\n"
