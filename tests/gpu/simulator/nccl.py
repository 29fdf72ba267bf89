"""Process groups that say NCCL, and refuse tensors on the CPU. gloo moves the bytes."""

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def install(library):
    torch_new_group, torch_device_types = c10d._new_process_group_helper, dist.ProcessGroup._device_types

    def new_group(size, rank, ranks, backend, *args, device_id=None, backend_options=None, **options):
        group, store = torch_new_group(size, rank, ranks, dist.Backend("gloo"), *args, **options)
        if isinstance(group, dist.ProcessGroup) and backend != "gloo":
            c10d._world.pg_map[group] = (backend, store)
            c10d._world.pg_backend_config[group] = str(dist.BackendConfig(backend))
        library.refuse_cpu_collectives(str(backend) in ("nccl", "cuda:nccl", "undefined"))
        return group, store

    def device_types(group):
        has_gloo = "gloo" in c10d._world.pg_backend_config.get(group, "gloo")
        return [device for device in torch_device_types.fget(group) if has_gloo or device.type != "cpu"]

    c10d._new_process_group_helper = new_group
    dist.ProcessGroup._device_types = property(device_types)
