"""Hold hundreds of ranks' tensors in little memory.

A mapped tensor still costs a kilobyte as an object. Ranks save dicts of the same form, so the form is kept once, and
each rank keeps only where its tensors lie. They are made again when they are read.
"""

import ctypes
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fs_compat._containers import with_children
from fs_compat.convert._models import is_state_dict
from fs_compat.convert._optimizer import is_optimizer
from fs_compat.convert._tree import find, get, replaced


class _Blank(NamedTuple):
    """A tensor's place in a form."""

    number: int
    shape: torch.Size
    dtype: torch.dtype


class _NoFormError(Exception):
    """A dict holds more than plain tensors and numbers."""


class _Packed(Mapping[Any, Any]):
    def __init__(self, form: dict[Any, Any], memory: object, offsets: "array[int]") -> None:
        self._form, self._memory, self._offsets = form, memory, offsets
        vars(self).update(getattr(form, "__dict__", {}))  # a state dict's module versions

    def __getitem__(self, key: Any) -> Any:
        value = self._form[key]
        if isinstance(value, dict):
            return _Packed(value, self._memory, self._offsets)
        if not isinstance(value, _Blank):
            return value
        offset, count = self._offsets[value.number], value.shape.numel()
        return torch.frombuffer(self._memory, dtype=value.dtype, count=count, offset=offset).view(value.shape)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._form)

    def __len__(self) -> int:
        return len(self._form)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as the dict that this stands for."""
        return type(self._form), (), getattr(self._form, "__dict__", None) or None, None, iter(self.items())


def packed(tree: object, forms: list[dict[Any, Any]]) -> object:
    """`tree` with its weights and optimizer state packed. All its tensors must lie in one mapped file.

    `forms` are those of the earlier ranks, and new ones are added to it.
    """
    for path in list(find(tree, lambda value: is_optimizer(value) or is_state_dict(value))):
        if is_optimizer(get(tree, path)):
            path = (*path, "state")
        tensors: list[torch.Tensor] = []
        try:
            form = _form_of(get(tree, path), tensors)
        except _NoFormError:
            continue
        if not tensors:
            continue
        if form not in forms:
            forms.append(form)
        tree = replaced(tree, {path: _pack(forms[forms.index(form)], tensors)})
    return tree


def _pack(form: dict[Any, Any], tensors: list[torch.Tensor]) -> _Packed:
    addresses = [tensor.data_ptr() for tensor in tensors]
    start = min(addresses)
    end = max(tensor.data_ptr() + tensor.nbytes for tensor in tensors)
    memory = (ctypes.c_char * (end - start)).from_address(start)
    vars(memory)["owner"] = tensors[0]  # Any one tensor keeps the whole file mapped.
    return _Packed(form, memory, array("q", [address - start for address in addresses]))


def _form_of(value: object, tensors: list[torch.Tensor]) -> Any:
    """A copy with blanks in place of the tensors, which are added to `tensors`."""
    if isinstance(value, dict):
        return with_children(value, {key: _form_of(child, tensors) for key, child in value.items()})
    if isinstance(value, int | float | str | None):
        return value
    if not isinstance(value, torch.Tensor) or not value.numel():
        raise _NoFormError
    if not value.is_contiguous() or value.is_conj() or value.is_neg():
        raise _NoFormError
    tensors.append(value)
    return _Blank(len(tensors) - 1, value.shape, value.dtype)
