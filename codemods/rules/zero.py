"""`OSS`'s arguments, as `ZeroRedundancyOptimizer` names them."""

from codemods.analysis.changes import ZeroCall
from codemods.rules import concrete
from codemods.rules.editor import Editor
from codemods.rules.registry import rule

_KEYWORDS = {"optim": "optimizer_class", "group": "process_group", "recipient_rank": "to"}


@rule(ZeroCall)
def rename_arguments(editor: Editor, change: ZeroCall) -> None:
    def rewrite(text: str) -> str:
        call = concrete.items_of(text)
        if change.is_constructor and not call.find("optim", 1):
            call.insert(1, "", editor.expand("optimizer_class=$torch.optim.SGD"))
        for item in call.items:
            if item.key in _KEYWORDS:
                item.code = item.code.replace(item.key, _KEYWORDS[item.key], 1)
        return str(call)

    editor.rewrite(change.node, rewrite)
