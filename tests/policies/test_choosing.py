import pickle
import re

import pytest
from torch import nn

from fs_compat.policies import PolicyError, any_of, apply_policy, by_class, by_name, by_size, default_policy
from tests.policies.models import AttentionBlock, ConvBlock, Hybrid, Language

BLOCKS, CONVOLUTIONS = ["blocks.0", "blocks.1"], ["convolutions.0", "convolutions.1"]


@pytest.mark.parametrize(
    ("policy", "units"),
    [
        (by_class({"Stem", ConvBlock}, "Head"), ["stem", *CONVOLUTIONS, "head"]),
        (by_class("tests.policies.models.AttentionBlock"), BLOCKS),
        (by_class(nn.Linear), ["blocks.0.mlp", "blocks.1.mlp", "head"]),  # and not attention's out_proj
        (by_class("Hybrid"), []),
        (by_name(r"blocks\.\d+", re.compile("HEAD", re.I)), [*BLOCKS, "head"]),
        (by_name(r"blocks\.0(\.mlp)?"), ["blocks.0.mlp", "blocks.0"]),
        (by_name(r"convolutions(\.\d)?"), CONVOLUTIONS),  # Their parent is left with nothing.
        (by_size(200), ["convolutions", *BLOCKS]),
        (by_size(165), ["stem", *CONVOLUTIONS, "blocks.0.attention", "blocks.1.attention"]),
        (by_size(10**6), []),
        (any_of(by_size(200), by_name(r"convolutions\.0")), ["convolutions.0", *BLOCKS]),
        (default_policy(165), ["stem", *CONVOLUTIONS, *BLOCKS]),
    ],
    ids=repr,
)
def test_the_units_children_first(policy, units):
    assert policy.units(Hybrid()) == units
    assert pickle.loads(pickle.dumps(policy)).units(Hybrid()) == units


def test_the_default_reads_nested_models_and_falls_back_to_size_in_each():
    class Tower(nn.Sequential):
        _no_split_modules = None

    class Vision(nn.Sequential):
        _no_split_modules = frozenset({"ConvBlock", "Conv2d"})

    model = nn.ModuleDict(
        {
            "text": Language(),
            "vision": Vision(ConvBlock(), AttentionBlock()),  # Language's list does not reach here.
            "audio": Tower(nn.Linear(20, 20), nn.Conv1d(2, 2, 1)),
            "projection": nn.Linear(20, 20),
        }
    )
    assert default_policy(400).units(model) == ["text.layers.0", "text.layers.1", "vision.0", "audio.0"]


def test_the_fallback_splits_stages_but_not_blocks_or_their_experts():
    def block():
        experts = nn.ModuleList(nn.Sequential(nn.Linear(9, 9)) for _ in range(2))
        layer = AttentionBlock()
        layer.experts = experts
        return layer

    model = nn.Sequential(*(nn.Sequential(block(), block()) for _ in range(2)))
    assert default_policy(50).units(model) == ["0.0", "0.1", "1.0", "1.1"]


def test_tied_weights_stay_in_one_unit():
    model = nn.Sequential(Language(layers=1), nn.Linear(31, 2))
    assert by_class(nn.Embedding, "Head", "Language").units(model) == ["0"]
    assert by_size(100).units(model) == ["0.layers.0.attention", "0"]
    shared = nn.Linear(2, 2)
    assert by_class(nn.Linear).units(nn.Sequential(shared, nn.Linear(2, 2), shared)) == ["1"]
    with pytest.warns(UserWarning, match="'0.head.weight' is tied to '0.embed.weight'"):
        apply_policy(model, by_class("Head"), shard=lambda module: None)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (by_class("Stem", "attentionblok"), "no module of class attentionblok. Nearest: AttentionBlock"),
        (by_class(nn.Conv1d), "Nearest: Conv2d"),
        (by_name(r"block\.\d+"), "Nearest: blocks.0"),
        (by_name("mlp"), "whole name. Nearest: blocks.1.mlp, blocks.0.mlp"),
        (any_of(by_size(5), by_name("blocks")), "ModuleList, which has no forward"),
        (by_name(".*out_proj"), "without calling it"),
    ],
    ids=repr,
)
def test_what_matches_nothing_is_an_error_and_changes_nothing(policy, message):
    made = []
    with pytest.raises(PolicyError, match=re.escape(message)):
        apply_policy(Hybrid(), policy, shard=made.append)
    assert made == []


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: by_class(), PolicyError),
        (lambda: by_class(nn.Sequential()), TypeError),
        (lambda: by_name("("), PolicyError),
        (lambda: by_size(0), PolicyError),
        (lambda: by_size("1M"), TypeError),
        (lambda: any_of(print), TypeError),
        (lambda: apply_policy(Hybrid(), {ConvBlock}), TypeError),
        (lambda: apply_policy(Hybrid(), shard=False), TypeError),
        (lambda: apply_policy(Hybrid(), shard=False, checkpoint=True), PolicyError),
    ],
)
def test_wrong_arguments(call, error):
    with pytest.raises(error):
        call()
