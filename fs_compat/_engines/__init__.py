"""Run fairscale's shards on torch's FSDP.

[Note: the stand-in module]
torch never sees the user's module. For each unit it wraps a stand-in that holds one 1-D parameter for each of the
unit's shards and whose forward calls back while they are gathered. So torch does the gathering, freeing, prefetching,
casting, offloading and reducing, while the module tree, the parameters and their gradients stay exactly fairscale's.
An engine is built at the first forward, and again whenever the shards or the options have changed.

[Note: torch's root]
Units overlap their work only if they share a root, whose forward makes their streams wait for the optimizer. One model
may have units on both FSDPs, and any unit may be called directly. So each FSDP gets a root without parameters, and the
outermost call, whichever unit it is, runs inside all of these.
"""

from fs_compat._torch.support import require_release

require_release()  # Before an import from an old torch fails with a message of its own.
