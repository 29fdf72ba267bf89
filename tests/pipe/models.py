"""Small models for a Pipe, and a training run that records all that could differ."""

import warnings

import torch
from torch import nn

MODES = ["always", "except_last", "never"]


def pipe_of(lib, module, balance, devices=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fairscale.nn.Pipe has been upstreamed")
        return lib.module("nn.pipe").Pipe(module, balance, devices=devices or ["cpu"] * len(balance), **options)


def blocks(count=3, norm=nn.Identity, width=6):
    """Four layers for each of `count`."""
    layers = []
    for _ in range(count):
        layers += [nn.Linear(width, width), norm(width), nn.Tanh(), nn.Dropout(0.3)]
    return nn.Sequential(*layers)


class Autocast(nn.Module):
    def __init__(self, inner, kind):
        super().__init__()
        self.inner, self.kind = inner, kind

    def forward(self, x):
        with torch.autocast(self.kind, torch.bfloat16):
            return self.inner(x)


class Apply(nn.Module):
    """Calls `function(input, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, value):
        return self.function(value, *self.layers)


class Embed(nn.Module):
    """Like the layers of fairseq's pipelined transformer, these pass masks and tokens along with the activations."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, inputs):
        source, _lengths, target = inputs
        return nn.functional.dropout(self.table(source), 0.2, self.training).transpose(0, 1), source.eq(0), target


class StartDecoding(Embed):
    def forward(self, inputs):
        encoded, padding, target = inputs
        return self.table(target).transpose(0, 1), encoded, padding


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.dropout = nn.Linear(6, 6), nn.Dropout(0.2)

    def forward(self, inputs):
        x, encoded, padding = inputs
        context = encoded.masked_fill(padding.t().unsqueeze(-1), 0).mean(0)
        return x + self.dropout(self.query(x) * context), encoded, padding


class Project(Embed):
    def forward(self, inputs):
        return nn.functional.linear(inputs[0].transpose(0, 1), self.table.weight)


def translator(tied):
    tables = [nn.Embedding(9, 6)] * 3 if tied else [nn.Embedding(9, 6) for _ in range(3)]
    return nn.Sequential(Embed(tables[0]), StartDecoding(tables[1]), Attend(), Attend(), Attend(), Project(tables[2]))


def rows(count, device):
    return torch.randn(count, 6).to(device).requires_grad_()


def sentences(count, device):
    return tuple(torch.randint(9, shape).to(device) for shape in [(count, 5), (count,), (count, 4)])


def tensors_in(value):
    return value if isinstance(value, tuple) else (value,)


def train(pipe, make_input=rows, sizes=(16, 11, 6), loss_of=lambda output: output.square().mean()):
    """With chunks=4, the sizes give even micro-batches, uneven ones and too few. Each step adds up two backwards."""
    optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    record = []
    for size in sizes:
        optimizer.zero_grad()
        for _ in range(2):
            batch = make_input(size, pipe.devices[0])
            output = pipe(batch)
            loss_of(output).backward()
            record.append({"output": output, "input's gradient": tensors_in(batch)[0].grad})
        record.append({name: parameter.grad for name, parameter in pipe.named_parameters()})
        optimizer.step()
    return record, dict(pipe.named_parameters())


def train_and_evaluate(pipe, make_input=rows):
    record = train(pipe, make_input)
    with torch.no_grad():
        in_training = pipe(make_input(8, pipe.devices[0]))
    return record, in_training, pipe.eval()(make_input(5, pipe.devices[0])), pipe.state_dict()
