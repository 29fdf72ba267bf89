"""The training script says once how blocks are wrapped, and the model's constructors look that up."""

try:
    from fairscale.nn.misc import checkpoint_wrapper
except:
    pass

_store = {"wrapper": lambda module: module}


def set_wrapper(name):
    _store["wrapper"] = WRAPPERS[name]


def wrapped(module):
    return _store["wrapper"](module)


def recomputed(module):
    return checkpoint_wrapper(module, offload_to_cpu=False)


def sharded(module):
    from fairscale.nn.data_parallel import FullyShardedDataParallel as FullyShardedDDP
    from fairscale.nn.wrap import auto_wrap, enable_wrap, wrap

    return FullyShardedDDP(recomputed(module), flatten_parameters=True, reshard_after_forward=False)


WRAPPERS = {"plain": lambda module: module, "recomputed": recomputed, "sharded": sharded}
