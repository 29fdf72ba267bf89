"""Calling a model, and all that its forward does with its own modules and weights, which are gathered then."""

from codemods.engine import classes, modules
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Object, Unit, only
from codemods.report.catalog import held_back
from codemods.rules.audit import Audit, is_in_place, is_method, is_root
from codemods.rules.registry import Example, claims


@claims(Role.UNIT)
def calling(audit: Audit, use: Use) -> bool:
    unit = use.subject
    assert isinstance(unit, Unit)
    if is_method(use, "forward"):
        audit.respell(use.node, "$self($arguments)")  # The hooks of both engines hang on `__call__`.
        return True
    if use.action is Action.READ and use.name == "__result__":
        _check_result(audit, use)
        return True
    return use.action is Action.CALL and (is_root(unit) or not unit.parents.isdisjoint(use.moment.units))


def _check_result(audit: Audit, use: Use) -> None:
    for result in only(Object, audit.run.unpacked(use.given(0))):
        if result.cls and not result.path and not classes.declared_fields(result.cls):
            audit.doubt(held_back.MODEL_SHAPE, result.site, "torch finds no tensors in this output object")


@claims(Role.HOLDER, Role.RUNNING_MODULE)
def calling_a_part(audit: Audit, use: Use) -> bool:
    return use.action is Action.CALL or is_method(use, "forward")


@claims(Role.INNER_MODULE)
def generating(audit: Audit, use: Use) -> bool:
    """`self(x)` in a method such as `generate` went past fairscale's root, which then had nothing to do."""
    module = use.subject
    assert isinstance(module, Object)
    if use.action is not Action.CALL or use.moment.has_gradients or audit.may_be("mixed_precision", True):
        return False
    units = audit.roles.units_of(module, use)
    has_weights = any(map(modules.is_parameter, modules.tree(module, into_units=False)))
    return not has_weights and all(is_root(unit) and unit.module is module for unit in units)


@claims(Role.RUNNING_PARAMETER)
def computing(audit: Audit, use: Use) -> bool:
    """A change to a gathered weight is lost on both sides, but not at the same time."""
    return use.action is not Action.WRITE and use.name not in ("grad", "register_hook") and not is_in_place(use)


EXAMPLES = [
    Example(
        "forward by name, with a named tuple for a result",
        """
        from typing import NamedTuple

        class Output(NamedTuple):
            value: torch.Tensor

        class Net(nn.Linear):
            def forward(self, x):
                return Output(nn.functional.linear(x, self.weight.t(), self.bias))

        model = FSDP(Net(8, 8))
        optimizer = sgd(model.parameters())
        model.forward(batch(0)).value.sum().backward()
        optimizer.step()
        save(model)
        """,
    ),
    Example(
        "a result in a plain object",
        """
        class Output:
            def __init__(self, value):
                self.value = value

        class Net(nn.Linear):
            def forward(self, x):
                return Output(super().forward(x))

        with torch.no_grad():
            print(FSDP(Net(8, 8))(batch(0)).value.sum().item())
        """,
        "fs_compat FS308",
    ),
    Example(
        "a generate method",
        """
        class Net(nn.Sequential):
            @torch.no_grad()
            def generate(self, x):
                return self(self(x))

        model = FSDP(Net(FSDP(mlp()), FSDP(mlp())))
        fit(model)
        print(model.generate(batch(0)).sum().item())
        """,
    ),
    Example(
        "an inner unit called by itself",
        "model = FSDP(nn.Sequential(FSDP(mlp()), mlp()))\nfit(model)\nprint(model[0](batch(0)).sum().item())",
        "fs_compat FS303",
    ),
    Example(
        "a weight changed through a view",
        """
        class Net(nn.Linear):
            def forward(self, x):
                table = self.bias.detach()
                table[0] = 0.5
                return x * self.weight[0]

        with torch.no_grad():
            print(FSDP(Net(8, 8))(batch(0)).sum().item())
        """,
        "fs_compat FS304",
    ),
    Example(
        "autocast round the whole loop, whose cache would keep the first weights",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        with torch.autocast("cpu", dtype=torch.bfloat16):
            train(model, optimizer)
        """,
    ),
]
