"""Which options of `checkpoint_wrapper` a project needs, and where fairscale gave it wrong results."""

import ast
from collections.abc import Iterator

from codemods.analysis import unused_imports
from codemods.analysis.changes import DropArguments, NeedOption
from codemods.analysis.references import LegacyImport, Reference
from codemods.analysis.review import Review, quote
from codemods.analysis.usage import Usage
from codemods.engine import reaching, syntax
from codemods.report.catalog import attention

WRAPPER = "checkpoint_wrapper"
_OFFLOAD, _COUNTER = "offload_to_cpu", "maintain_forward_counter"
_IMPORTS_FOLLOWED = 2  # From a block to its model, and on to the training script.
_COPIERS = {
    "copy.deepcopy",
    "torch.nn.TransformerEncoder",
    "torch.nn.TransformerDecoder",
    "torch.optim.swa_utils.AveragedModel",
}


def review_checkpointing(
    usage: Usage, imports: list[LegacyImport], references: list[Reference], review: Review
) -> None:
    wrappers = [reference for reference in references if reference.name == WRAPPER]
    calls = [call for reference in wrappers if (call := syntax.call_of(reference.node))]
    is_direct = all(syntax.call_of(each.node) or syntax.is_tested(each.node) for each in wrappers)
    is_offered = any(unused_imports.is_offered(usage.project, item) for item in imports)
    place = imports[0].alias
    if is_offered or not is_direct or not all(map(_uses_no_option, calls)):
        review.changes.append(NeedOption(place, _OFFLOAD))
        if usage.project.mentioning([_COUNTER], usage.paths):
            review.changes.append(NeedOption(place, _COUNTER))
    else:
        review.changes += [DropArguments(call) for call in calls if len(call.args) + len(call.keywords) > 1]
    if wrappers or is_offered:
        message = "this now does what it did on fairscale, except where fairscale gave wrong results"
        review.note(attention.CHECKPOINT_FAULTS_MENDED, place, message)
        _note_copies(usage, calls, review)


def _uses_no_option(call: ast.Call) -> bool:
    module = syntax.argument(call, 0, "module")
    for value in [*call.args, *(keyword.value for keyword in call.keywords)]:
        if value is not module and not (isinstance(value, ast.Constant) and not value.value):
            return False
    return True


def _note_copies(usage: Usage, calls: list[ast.Call], review: Review) -> None:
    project = usage.project
    users = {syntax.module_of(call).path for call in calls}
    for _ in range(_IMPORTS_FOLLOWED):
        users = users.union(*(project.importers[path] for path in users))
    words = [copier.rpartition(".")[2] for copier in _COPIERS]
    for module in project.load_all(project.mentioning(words, sorted(users))):
        for call in module.all(ast.Call):
            if call.args and syntax.last_name(call.func) in words and syntax.qualified_name(call.func) in _COPIERS:
                if any(node in calls for node in _sources_of(call.args[0])):
                    review.note(attention.COPIED_CHECKPOINT, call, f"{quote(call)} copies a checkpointed module")
                else:
                    review.note(attention.MAY_COPY_CHECKPOINT, call, f"{quote(call)} may copy a checkpointed module")


def _sources_of(value: ast.expr) -> Iterator[ast.AST]:
    """The nodes in the file that build a value, through variables, functions and classes."""
    queue: list[ast.AST] = [value]
    for source in queue:
        for node in syntax.walk(source):
            yield node
            if isinstance(node, ast.Name):
                queue += [origin for origin in _origins_of(node) if origin not in queue]


def _origins_of(name: ast.Name) -> Iterator[ast.AST]:
    for binding in reaching.bindings_for(name):
        if isinstance(binding.node, ast.FunctionDef | ast.ClassDef):
            yield binding.node
        elif value := syntax.assigned_value(binding.node):
            yield value
            # `checkpoint_wrapper(net[0])` changes `net` in place.
            for read in reaching.reads_of(binding.node):
                statement = syntax.statement_of(read)
                if isinstance(statement, ast.Expr | ast.Assign) and WRAPPER in syntax.text_of(statement):
                    yield statement
