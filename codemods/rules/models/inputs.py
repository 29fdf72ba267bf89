"""`fully_shard` gives an inner unit copies of its lists and dicts, and views of its tensors.

The helpers hide a root's inputs from torch, so those arrive as they are.
"""

import ast

from codemods.analysis.review import quote
from codemods.engine import vocabulary
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Input, Object, only
from codemods.report.catalog import held_back
from codemods.rules.audit import OFF, Audit, is_in_place, is_method, is_root, place_of
from codemods.rules.registry import Example, claims

_CHANGING = (
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear", "update", "add"),
    *("setdefault", "sort", "reverse"),
)


@claims(Role.INPUT)
def inputs(audit: Audit, use: Use) -> bool:
    assert isinstance(use.subject, Input)
    if audit.is_fsdp2 and not is_root(use.subject.unit) and _may_change(use):
        message = f"{quote(place_of(use))} may change a unit's input, of which `fully_shard` passes a copy"
        audit.doubt(held_back.MEMBER, place_of(use), message)
    return True


def _may_change(use: Use) -> bool:
    if use.action is not Action.PASS:
        return use.action is Action.WRITE or is_method(use, *_CHANGING) or is_in_place(use)
    if isinstance(use.node, ast.Compare):  # Two views of one tensor are two objects.
        return use.name == "compare" and isinstance(use.node.ops[0], ast.Is | ast.IsNot)
    if use.name.endswith("_") or (use.arguments and use.subject in use.arguments.named.fields.get("out", ())):
        return True
    in_place = use.arguments.named.get("inplace") if use.arguments else set()
    for layer in only(Object, use.given(0)):
        in_place = in_place | layer.fields.get("inplace", set())
    return not in_place <= OFF or vocabulary.is_foreign(use.name)


EXAMPLES = [
    Example(
        "a root that fills a cache",
        """
        class Net(nn.Linear):
            def forward(self, x, cache):
                cache["last"] = super().forward(x)
                return cache["last"]

        cache = {"first": torch.ones(1, requires_grad=True)}
        FSDP(Net(8, 8))(batch(0), cache=cache)
        print(sorted(cache))
        """,
    ),
    Example(
        "an inner unit that collects losses",
        """
        class Block(nn.Linear):
            def forward(self, x, losses):
                losses.append(x.pow(2).mean())
                return super().forward(x)

        class Net(nn.Sequential):
            def forward(self, x):
                losses = []
                return self[1](self[0](x), losses) + sum(losses)

        fit(FSDP(Net(mlp(), FSDP(Block(8, 8)))))
        """,
        "fs_compat FS303",
        "torch",
    ),
    Example(
        "an inner unit that begins in place",
        "fit(FSDP(nn.Sequential(mlp(), FSDP(nn.Sequential(nn.ReLU(inplace=True), mlp())))))",
        "fs_compat FS303",
        "torch",
    ),
]
