"""Whether `checkpoint_wrapper` can go to torch, and in which form.

fairscale changes the module in place. torch's usual wrapper is a new module, so it serves only where nothing can tell
the difference. Next comes torch's composable form, and last a few lines on `torch.utils.checkpoint`.
"""

import ast
from collections.abc import Iterator

from codemods.analysis import parameter_names, reaching, syntax
from codemods.analysis.changes import CheckpointCall, CheckpointForm, UseTorchName
from codemods.analysis.escapes import Escapes
from codemods.analysis.flow import vocabulary
from codemods.analysis.flow.values import (
    Checkpointed,
    Class,
    External,
    Func,
    Instance,
    Legacy,
    Made,
    Part,
    Value,
    Values,
    core,
    layers,
    only,
)  # fmt: skip
from codemods.analysis.models import Models
from codemods.analysis.recomputation import hides_activation, review_recomputation
from codemods.analysis.references import Reference
from codemods.analysis.review import Review, quote
from codemods.report.catalog import attention, held_back

NAMES = {"checkpoint_wrapper"}
_TORCH_KEYWORDS = {"debug", "use_reentrant", "context_fn", "determinism_check", "early_stop", "preserve_rng_state"}
_SEE_WRAPPERS = {"named_modules", "named_buffers", "named_children", "children", "modules", "apply", "_modules"}


def review_checkpointing(models: Models, references: list[Reference], *, under_fs_compat: bool) -> Review:
    """`under_fs_compat`: the sharding stays on fairscale's API, whose per-rank files hold the parameters' names."""
    return _Checkpointing(models, references).review(under_fs_compat)


def _is_checkpointed(value: Value) -> bool:
    return any(isinstance(layer, Checkpointed) for layer in layers(value))


class _Checkpointing:
    def __init__(self, models: Models, references: list[Reference]) -> None:
        self._models, self._flow, self._references = models, models.flow, references
        self._escapes = Escapes(models)
        self._sites = [call for call in models.calls if models.wrapped_by(call) and self._checkpoints_at(call)]
        self._sites += [call for call in models.calls_of(*NAMES) if call not in self._sites]
        self._wrapped = {value for site in self._sites for value in models.wrapped_by(site)}
        self._cores = {core(value) for value in self._wrapped}
        self._calls = [call for call in models.calls if self._may_be_checkpointed(call.func)]

    def _checkpoints_at(self, call: ast.Call) -> bool:
        """Through `map` or `apply`."""
        return any(name in NAMES for item in call.args for name, _ in self._models.legacy_callees(item))

    def review(self, under_fs_compat: bool) -> Review:
        review = Review()
        for site in self._sites:
            review_recomputation(self._models, site, review)
        for keyword in (keyword for call in self._models.calls_of(*NAMES) for keyword in call.keywords):
            if keyword.arg not in (None, "module", "offload_to_cpu"):
                review.refuse(held_back.OPTIONS, keyword, f"torch has no `{keyword.arg}`")
        for node, _, reason in self._escapes.of(lambda value, _: value == Legacy(*NAMES), lambda *_: False):
            review.doubt(held_back.ESCAPES, node, f"`checkpoint_wrapper` {reason}")
        for call in self._calls:
            for item in [*call.args, *(keyword.value for keyword in call.keywords)]:
                if not isinstance(item, ast.Starred) and hides_activation(self._models, item):
                    review.doubt(
                        held_back.LOST_GRADIENT, item, f"{quote(item)} holds tensors for a checkpointed module"
                    )
        for call in self._models.calls:
            if syntax.last_name(call.func) == "register_forward_hook" and self._hooks_inner_module(call):
                review.doubt(held_back.LOST_GRADIENT, call, "what this hook keeps had no gradient on fairscale")
        for call in self._copies():
            review.note(attention.COPIED_CHECKPOINT, call, f"{quote(call)} copies a checkpointed module")

        form = self._choose_form(under_fs_compat)
        review.changes += [UseTorchName(reference.node, reference, form.value) for reference in self._references]
        if form is not CheckpointForm.HELPER:
            review.changes += [CheckpointCall(site, bool(self._offload(site))) for site in self._sites]
        return review

    def _choose_form(self, under_fs_compat: bool) -> CheckpointForm:
        is_direct = all(syntax.call_of(r.node) or syntax.is_tested(r.node) for r in self._references)
        offloads = {self._offload(site) for site in self._sites}
        if not is_direct or None in offloads or any(self._needs_helper()):
            return CheckpointForm.HELPER
        if not under_fs_compat and not any(self._sees_wrapper()):
            return CheckpointForm.WRAPPER
        return (
            CheckpointForm.HELPER if True in offloads or any(self._breaks_composable()) else CheckpointForm.COMPOSABLE
        )

    @staticmethod
    def _offload(site: ast.Call) -> bool | None:
        """None if it is computed."""
        value = syntax.argument(site, 1, "offload_to_cpu")
        if syntax.has_unpacking(site) or (value and not isinstance(value, ast.Constant)):
            return None
        return isinstance(value, ast.Constant) and bool(value.value)

    def _may_be_checkpointed(self, node: ast.AST) -> bool:
        for value in self._flow.of(node):
            inner = core(value)
            if _is_checkpointed(value) or inner in self._cores:
                return True
            if isinstance(inner, Part) and self._holds_checkpoint(inner):
                return True
            if self._flow.is_module(value) and any(
                value in self._models.tree(part) for part in only(Part, self._cores)
            ):
                return True
        return False

    def _holds_checkpoint(self, value: Value) -> bool:
        if not self._models.is_network(value):
            return False
        tree = self._models.tree(value)
        owners = {core(part.owner) for part in only(Part, self._cores)}
        return any(map(_is_checkpointed, tree)) or not tree.isdisjoint(self._cores | owners)

    def _hooks_inner_module(self, call: ast.Call) -> bool:
        inside = self._models.forest(self._cores) - self._cores
        receivers = self._flow.of(getattr(call.func, "value", None))
        is_inside = any(core(v) in inside or (isinstance(v, Part) and self._holds_checkpoint(v)) for v in receivers)
        hooks = [hook.node for item in call.args for hook in only(Func, self._flow.of(item))]
        detaches = bool(hooks) and all("detach" in syntax.text_of(hook) for hook in hooks)
        return is_inside and not detaches

    def _copies(self) -> Iterator[ast.Call]:
        for call in self._models.calls:
            paths = self._flow.paths(call.func)
            if call.args and paths & {"copy.deepcopy", "torch.nn.TransformerEncoder", "torch.nn.TransformerDecoder"}:
                trees = self._models.forest(self._escapes.held_by(call.args[0]))
                if any(map(_is_checkpointed, trees)):
                    yield call

    def _needs_helper(self) -> Iterator[bool]:
        """Both of torch's forms run the module's hooks twice, and lose track of tensors that are passed by keyword."""
        for call in self._calls:
            names = {keyword.arg for keyword in call.keywords}
            yield not call.args or bool(names & _TORCH_KEYWORDS)
        for forward in self._models.forwards(self._cores):
            yield any(isinstance(node, ast.arg) and node.arg in _TORCH_KEYWORDS for node in ast.walk(forward))
        for node in self._models.every(ast.Attribute):
            if node.attr.startswith("register_") and node.attr.endswith("_hook") and node.attr != "register_hook":
                yield self._may_be_checkpointed(node.value) or not any(
                    map(self._flow.is_module, self._flow.of(node.value))
                )

    def _breaks_composable(self) -> Iterator[bool]:
        """It cannot be applied twice, called by `.forward`, pickled or compiled."""
        for site in self._sites:
            for value in self._models.wrapped_by(site):
                yield any(isinstance(layer, Checkpointed) and layer.site is not site for layer in layers(value))
                others = (self._models.wrapped_by(other) for other in self._sites if other is not site)
                yield any(core(value) in map(core, wrapped) for wrapped in others) and not _is_new(site)
                yield isinstance(core(value), Part) or not (_is_new(site) or _is_built_here(site, core(value)))
        for node in self._models.every(ast.Attribute):
            yield node.attr == "forward" and self._may_be_checkpointed(node.value)
        for call in self._models.calls:
            paths = self._flow.paths(call.func)
            if any(
                path.startswith(("pickle.", "torch.jit.")) or path in ("torch.save", "torch.compile") for path in paths
            ):
                yield any(self._holds_checkpoint(value) for item in call.args for value in self._escapes.held_by(item))

    def _sees_wrapper(self) -> Iterator[bool]:
        yield from (not self._replaces_module(site) for site in self._sites)
        for call in self._models.calls:
            if only(Func, self._flow.of(call.func)) and any(map(_is_checkpointed, self._flow.of(call))):
                yield not _is_kept(call) or not self._replaces_module(call)
        yield any(self._escapes.of(lambda value, _: self._holds_checkpoint(value), _may_take_wrapper))
        for cls, instances in self._flow.instances.items():
            is_open = self._flow.foreign_bases(cls) or any(instance.trail[0] is cls for instance in instances)
            yield bool(is_open) and any(map(self._holds_checkpoint, instances))
        for node, values in self._flow.evaluated():
            if any(map(self._holds_checkpoint, values)):
                yield self._tells_wrapper_apart(node, values)

    def _tells_wrapper_apart(self, node: ast.AST, values: Values) -> bool:
        above, is_wrapper = syntax.parent(node), any(_is_checkpointed(v) or isinstance(v, Part) for v in values)
        if isinstance(above, ast.Attribute):
            if above.attr == "named_parameters":
                reads = parameter_names.name_reads(call) if (call := syntax.call_of(above)) else None
                return reads is None or not all(parameter_names.survives_wrappers(self._flow, read) for read in reads)
            if above.attr == "load_state_dict":  # Its result names the missing keys.
                return not isinstance(syntax.parent(syntax.parent(above)), ast.Expr)
            is_method = bool(only(Func, self._flow.of(above))) and above.attr != "forward"
            is_special = is_method or above.attr.startswith(("_", "add_", "register_", "set_", "training"))
            return above.attr in _SEE_WRAPPERS or (is_wrapper and (is_special or not isinstance(above.ctx, ast.Load)))
        if isinstance(above, ast.Subscript):
            return is_wrapper and not isinstance(above.ctx, ast.Load)
        if (call := syntax.call_taking(node)) and not isinstance(above, ast.Starred):
            return is_wrapper and bool(self._flow.paths(call.func) - {"print"}) and not self._builds_module(call)
        return is_wrapper and (isinstance(above, ast.Compare | ast.Starred) or getattr(above, "iter", None) is node)

    def _builds_module(self, call: ast.Call) -> bool:
        return any(isinstance(value, Made) and self._models.is_network(value) for value in self._flow.of(call))

    def _replaces_module(self, call: ast.Call) -> bool:
        """Whether the result takes the place of the module, so that nothing goes on using the bare one."""
        given = [item for item in [*call.args, *(k.value for k in call.keywords)] if self._is_wrapped_here(item, call)]
        return _is_kept(call) and all(self._is_replaced(item, call) for item in given)

    def _is_wrapped_here(self, item: ast.expr, call: ast.Call) -> bool:
        results = {core(value) for value in self._flow.of(call) if _is_checkpointed(value)}
        return any(core(value) in results for value in self._flow.of(item))

    def _is_replaced(self, item: ast.expr, call: ast.Call) -> bool:
        if isinstance(item, ast.Call):
            return not any(isinstance(core(value), Part) for value in self._flow.of(item))
        statement = syntax.statement_of(call)
        targets = [syntax.text_of(target) for target in getattr(statement, "targets", [])]
        if not isinstance(item, ast.Name):
            return syntax.text_of(item) in targets
        for binding in reaching.bindings_for(item):
            binder = syntax.parent(binding.node)
            if isinstance(binder, ast.comprehension):
                if syntax.text_of(binder.iter) not in targets and not isinstance(binder.iter, ast.Call):
                    return False
            elif not isinstance(binding.node, ast.arg) and not isinstance(
                syntax.assigned_value(binding.node), ast.Call
            ):
                return False
            if any(read is not item and _keeps_reference(read, item) for read in reaching.reads_of(binding.node)):
                return False
        return not any(isinstance(core(value), Part) for value in self._flow.of(item))


def _keeps_reference(read: ast.Name, wrapped: ast.Name) -> bool:
    """Whether another read of the name may put the bare module to use, although it is being wrapped."""
    if reaching.exclusive(read, wrapped) or isinstance(syntax.parent(read), ast.Attribute):
        return False
    statement = syntax.statement_of(wrapped)
    is_rebound = any(syntax.last_name(target) == wrapped.id for target in getattr(statement, "targets", []))
    return syntax.start(read) < syntax.start(wrapped) or not (is_rebound or isinstance(statement, ast.Return))


def _is_kept(call: ast.Call) -> bool:
    target = syntax.assigned_to(call)
    if isinstance(target, ast.Name):
        return bool(reaching.reads_of(target))
    steps = (above for _, above in syntax.steps_up(call))
    user = next(above for above in steps if not isinstance(above, ast.IfExp | ast.BoolOp | syntax.Comprehension))
    return not isinstance(user, ast.Expr | ast.Attribute | ast.Lambda)


def _is_new(site: ast.Call) -> bool:
    module = syntax.argument(site, 0, "module")
    return isinstance(module, ast.Call) and syntax.last_name(module.func) not in ("get_submodule", "getattr", "get")


def _is_built_here(site: ast.Call, module: Value) -> bool:
    """A module that its wrapping function makes itself cannot have been wrapped by an earlier call."""
    return isinstance(module, Instance | Made) and syntax.function_of(module.trail[-1]) is syntax.function_of(site)


def _may_take_wrapper(callee: Value, _: Value) -> bool:
    path = callee.path if isinstance(callee, External) else ""
    return vocabulary.is_parallel_wrapper(path) or path in ("torch.save", "copy.deepcopy") or isinstance(callee, Class)
