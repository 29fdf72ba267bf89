"""The helpers cast what fairscale cast: the root's inputs, and every float buffer."""

import ast

from codemods.engine import modules, vocabulary
from codemods.engine.run import Action
from codemods.engine.values import NONE, Outside, Values, bare
from codemods.report.catalog import attention, held_back
from codemods.rules.audit import Audit, is_root
from codemods.rules.registry import Example, checks

_FULL: Values = {NONE, Outside("torch.float32"), Outside("torch.float")}
_HALF: Values = {NONE, Outside("torch.float16"), Outside("torch.half")}


@checks()
def precision(audit: Audit) -> None:
    is_mixed = audit.may_be("mixed_precision", True)
    if is_mixed:
        audit.need("_cast_root_inputs")
    if _may_cast_buffers(audit, is_mixed):
        audit.need("_cast_buffers_once")
    has_autocast = any(use.action is Action.CALL and use.name.endswith(".autocast") for use in audit.run.uses)
    for unit in audit.units:
        dtypes = unit.options.fields.get("compute_dtype", set())
        if dtypes and not audit.may_be("mixed_precision", True, unit) and dtypes.isdisjoint(_FULL):
            audit.doubt(held_back.MIXED_PRECISION, unit.site, "torch has no compute dtype without mixed precision")
        elif is_root(unit) and has_autocast and not dtypes <= _HALF:
            audit.note(attention.INPUTS_ROUNDED_ONCE, unit.site, "float inputs go straight to the compute dtype")


@checks()
def other_dtypes(audit: Audit) -> None:
    """fairscale needed `compute_dtype` to match such parameters, and the helpers save float32."""
    places = [use.node for use in audit.calls_named("torch.set_default_dtype") if not use.given(0) <= _FULL]
    for member in audit.members:
        if not modules.is_parameter(member):
            continue
        for node in ast.walk(member.site):
            if isinstance(node, ast.keyword) and node.arg == "dtype" and not audit.run.seen[node.value] <= _FULL:
                places.append(member.site)
    for place in places:
        audit.doubt(held_back.MIXED_PRECISION, place, "the parameters may not be float32")


def _may_cast_buffers(audit: Audit, is_mixed: bool) -> bool:
    """torch's own layers keep float32 buffers. Any other may be float64."""
    layers = [module.path for module in audit.members if modules.is_module(module)]
    if not all(map(vocabulary.layer_name, layers)) or not all(modules.is_module(bare(unit)) for unit in audit.units):
        return True
    if audit.calls_named("register_buffer") or audit.calls_named("torch.nn.Buffer"):
        return True
    has_statistics = any("BatchNorm" in path or "InstanceNorm" in path for path in layers)
    return is_mixed and (has_statistics or any(map(audit.calls_named, vocabulary.MODULE_DRESSERS)))


EXAMPLES = [
    Example(
        "a float64 buffer",
        """
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.register_buffer("betas", torch.linspace(0, 1, 8, dtype=torch.float64))

            def forward(self, x):
                print(self.betas.dtype)
                return super().forward(x) * self.betas

        model = FSDP(Net())
        model.load_state_dict(Net().state_dict())
        print(model.betas.dtype)
        fit(model)
        """,
    ),
    Example(
        "inputs in a dict, and BatchNorm, in half precision",
        """
        class Net(nn.Sequential):
            def forward(self, inputs):
                return super().forward(inputs["pair"][0])

        model = FSDP(Net(mlp(), nn.BatchNorm1d(8, eps=0.1)), mixed_precision=True)
        prompt = nn.Parameter(torch.ones(8))
        model({"pair": (batch(0) + prompt, 1)}).float().sum().backward()
        print(prompt.grad is None)
        save(model)
        """,
    ),
    Example("a layer in bfloat16", "FSDP(nn.Linear(8, 8, dtype=torch.bfloat16))", "fs_compat FS307", runs=False),
    Example("a compute dtype alone", "FSDP(mlp(), compute_dtype=torch.bfloat16)", "fs_compat FS307", runs=False),
    Example(
        "bfloat16 under autocast",
        """
        model = FSDP(mlp(), mixed_precision=True, compute_dtype=torch.bfloat16)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            print(model(batch(0).bfloat16().float()).sum().item())
        """,
        "torch FS464",
    ),
]
