"""FSDP1's flat shards are fairscale's, so torch's own functions give the same results on them."""

from codemods.engine import vocabulary
from codemods.engine.roles import Role
from codemods.engine.run import Action, Use
from codemods.engine.values import Shard
from codemods.rules.audit import Audit
from codemods.rules.registry import Example, claims

_DESCRIPTIONS = ("shape", "ndim", "size", "dim", "numel", "nelement", "element_size", "data_ptr")


@claims(Role.SHARD)
def same_shards(audit: Audit, use: Use) -> bool:
    shard = use.subject
    assert isinstance(shard, Shard)
    if not audit.has_same_shards or use.action is Action.WRITE or use.name.startswith(("register_", "_")):
        return False
    if use.name in _DESCRIPTIONS or use.name.startswith(("torch.nn.utils.clip_grad", "torch.optim.Optimizer")):
        return True
    if use.action is Action.READ or vocabulary.is_foreign(use.name):
        return False
    # A gradient that flows straight into a shard meets the reduced one at another time.
    return shard.is_detached or not use.moment.has_gradients


EXAMPLES = [
    Example(
        "torch's clip, by the norm of this rank's shard",
        """
        model = FSDP(mlp())
        optimizer = sgd(model.parameters())
        model(batch(0)).sum().backward()
        print(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
        save(model)
        """,
        "fs_compat FS304",
        "torch",
    ),
]
