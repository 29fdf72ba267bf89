"""The models of training_legacy.py, written directly against torch's two FSDPs."""

import functools

import torch
from fastformer.config import Config
from fastformer.model import FastFormer
from nested_wrap import WIDTH as NESTED_WIDTH
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from training_models import ADAMW, DEPTH, VOCABULARY, WIDTH, Block, token_loss


class Models:
    def nested(self, device, batch):
        linear = functools.partial(nn.Linear, NESTED_WIDTH, NESTED_WIDTH)
        shard = functools.partial(self.shard, device=device, reshard=False)
        first = linear()
        block = nn.Sequential(
            linear(), shard(offload_wrapper(checkpoint_wrapper(linear()))), checkpoint_wrapper(nn.GELU()), linear()
        )
        block = shard(offload_wrapper(checkpoint_wrapper(block)))
        net = nn.Sequential(first, block, nn.LayerNorm(NESTED_WIDTH), nn.Linear(NESTED_WIDTH, 4))
        return self.train(shard(net), nn.functional.mse_loss, batch)

    def fastformer(self, device, batch):
        net = FastFormer(Config())  # Outside enable_wrap, the example leaves its layers as they are.
        for module in [module for module in net.modules() if hasattr(module, "act")]:
            module.act = checkpoint_wrapper(nn.GELU())
        net.layers = nn.ModuleList(self.shard(layer, device) for layer in net.layers)
        return self.train(self.shard(net, device, reshard=False), token_loss, batch)

    def transformer(self, device, batch):
        net = nn.Sequential(
            nn.Embedding(VOCABULARY, WIDTH),
            *[self.shard(Block(), device) for _ in range(DEPTH)],
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, VOCABULARY),
        )
        return self.train(self.shard(net, device, reshard=False), token_loss, batch)

    def train(self, model, criterion, first_batch):
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

        def step(inputs, targets):
            optimizer.zero_grad()
            loss = criterion(model(inputs), targets)
            loss.backward()
            self.clip(model)
            optimizer.step()
            return loss.detach()

        step(*first_batch)
        return step, functools.partial(self.save, model)


class Fsdp1(Models):
    def shard(self, module, device, reshard=True):
        strategy = fsdp.ShardingStrategy.FULL_SHARD if reshard else fsdp.ShardingStrategy.SHARD_GRAD_OP
        return fsdp.FullyShardedDataParallel(module, sharding_strategy=strategy, device_id=device)

    def clip(self, model):
        model.clip_grad_norm_(1.0)

    def save(self, model):
        return model.state_dict()


class Fsdp2(Models):
    def shard(self, module, device, reshard=True):
        return fsdp.fully_shard(module, reshard_after_forward=reshard)

    def clip(self, model):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    def save(self, model):
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
