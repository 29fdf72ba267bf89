from fairscale.nn.misc import checkpoint_wrapper
from fairscale.nn.wrap import wrap
from torch import nn

from .config import ACT2FN
from .layers import Embeddings, Layer


class PredictionHead(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.dense = nn.Linear(config.width, config.width)
        self.act = checkpoint_wrapper(ACT2FN[config.activation](), offload_to_cpu=False)
        self.norm = nn.LayerNorm(config.width)
        self.decoder = nn.Linear(config.width, config.vocab_size)

    def forward(self, hidden):
        return self.decoder(self.norm(self.act(self.dense(hidden))))


class FastFormer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embeddings = Embeddings(config)
        # Each layer is sharded if the model is built under enable_wrap, and left as it is otherwise.
        self.layers = nn.ModuleList([wrap(Layer(config)) for _ in range(config.depth)])
        self.head = PredictionHead(config)

    def forward(self, tokens):
        hidden = self.embeddings(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)
