"""--alias on Lightning and transformers. VERIFY_LIBRARIES_PYTHON names an environment with torch, fairscale and:

pip install pytorch-lightning==1.9.5 transformers==4.30.2 accelerate==0.20.3 "numpy<2" "setuptools<80"
"""

import os

import pytest

from codemods.verify.environment import Environment
from codemods.verify.request import Request
from codemods.verify.verification import verify
from tests.verify.projects import assert_passes, edited, first_difference, write

LIGHTNING = """
import pytorch_lightning as pl
import torch
from torch import nn

class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))

    def training_step(self, batch, index):
        return (self.net(batch) - batch[:, :1]).square().mean()

    def validation_step(self, batch, index):
        return self.net(batch)

    def configure_optimizers(self):
        # Lightning 1.9 cannot rebuild today's AdamW, on fairscale either.
        return torch.optim.Adam(self.parameters(), lr=RATE)

RATE = 0.01
pl.seed_everything(0)
data = torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4)
trainer = pl.Trainer(strategy="ddp_sharded", accelerator="cpu", devices=2, max_epochs=9, gradient_clip_val=0.5)
trainer.fit(Task(), data, data)
"""
TRANSFORMERS = """
import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

RATE = 0.01
torch.manual_seed(0)
config = BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (64, 6))]
options = TrainingArguments("out", sharded_ddp="simple", learning_rate=RATE, save_steps=2, report_to=[])
trainer = Trainer(BertForMaskedLM(config), options, train_dataset=data)
assert type(trainer.create_optimizer()).__name__ == "OSS"
trainer.train()
"""
SCRIPTS = {
    "lightning": LIGHTNING,
    "lightning on GPUs": edited(LIGHTNING, '"cpu"', '"gpu"'),
    "transformers": TRANSFORMERS,
}


@pytest.fixture(scope="module")
def aliased():
    with Environment(os.environ["VERIFY_LIBRARIES_PYTHON"]) as environment:

        def call(project, script):
            write(project, {"train.py": script})
            return verify(Request(project, ["train.py"], alias=True), environment)

        yield call


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_trains_alike(aliased, project, name):
    result = aliased(project, SCRIPTS[name])
    assert_passes(result)
    assert (result.ranks, len(result.rows())) == (2, 5)


@pytest.mark.parametrize("name", ["lightning on GPUs", "transformers"])
def test_a_planted_difference(aliased, project, name):
    rate = "import fairscale.optim\nRATE = 0.02 if 'fs_compat' in fairscale.optim.OSS.__module__ else 0.01"
    assert first_difference(aliased(project, edited(SCRIPTS[name], "RATE = 0.01", rate)))[:2] == (1, "weights")
