"""Arguments of `checkpoint_wrapper`: fairscale's that ask for nothing, and torch's `offload_to_cpu` of 2022."""

import ast

from codemods.analysis.changes import DropArguments, OldTorchOffload
from codemods.editing import concrete
from codemods.editing.editor import Editor
from codemods.editing.registry import rule
from codemods.engine import syntax


@rule(DropArguments)
def drop_arguments(editor: Editor, change: DropArguments) -> None:
    def rewrite(text: str) -> str:
        call = concrete.items_of(text)
        module = call.find("module", 0)
        for item in [item for item in call.items if item is not module]:
            call.remove(item)
        if module and "\n" in module.code:
            module.after = module.after.removeprefix(",")
        return str(call)

    editor.rewrite(change.node, rewrite)


def _offloaded(editor: Editor, node: ast.AST, call: str) -> str:
    """`offload_wrapper` goes round the checkpoint. The other order would never recompute."""
    wrapper, margin = editor.name("offload_wrapper"), editor.margin(node)
    has_long_string = any(
        isinstance(n, ast.Constant | ast.JoinedStr) and n.lineno != n.end_lineno for n in ast.walk(node)
    )
    if not call.partition("\n")[0].endswith("(") or has_long_string:
        return f"{wrapper}({call})"
    deeper = "\n".join(editor.indent + line if line.strip() else line for line in (margin + call).split("\n"))
    return f"{wrapper}(\n{deeper}\n{margin})"


@rule(OldTorchOffload)
def translate_old_torch_call(editor: Editor, change: OldTorchOffload) -> None:
    assert isinstance(change.node, ast.Call)
    setting = syntax.keyword(change.node, "offload_to_cpu")
    literal = setting.value if setting and isinstance(setting.value, ast.Constant) else None

    def rewrite(text: str) -> str:
        call = concrete.items_of(text)
        offload = call.find("offload_to_cpu")
        assert offload is not None
        call.remove(offload)
        if literal and not literal.value:
            return str(call)
        plain = checkpointed = str(call)
        if change.is_partial:
            call.head, call.items[0].code = f"{call.items[0].value}(", "module"
            checkpointed = str(call)
        offloaded = _offloaded(editor, change.node, checkpointed)
        if change.is_partial:
            offloaded = f"lambda module: {offloaded}"
        if literal:
            return offloaded if syntax.stands_alone(change.node) or not change.is_partial else f"({offloaded})"
        choice = f"{concrete.operand(offloaded)} if {concrete.operand(offload.value)} else {plain}"
        return choice if syntax.stands_alone(change.node) else f"({choice})"

    editor.rewrite(change.node, rewrite)
