from torch import nn

from .backbone import *

try:
    from fairscale.nn.data_parallel import ShardedDataParallel as ShardedDDP
    from fairscale.optim.oss import OSS
except:
    pass


class TokenPredictor(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.backbone = Backbone(settings)
        self.act = checkpoint_wrapper(ACT2FN[settings.activation](), offload_to_cpu=False)
        self.decoder = nn.Linear(settings.width, settings.vocab_size)

    def forward(self, tokens):
        return self.decoder(self.act(self.backbone(tokens)))
