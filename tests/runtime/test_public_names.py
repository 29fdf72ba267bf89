"""Every module of the name table has fairscale's names, and takes every call that fairscale's does."""

import enum
import importlib
import inspect
import types

import fairscale
import pytest

import fs_compat
from fs_compat._tables import missing, names
from fs_compat._tables.options import FSDP_OPTIONS, LAST_RELEASE
from tests.runtime.fairscale_names import public_names

# Names and parameters that fairscale 0.4.13 does not have.
EXTRA_NAMES = {"is_checkpointing_disabled"}
EXTRA_PARAMETERS = {
    "FlattenParamsWrapper.__init__": "ssd_directory ssd_offload",
    "FullyShardedDataParallel.__init__": "offload_config",
    "checkpoint_wrapper": "maintain_forward_counter use_reentrant",
    "initialize_model_parallel": "timeout",
}
ABSENT = object()


def load(package, path):
    return importlib.import_module(f"{package}.{path}".rstrip("."))


def fairscales(path):
    """None for a path of an older release."""
    if path == "optim.utils" or path.startswith(("utils", "nn.misc.checkpoint_activations")):
        return None
    return load("fairscale", path)


def pairs(path):
    """Each public function, class and member that `path` defines in fairscale, with ours."""
    ours, theirs = load("fs_compat", path), fairscales(path)
    for name in names.DEFINED[path][1].split() if theirs else ():
        old, new = getattr(theirs, name, None), getattr(ours, name)
        if not inspect.isclass(old):
            yield name, old, new
            continue
        for owner in (base for base in old.__mro__ if base.__module__.startswith("fairscale")):
            for member in vars(owner):
                if not member.startswith("_") or (member == "__init__" and not issubclass(old, enum.Enum)):
                    yield f"{name}.{member}", getattr(old, member), getattr(new, member, ABSENT)


def compare(old, new):
    """Return how calls would bind differently, and our extra parameters."""
    theirs, ours = (list(inspect.signature(function).parameters.values()) for function in (old, new))
    by_name, kinds, faults = {p.name: p for p in ours}, {p.kind for p in ours}, []
    if old.__name__.endswith("state_dict") and [p.name for p in theirs] == ["self", "args", "kwargs"]:
        # It passes them on to nn.Module.state_dict.
        passed_on = [p.name for p in ours[1:]] in (["destination", "prefix", "keep_vars"], ["args", "kwargs"])
        return [] if passed_on else ["arguments"], set()
    for index, p in enumerate(theirs):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            same = p.kind in kinds
        else:
            twin = by_name.get(p.name)
            same = twin is not None and (
                p.kind is p.KEYWORD_ONLY or (ours.index(twin) == index and twin.kind is p.kind)
            )
            same = same and (p.default is p.empty or plain(p.default) == plain(twin.default))
        faults += [] if same else [p.name]
    extras = [
        p for p in ours if p.name not in {q.name for q in theirs} and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return faults + [p.name for p in extras if p.default is p.empty], {p.name for p in extras}


def plain(default):
    return getattr(default, "__name__", default.value if isinstance(default, enum.Enum) else default)


@pytest.mark.parametrize("path", sorted(names.MODULES))
def test_every_row_exists(path):
    module = load("fs_compat", path)
    for name, home in names.names_in(path).items():
        assert getattr(module, name) is getattr(load("fs_compat", home), name)
        assert fairscales(path) is None or hasattr(fairscales(path), name) != (name in EXTRA_NAMES)


def test_every_name_of_fairscale_is_provided_or_has_advice():
    unaccounted = []
    for module, found in public_names().items():
        for name in found:
            path = names.join(module, name)
            if not names.follow(module, [name]) and not missing.find(path):
                unaccounted.append(path)
    assert unaccounted == []


def test_a_name_that_we_provide_resolves_wherever_fairscale_offers_it():
    ours = {}
    for home, (_, listed) in names.DEFINED.items():
        for name in listed.split() if fairscales(home) else ():
            theirs = getattr(fairscales(home), name, None)
            if callable(theirs) and theirs.__module__.startswith("fairscale"):
                ours[theirs] = getattr(load("fs_compat", home), name)
    checked = []
    for path in filter(fairscales, sorted(names.MODULES)):
        for name, value in vars(fairscales(path)).items():
            if isinstance(value, type | types.FunctionType) and value in ours and not name.startswith("_"):
                assert getattr(load("fs_compat", path), name) is ours[value], (path, name)
                checked.append(names.join(path, name))
    assert "nn.model_parallel.layers.copy_to_model_parallel_region" in checked


@pytest.mark.parametrize("path", [path for path in sorted(names.MODULES) if path and fairscales(path)])
def test_a_star_import_gives_those_names_too(path):
    theirs, ours = {}, {}
    exec(f"from fairscale.{path} import *", theirs)
    exec(f"from fs_compat.{path} import *", ours)
    assert theirs.keys() & names.names_in(path).keys() <= ours.keys()


def test_no_member_is_missing():
    assert [name for path in names.DEFINED for name, _, new in pairs(path) if new is ABSENT] == []


def test_every_call_binds_the_same_way():
    faults, extras = {}, {}
    for path in names.DEFINED:
        for name, old, new in pairs(path):
            if inspect.isroutine(old) and new is not ABSENT:
                faults[name], extras[name] = compare(old, new)
    assert len(faults) > 120
    assert {name: found for name, found in faults.items() if found} == {}
    assert {name: " ".join(sorted(found)) for name, found in extras.items() if found} == EXTRA_PARAMETERS


def test_the_comparison_notices_a_changed_signature():
    def old(a, b=1, **rest): ...

    for new in (lambda b, a=1, **rest: 0, lambda a, b=2, **rest: 0, lambda a, b=1: 0, lambda a, b=1, *, c, **rest: 0):
        assert compare(old, new)[0]


def test_the_option_table_is_the_signature():
    def defaults(package):
        parameters = inspect.signature(package.nn.FullyShardedDataParallel).parameters
        return [(name, p.default) for name, p in parameters.items()][1:]

    assert defaults(fs_compat) == [(option.name, option.default) for option in FSDP_OPTIONS]
    assert defaults(fairscale) == [(o.name, o.default) for o in FSDP_OPTIONS if LAST_RELEASE in o.releases]


def test_wrap_is_the_function_and_the_version_passes_old_checks():
    importlib.import_module("fs_compat.nn.wrap.auto_wrap")
    assert inspect.isfunction(fs_compat.nn.wrap) and inspect.isfunction(load("fs_compat", "nn.wrap").auto_wrap)
    assert fs_compat.__version__ == fairscale.__version__ >= "0.4.0"


LACKING = sorted(missing.BY_PATH.keys() - names.MODULES)


@pytest.mark.parametrize("path", [path for path in LACKING if path.rpartition(".")[0] in names.MODULES])
def test_a_name_that_we_lack_says_what_to_use(path):
    package, _, name = f"fs_compat.{path}".rpartition(".")
    with pytest.raises(ImportError) as caught:
        exec(f"from {package} import {name}")
    assert missing.BY_PATH[path].advice in str(caught.value)


def test_the_fused_adam_is_as_absent_as_on_a_default_install():
    assert not hasattr(fairscale.optim, "Adam") and not hasattr(fs_compat.optim, "Adam")
