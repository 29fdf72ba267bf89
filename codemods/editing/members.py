"""Calls and attributes, spelled as a rule asks."""

import ast

from codemods.analysis.changes import EditArguments, Respell
from codemods.editing import concrete
from codemods.editing.editor import Editor
from codemods.editing.registry import rule


@rule(Respell)
def respell(editor: Editor, change: Respell) -> None:
    def rewrite(text: str) -> str:
        template, values = change.template, {"other": change.other}
        if not isinstance(change.node, ast.Call):
            return editor.expand(template, self=concrete.receiver_of(text))
        call = concrete.items_of(text)
        if "$self" in template:
            values["self"] = concrete.receiver_of(text)
        if call.items:
            values["first"] = concrete.operand(call.items[0].value)
        if ", $arguments)" not in template:
            return editor.expand(template, arguments=call.arguments, **values)
        # The receiver joins the arguments in their own layout.
        front, _, back = template.partition(", $arguments)")
        callee, _, leading = front.rpartition("($")
        for index, argument in enumerate(f"${leading}".split(", ")):
            call.insert(index, "", editor.expand(argument, **values))
        call.head = editor.expand(f"{callee}(")
        return str(call) + back

    editor.rewrite(change.node, rewrite)


@rule(EditArguments)
def edit_arguments(editor: Editor, change: EditArguments) -> None:
    def rewrite(text: str) -> str:
        call = concrete.items_of(text)
        for item in [call.find("?", key) if isinstance(key, int) else call.find(key) for key in change.removed]:
            if item:
                call.remove(item)
        for item in call.items:
            if item.key in change.renamed:
                item.code = item.code.replace(item.key, change.renamed[item.key], 1)
        if change.second:
            keyword, value = change.second
            code = editor.expand(value) if isinstance(value, str) else editor.rewritten(value)
            call.insert(1, keyword, f"{keyword}={code}")
        for keyword, code in change.added.items():
            call.append(keyword, f"{keyword}={code}")
        return str(call)

    editor.rewrite(change.node, rewrite)
