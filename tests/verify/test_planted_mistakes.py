"""Each mistake is caught, and named by its step and parameter."""

import pytest

from codemods.verify.result import Verdict
from tests.verify.projects import (
    FAIRSCALE,
    FSDP1,
    FSDP2,
    NEW_CHECKPOINT,
    OLD_CHECKPOINT,
    ORIGINAL_PARAMETERS,
    SINGLE,
    SMALL,
    TRAIN,
    both,
    edited,
    first_difference,
    single,
)

CLIP = "torch.nn.utils.clip_grad_norm_(model.parameters(), limit)"
IN_BFLOAT16 = edited(SMALL, "DTYPE = None", "DTYPE = torch.bfloat16", "model(inputs)", "model(inputs.to(DTYPE))")


def test_gradients_summed_under_adamw(prove):
    summing = edited(
        FSDP1,
        "    return FullyShardedDataParallel(",
        "    unit = FullyShardedDataParallel(",
        "device_id=device)\n",
        "device_id=device)\n    unit._gradient_predivide_factor = 1\n    return unit\n",
    )
    result = prove(*both(SMALL, new=summing))
    assert first_difference(result) == (1, "gradient after backward", "stem.weight")
    assert "it is 2 times the original's size" in result.summary
    assert result.rows()[-1].weights["error"] < 1e-3  # AdamW and the clip hide it from the weights.


@pytest.mark.parametrize(
    ("train", "new"),
    [
        (SMALL, edited(FSDP1, "model.clip_grad_norm_(limit)", "pass")),
        (IN_BFLOAT16, edited(FSDP1, "model.clip_grad_norm_(limit)", CLIP)),
    ],
    ids=["dropped", "per rank, in bfloat16"],
)
def test_a_wrong_clip(prove, train, new):
    assert first_difference(prove(*both(train, new=new), steps=1)) == (
        1,
        "gradient given to the optimizer",
        "stem.weight",
    )


def test_a_parameter_that_never_trains(prove):
    chosen = "[p for name, p in model.named_parameters() if 'head.bias' not in name], lr"
    wrong = edited(IN_BFLOAT16, "model.parameters(), lr", chosen)
    result = prove(*both(IN_BFLOAT16, new=ORIGINAL_PARAMETERS, new_train=wrong), steps=1)
    assert first_difference(result) == (1, "weights", "head.bias")
    assert "it never trains in the rewrite" in result.summary


def test_a_bias_that_has_lost_its_weight_decay(prove):
    groups = "[{'params': [p], 'weight_decay': 0.01 * ('stem.b' not in n)} for n, p in model.named_parameters()], lr"
    result = prove(
        *both(SMALL, new=ORIGINAL_PARAMETERS, new_train=edited(SMALL, "model.parameters(), lr", groups)), steps=1
    )
    assert first_difference(result) == (1, "update", "stem.bias")


def test_an_unused_parameter_that_no_longer_decays(prove):
    train = edited(SMALL, "        self.head =", "        self.spare = nn.Linear(7, 7)\n        self.head =")
    assert first_difference(prove(*both(train, new=FSDP2), steps=1)) == (1, "weights", "spare.weight")


def test_batch_norm_statistics_updated_twice(prove):
    train = edited(SINGLE, "nn.Tanh()", "nn.BatchNorm1d(4), nn.Tanh()")
    result = prove(*both(train, OLD_CHECKPOINT, NEW_CHECKPOINT))
    assert first_difference(result) == (1, "buffer", "1.0.running_mean")
    assert result.differences[-1]["name"] == "1.0.num_batches_tracked"


def test_float16_in_place_of_bfloat16(prove):
    result = prove(*both(IN_BFLOAT16, new_train=edited(IN_BFLOAT16, "bfloat16", "float16")), steps=1)
    assert first_difference(result) == (1, "precision", "stem")
    assert "float16 in place of bfloat16" in result.summary


def test_a_lost_float32_reduction(prove):
    old = edited(FAIRSCALE, "compute_dtype=dtype", "compute_dtype=dtype, fp32_reduce_scatter=True")
    assert first_difference(prove(*both(IN_BFLOAT16, old), steps=1)) == (1, "precision", "the reduction of gradients")


def test_rank_0_saving_only_its_shard_after_the_loop(prove):
    result = prove(*both(SMALL, new=FSDP2, new_train=edited(SMALL, "full_state(model)", "model.state_dict()")))
    assert first_difference(result) == (3, "saved data", "final.pt['model']")
    assert "only this rank's shards" in result.summary


def test_a_mistake_on_one_rank_at_a_later_step(prove):
    train = edited(
        SINGLE,
        "BEFORE = None",
        "torch.distributed.init_process_group()",
        "    optimizer.step()",
        "    optimizer.step()\n    # HERE",
    )
    wrong = edited(train, "# HERE", "if step == 1 and os.environ['RANK'] == '1': model[0].bias.grad.mul_(3)")
    wrong = edited(wrong, "    optimizer.step()\n", "", "mul_(3)", "mul_(3)\n    optimizer.step()")
    result = prove(*both(train, OLD_CHECKPOINT, NEW_CHECKPOINT, wrong))
    assert first_difference(result) == (2, "gradient given to the optimizer", "0.bias")
    assert result.differences[0]["rank"] == 1


def test_saved_entries_that_are_stale_missing_or_changed(prove):
    old, new = single(after="torch.save(dict(model=model.state_dict(), epoch=1, note='x', best=0.5), 'a.pt')")
    new["train.py"] = edited(
        new["train.py"],
        "optimizer = ",
        "stale = {name: value.clone() for name, value in model.state_dict().items()}\noptimizer = ",
        "model=model.state_dict(), epoch=1, note='x', best=0.5",
        "model={**model.state_dict(), '0.bias': stale['0.bias']}, epoch=2, best=0.6",
    )
    names = [found["name"] for found in prove(old, new).differences]
    assert names == ["a.pt['model']['0.bias']", "a.pt['epoch']", "a.pt['note']", "a.pt['best']"]


def test_a_dropped_save(prove):
    (old, _), (_, new) = single(after="torch.save(model.state_dict(), 'a.pt')"), single()
    assert first_difference(prove(old, new)) == (3, "saved data", "a.pt")


def test_faults_of_fairscales_fsdp_are_named_too(prove):
    train = edited(
        TRAIN,
        "self.stem = nn.Linear(7, 12)",
        "self.stem = checkpoint(nn.Linear(7, 12))\n        self.twin = nn.Linear(12, 12)",
        "        self.head =",
        "        self.inner = nn.Linear(12, 12)\n        self.inner.weight = self.twin.weight\n"
        "        self.inner = shard(self.inner, None)\n        self.head =",
        "    loss.backward()",
        "    loss.backward()\n    sys.exit()",
    )
    result = prove(*both("import sys" + train))
    assert [fault.partition(": ")[2] for fault in result.fairscale_faults] == [
        "twin.weight is tied to a weight in another FSDP unit, and fairscale silently unties them.",
        "A checkpointed Linear is part of a flattened unit and its inputs need no gradient, "
        "so fairscale never trains it.",
    ]


WRAPPED = """
class Layer(nn.Linear):
    def forward(self, inputs):
        return {body}
layer = checkpoint(Layer(4, 4))
"""


@pytest.mark.parametrize(
    ("before", "loss", "cause"),
    [
        (
            WRAPPED.format(body="setattr(self, 'penalty', self.weight.square().sum()) or super().forward(inputs)"),
            "(model(layer(torch.randn(8, 4))).mean() + layer.penalty)",
            "A checkpointed Layer stores a tensor in .penalty",
        ),
        (
            WRAPPED.format(body="(inputs + self.bias, [super().forward(inputs)])"),
            "(lambda pair: model(pair[0] + pair[1][0]))(layer(torch.randn(8, 4))).mean()",
            "A checkpointed Layer returns tensors inside a container",
        ),
        (
            "import copy\nfirst = checkpoint(nn.Linear(4, 4))\nlayer = copy.deepcopy(first)",
            "model(layer(torch.randn(8, 4))).mean()",
            "A checkpointed Linear is copied",
        ),
    ],
    ids=["stored", "nested", "copied"],
)
def test_a_fault_of_fairscale_is_named_as_the_cause(prove, before, loss, cause):
    train = edited(
        SINGLE,
        "BEFORE = None",
        before,
        "model(torch.randn(8, 4)).square().mean()",
        loss,
        "model.parameters()",
        "[*model.parameters(), *layer.parameters()]",
    )
    result = prove(*both(train, OLD_CHECKPOINT, NEW_CHECKPOINT))
    assert result.verdict is Verdict.DIFFERENT
    assert [cause in fault and fault.startswith("train.py:") for fault in result.fairscale_faults] == [True]
