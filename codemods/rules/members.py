"""Methods of fairscale's FSDP, as calls of torch."""

import ast

from codemods.analysis.changes import Member
from codemods.rules import concrete
from codemods.rules.editor import Editor
from codemods.rules.registry import rule

_FULL = "$get_model_state_dict($self, options=$StateDictOptions(full_state_dict=True))"
_ON_RANK_0 = "$get_model_state_dict($self, options=$StateDictOptions(full_state_dict=True, cpu_offload=True))"
# `$self` is the receiver, `$arguments` are the call's own, and `$other` is the model or optimizer that goes with it.
TEMPLATES = {
    "state_dict": _FULL,
    "state_dict_copy": f"$deepcopy({_FULL})",
    "state_dict_on_rank_0": _ON_RANK_0,
    "state_dict_on_rank_0_copy": f"$deepcopy({_ON_RANK_0})",
    "local_state_dict": "$get_model_state_dict($self)",
    "load": "$load_full_state_dict($self, $arguments)",
    "state_dict_fsdp1": "$self.state_dict()",
    "state_dict_fsdp1_copy": "$deepcopy($self.state_dict($arguments))",
    "load_fsdp1": "$self.load_state_dict($arguments)",
    "optimizer_state_dict": "$own_optimizer_state($other, $self)",
    "optimizer_load_state_dict": "$load_optimizer_state($other, $self, $arguments)",
    "gather_optimizer": "$gather_optimizer_state($self, $arguments)",
    "same_state": "$first",
    "clip": "$torch.nn.utils.clip_grad_norm_($self.parameters(), $arguments)",
    "clip_norm": "$torch.nn.utils.clip_grad_norm_($self.parameters(), $arguments).full_tensor()",
    "clip_shards": "$clip_sharded_grad_norm_($self, $arguments)",
    "zero_grad": "$other.zero_grad($arguments)",
    "no_sync": "$no_sync($self)",
    "always_sync": "$nullcontext()",
    "always_sync_method": "$nullcontext",
    "no_sync_method": "$partial($no_sync, $self)",
    "summon": "$FullyShardedDataParallel.summon_full_params($self, $arguments)",
    "call": "$self($arguments)",
    "unwrap": "$self",
    "is_sharded": "isinstance($first, $FSDPModule)",
    "is_sharded_fsdp1": "isinstance($first, $FullyShardedDataParallel)",
}


@rule(Member)
def translate_member(editor: Editor, change: Member) -> None:
    def rewrite(text: str) -> str:
        template, values = TEMPLATES[change.template], {"other": change.model}
        if not isinstance(change.node, ast.Call):
            return editor.expand(template, **{"self": concrete.receiver_of(text)})
        call = concrete.items_of(text)
        if "$self" in template:
            values["self"] = concrete.receiver_of(call.callee)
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
