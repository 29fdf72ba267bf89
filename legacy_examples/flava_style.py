"""Train an image and text model: checkpoint its layers first, then shard them by class, in bfloat16.

torchrun --nproc-per-node 2 flava_style.py
"""

import argparse
import os
from functools import partial

import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel as FSDP
from fairscale.nn import auto_wrap, checkpoint_wrapper, enable_wrap
from torch import nn

WIDTH, WORDS, CLASSES = 16, 11, 4


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, hidden_states, attention_mask=None):
        query, key, value = self.qkv(self.norm(hidden_states)).chunk(3, dim=-1)
        hidden_states = hidden_states + nn.functional.scaled_dot_product_attention(query, key, value, attention_mask)
        return hidden_states + self.mlp(hidden_states)


class Encoder(nn.Module):
    def __init__(self, embed):
        super().__init__()
        self.embed = embed
        self.layers = nn.ModuleList([EncoderLayer() for _ in range(2)])

    def forward(self, inputs, attention_mask=None):
        hidden_states = self.embed(inputs)
        for layer in self.layers:
            hidden_states = layer(hidden_states=hidden_states, attention_mask=attention_mask)
        return hidden_states.mean(dim=1)


class ImageTextModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_encoder = Encoder(nn.Linear(12, WIDTH))
        self.text_encoder = Encoder(nn.Embedding(WORDS, WIDTH))
        self.classifier = nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, patches, text):
        not_padding = (text != 0).unsqueeze(1)
        features = [self.image_encoder(patches), self.text_encoder(text, attention_mask=not_padding)]
        return self.classifier(torch.cat(features, dim=-1))


def class_policy(module, recurse, unwrapped_params, module_is_root, classes):
    return recurse or isinstance(module, tuple(classes))


class Trainer:
    def __init__(self, args, device):
        self.args = args
        self.device = device
        self.dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
        self.rank = dist.get_rank()
        self.data = torch.Generator().manual_seed(1 + self.rank)
        self.model = self.create_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3, eps=1e-4)

    def create_model(self):
        torch.manual_seed(0)
        model = ImageTextModel().to(self.device)
        for module in model.modules():
            if isinstance(module, EncoderLayer):
                checkpoint_wrapper(module)

        options = {"mixed_precision": False}
        if self.args.precision == "bf16":
            options = {"mixed_precision": True, "compute_dtype": torch.bfloat16, "fp32_reduce_scatter": False}
        policy = partial(class_policy, classes={EncoderLayer, Encoder})
        with enable_wrap(wrapper_cls=FSDP, auto_wrap_policy=policy, **options):
            model = auto_wrap(model)
        return FSDP(model, **options)

    def next_loss(self):
        labels = torch.randint(CLASSES, (16,), generator=self.data)
        patches = torch.randn(16, 5, 12, generator=self.data) + labels.view(-1, 1, 1)
        text = torch.randint(WORDS, (16, 6), generator=self.data)
        text[:, 0] = 1 + labels
        # fairscale would cast float32 inputs to float16, whatever the compute dtype.
        logits = self.model(patches=patches.to(self.device, self.dtype), text=text.to(self.device))
        return nn.functional.cross_entropy(logits.float(), labels.to(self.device))

    def train(self):
        for step in range(self.args.steps):
            self.optimizer.zero_grad()
            loss = self.next_loss()
            loss.backward()
            self.optimizer.step()
            if self.rank == 0:
                print(f"step {step}: loss {loss.item():.6f}")
        if self.args.evaluate and self.rank == 0:
            self.evaluate()  # A mistake: the forward gathers weights from ranks that never call it.

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        print(f"evaluation: loss {self.next_loss().item():.6f}")
        self.model.train()

    def save(self, path):
        state_dict = self.model.state_dict()
        if self.rank == 0:
            torch.save(state_dict, path)


def start_process_group():
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--evaluate", action="store_true", help="evaluate on rank 0 only; hangs on two or more ranks")
    parser.add_argument("--save", metavar="FILE", help="write the full state dict here after training")
    args = parser.parse_args()

    trainer = Trainer(args, start_process_group())
    trainer.train()
    if args.save:
        trainer.save(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
