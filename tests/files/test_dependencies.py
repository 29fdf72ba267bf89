import json
from importlib import metadata

import pytest

from codemods.files.dependencies.requirement import Requirement, installed_from
from codemods.files.dependencies.update import COMPAT_TORCH, Needs, update_dependencies
from codemods.files.dependencies.versions import stay_below
from codemods.files.selection import select
from codemods.report.findings import Location
from tests.files.helpers import notebook, write_tree

URL = "git+https://example.com/fs-compat.git@v1"
NEW = f"fs-compat @ {URL}"
NOTHING, COMPAT, BOTH = Needs(False, False), Needs(False, True), Needs(True, True)


@pytest.fixture(autouse=True)
def installed_from_a_wheel(monkeypatch):
    monkeypatch.setattr("codemods.files.dependencies.update.installed_from", lambda: None)


@pytest.fixture
def update(tmp_path):
    def run(files, needs, requirement=NEW, paths=(".",)):
        selection = select([write_tree(tmp_path, files) / path for path in paths], [])
        changes, findings = update_dependencies(selection, needs, requirement, {})
        new = {change.path.relative_to(tmp_path).as_posix(): change.new for change in changes}
        findings = [finding for finding in findings if finding.kind.name != "url-in-package"]  # See test_builds.py.
        return new, [(finding.kind.name, finding.location.path.name, finding.location.line) for finding in findings]

    return run


# A file, then the part of it that changes: as it is, with fairscale removed, and with fs-compat in its place.
CASES = [
    ("requirements.txt", "# é\ntorch\n{}fairscale-extras\n", "fairscale==0.4.13\n", "", f"{NEW}\n"),
    ("requirements.txt", "torch{}", "\nFairScale[dev] >= 0.4", "", f"\n{NEW}"),
    ("requirements-gpu.in", "{}a\n", "fairscale ; os_name != 'nt'  # big\n", "", f"{NEW} ; os_name != 'nt'  # big\n"),
    ("requirements/extra.txt", "{}", "-e git+https://example.com/x/fairscale.git@a#egg=fairscale\n", "", f"{NEW}\n"),
    ("requirements/train/gpu.txt", "{}", "fairscale>=0.4.5\n", "", f"{NEW}\n"),
    ("deps/base.in", "{}", "fairscale\n", "", f"{NEW}\n"),
    (
        "pyproject.toml",
        '[[tool.a]]\nb = ["fairscale"]\n[project]\n# "fairscale"\ndependencies = [{}]\n[[tool.a]]\n',
        '"fairscale"',
        "",
        f'"{NEW}"',
    ),
    ("setup.py", "extras = {'fairscale': [{}]}\nextras['all'] = extras['fairscale']\n", "'fairscale'", "", f"'{NEW}'"),
    ("dev-requirements.txt", "-r a.txt\n{}", "git+https://example.com/x/fairscale\n", "", f"{NEW}\n"),
    ("requirements.txt", "{}b\n", "fairscale==1\n    # via\n    #   me\n", "", f"{NEW}\n    # via\n    #   me\n"),
    (
        "pyproject.toml",
        '[project]\ndependencies = [{}"a"]\nkeywords = ["fairscale"]\n',
        '"fairscale>=0.4", ',
        "",
        f'"{NEW}", ',
    ),
    ("pyproject.toml", '[project]\ndependencies = ["a"{}]  # é\n', ", 'fairscale'", "", f", '{NEW}'"),
    (
        "pyproject.toml",
        "[project.optional-dependencies]\nfairscale = [\n{}]\n",
        '\t"fairscale",  # x\n',
        "",
        f'\t"{NEW}",  # x\n',
    ),
    ("pyproject.toml", 'a = """\n[x]"""\n[dependency-groups]\ndev = [{}]\n', '"fairscale"', "", f'"{NEW}"'),
    (
        "pyproject.toml",
        "[tool.poetry.dependencies]\n{}",
        'fairscale = { version = "^0.4", optional = true }\n[tool.poetry.extras]\nbig = ["fairscale"]\n',
        "[tool.poetry.extras]\nbig = []\n",
        'fs-compat = { git = "https://example.com/fs-compat.git", rev = "v1", optional = true }\n'
        '[tool.poetry.extras]\nbig = ["fs-compat"]\n',
    ),
    (
        "pyproject.toml",
        "[project]\ndependencies = [{}",
        '"fairscale"]\n[tool.uv.sources]\nfairscale = { path = "x" }\n',
        "]\n[tool.uv.sources]\n",
        f'"{NEW}"]\n[tool.uv.sources]\n',
    ),
    (
        "setup.py",
        "setup(name='é', keywords=['fairscale'], install_requires=[{}'a'])\n",
        "'fairscale', ",
        "",
        f"'{NEW}', ",
    ),
    (
        "setup.py",
        "base = [\n    'a',\n{}]\nsetup(install_requires=base)\n",
        "    'fairscale<1',\n",
        "",
        f"    '{NEW}',\n",
    ),
    ("setup.py", "setup(extras_require={'fairscale': {}})\n", "('a', 'fairscale')", "('a',)", f"('a', '{NEW}')"),
    ("setup.py", "setup(tests_require=({}))\n", "'fairscale',", "", f"'{NEW}',"),
    ("setup.py", "extras['x'] = [{}]\n", "'fairscale; os_name==\"a\"'", "", f"'{NEW} ; os_name==\"a\"'"),
    (
        "setup.cfg",
        "[metadata]\nkeywords =\n  fairscale\n[options]\ninstall_requires =\n{}  a\n",
        "  fairscale>=0.4\n",
        "",
        f"  {NEW}\n",
    ),
    ("setup.cfg", "[options.extras_require]\nfairscale ={}\nb = c\n", " fairscale", "", f" {NEW}"),
    ("setup.cfg", "[options]\ninstall_requires = a{}\n", "; fairscale", "", f"; {NEW}"),
    (
        "environment.yml",
        "name: fairscale\ndependencies:\n  - pip:\n    - a\n{}",
        "    - fairscale==0.4\n",
        "",
        f"    - {NEW}\n",
    ),
    ("environment.yaml", "dependencies:\n- a\n{}- b\n", "- pip:\n  - 'fairscale'\n", "", f"- pip:\n  - '{NEW}'\n"),
    (
        "environment.yml",
        "dependencies:\n  - a\n{}",
        "  - conda-forge::fairscale=0.4=py_0\n",
        "",
        f"  - pip:\n      - {NEW}\n",
    ),
    (
        "environment.yml",
        "dependencies:\n{}    - a\n",
        "  - fairscale\n  - pip:\n",
        "  - pip:\n",
        f"  - pip:\n    - {NEW}\n",
    ),
]
SAVERS = [
    lambda text: text.encode(),
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
]


@pytest.mark.parametrize(("name", "frame", "old", "removed", "replaced"), CASES)
def test_fairscale_is_removed_or_replaced_once_and_nothing_else_moves(update, name, frame, old, removed, replaced):
    for save in SAVERS if name == "setup.py" else [*SAVERS, lambda text: text.encode("cp1252")]:
        for needs, new in ((NOTHING, removed), (COMPAT, replaced)):
            expected = {name: save(frame.replace("{}", new))}
            assert update({name: save(frame.replace("{}", old))}, needs) == (expected, [])
            assert update(expected, needs) == ({}, [])


@pytest.mark.parametrize(("name", "frame", "old"), [case[:3] for case in CASES])
def test_fairscale_stays_while_it_is_needed(update, name, frame, old):
    files = {name: frame.replace("{}", old)}
    assert update(files, Needs(True, False)) == ({}, [])
    both, findings = update(files, BOTH)
    assert (both[name].count(b"example.com/fs-compat"), findings) == (1, [])
    assert update(both, BOTH) == ({}, [])
    later, _ = update(both, COMPAT)
    assert later[name].count(b"example.com/fs-compat") == 1
    assert update(later, NOTHING) == ({}, [])


def test_without_a_source_nothing_is_written_and_each_try_is_named(update, tmp_path):
    needs = Needs(False, True, guarded_imports=[Location(tmp_path / "a.py", 3)])
    files = {"requirements.txt": "torch\nfairscale\n"}
    expected = [("add-fs-compat", "requirements.txt", 2), ("try-hides-fs-compat", "a.py", 3)]
    assert update(files, needs, requirement=None) == ({}, expected)
    assert update(files, needs)[1] == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", "_deps = ['fairscale>0.3']\nextras['all'] = deps_list('fairscale')\n"),
        ("setup.py", "setup(install_requires='''\ntorch\nfairscale\n'''.split())\n"),
        ("setup.py", "setup(install_requires=[f'fairscale=={pin}'])\n"),
        ("pyproject.toml", "[tool.poetry.dependencies.fairscale]\nversion = '1'\n"),
        ("pyproject.toml", "[tool.poetry.dependencies]\nfairscale.version = '1'\n"),
        ("pyproject.toml", "[tool.poetry]\ndependencies = { a = '*', fairscale = '*' }\n"),
        ("setup.py", "_deps = ['fairscale>0.3']\nextras['fairscale'] = [pinned['fairscale']]\n"),
        ("setup.py", "_deps = ['fairscale>0.3']\nextras['all'] = pick(['a', 'fairscale'])\n"),
        ("setup.py", "_deps = ['fairscale>0.3']\ngpu_deps = ['fairscale']\nx = [pinned[name] for name in gpu_deps]\n"),
        ("setup.py", "required = ['fairscale']\nif windows:\n    required.remove('fairscale')\n"),
        ("setup.py", "required = ['fairscale==1']\ncpu = [r for r in required if not r.startswith('fairscale')]\n"),
        ("setup.py", "deps = {'fairscale': '>=0.4'}\n"),
        ("setup.py", "deps = ['fairscale==0.4.13: gpu']\n"),
        ("extra-requirements.txt", "fairscale==0.4.13: gpu\n"),
        ("extra-requirements.txt", "fairscale:   gpu, devel\n"),
        ("requirements.txt", "fairscale; gpu\n"),
        ("environment.yml", "dependencies: [python, fairscale]\n"),
        ("Dockerfile", "RUN pip install torch \\\n    fairscale\n"),
        ("setup.sh", "git clone https://example.com/x/fairscale.git\n"),
        ("Pipfile", '[packages]\nfairscale = "*"\n'),
        ("gpu.yml", "dependencies:\n  - fairscale\n"),
        ("ci.yml", "steps:\n  - run: pip install fairscale==0.4\n"),
        ("a.ipynb", notebook("x = 1\n!pip install fairscale")),
    ],
)
def test_forms_that_cannot_be_edited_are_reported(update, name, text):
    changes, findings = update({name: text}, NOTHING)
    assert changes == {}
    assert {finding[:2] for finding in findings} == {("installs-fairscale", name)}
    changes, findings = update({name: text}, COMPAT)
    assert changes == {}
    assert {finding[0] for finding in findings} in ({"add-fs-compat"}, {"installs-fairscale"})


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("requirements.txt", "fairscale==0.4.13\n", "torch\nnumpy\n"),
        ("requirements.txt", "torchvision\nfairscale\n", "torchvision\n"),
        ("requirements.txt", "-r base-requirements.txt\nfairscale\n", "-r base-requirements.txt\nnumpy\n"),
        ("environment.yml", "dependencies:\n  - fairscale\n", "dependencies:\n  - pytorch\n  - numpy\n"),
        (
            "setup.cfg",
            "[options]\ninstall_requires =\n  numpy\n  fairscale\n",
            "[options]\ninstall_requires =\n  numpy\n  torch\n",
        ),
        (
            "setup.py",
            "setup(install_requires=['numpy', 'fairscale'], extras_require={'dev': ['torch']})",
            "setup(install_requires=['numpy', 'torch'], extras_require={'dev': ['torch']})",
        ),
        (
            "setup.py",
            "base = ['torch', 'numpy']\nsetup(install_requires=base, extras_require={'a': ['fairscale']})",
            "base = ['torch', 'numpy']\nsetup(install_requires=base, extras_require={'a': []})",
        ),
        (
            "pyproject.toml",
            "[tool.poetry.dependencies]\nfairscale = '*'\n",
            '[tool.poetry.dependencies]\ntorch = "*"\nnumpy = "*"\n',
        ),
    ],
)
def test_what_came_only_with_fairscale_takes_its_place(update, name, old, new):
    files = {"train.py": "import numpy, torch\n", "base-requirements.txt": "torch\n", name: old}
    assert update(files, NOTHING) == ({name: new.encode()}, [])


def test_fs_compat_among_the_development_tools_does_not_serve_the_package(update):
    frame = f'[project]\ndependencies = ["{{}}"]\n[dependency-groups]\ndev = ["{NEW}"]\n'
    changes, _ = update({"pyproject.toml": frame.format("fairscale")}, COMPAT)
    assert changes == {"pyproject.toml": frame.format(NEW).encode()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "fairscale\ntorch==2.1.2\n"),
        ("environment.yml", "dependencies:\n  - python=3.8\n  - fairscale\n"),
        ("pyproject.toml", "[tool.poetry.dependencies]\npython = '^3.8'\nfairscale = '*'\n"),
    ],
)
def test_pins_that_rule_out_fs_compat_are_reported(update, name, text):
    assert update({name: text}, COMPAT)[1] == [("torch-too-old", name, 2)]
    assert update({name: text.replace("2.1.2", "2.8.0").replace("3.8", "3.10")}, COMPAT)[1] == []


def test_the_oldest_torch_is_that_of_the_runtime():
    from fs_compat._torch.support import OLDEST

    assert OLDEST == COMPAT_TORCH


def test_hashed_requirements_lose_fairscale_but_cannot_take_a_git_url(update):
    files = {"requirements.txt": "a==1 --hash=x\nfairscale==1 \\\n    --hash=y \\\n    --hash=z\nb==1 --hash=x\n"}
    assert update(files, NOTHING) == ({"requirements.txt": b"a==1 --hash=x\nb==1 --hash=x\n"}, [])
    assert update(files, COMPAT) == ({}, [("add-fs-compat", "requirements.txt", 2)])


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("conf/optim.yaml", "_target_: fairscale.optim.OSS\n", "fairscale-outside-python"),
        ("env.yaml", "_target_: fairscale.optim.OSS\n", "fairscale-outside-python"),
        ("run.sh", "python -c 'import fairscale'\n", "fairscale-outside-python"),
        ("a.ipynb", notebook("%%writefile b.py\nfrom fairscale.nn import wrap"), "fairscale-outside-python"),
        ("a.py", "import pytorch_lightning as pl\npl.Trainer(strategy='ddp_sharded')\n", "library-needs-fairscale"),
        ("run.sh", "fairseq-train --ddp-backend fully_sharded\n", "library-needs-fairscale"),
    ],
)
def test_uses_that_the_analysis_cannot_see_keep_the_dependency(update, name, text, kind):
    changes, findings = update({name: text, "requirements.txt": "fairscale\n"}, NOTHING)
    assert (changes, [finding[0] for finding in findings]) == ({}, [kind])


def test_mere_mentions_are_not_reported(update):
    files = {
        "conf.yaml": "type: fairscale\na: fairscale::wrap\nb: my.fairscale.nn.X\nrun: pip install fairscale-extras\n",
        "run.sh": "# pip install fairscale\npip install fairscale  # fs-migrate: ignore\n",
        "extra.sh": "pip install -r fairscale/r.txt\n",
        "mypy.ini": "[mypy-fairscale.nn.*]\n",
        "pyproject.toml": '[[tool.mypy.overrides]]\nmodule = ["fairscale", "fairscale.*"]\n',
        "requirements.txt": "# fairscale\nfairscale  # fs-migrate: ignore\n",
        "a.ipynb": notebook("print('pip install fairscale')"),
    }
    assert update(files, NOTHING) == ({}, [])


def test_files_that_were_not_asked_for_and_lock_files_are_only_noted(update):
    files = {"setup.cfg": "", "src/a.py": "", "requirements.txt": "fairscale\n", "uv.lock": 'name = "fairscale"\n'}
    notes = [("stale-dependency", "requirements.txt", 1), ("stale-dependency", "uv.lock", 0)]
    assert update(files, NOTHING, paths=["src"]) == ({}, notes)


def test_a_broken_dependency_file_is_named(update):
    assert update({"pyproject.toml": 'dependencies = ["fairscale"'}, NOTHING) == (
        {},
        [("syntax-error", "pyproject.toml", 0)],
    )


def test_old_torch_pins_are_reported_in_every_format(update):
    files = {
        "requirements.txt": "torchvision==0.1\ntorch==1.12.1+cu113\n",
        "environment.yml": "dependencies:\n  - pytorch=1.12=py3.9_cuda11\n",
        "pyproject.toml": '[tool.poetry.dependencies]\ntorch = "^1.12"\n',
        "setup.py": "setup(install_requires=['torch>=1.8'])\n",
        "Dockerfile": "FROM pytorch/pytorch:1.12.1-cuda11.3\nRUN pip install torch==2.9\n",
    }
    _, findings = update(files, Needs(False, False, minimum_torch=(2, 6)))
    places = [("Dockerfile", 1), ("environment.yml", 2), ("pyproject.toml", 2), ("requirements.txt", 2)]
    assert sorted(findings) == [("torch-too-old", *place) for place in places]


@pytest.mark.parametrize("versions", ["==2.5.1", "<2.6", "<2", ">=1.8,<=2.5.9", "~=2.5.0", "==1.*", "~2.5", "(<2.6.0)"])
def test_pins_that_rule_out_a_release(versions):
    assert stay_below(versions, (2, 6))


@pytest.mark.parametrize("versions", ["", "*", "==2.10", "<2.6.1", "<=2.6", "~=2.1", "==2.*", "^2.0", "!=2.1", "^1|^2"])
def test_pins_that_allow_a_release(versions):
    assert not stay_below(versions, (2, 6))


@pytest.mark.parametrize(
    "given", ["fs-compat", " FS_Compat[torch] ", "fs.compat; os_name=='a'", "", f"{NEW}\nother", f"fs-compat {URL}"]
)
def test_a_bare_or_malformed_requirement_is_refused(given):
    with pytest.raises(ValueError, match="requirement"):
        Requirement(given)


def test_a_url_gets_its_name_and_a_path_fits_only_some_formats(update):
    files = {"requirements.txt": "fairscale\n", "setup.py": "setup(install_requires=['fairscale'])\n"}
    assert update(files, COMPAT, URL)[0] == {
        "requirements.txt": f"{NEW}\n".encode(),
        "setup.py": f"setup(install_requires=['{NEW}'])\n".encode(),
    }
    assert update(files, COMPAT, "./vendor/x") == (
        {"requirements.txt": b"./vendor/x\n"},
        [("add-fs-compat", "setup.py", 1)],
    )


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (
            {"url": "https://me:token@example.com/x.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "https://example.com/x.git@abc",
        ),
        (
            {"url": "ssh://git@example.com/x", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "ssh://git@example.com/x@abc",
        ),
        ({"url": "file:///src/x", "dir_info": {}}, None),
        ({"url": "file:///src/x", "vcs_info": {"vcs": "git", "commit_id": "abc"}}, None),
        ({"url": "file://host/src/x", "vcs_info": {"vcs": "git", "commit_id": "abc"}}, None),
        ({"url": "ssh://localhost/src/x", "vcs_info": {"vcs": "git", "commit_id": "abc"}}, None),
    ],
)
def test_the_git_url_of_the_installation_is_used_without_its_password(tmp_path, monkeypatch, origin, expected):
    write_tree(tmp_path, {"direct_url.json": json.dumps(origin)})
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path))
    found = installed_from()
    assert (found and found.line) == (expected and f"fs-compat @ git+{expected}")
