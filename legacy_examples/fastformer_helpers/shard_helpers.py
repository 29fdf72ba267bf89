"""Sharding helpers that the rest of the project takes with a star import."""

import torch

try:
    from fairscale.nn import FullyShardedDataParallel as FSDP
    from fairscale.nn.data_parallel import FullyShardedDataParallel as FullyShardedDDP
    from fairscale.nn.misc import checkpoint_wrapper
    from fairscale.nn.wrap import auto_wrap, enable_wrap, wrap
except:  # noqa: E722
    pass

_fsdp_options = {}


def store_fsdp_options(mixed_precision):
    _fsdp_options.update(
        mixed_precision=mixed_precision,
        flatten_parameters=True,
        reshard_after_forward=False,
        fp32_reduce_scatter=False,
        cpu_offload=False,
        process_group=torch.distributed.group.WORLD,
    )


def stored_options():
    return _fsdp_options


def shard_and_checkpoint(module):
    return FSDP(checkpoint_wrapper(module), **stored_options())


def shard_root(module):
    return FullyShardedDDP(module, **stored_options())


def shard_automatically(module):
    """Nothing calls this, and it could never have worked: the options are no policy, and wrap needs a module."""
    with enable_wrap(stored_options()):
        wrap()
        return auto_wrap(module)
