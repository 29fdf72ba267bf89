"""Spell fairscale's options as torch's, where they are written."""

import ast

from codemods.analysis.changes import Setting, TranslateOptions
from codemods.analysis.outcomes import Target
from codemods.editing import concrete
from codemods.editing.editor import Editor
from codemods.editing.registry import rule
from fs_compat._tables.options import BY_NAME, Rewrite

_HAS_GPU = "$torch.cuda.is_available()"


class _Translation:
    """One method for each family of options. It gives torch's keyword and value, or None where the default serves."""

    def __init__(self, editor: Editor, settings: dict[str, Setting], overrides: frozenset[str]) -> None:
        self._editor, self._settings, self._overrides = editor, settings, overrides

    def _setting(self, name: str) -> Setting:
        default = BY_NAME[name].default
        return self._settings.get(name, Setting(repr(default), is_literal=True, value=default))

    def _choose(self, setting: Setting, if_true: str, if_false: str, **values: str) -> str:
        if setting.is_literal:
            return self._editor.expand(if_true if setting.value else if_false, **values)
        return self._editor.expand(f"{if_true} if $flag else {if_false}", flag=concrete.operand(setting.text), **values)

    def _is_default(self, family: str, setting: Setting, default: bool) -> bool:
        return setting.is_literal and bool(setting.value) == default and family not in self._overrides

    def _dtype(self, name: str, fallback: str, **values: str) -> str:
        setting = self._setting(name)
        if not setting.may_be_none:
            return setting.text
        default = self._editor.expand(fallback, **values)
        return default if setting.is_literal else f"{concrete.operand(setting.text)} or {concrete.operand(default)}"

    def precision(self, target: Target) -> tuple[str, str] | None:
        mixed = self._setting("mixed_precision")
        if self._is_default("precision", mixed, False):
            return None
        values = {}
        if not mixed.is_literal or mixed.value:
            dtype = values["dtype"] = self._dtype("compute_dtype", "$torch.float16")
            values["reduce"] = self._choose(
                self._setting("fp32_reduce_scatter"), "$torch.float32", "$dtype", dtype=dtype
            )
        if target is Target.FSDP1:
            policy = "$MixedPrecision(param_dtype=$dtype, reduce_dtype=$reduce)"
            return "mixed_precision", self._choose(mixed, policy, "None", **values)
        # fairscale cast inputs at the root alone, as the helper does.
        policy = "$MixedPrecisionPolicy(param_dtype=$dtype, reduce_dtype=$reduce, cast_forward_inputs=False)"
        return "mp_policy", self._choose(mixed, policy, "$MixedPrecisionPolicy()", **values)

    def offload(self, target: Target) -> tuple[str, str] | None:
        both = [self._setting("move_params_to_cpu"), self._setting("cpu_offload")]
        given = [each for each in both if not each.is_literal or each.value] or both[:1]
        setting = given[0] if len(given) == 1 else Setting(" or ".join(concrete.operand(each.text) for each in given))
        if self._is_default("offload", setting, False):
            return None
        # Both engines pin the offloaded memory, which fails without a GPU.
        if target is Target.FSDP1:
            return "cpu_offload", self._choose(setting, f"$CPUOffload(offload_params={_HAS_GPU})", "None")
        return "offload_policy", self._choose(setting, f"$CPUOffloadPolicy(pin_memory={_HAS_GPU})", "$OffloadPolicy()")

    def reshard(self, target: Target) -> tuple[str, str] | None:
        setting = self._setting("reshard_after_forward")
        if self._is_default("reshard", setting, True):
            return None
        if target is Target.FSDP1:
            return "sharding_strategy", self._choose(
                setting, "$ShardingStrategy.FULL_SHARD", "$ShardingStrategy.SHARD_GRAD_OP"
            )
        return "reshard_after_forward", self._choose(setting, "None", "False")  # True would reshard the root too.

    def flatten(self, target: Target) -> tuple[str, str] | None:
        setting = self._setting("flatten_parameters")
        if self._is_default("flatten", setting, True):
            return None
        if target is Target.FSDP2:
            return "flat", setting.text
        return "use_orig_params", str(not setting.value) if setting.is_literal else concrete.negated(setting.text)

    def group(self, target: Target) -> tuple[str, str] | None:
        setting = self._setting("process_group")
        if self._is_default("group", setting, False):
            return None
        if target is Target.FSDP1:
            return "process_group", setting.text
        mesh = f'$DeviceMesh.from_group($group, "cuda" if {_HAS_GPU} else "cpu")'
        return "mesh", "None" if setting.is_literal else self._editor.expand(mesh, group=setting.text)


@rule(TranslateOptions)
def translate_options(editor: Editor, change: TranslateOptions) -> None:
    def translated() -> dict[str, tuple[str, str]]:
        """By the first of fairscale's options in each family, whose place torch's option takes."""
        translation, found = _Translation(editor, change.settings, change.overrides), {}
        firsts: dict[str, str] = {}
        for name in change.settings:
            if BY_NAME[name].rewrite is Rewrite.KEPT:
                found[name] = name, change.settings[name].text
            elif BY_NAME[name].family:
                firsts.setdefault(BY_NAME[name].family, name)
        for family, name in firsts.items():
            if option := getattr(translation, family)(change.target):
                found[name] = option
        return found

    def entry(name: str, value: str, in_dict: bool) -> str:
        return editor.expand(f'"{name}": $value', value=value) if in_dict else f"{name}={value}"

    def rewrite(text: str) -> str:
        options, in_dict = translated(), isinstance(change.node, ast.Dict)
        if change.is_expanded:
            return "{" + ", ".join(entry(*option, in_dict=True) for option in options.values()) + "}"
        items = concrete.items_of(text)
        for name in [*change.settings, "auto_wrap_policy"]:
            item = items.find(name, 1 if name == "process_group" and not items.find(name) else None)
            if item and name in options:
                item.key, item.code = options[name][0], entry(*options[name], in_dict)
            elif item:
                items.remove(item)
        return str(items)

    if isinstance(change.node, ast.Assign):
        key = change.node.targets[0].slice  # type: ignore[attr-defined]
        editor.rewrite(key, lambda _: editor.expand('"$key"', key=next(iter(translated().values()))[0]))
        editor.rewrite(change.node.value, lambda _: next(iter(translated().values()))[1])
    else:
        editor.rewrite(change.node, rewrite)
