"""The nearest hand-written torch, for what torch itself costs. Its numbers are never compared."""

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict


class Flat(nn.Module):
    """Holds a module's parameters as one tensor. FSDP1 does this itself; fully_shard does not."""

    def __init__(self, module):
        super().__init__()
        self.module, self.slots, pieces = module, [], []
        for owner in module.modules():
            for name, parameter in [] if isinstance(owner, Flat) else list(owner.named_parameters(recurse=False)):
                self.slots.append((owner, name, parameter.shape))
                pieces.append(parameter.detach().flatten())
                delattr(owner, name)
        self.flat = nn.Parameter(torch.cat(pieces))

    def forward(self, *args):
        pieces = self.flat.split([shape.numel() for _, _, shape in self.slots])
        for (owner, name, shape), piece in zip(self.slots, pieces, strict=True):
            setattr(owner, name, piece.view(shape))
        return self.module(*args)


class PlainTorch:
    """Takes the place of a `Library`."""

    checkpoint_wrapper = staticmethod(checkpoint_wrapper)

    def __init__(self, engine):
        self.engine = engine

    def FSDP(
        self,
        module,
        flatten_parameters=True,
        reshard_after_forward=True,
        move_params_to_cpu=False,
        mixed_precision=False,
        compute_dtype=torch.float16,
        fp32_reduce_scatter=False,
        bucket_cap_mb=0,
    ):
        dtype = compute_dtype if mixed_precision else None
        reduce_dtype = torch.float32 if fp32_reduce_scatter else dtype
        if self.engine == "fsdp2":
            return fsdp.fully_shard(
                Flat(module) if flatten_parameters else module,
                reshard_after_forward=None if reshard_after_forward else False,  # None spares the root.
                mp_policy=fsdp.MixedPrecisionPolicy(dtype, reduce_dtype),
                offload_policy=fsdp.CPUOffloadPolicy() if move_params_to_cpu else fsdp.OffloadPolicy(),
            )
        return fsdp.FullyShardedDataParallel(
            module,
            sharding_strategy=fsdp.ShardingStrategy["FULL_SHARD" if reshard_after_forward else "SHARD_GRAD_OP"],
            mixed_precision=fsdp.MixedPrecision(dtype, reduce_dtype),
            cpu_offload=fsdp.CPUOffload(move_params_to_cpu),
            device_id=torch.cuda.current_device(),
        )


def whole_state(model):
    if isinstance(model, fsdp.FSDPModule):
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return model.state_dict()
