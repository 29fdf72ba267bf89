"""Keep a module's parameters in one 1-D tensor."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fs_compat._messages import warn_once
from fs_compat._shards.bundle import Bundle, Slot, slots_in
from fs_compat._tables.wrappers import FAIRSCALE_WRAPPERS, FLATTEN_CHILD, FSDP_CHILD, without_wrappers
from fs_compat._torch.modules import Wrapper, address_to_inner, new_state_dict, own_parameters, with_findable_versions
from fs_compat.nn._exports import lazy_exports

# The private attributes that a copy of a FlatParameter keeps. The others are an engine's.
_COPIED_ATTRIBUTES = ("_param_names", "_param_shapes", "_param_numels", "_is_sharded", "_orig_size")


def clean_path(path: str) -> str:
    """The path as it would be in the model without FSDP."""
    return without_wrappers(path, FAIRSCALE_WRAPPERS)


class FlatParameter(nn.Parameter):
    """The elements of several parameters, end to end."""

    def __new__(cls, params: Sequence[torch.Tensor], requires_grad: bool = True) -> "FlatParameter":
        are_tensors = isinstance(params, list | tuple) and all(map(torch.is_tensor, params))
        if not are_tensors or not params:
            raise ValueError("a FlatParameter is made from a list of one or more parameters")
        if any(isinstance(parameter, FlatParameter) for parameter in params):
            raise ValueError("these parameters are already flattened, and cannot be flattened again")
        data = torch.cat([parameter.detach().reshape(-1) for parameter in params])
        return super().__new__(cls, data, requires_grad)

    def __init__(self, params: Sequence[torch.Tensor], requires_grad: bool = True) -> None:
        self._param_names: list[str] = []
        self._param_shapes = [parameter.shape for parameter in params]
        self._param_numels = [parameter.numel() for parameter in params]

    def get_param_views(self, external_data: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        """Cut this tensor, or one laid out like it, into the original shapes."""
        data = self if external_data is None else external_data
        if data.numel() != sum(self._param_numels):
            raise ValueError(
                f"the parameters have {sum(self._param_numels)} elements, but the tensor has {data.numel()}. "
                "If it is a shard, go through the FSDP unit: its state_dict() or its summon_full_params()."
            )
        return map(torch.Tensor.view, data.split(self._param_numels), self._param_shapes)

    def metadata(self) -> tuple[list[str], list[torch.Size], list[int]]:
        return self._param_names, self._param_shapes, self._param_numels

    def __reduce_ex__(self, proto: object) -> tuple[object, ...]:
        return FlatParameter, ([self.data], self.requires_grad), self._description()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):  # Pickled by fairscale.
            numels, shapes, places, _ = state
            names = [f"{path}.{name}".lstrip(".") for path, _, name in places]
            state = {"_param_numels": numels, "_param_shapes": shapes, "_param_names": names}
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FlatParameter":
        twin = FlatParameter([self.data], self.requires_grad)
        vars(twin).update(copy.deepcopy(self._description(), memo))
        return twin

    def _description(self) -> dict[str, Any]:
        description = {}
        for name, value in vars(self).items():
            if name in _COPIED_ATTRIBUTES or not name.startswith("_"):
                description[name] = value
        return description


class FlattenParamsWrapper(Wrapper):
    """Replace each group of parameters in `param_list` (by default, one group of all) by a `flat_param_N`."""

    _inner_name = FLATTEN_CHILD
    _fpw_module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        param_list: Sequence[nn.Parameter] | Sequence[Sequence[nn.Parameter]] | None = None,
        flat_param_names: Sequence[str] | None = None,
        ssd_offload: bool = False,  # fairscale 0.4.5 to 0.4.10 took these two.
        ssd_directory: str = "",
    ) -> None:
        super().__init__()
        if ssd_offload:
            warn_once("FlattenParamsWrapper's ssd_offload has no effect: torch cannot offload to disk.")
        self._fpw_module = module
        groups = _as_groups(list(module.parameters() if param_list is None else param_list))
        self.num_params_managed = sum(map(len, groups))
        slots_by_group = _find_groups(module, groups)
        self.flat_param_names = _flat_names(flat_param_names, len(slots_by_group))
        for group in slots_by_group:
            if len({(parameter.dtype, parameter.requires_grad) for parameter in group}) > 1:
                raise AssertionError("parameters that are flattened together must agree in dtype and in requires_grad")

        self.is_flattened = True
        self._driven = False  # Whether an FSDP unit puts the weights in place.
        self._saves_flat = False
        self._bundles: list[Bundle] = []
        for name, group in zip(self.flat_param_names, slots_by_group, strict=True):
            parameters = list(group)
            flat = FlatParameter(parameters, parameters[0].requires_grad)
            bundle = Bundle(flat, flat._param_shapes, list(group.values()), flat=True)
            flat._param_names = bundle.names
            self._bundles.append(bundle)
            self.register_parameter(name, flat)
        for bundle in self._bundles:
            bundle.unregister()

    @property
    def module(self) -> Any:
        return self._fpw_module

    @property
    def flat_params(self) -> list[Any]:
        if not self.is_flattened:
            return []
        return [bundle.parameter for bundle in self._bundles]

    @property
    def flat_param(self) -> Any:
        if len(self.flat_params) != 1:
            raise AssertionError(f"flat_param needs exactly one flat parameter, but there are {len(self.flat_params)}")
        return self.flat_params[0]

    def forward(self, *inputs: Any, **kwinputs: Any) -> Any:
        if not self._driven and self.is_flattened:
            for name, bundle in zip(self.flat_param_names, self._bundles, strict=True):
                # By name, since `functional_call` may have put another tensor there.
                bundle.bind(bundle.views(getattr(self, name)))
        return self._fpw_module(*inputs, **kwinputs)

    def get_param_views(
        self, external_data_list: Sequence[torch.Tensor | None] | None = None
    ) -> Iterator[torch.Tensor]:
        if external_data_list is None:
            external_data_list = [None] * len(self.flat_params)
        views: list[torch.Tensor] = []
        for flat, data in zip(self.flat_params, external_data_list, strict=True):
            views += flat.get_param_views(data)
        return iter(views)

    def metadata(self, flat_param_idx: int) -> Any:
        """The names, shapes and sizes in one flat parameter."""
        return self.flat_params[flat_param_idx].metadata()

    @contextlib.contextmanager
    def unflatten_params(self, flat_params: Sequence[torch.Tensor] | None = None) -> Iterator[None]:
        """Show the original parameters, as views of `flat_params` or of the module's own."""
        if not self.is_flattened:
            if flat_params is not None:
                raise AssertionError("the parameters are already unflattened, so flat_params cannot be used")
            yield
            return
        if flat_params is None:
            flat_params = self.flat_params
        originals = []
        for flat, data in zip(self.flat_params, flat_params, strict=True):
            originals.append([nn.Parameter(view, flat.requires_grad) for view in flat.get_param_views(data.detach())])
        for name, bundle, parameters in zip(self.flat_param_names, self._bundles, originals, strict=True):
            del own_parameters(self)[name]
            bundle.register(parameters)
        self.is_flattened = False
        try:
            yield
        finally:
            self.is_flattened = True
            for name, bundle in zip(self.flat_param_names, self._bundles, strict=True):
                own_parameters(self)[name] = bundle.parameter
                bundle.unregister()

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """The wrapped module's state, under its own keys."""
        # Saving under the final names spares a pass over all the keys for every wrapper.
        prefix = prefix.removesuffix(f"{FSDP_CHILD}.")
        if destination is None:
            destination = new_state_dict()
        with self._unflattened_unless(self._saves_flat):
            for name, flat in own_parameters(self).items():
                destination[prefix + name] = flat if keep_vars else flat.detach()
            self._fpw_module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        return destination

    def flat_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The state with the flat parameters in place of the original ones."""
        with saving_flat(self, True):
            return self.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:  # type: ignore[override]
        """Load what `state_dict` or `flat_state_dict` gave."""
        is_flat = any(key.startswith("flat_param") for key in state_dict)
        with self._unflattened_unless(is_flat):
            return super().load_state_dict(with_findable_versions(state_dict, clean_path), strict)

    def _unflattened_unless(self, flat: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if flat else self.unflatten_params()

    def __getstate__(self) -> dict[str, Any]:
        if self.is_flattened:
            for bundle in self._bundles:
                bundle.drop_views()
        return super().__getstate__()  # type: ignore[no-untyped-call,no-any-return]

    def _before_load(self, state: dict[str, Any], prefix: str) -> None:
        if f"{prefix}flat_param" in state and self._bundles:  # The name up to 0.3.7.
            state[prefix + self.flat_param_names[0]] = state.pop(f"{prefix}flat_param")
        address_to_inner(self, state, prefix)

    def _after_conversion(self) -> None:
        if not self.is_flattened:
            return
        for name, bundle in zip(self.flat_param_names, self._bundles, strict=True):
            current = own_parameters(self)[name]
            if current is not bundle.parameter:  # torch makes a new, plain one when it leaves the meta device.
                current.__class__ = FlatParameter
                vars(current).update(vars(bundle.parameter))
                bundle.parameter = current
            bundle.refresh()


def _as_groups(param_list: list[Any]) -> list[set[nn.Parameter]]:
    """A plain list of parameters is one group."""
    if param_list and torch.is_tensor(param_list[0]):
        return [set(param_list)]
    groups = [set(group) for group in param_list]
    if sum(map(len, groups)) != len(set().union(*groups)):
        raise ValueError("a parameter is in two groups of param_list")
    return groups


def _find_groups(module: nn.Module, groups: Sequence[set[nn.Parameter]]) -> list[dict[nn.Parameter, list[Slot]]]:
    """Where the module holds each group's parameters, in its own order. A group that it lacks is left out."""
    if not any(groups):
        return []
    # A module that sits in two places has its weights under both names, and the metadata must say so.
    all_slots = slots_in(module.named_modules(prefix=FLATTEN_CHILD, remove_duplicate=False))
    slots_by_group = []
    for group in groups:
        found = {parameter: slots for parameter, slots in all_slots.items() if parameter in group}
        if found:
            slots_by_group.append(found)
    return slots_by_group


def _flat_names(given: Sequence[str] | None, count: int) -> list[str]:
    suffixes = list(range(count) if given is None else given)
    if len(suffixes) != count or len(set(suffixes)) != count:
        raise ValueError(f"flat_param_names must give each of the {count} groups a name of its own")
    return [f"flat_param_{suffix}" for suffix in suffixes]


# What an FSDP unit asks of its wrapper. As methods, these would hide attributes of the user's module.


def hand_over_to_unit(wrapper: FlattenParamsWrapper) -> list[Bundle]:
    """From now on the caller puts the weights of these bundles in place."""
    wrapper._driven = True
    return list(wrapper._bundles)


def belongs_to_unit(module: nn.Module) -> bool:
    return isinstance(module, FlattenParamsWrapper) and module._driven


@contextlib.contextmanager
def saving_flat(wrapper: FlattenParamsWrapper, flat: bool) -> Iterator[None]:
    """Say whether `state_dict` gives the flat parameters or the original ones."""
    before = wrapper._saves_flat
    wrapper._saves_flat = flat
    try:
        yield
    finally:
        wrapper._saves_flat = before


__getattr__, __dir__ = lazy_exports(__name__)
