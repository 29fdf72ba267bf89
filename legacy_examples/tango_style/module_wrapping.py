import re

import torch.distributed as dist
from fairscale.nn.checkpoint import checkpoint_wrapper


def wrap_matching_modules(model, patterns, fsdp_config=None, activation_checkpointing=False):
    """Checkpoint and shard each submodule whose whole name matches one of the regular expressions."""
    # A set of strings has another order in each process, unless PYTHONHASHSEED is fixed.
    names = {name for name, _ in model.named_modules() if any(re.fullmatch(pattern, name) for pattern in patterns)}
    if not names:
        raise ValueError(f"no submodule matches {patterns}")

    for name in names:
        parent_name, _, child_name = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        module = parent.get_submodule(child_name)
        if activation_checkpointing:
            module = checkpoint_wrapper(module, offload_to_cpu=True)
        if fsdp_config is not None and dist.is_initialized():
            module = fsdp_config.wrap(module)
        parent.add_module(child_name, module)
    return model
