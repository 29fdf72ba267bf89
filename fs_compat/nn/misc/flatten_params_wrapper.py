"""Keep a module's parameters in one 1-D tensor."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fs_compat._shards.bundle import Bundle, slots_in
from fs_compat._torch.modules import Wrapper, new_state_dict, own_parameters, with_module_versions
from fs_compat.nn._exports import lazy_exports

OUTER, INNER = "_fsdp_wrapped_module", "_fpw_module"
_KEPT = ("_param_names", "_param_shapes", "_param_numels", "_is_sharded", "_orig_size")


def clean_path(path: str) -> str:
    """The path as it would be in the model without FSDP."""
    return ".".join(part for part in path.split(".") if part not in (OUTER, INNER))


class FlatParameter(nn.Parameter):
    """The elements of several parameters, end to end."""

    def __new__(cls, params: Sequence[torch.Tensor], requires_grad: bool = True) -> "FlatParameter":
        if not isinstance(params, list | tuple) or not params or not all(map(torch.is_tensor, params)):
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

    def __reduce_ex__(self, proto: Any) -> Any:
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
        return {name: value for name, value in vars(self).items() if name in _KEPT or not name.startswith("_")}


class FlattenParamsWrapper(Wrapper):
    """Replace each group of parameters in `param_list` (by default, one group of all) by a `flat_param_N`."""

    _inner_name = INNER
    _fpw_module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        param_list: Sequence[nn.Parameter] | Sequence[Sequence[nn.Parameter]] | None = None,
        flat_param_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self._fpw_module = module
        listed: Any = list(module.parameters() if param_list is None else param_list)
        groups = [set(group) for group in ([listed] if listed and torch.is_tensor(listed[0]) else listed)]
        self.num_params_managed = sum(map(len, groups))
        if self.num_params_managed != len(set().union(*groups)):
            raise ValueError("a parameter is in two groups of param_list")
        # A module that sits in two places has its weights under both names, and the metadata must say so.
        slots = slots_in(module.named_modules(prefix=INNER, remove_duplicate=False)) if self.num_params_managed else {}
        members = [found for group in groups if (found := [parameter for parameter in slots if parameter in group])]
        suffixes = list(map(str, range(len(members))) if flat_param_names is None else flat_param_names)
        if len(suffixes) != len(members) or len(set(suffixes)) != len(suffixes):
            raise ValueError(f"flat_param_names must give each of the {len(members)} groups a name of its own")
        if any(len({(p.dtype, p.requires_grad) for p in parameters}) > 1 for parameters in members):
            raise AssertionError("parameters that are flattened together must agree in dtype and in requires_grad")

        self.flat_param_names = [f"flat_param_{suffix}" for suffix in suffixes]
        self.is_flattened = True
        self._driven = False  # Whether an FSDP unit puts the weights in place.
        self._saves_flat = False
        self._bundles: list[Bundle] = []
        for name, parameters in zip(self.flat_param_names, members, strict=True):
            flat = FlatParameter(parameters, parameters[0].requires_grad)
            self._bundles.append(Bundle(flat, flat._param_shapes, [slots[p] for p in parameters], flat=True))
            flat._param_names = self._bundles[-1].names
            self.register_parameter(name, flat)
        for bundle in self._bundles:
            bundle.unregister()

    @property
    def module(self) -> Any:
        return self._fpw_module

    @property
    def flat_params(self) -> list[Any]:
        return [bundle.parameter for bundle in self._bundles] if self.is_flattened else []

    @property
    def flat_param(self) -> Any:
        if len(self.flat_params) != 1:
            raise AssertionError(f"flat_param needs exactly one flat parameter, but there are {len(self.flat_params)}")
        return self.flat_params[0]

    def forward(self, *inputs: Any, **kwinputs: Any) -> Any:
        if not self._driven and self.is_flattened:
            for name, bundle in zip(self.flat_param_names, self._bundles, strict=True):
                bundle.bind(bundle.views(getattr(self, name)))
        return self._fpw_module(*inputs, **kwinputs)

    def get_param_views(
        self, external_data_list: Sequence[torch.Tensor | None] | None = None
    ) -> Iterator[torch.Tensor]:
        sources = [None] * len(self.flat_params) if external_data_list is None else external_data_list
        return itertools.chain(
            *(flat.get_param_views(data) for flat, data in zip(self.flat_params, sources, strict=True))
        )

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
        flats = self.flat_params
        views = [
            [nn.Parameter(view, flat.requires_grad) for view in flat.get_param_views(data.detach())]
            for flat, data in zip(flats, flats if flat_params is None else flat_params, strict=True)
        ]
        for name, bundle, parameters in zip(self.flat_param_names, self._bundles, views, strict=True):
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
        prefix = prefix.removesuffix(f"{OUTER}.")
        destination = new_state_dict() if destination is None else destination
        with contextlib.nullcontext() if self._saves_flat else self.unflatten_params():
            for name, flat in own_parameters(self).items():
                destination[prefix + name] = flat if keep_vars else flat.detach()
            self._fpw_module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        return destination

    def flat_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The state with the flat parameters in place of the original ones."""
        before, self._saves_flat = self._saves_flat, True
        try:
            return self.state_dict(*args, **kwargs)
        finally:
            self._saves_flat = before

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:  # type: ignore[override]
        """Load what `state_dict` or `flat_state_dict` gave."""
        is_flat = any(key.startswith("flat_param") for key in state_dict)
        with contextlib.nullcontext() if is_flat else self.unflatten_params():
            return super().load_state_dict(with_module_versions(state_dict, clean_path), strict)

    def __getstate__(self) -> dict[str, Any]:
        for bundle in self._bundles if self.is_flattened else []:
            bundle.drop_views()
        return super().__getstate__()

    def _before_load(self, state: dict[str, Any], prefix: str) -> None:
        if f"{prefix}flat_param" in state and self._bundles:  # The name up to 0.3.7.
            state[prefix + self.flat_param_names[0]] = state.pop(f"{prefix}flat_param")
        self._address_to_inner(state, prefix)

    def _after_conversion(self) -> None:
        for name, bundle in zip(self.flat_param_names, self._bundles if self.is_flattened else [], strict=False):
            current = own_parameters(self)[name]
            if current is not bundle.parameter:  # torch makes a new, plain one when it leaves the meta device.
                current.__class__ = FlatParameter
                vars(current).update(vars(bundle.parameter))
                bundle.parameter = current
            bundle.refresh()


__getattr__, __dir__ = lazy_exports(__name__)
