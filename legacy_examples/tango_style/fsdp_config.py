from dataclasses import asdict, dataclass

from fairscale.nn.data_parallel import FullyShardedDataParallel as FSDP


@dataclass
class FSDPConfig:
    """The sharding options that an experiment may set."""

    reshard_after_forward: bool = True
    move_params_to_cpu: bool = False
    move_grads_to_cpu: bool | None = None
    mixed_precision: bool = False

    def as_kwargs(self):
        return asdict(self)

    def wrap(self, module):
        return FSDP(module, **self.as_kwargs())
