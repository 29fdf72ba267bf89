"""Decide which parameters a new unit owns, and refuse weights that two units would each train."""

import weakref
from collections.abc import Iterable, Iterator

from torch import nn

from fs_compat._shards.bundle import Bundle, Slot, slots_in
from fs_compat.nn.misc.flatten_params_wrapper import INNER, FlattenParamsWrapper, clean_path

# The parameters that units have copied into a flat one, and the modules that held them.
_flattened_parameters: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
_flattened_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def tied_error(path: str) -> ValueError:
    return ValueError(
        f"{clean_path(path)!r} is tied to a weight that another FSDP unit owns, and the two would not train as one. "
        "Keep every module that uses the weight in one unit; or give both units flatten_parameters=False "
        "and call append_shared_param(weight) on the second."
    )


def own_modules(module: nn.Module, path: str = INNER) -> Iterator[tuple[str, nn.Module]]:
    """The modules of a unit, without those of the units inside it."""
    seen, waiting = set(), [(path, module)]
    while waiting:
        path, module = waiting.pop()
        if module not in seen and not (isinstance(module, FlattenParamsWrapper) and module._driven):
            seen.add(module)
            yield path, module
            waiting += reversed([(f"{path}.{name}", child) for name, child in module.named_children()])


def is_owned(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "_is_sharded")


def free_parameters(module: nn.Module, flatten: bool) -> dict[nn.Parameter, list[Slot]]:
    """The parameters under `module` that no unit owns yet."""
    for path, child in own_modules(module):
        if child in _flattened_modules:
            raise tied_error(path if child is not module else type(module).__name__)
    if flatten:
        refuse_borrowed(module, [])
    free = {p: slots for p, slots in slots_in(module.named_modules(prefix=INNER)).items() if not is_owned(p)}
    for parameter, slots in free.items():
        if id(parameter) in _flattened_parameters:
            raise tied_error(slots[0].path)
    return free


def refuse_borrowed(module: nn.Module, bundles: Iterable[Bundle]) -> None:
    """Raise if the unit of `module` uses a shard that is not among its `bundles`."""
    known = {bundle.parameter for bundle in bundles}
    for parameter, slots in slots_in(own_modules(module)).items():
        if is_owned(parameter) and parameter not in known:
            raise tied_error(slots[0].path)


def note_flattened(parameters: Iterable[nn.Parameter]) -> None:
    _flattened_parameters.update({id(parameter): parameter for parameter in parameters})


def mark_owned(bundle: Bundle) -> None:
    """Old code tells shards from other parameters by these two attributes."""
    vars(bundle.parameter).update(_is_sharded=bundle.is_split, _orig_size=bundle.whole_shape)
    if bundle.flat:
        _flattened_modules.update(slot.module for slots in bundle.slots for slot in slots)
