"""Run fairscale's shards on torch's FSDP.

[Note: the stand-in module]
torch never sees the user's module. For each unit it wraps a stand-in that holds one 1-D parameter for each of the
unit's shards and whose forward calls back while they are gathered. So torch does the gathering, freeing, prefetching,
casting, offloading and reducing, while the module tree, the parameters and their gradients stay exactly fairscale's.
An engine is built at the first forward, and again whenever the shards or the options have changed.
"""
