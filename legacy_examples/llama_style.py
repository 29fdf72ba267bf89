"""Train a small decoder whose weights are split among the ranks, with one checkpoint file per rank as Llama has.

torchrun --nproc-per-node 2 llama_style.py --save weights
torchrun --nproc-per-node 2 llama_style.py --load weights --generate 30
"""

import argparse
import os
from pathlib import Path

import fairscale.nn.model_parallel.initialize as fs_init
import torch
import torch.distributed as dist
from fairscale.nn.model_parallel import vocab_parallel_cross_entropy
from fairscale.nn.model_parallel.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from fairscale.nn.model_parallel.mappings import gather_from_model_parallel_region
from torch import nn

# Every size divides among 1, 2, 3, 4 or 6 ranks.
VOCABULARY, WIDTH, HEADS, HIDDEN, LENGTH = 24, 48, 12, 72, 8
HEAD_WIDTH = WIDTH // HEADS


def rotate(vectors):
    """Rotary positions, for vectors of shape (batch, head, position, feature)."""
    half = HEAD_WIDTH // 2
    speeds = 100.0 ** -(torch.arange(half, device=vectors.device) / half)
    angles = torch.arange(vectors.shape[2], device=vectors.device)[:, None] * speeds
    left, right = vectors.chunk(2, dim=-1)
    return torch.cat([left * angles.cos() - right * angles.sin(), left * angles.sin() + right * angles.cos()], dim=-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.own_heads = HEADS // fs_init.get_model_parallel_world_size()
        self.wq, self.wk, self.wv = (
            ColumnParallelLinear(WIDTH, WIDTH, bias=False, gather_output=False) for _ in range(3)
        )
        self.wo = RowParallelLinear(WIDTH, WIDTH, bias=False, input_is_parallel=True)

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (self.own_heads, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.wq, self.wk, self.wv)
        )
        mixed = nn.functional.scaled_dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attention = Attention()
        self.gate = ColumnParallelLinear(WIDTH, HIDDEN, bias=False, gather_output=False)
        self.up = ColumnParallelLinear(WIDTH, HIDDEN, bias=False, gather_output=False)
        self.down = RowParallelLinear(HIDDEN, WIDTH, bias=False, input_is_parallel=True)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        normed = self.ffn_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """Returns this rank's part of the logits."""

    def __init__(self, depth):
        super().__init__()
        self.embedding = VocabParallelEmbedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.norm = nn.RMSNorm(WIDTH)
        self.output = ColumnParallelLinear(WIDTH, VOCABULARY, bias=False, gather_output=False)

    def forward(self, tokens):
        return self.output(self.norm(self.blocks(self.embedding(tokens))))


@torch.inference_mode()
def generate(model, tokens, count):
    for _ in range(count):
        logits = gather_from_model_parallel_region(model.forward(tokens[:, -LENGTH:])[:, -1].contiguous())
        tokens = torch.cat([tokens, torch.multinomial(logits.softmax(-1), 1)], dim=1)
    return tokens


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--save", metavar="FOLDER", type=Path, help="write each rank's weights here after training")
    parser.add_argument("--load", metavar="FOLDER", type=Path, help="start from the weights in this folder")
    parser.add_argument("--generate", metavar="N", type=int, help="sample this many tokens, and do not train")
    return parser.parse_args()


def main():
    args = parse_args()
    on_gpus = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    fs_init.initialize_model_parallel(dist.get_world_size())
    file_name = f"consolidated.{fs_init.get_model_parallel_rank():02d}.pth"

    torch.manual_seed(0)
    model = Decoder(args.depth).to(device)
    if args.load:
        model.load_state_dict(torch.load(args.load / file_name, map_location="cpu"))
    if args.generate:
        tokens = generate(model.eval(), torch.tensor([[0, 3]], device=device), args.generate)
        if dist.get_rank() == 0:
            print(*tokens[0].tolist())
        dist.destroy_process_group()
        return
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)

    # The ranks share one model, so they all read the same text: counting in threes.
    data = torch.Generator().manual_seed(1)
    for step in range(args.steps):
        starts = torch.randint(VOCABULARY, (8, 1), generator=data)
        text = ((starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY).to(device)
        optimizer.zero_grad()
        loss = vocab_parallel_cross_entropy(model(text[:, :-1]), text[:, 1:].contiguous()).mean()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}")

    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), args.save / file_name)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
