"""Work on each element by itself gives the same however the parameters are cut: moving averages, clamps, scaling."""

import ast

from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import (
    NONE,
    Shard,
)
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, claims

_METHODS = {"mul", "div", "add", "sub", "lerp", "clamp", "copy", "zero", "fill", "neg", "clone", "detach"}
_CLIP_BY_VALUE = "torch.nn.utils.clip_grad_value_"


@claims(Role.SHARD)
def elementwise(audit: Audit, use: Use) -> bool:
    shard = use.subject
    assert isinstance(shard, Shard)
    if use.action is Action.READ:
        return use.name in ("data", "grad")
    if use.action is Action.WRITE:
        return use.name == "grad" and use.given(0) == {NONE}
    if not audit.is_fsdp2 and not audit.has_same_shards:
        return False  # FSDP1 gives no gradient at all to a rank's empty part of a parameter.
    if use.name in ("detach", _CLIP_BY_VALUE):
        return True
    name = use.name.removeprefix("?.").removeprefix("torch._foreach_").removesuffix("_")
    is_arithmetic = use.name == "operator" and not isinstance(getattr(use.node, "op", None), ast.MatMult)
    is_outside_autograd = shard.is_detached or not use.moment.has_gradients
    return is_outside_autograd and (is_arithmetic or name in _METHODS)


EXAMPLES = [
    Example(
        "a moving average, and clipping by value",
        """
        model, average = FSDP(mlp()), FSDP(mlp())
        optimizer = sgd(model.parameters())
        for step in range(2):
            model(batch(step)).sum().backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.5)
            optimizer.step()
            for slow, fast in zip(average.parameters(), model.parameters()):
                slow.data.mul_(0.9).add_(0.1 * fast.data)
                fast.grad = None
        save(average)
        """,
    ),
    Example(
        "a norm of this rank's shards",
        "print([p.data.norm().item() for p in FSDP(mlp()).parameters()])",
        "fs_compat FS304",
        "torch",
    ),
]
