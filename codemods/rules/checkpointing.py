"""`offload_to_cpu=True` becomes `offload_wrapper` round the checkpoint. The other order would never recompute."""

import ast

from codemods.analysis import syntax
from codemods.analysis.changes import CheckpointCall, OldTorchOffload
from codemods.rules import concrete
from codemods.rules.editor import Editor
from codemods.rules.registry import rule


@rule(CheckpointCall)
def translate_call(editor: Editor, change: CheckpointCall) -> None:
    assert isinstance(change.node, ast.Call)
    if len(change.node.args) == 1 and not change.node.keywords:
        return

    def rewrite(text: str) -> str:
        call = concrete.items_of(text)
        if offload := call.find("offload_to_cpu", 1):
            call.remove(offload)
        if len(call.items) == 1 and "\n" in call.items[0].code:
            call.items[0].after = call.items[0].after.removeprefix(",")
        return _offloaded(editor, change.node, str(call)) if change.offloads else str(call)

    editor.rewrite(change.node, rewrite)


def _offloaded(editor: Editor, node: ast.AST, call: str) -> str:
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
