"""Apply a policy to a model that is already built."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

import fs_compat.nn
from fs_compat.policies._choosing import default_policy
from fs_compat.policies._policy import Policy, PolicyError, checkpointed_by, refused_by_ties, units_of
from fs_compat.policies._tree import ModuleTree

_SHARDED_CLASSES = {"FullyShardedDataParallel", "FSDPModule"}


def apply_policy(
    model: nn.Module,
    policy: Policy | None = None,
    *,
    shard: Callable[..., Any] | bool = True,
    checkpoint: Policy | bool = False,
    **options: Any,
) -> nn.Module:
    """Checkpoint and shard `model` in place, children before parents, and return its root. Use only what is returned.

    Args:
        policy: Which modules; `default_policy()` if none is given.
        shard: What makes a unit, called as `shard(module, **options)`: `fully_shard`, torch's FSDP or your own
            function. True is `fs_compat.nn.FullyShardedDataParallel`, and False only checkpoints.
        checkpoint: True recomputes the modules of `policy` during backward. Another policy chooses others.
    """
    policy = default_policy() if policy is None else policy
    recomputing = policy if checkpoint is True else checkpoint
    if not isinstance(policy, Policy) or not (recomputing is False or isinstance(recomputing, Policy)):
        raise TypeError("a policy is made by by_class, by_name, by_size, any_of or default_policy")
    if not shard and options:
        raise TypeError(f"with shard=False, {next(iter(options))} has no effect")
    if not shard and not recomputing:
        raise TypeError("with shard=False, set checkpoint")
    tree = ModuleTree(model)
    for name, module in tree.modules.items():
        if any(cls.__name__ in _SHARDED_CLASSES for cls in type(module).__mro__):
            raise PolicyError(f"{name or 'the model'} is already sharded. Apply one policy, to the plain model")
    units = units_of(policy, tree) if shard else []
    checkpointed = checkpointed_by(recomputing, tree) if recomputing else []
    if recomputing and not checkpointed:
        raise PolicyError(f"{recomputing!r} chooses no module of this model to checkpoint")
    if shard:
        for reason in refused_by_ties(policy, tree):
            warnings.warn(reason, stacklevel=2)
    if checkpointed and getattr(getattr(model, "config", None), "use_cache", False):
        warnings.warn("recomputation would fill the model's cache twice: train with use_cache=False", stacklevel=2)

    for name in checkpointed:
        fs_compat.nn.checkpoint_wrapper(tree.modules[name])
    if not shard:
        return model
    make_unit = fs_compat.nn.FullyShardedDataParallel if shard is True else shard

    def unit(module: nn.Module) -> nn.Module:
        made = make_unit(module, **options)
        return module if made is None else made

    for name in units:
        parent, _, attribute = name.rpartition(".")
        setattr(tree.modules[parent], attribute, unit(tree.modules[name]))
    return unit(model)
