"""`auto_wrap` takes its policy as an argument, since torch's context holds none."""

from codemods.analysis.changes import AutoWrapCall
from codemods.rules import concrete
from codemods.rules.editor import Editor
from codemods.rules.registry import rule


@rule(AutoWrapCall)
def pass_policy(editor: Editor, change: AutoWrapCall) -> None:
    def rewrite(text: str) -> str:
        call = concrete.items_of(text)
        if not call.find("auto_wrap_policy", 1):
            policy = editor.rewritten(change.policy) if change.policy else editor.name("size_based_auto_wrap_policy")
            call.insert(1, "policy", f"policy={policy}" if call.items[0].key else policy)
        elif item := call.find("auto_wrap_policy"):
            item.code = f"policy={item.value}"
        if not change.wraps_root:  # The caller wraps it, and torch refuses to shard one module twice.
            call.append("wrap_root", "wrap_root=False")
        return str(call)

    editor.rewrite(change.node, rewrite)
