"""A Trainer class with a config object, no_sync, a scheduler, and evaluation just before each save."""

import contextlib
import os
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel as FSDP
from fairscale.nn.wrap import enable_wrap
from language_model import LanguageModel


@dataclass
class Config:
    steps: int
    vocab: int = 11
    length: int = 5
    width: int = 8
    depth: int = 2
    micro_batches: int = 3
    max_norm: float = 0.5
    fp16: bool = False


class Trainer:
    def __init__(self, config):
        self.config = config
        self.rank = dist.get_rank()
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.step = 0
        fsdp_config = {"mixed_precision": config.fp16, "flatten_parameters": True}
        with enable_wrap(wrapper_cls=FSDP, **fsdp_config):
            self.model = FSDP(LanguageModel(config), **fsdp_config).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, eps=1e-3)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.8**step)

    @property
    def is_main(self):
        return self.rank == 0

    def log(self, **values):
        if self.is_main:
            print(self.step, values)

    def get_batch(self, seed):
        generator = torch.Generator().manual_seed(10 * seed + self.rank)
        tokens = torch.randint(self.config.vocab, (4, self.config.length), generator=generator).to(self.device)
        return tokens, (tokens + 1) % self.config.vocab

    def train_step(self):
        self.model.train()
        for micro in range(self.config.micro_batches):
            is_last = micro == self.config.micro_batches - 1
            with contextlib.nullcontext() if is_last else self.model.no_sync():
                loss = self.model(*self.get_batch(10 * self.step + micro)) / self.config.micro_batches
                loss.backward()
        norm = self.model.clip_grad_norm_(self.config.max_norm)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        self.step += 1
        self.log(loss=loss.item(), norm=norm.item(), lr=self.optimizer.param_groups[0]["lr"])

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            tokens, targets = self.get_batch(999)
            self.log(accuracy=(self.model(tokens).argmax(-1) == targets).float().mean().item())

    def save(self):
        weights = self.model.state_dict()
        if self.is_main:
            torch.save({"model": weights, "scheduler": self.scheduler.state_dict(), "step": self.step}, "weights.pt")
        torch.save(self.optimizer.state_dict(), f"private-{self.rank}.pt")
        dist.barrier()

    def resume(self):
        checkpoint = torch.load("weights.pt", map_location=self.device)
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(torch.load(f"private-{self.rank}.pt"))
        self.scheduler.load_state_dict(checkpoint["scheduler"])
        self.step = checkpoint["step"]

    def fit(self):
        self.evaluate()
        if os.path.exists("weights.pt"):
            self.resume()
        while self.step < self.config.steps:
            self.train_step()
            if self.step % 2 == 0:
                self.evaluate()
                self.save()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    Trainer(Config(steps=int(sys.argv[1]))).fit()
    dist.destroy_process_group()
