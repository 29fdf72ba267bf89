"""`wrap` and `auto_wrap`, which do nothing outside an `enable_wrap` block."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar

from torch import nn

from fs_compat.nn._exports import find

Policy = Callable[..., bool]


def default_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    module_is_root: bool = False,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Collection[type[nn.Module]] | None = None,
    exclude_wrap_modules: Collection[type[nn.Module]] | None = None,
    skip_params_check_for_root: bool = False,
) -> bool:
    """Choose by size. With `recurse`, say whether to visit the module at all; without, whether to wrap it."""
    defaults = vars(default_auto_wrap_policy)  # As in fairscale, users may change these sets.
    if force_leaf_modules is None:
        force_leaf_modules = defaults["FORCE_LEAF_MODULES"]
    if exclude_wrap_modules is None:
        exclude_wrap_modules = defaults["EXCLUDE_WRAP_MODULES"]
    large_enough = unwrapped_params >= min_num_params
    if recurse:
        return large_enough and not isinstance(module, tuple(force_leaf_modules))
    wanted = large_enough or (module_is_root and skip_params_check_for_root)
    return wanted and not isinstance(module, tuple(exclude_wrap_modules))


vars(default_auto_wrap_policy).update(
    EXCLUDE_WRAP_MODULES={nn.ModuleList, nn.ModuleDict},  # They have no forward in which to gather.
    FORCE_LEAF_MODULES={nn.MultiheadAttention},  # It reads its child's weights without calling the child.
)


def config_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, module_is_root: bool = False
) -> bool:
    """Choose the modules that have a `wrapper_config` attribute."""
    return recurse or hasattr(module, "wrapper_config")


@contextlib.contextmanager
def enable_wrap(auto_wrap_policy: Policy | None = None, **wrapper_kwargs: Any) -> Iterator[None]:
    """Inside the block, `wrap(m)` returns `wrapper_cls(m, **other_keywords)`. `wrapper_cls` defaults to FSDP."""
    with ConfigAutoWrap(auto_wrap_policy, **wrapper_kwargs):
        yield


def wrap(module: nn.Module, **wrap_overrides: Any) -> nn.Module:
    """Wrap `module`. Keywords given here beat `module.wrapper_config`, which beats those of `enable_wrap`."""
    if not ConfigAutoWrap.in_autowrap_context:
        return module
    own = getattr(module, "wrapper_config", {})
    if not isinstance(own, dict):
        raise AssertionError(f"wrapper_config must be a dict of options, not {type(own).__name__}")
    options = {**ConfigAutoWrap.kwargs, **own, **wrap_overrides}
    wrapper = options.pop("wrapper_cls", ConfigAutoWrap.wrapper_cls)
    # Two spellings from before 0.3.1, unless the wrapper has options of these names itself.
    if "cls" in options and not _names_parameter(wrapper, "cls"):
        wrapper = options.pop("cls")
    is_old_option = "activation_checkpoint" in options and not _names_parameter(wrapper, "activation_checkpoint")
    if is_old_option and options.pop("activation_checkpoint"):
        module = find("nn", "checkpoint_wrapper")(module)
    if ConfigAutoWrap.move_module_cuda_half:
        module = module.cuda().half()
    wrapped: nn.Module = wrapper(module, **options)
    return wrapped


def auto_wrap(module: nn.Module, auto_wrap_policy: Policy | None = None, **kwargs: Any) -> nn.Module:
    """Wrap `module` and its descendants wherever the policy says so, children first."""
    if not ConfigAutoWrap.in_autowrap_context:
        return module
    wrapped, _ = ConfigAutoWrap.recursive_wrap(module, auto_wrap_policy, True, **kwargs)
    return wrapped


class ConfigAutoWrap:
    """The settings of the open `enable_wrap` block, kept on the class."""

    in_autowrap_context: ClassVar[bool] = False
    move_module_cuda_half: ClassVar[bool] = False
    wrapper_cls: ClassVar[Any] = None
    kwargs: ClassVar[dict[str, Any]] = {}
    auto_wrap_policy: ClassVar[Policy | None] = None

    def __init__(self, auto_wrap_policy: Policy | None = None, **kwargs: Any) -> None:
        self._settings = auto_wrap_policy, kwargs

    def __enter__(self) -> None:
        self.enable_autowrap_context(*self._settings)

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.disable_autowrap_context()

    @staticmethod
    def enable_autowrap_context(auto_wrap_policy: Policy | None, kwargs: Mapping[str, Any]) -> None:
        if ConfigAutoWrap.in_autowrap_context:
            raise NotImplementedError("enable_wrap blocks cannot be nested. Pass the inner options to wrap() instead.")
        if auto_wrap_policy is not None and not callable(auto_wrap_policy):
            raise TypeError(
                f"enable_wrap's first argument is a policy function, not a {type(auto_wrap_policy).__name__}. "
                "Pass options as keywords: enable_wrap(**options)."
            )
        options = dict(kwargs)
        if "wrapper_cls" in options:
            ConfigAutoWrap.wrapper_cls = options.pop("wrapper_cls")
        else:  # Found late, since FSDP's own module imports this one.
            ConfigAutoWrap.wrapper_cls = find("nn", "FullyShardedDataParallel")
        ConfigAutoWrap.move_module_cuda_half = bool(options.pop("move_module_cuda_half", False))
        ConfigAutoWrap.auto_wrap_policy = auto_wrap_policy or default_auto_wrap_policy
        ConfigAutoWrap.kwargs = options
        ConfigAutoWrap.in_autowrap_context = True

    @staticmethod
    def disable_autowrap_context() -> None:
        ConfigAutoWrap.in_autowrap_context = ConfigAutoWrap.move_module_cuda_half = False
        ConfigAutoWrap.wrapper_cls = ConfigAutoWrap.auto_wrap_policy = None
        ConfigAutoWrap.kwargs = {}

    @staticmethod
    def recursive_wrap(
        module: nn.Module, auto_wrap_policy: Policy | None, module_is_root: bool, **kwargs: Any
    ) -> tuple[nn.Module, int]:
        """Return the module, wrapped or not, and how many of its parameter elements are now in units."""
        policy = auto_wrap_policy or ConfigAutoWrap.auto_wrap_policy or default_auto_wrap_policy
        if "min_num_params" in kwargs:  # From before 0.3.1.
            policy = functools.partial(policy, min_num_params=kwargs.pop("min_num_params"))
        _refuse_wrapped(module, ConfigAutoWrap.wrapper_cls)
        return _wrap_children_first(module, _with_root_argument(policy), module_is_root, kwargs)


def _refuse_wrapped(module: nn.Module, wrapper: object) -> None:
    if not isinstance(wrapper, type):  # What a factory returns cannot be recognised.
        return
    for name, child in module.named_modules():
        if isinstance(child, wrapper):
            raise AssertionError(
                f"auto_wrap cannot count sharded parameters, and {name or 'the module'!r} is already wrapped. "
                "Call it once, or give modules a wrapper_config and use config_auto_wrap_policy."
            )


def _wrap_children_first(
    module: nn.Module, policy: Policy, is_root: bool, options: dict[str, Any]
) -> tuple[nn.Module, int]:
    total = sum(parameter.numel() for parameter in module.parameters())
    if not policy(module=module, recurse=True, unwrapped_params=total, module_is_root=is_root):
        return module, 0
    in_units = 0
    for name, child in module.named_children():
        replacement, count = _wrap_children_first(child, policy, False, options)
        setattr(module, name, replacement)
        in_units += count
    if policy(module=module, recurse=False, unwrapped_params=total - in_units, module_is_root=is_root):
        return wrap(module, **options), total
    return module, in_units


def _with_root_argument(policy: Policy) -> Policy:
    """Policies written for 0.4.0 and earlier take no `module_is_root`."""
    parameters = inspect.signature(policy).parameters
    takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if "module_is_root" in parameters or takes_any_keyword:
        return policy
    return lambda module_is_root, **arguments: policy(**arguments)


def _names_parameter(wrapper: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(wrapper).parameters
