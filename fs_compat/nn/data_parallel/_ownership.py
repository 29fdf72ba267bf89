"""Decide which parameters a new unit owns, and refuse weights that two units would each train."""

import weakref
from collections.abc import Iterable, Iterator

from torch import nn

from fs_compat._shards.bundle import Bundle, Slot, slots_in
from fs_compat._tables.wrappers import FLATTEN_CHILD
from fs_compat._torch.modules import own_parameters
from fs_compat.nn.misc.flatten_params_wrapper import belongs_to_unit, clean_path

# The parameters that units have copied into a flat one, by id, and the modules that held them.
_flattened_parameters: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
_flattened_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def own_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules of the unit around `module`, without those of the units inside it."""
    seen = set()
    waiting = [(FLATTEN_CHILD, module)]
    while waiting:
        path, module = waiting.pop()
        if module in seen or belongs_to_unit(module):
            continue
        seen.add(module)
        yield path, module
        for name, child in reversed(list(module.named_children())):  # For the order of `named_modules`.
            waiting.append((f"{path}.{name}", child))


def is_owned(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "_is_sharded")


def mark_owned(bundle: Bundle) -> None:
    """Old code tells shards from other parameters by these two attributes."""
    vars(bundle.parameter).update(_is_sharded=bundle.is_split, _orig_size=bundle.whole_shape)
    if bundle.flat:
        for slots in bundle.slots:
            _flattened_modules.update(slot.module for slot in slots)


def mark_flattened(parameters: Iterable[nn.Parameter]) -> None:
    """These live on only if a module outside the unit holds them too, and they would never train."""
    for parameter in parameters:
        _flattened_parameters[id(parameter)] = parameter


def unowned_parameters(module: nn.Module, flatten: bool) -> dict[nn.Parameter, list[Slot]]:
    """The parameters under `module` that no unit owns yet."""
    for path, child in own_modules(module):
        if child in _flattened_modules:
            raise _tied_error(type(module).__name__ if child is module else path)
    if flatten:  # An unflattened unit may yet be told of the tie, with `append_shared_param`.
        refuse_borrowed(module, [])
    unowned = {}
    for parameter, slots in slots_in(module.named_modules(prefix=FLATTEN_CHILD)).items():
        if is_owned(parameter):
            continue
        if id(parameter) in _flattened_parameters:
            raise _tied_error(slots[0].path)
        unowned[parameter] = slots
    return unowned


def shared_bundle(module: nn.Module, parameter: nn.Parameter) -> Bundle | None:
    """A bundle for another unit's shard. None unless it is one, and the unit around `module` uses it."""
    slots = slots_in(own_modules(module)).get(parameter)
    if not slots or not is_owned(parameter):
        return None
    bundle = Bundle(parameter, [vars(parameter)["_orig_size"]], [slots], flat=False)
    bundle.is_split = vars(parameter)["_is_sharded"]
    return bundle


def refuse_borrowed(module: nn.Module, bundles: Iterable[Bundle]) -> None:
    """Raise if the unit around `module` uses a shard that is not among its `bundles`."""
    known = {bundle.parameter for bundle in bundles}
    for parameter, slots in slots_in(own_modules(module)).items():
        if is_owned(parameter) and parameter not in known:
            raise _tied_error(slots[0].path)


def refuse_replaced(bundle: Bundle) -> None:
    """Raise if a module has been given another parameter in place of one of the bundle's weights."""
    expected = None if bundle.flat else bundle.parameter  # Flat weights are not registered.
    for slots in bundle.slots:
        for module, attribute, path in slots:
            if own_parameters(module).get(attribute) is not expected:
                raise RuntimeError(
                    f"{clean_path(path)!r} was replaced after its module was wrapped in FSDP. "
                    "Tie or replace weights before wrapping."
                )


def _tied_error(path: str) -> ValueError:
    return ValueError(
        f"{clean_path(path)!r} is tied to a weight that another FSDP unit owns, and the two would not train as one. "
        "Keep every module that uses the weight in one unit; or give both units flatten_parameters=False "
        "and call append_shared_param(weight) on the second."
    )
