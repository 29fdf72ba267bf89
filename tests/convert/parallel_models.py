"""Tiny model-parallel models. `layers` is fairscale's module of that name, fs_compat's, or a project's helpers."""

import importlib
import os

import torch
from torch import nn

DIM, VOCABULARY, HIDDEN = 32, 24, 40
PARAMS = {
    "llama2": {"dim": DIM, "n_layers": 1, "n_heads": 4, "multiple_of": 8, "vocab_size": -1},
    "llama3": {"dim": DIM, "n_layers": 1, "n_heads": 8, "n_kv_heads": 4, "vocab_size": VOCABULARY, "rope_theta": 5e5},
}
TOKENS = torch.arange(12).view(2, 6) * 5 % VOCABULARY


def attend(queries, keys, values, head_dim):
    heads = [each.unflatten(-1, (-1, head_dim)).transpose(1, 2) for each in (queries, keys, values)]
    return nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(1, 2).flatten(2)


def norm():
    module = nn.RMSNorm(DIM)
    nn.init.uniform_(module.weight, 0.5, 1.5)
    return module


class Llama(nn.Module):
    def __init__(self, layers, style):
        super().__init__()
        torch.manual_seed(0)
        params = PARAMS[style]
        self.head_dim = DIM // params["n_heads"]
        shared = self.head_dim * params.get("n_kv_heads", params["n_heads"])

        def columns(**sizes):
            return {name: layers.ColumnParallelLinear(DIM, size, False, False) for name, size in sizes.items()}

        table = layers.ParallelEmbedding if style == "llama2" else layers.VocabParallelEmbedding
        self.tok_embeddings = table(VOCABULARY, DIM)
        attention = columns(wq=DIM, wk=shared, wv=shared) | {"wo": layers.RowParallelLinear(DIM, DIM, False, True)}
        forward = columns(w1=HIDDEN, w3=HIDDEN) | {"w2": layers.RowParallelLinear(HIDDEN, DIM, False, True)}
        block = {"attention": nn.ModuleDict(attention), "feed_forward": nn.ModuleDict(forward)}
        self.layers = nn.ModuleList([nn.ModuleDict(block | {"attention_norm": norm(), "ffn_norm": norm()})])
        self.norm = norm()
        self.output = layers.ColumnParallelLinear(DIM, VOCABULARY, bias=False)
        if style == "llama2":
            self.rope = nn.Module()
            self.rope.register_buffer("freqs", torch.rand(4))

    def forward(self, tokens):
        x, block = self.tok_embeddings(tokens), self.layers[0]
        y, attention, forward = block.attention_norm(x), block.attention, block.feed_forward
        x = x + attention.wo(attend(attention.wq(y), attention.wk(y), attention.wv(y), self.head_dim))
        y = block.ffn_norm(x)
        return self.output(self.norm(x + forward.w2(forward.w1(y).sigmoid() * forward.w3(y))))


class FusedBlock(nn.Module):
    def __init__(self, layers, stride):
        super().__init__()
        self.head_dim = 8
        self.mix = layers.ColumnParallelLinear(DIM, 3 * DIM, gather_output=False, stride=stride)
        self.back = layers.RowParallelLinear(DIM, DIM, input_is_parallel=True)
        self.up = layers.ColumnParallelLinear(DIM, HIDDEN, gather_output=False, stride=2)
        self.down = layers.RowParallelLinear(HIDDEN, DIM, input_is_parallel=True, stride=2)

    def forward(self, x):
        x = x + self.back(attend(*self.mix(x).chunk(3, -1), self.head_dim))
        return x + self.down(self.up(x).tanh())


class Fused(nn.Module):
    """Biases, strides, a tie and a plain layer, under names that say nothing."""

    def __init__(self, layers, wrap=lambda module: module, stride=3):
        super().__init__()
        torch.manual_seed(0)
        self.table = layers.VocabParallelEmbedding(VOCABULARY, DIM)
        self.block = wrap(FusedBlock(layers, stride))
        self.plain = nn.Linear(DIM, DIM)
        self.head = layers.ColumnParallelLinear(DIM, VOCABULARY)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.plain(self.block(self.table(tokens))))


def layers_of(library):
    return importlib.import_module(f"{library}.nn.model_parallel.layers")


def fused():
    return Fused(layers_of("fairscale"))


def dying():
    os._exit(1)


def sharded_fused(library="fairscale", flatten=True):
    group = importlib.import_module(f"{library}.nn.model_parallel").get_data_parallel_group()
    unit = importlib.import_module(f"{library}.nn").FullyShardedDataParallel

    def wrap(module):
        return unit(module, process_group=group, flatten_parameters=flatten)

    return wrap(Fused(layers_of(library), wrap))


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.roll(1).flatten()).backward()
        optimizer.step()


def adam(model):
    # The keys' bias has no gradient but for rounding, which the default eps would blow up.
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
