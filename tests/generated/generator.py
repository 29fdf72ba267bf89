"""Write small legacy programs at random: a model, a way to shard it, a training loop, and now and then a bad habit."""

import random
import textwrap

import torch

from tests.support.legacy_programs import Program

# Every layer maps 8 features to 8.
LAYERS = ["mlp()", "nn.Linear(8, 8)", "nn.Sequential(nn.LayerNorm(8), mlp())", "Residual()"]
RISKY_LAYERS = {
    "nn.Sequential(nn.BatchNorm1d(8), mlp())": "",
    "Scaled()": "self.scale = nn.Parameter(torch.tensor(0.5))|self.body(x) * self.scale",
    "Spare()": "self.spare = nn.Linear(8, 8)|self.body(x)",
    "Shifted()": 'self.register_buffer("shift", torch.linspace(0, 1, 8))|self.body(x + self.shift)',
}
CLASSES = {**RISKY_LAYERS, "Residual()": "self.act = nn.GELU()|x + self.body(self.act(x))"}
OPTIMIZERS = ["sgd({})", "torch.optim.AdamW({}, lr=0.01, eps=1e-3, weight_decay=0.1)", "torch.optim.SGD({}, lr=0.05)"]
RISKY_OPTIMIZERS = [
    'sgd([{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()])',
    'sgd([{"params": [p], "lr": 0.1 if "bias" in name else 0.02} for name, p in model.named_parameters()])',
]
CLIPS = ["", "model.clip_grad_norm_(0.3)", 'print(f"{model.clip_grad_norm_(0.3):.7f}")']
RISKY_CLIPS = ["torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)"]
EVALUATION = "with torch.no_grad():\n    print(model(batch(50)).float().mean().item())"
ENDINGS = [
    EVALUATION,
    "print([value.float().mean().item() for value in model.state_dict().values()])",
    "weights = model.state_dict()\nloop(model, optimizer)\nmodel.load_state_dict(weights)\nloop(model, optimizer)",
    "state = copy.deepcopy(optimizer.state_dict())\nloop(model, optimizer)\noptimizer.load_state_dict(state)\n"
    "loop(model, optimizer)",
]
RISKY_ENDINGS = [
    'torch.save(sum(p.numel() for p in model.parameters()), f"size{dist.get_rank()}.pt")',
    "print([p.data.float().mean().item() for p in model.parameters()])",
    "with model.summon_full_params():\n    print(sum(p.abs().sum().item() for p in model.parameters()))",
    "model.load_local_state_dict(model.local_state_dict())\nloop(model, optimizer)",
]


def _block(header, *statements):
    return f"{header}\n" + textwrap.indent("\n".join(filter(None, statements)), "    ")


def _class(call):
    extra, result = CLASSES[call].split("|")
    constructor = _block("def __init__(self):", "super().__init__()", "self.body = mlp()", extra)
    return _block(f"class {call[:-2]}(nn.Module):", constructor, _block("def forward(self, x):", f"return {result}"))


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.half = self.chance(0.2)
        self.flat = self.chance(0.75)
        self.style = self.random.choice(["context", "direct", "helper", "partial"])
        self.definitions = []

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, usual, risky, risk=0.08):
        return self.random.choice(list(risky if self.chance(risk) else usual))

    def options(self):
        """The arguments that every unit gets."""
        values = {"mixed_precision": True, "fp32_reduce_scatter": self.chance(0.5)} if self.half else {}
        if self.chance(0.5):
            values["reshard_after_forward"] = self.chance(0.6)
        if not self.flat or self.chance(0.3):
            values["flatten_parameters"] = self.flat
        if self.chance(0.4):
            self.definitions.append(f"args = argparse.Namespace(**{values})")
            values = {name: f"args.{name}" for name in values}
        if self.chance(0.3):
            values |= {"process_group": "dist.group.WORLD", "bucket_cap_mb": 25}
        keywords = ", ".join(f"{name}={value}" for name, value in values.items())
        if self.chance(0.5):
            return keywords
        literal = ", ".join(f'"{name}": {value}' for name, value in values.items())
        self.definitions.append(self.random.choice([f"options = dict({keywords})", f"options = {{{literal}}}"]))
        return "**options"

    def layer(self, in_checkpoint):
        # fairscale's own backward fails on these under mixed precision, or with a parameter unused in a checkpoint.
        layer = self.pick(LAYERS, RISKY_LAYERS, 0.04)
        if (in_checkpoint and layer == "Spare()") or (self.half and "BatchNorm" in layer):
            return "mlp()"
        return layer

    def unit(self, shard, depth):
        # fairscale can checkpoint all of a unit's parameters or none, and under mixed precision only flat ones.
        checkpointed = self.chance(0.4) and (self.flat or not self.half)
        children = [self.layer(checkpointed)]
        if depth and self.chance(0.4):
            children += [self.unit(shard, depth - 1), self.layer(checkpointed)]
        if self.chance(0.2):
            children.append("checkpoint_wrapper(nn.GELU())")
        module = children[0] if len(children) == 1 else f"nn.Sequential({', '.join(children)})"
        if checkpointed:
            module = f"checkpoint_wrapper({module}{self.random.choice(['', ', offload_to_cpu=True'])})"
        return shard.replace("MODULE", module)

    def builder(self):
        options = self.options()
        tail = f", {options}" if options else ""
        shard = {"context": "wrap(MODULE)", "direct": f"FSDP(MODULE{tail})"}.get(self.style, "shard(MODULE)")
        if self.style == "helper":
            self.definitions.append(_block("def shard(module):", f"return FSDP(module{tail})"))
        if self.style == "partial":
            self.definitions.append(f"shard = partial(FSDP{tail})")
        first, second = self.unit(shard, 1), self.unit(shard, 0)
        blocks = self.random.choice(
            [
                f"blocks = [{first}, {second}]",
                f"blocks = [{first} for _ in range(2)]",
                f"blocks = []\nfor _ in range(2):\n    blocks.append({first})",
            ]
        )
        body = [blocks, "return " + shard.replace("MODULE", f"nn.Sequential(mlp(), *blocks, {self.layer(False)})")]
        if self.style == "context":
            body = [_block(f"with enable_wrap(wrapper_cls=FSDP{tail}):", *body)]
        classes = [_class(call) for call in CLASSES if CLASSES[call] and call in "".join(body)]
        return "\n\n".join([*classes, *self.definitions, _block("def build():", *body)])

    def loop(self):
        def backward(step):
            return f"loss = model(batch({step})).float().sub(1).pow(2).mean()\nloss.backward()"

        accumulate = self.random.choice(["", backward("step + 9"), _block("with model.no_sync():", backward("9"))])
        clear = self.random.choice(["optimizer.zero_grad()", "model.zero_grad()", "optimizer.zero_grad(True)"])
        step = [clear, accumulate, backward("step"), self.pick(CLIPS, RISKY_CLIPS), "optimizer.step()"]
        return _block("def loop(model, optimizer):", _block("for step in range(2):", *step, "print(loss.item())"))

    def main(self):
        statements = [
            "model = build()",
            EVALUATION if self.chance(0.05) else "",
            "optimizer = " + self.pick([one.format("model.parameters()") for one in OPTIMIZERS], RISKY_OPTIMIZERS),
            "loop(model, optimizer)",
            *(self.pick(ENDINGS, RISKY_ENDINGS) for _ in range(self.random.randrange(3))),
            "save(model)",
        ]
        return _block("def main():", *statements) + "\n\nmain()" if self.chance(0.5) else "\n".join(statements)

    def source(self):
        builder, loop, main = self.builder(), self.loop(), self.main()
        if self.chance(0.5):
            return f"{builder}\n\n{loop}\n\n{main}\n"
        imports = "from building import build\nfrom looping import loop"
        return f"{imports}\n\n{main}\n# file: building.py\n{builder}\n# file: looping.py\n{loop}\n"


def generate(seed):
    writer = _Writer(seed)
    return Program(f"seed {seed}", writer.source(), ends=None, dtype=torch.float16 if writer.half else torch.float32)
