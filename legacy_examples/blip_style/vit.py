import torch
from fairscale.nn.checkpoint.checkpoint_activations import checkpoint_wrapper
from torch import nn


class SelfAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens, causal=False):
        query, key, value = self.qkv(tokens).chunk(3, dim=-1)
        return self.proj(nn.functional.scaled_dot_product_attention(query, key, value, is_causal=causal))


class Block(nn.Module):
    def __init__(self, width, use_grad_checkpointing=False):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = SelfAttention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * width, width))
        if use_grad_checkpointing:
            self.attn = checkpoint_wrapper(self.attn)
            self.mlp = checkpoint_wrapper(self.mlp)

    def forward(self, tokens, causal=False):
        tokens = tokens + self.attn(self.norm1(tokens), causal=causal)
        return tokens + self.mlp(self.norm2(tokens))


class VisionTransformer(nn.Module):
    """Checkpoints its last `checkpointed_blocks` blocks."""

    def __init__(self, classes, image_size=8, patch_size=4, width=16, depth=3, checkpointed_blocks=0):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + (image_size // patch_size) ** 2, width))
        self.blocks = nn.ModuleList([Block(width, index >= depth - checkpointed_blocks) for index in range(depth)])
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def no_weight_decay(self):
        """Whole parameter names, so a wrapper that renamed them would change the training."""
        return {"cls_token", "pos_embed", *(f"blocks.{index}.attn.qkv.weight" for index in range(len(self.blocks)))}

    def forward(self, images):
        patches = self.patch_embed(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], dim=1) + self.pos_embed
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(self.norm(tokens)[:, 0])
