"""The model-parallel layers, groups and mappings give what fairscale's give."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.helpers.scenarios import Scenarios, error_of
from tests.support.equality import TOLERANCE, assert_same
from tests.support.libraries import on_fairscale, on_fs_compat


def part(lib, name):
    return lib.module(f"nn.model_parallel.{name}")


def initialize(lib):
    part(lib, "initialize").initialize_model_parallel(dist.get_world_size())


scenario = Scenarios(initialize)


def forward_and_backward(function, *inputs):
    output = function(*inputs)
    (output.float() * torch.arange(output.numel()).view(output.shape).sin()).sum().backward()
    weights = list(function.parameters()) if isinstance(function, nn.Module) else []
    gradients = [None if tensor.grad is None else tensor.grad.to_dense() for tensor in [*inputs, *weights]]
    return output.detach(), gradients, [weight.detach() for weight in weights]


def facts(layer):
    return dict(sorted((name, value) for name, value in vars(layer).items() if not name.startswith("_")))


@scenario
def linear_layers(lib):
    torch.manual_seed(0)
    layers, results = part(lib, "layers"), []
    for kind, width, options in [
        (layers.ColumnParallelLinear, 12, {}),
        (layers.ColumnParallelLinear, 12, {"bias": False, "gather_output": False, "stride": 3}),
        (layers.ColumnParallelLinear, 12, {"init_method": nn.init.uniform_, "keep_master_weight_for_test": True}),
        (layers.RowParallelLinear, 12, {"stride": 2, "keep_master_weight_for_test": True}),
        (layers.RowParallelLinear, 12 // dist.get_world_size(), {"bias": False, "input_is_parallel": True}),
    ]:
        layer = kind(12, 18, **options)
        results.append(forward_and_backward(layer, torch.randn(2, 5, width, requires_grad=True)))
        results.append([facts(layer), list(layer.state_dict()), layer.get_master_weight()])
    return results


@scenario
def embeddings(lib):
    torch.manual_seed(0)
    layers, results = part(lib, "layers"), []
    for kind in (layers.VocabParallelEmbedding, layers.ParallelEmbedding):
        for options in [{}, {"padding_idx": 1}, {"scale_grad_by_freq": True}, {"sparse": True}]:
            layer = kind(18, 6, **options)
            results.append(forward_and_backward(layer, torch.randint(18, (4, 9))))
            results.append({name: value for name, value in facts(layer).items() if name != "norm_type"})
    return results


@scenario
def mappings(lib):
    torch.manual_seed(dist.get_rank())
    results = []
    for name in ["copy_to", "reduce_from", "scatter_to", "gather_from"]:
        mapping = getattr(part(lib, "mappings"), f"{name}_model_parallel_region")
        results.append(forward_and_backward(lambda x, f=mapping: f(x * 2), torch.randn(2, 6, requires_grad=True)))
    summed = torch.ones(3)
    part(lib, "mappings").reduce_from_model_parallel_region(summed)
    return results, summed


@scenario
def cross_entropy(lib):
    results = []
    for shape, dtype in [((7,), torch.float32), ((3, 4), torch.float32), ((3, 4), torch.bfloat16)]:
        torch.manual_seed(0)
        target = torch.randint(5 * dist.get_world_size(), shape)
        target.view(-1)[0] = -100
        torch.manual_seed(dist.get_rank())
        leaf = (30 * torch.randn(*shape, 5)).to(dtype).requires_grad_()
        logits = leaf * 1
        loss = part(lib, "cross_entropy").vocab_parallel_cross_entropy(logits, target)
        loss[0] *= 0.5
        loss.sum().backward()
        results.append((loss.detach(), leaf.grad, logits.detach()))
    return results


@scenario
def utilities(lib):
    utils = part(lib, "utils")
    parts = [utils.split_tensor_along_last_dim(torch.arange(12).view(2, 6), 3, flag) for flag in (False, True)]
    return (
        parts,
        [[piece.is_contiguous() for piece in pieces] for pieces in parts],
        utils.VocabUtility.vocab_range_from_global_vocab_size(12, 2, 3),
        error_of(utils.divide_and_check_no_remainder, 7, 2)[0],
    )


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("name", scenario.with_oracle())
def test_matches_fairscale(name, world_size):
    assert_same(scenario.ours(name, world_size), scenario.theirs(name, world_size))


def test_a_padding_index_on_several_ranks_gets_a_warning():
    assert scenario.warned("embeddings", 1) == []
    [warning] = scenario.warned("embeddings", 2)
    assert "padding_idx" in warning


@scenario.without_oracle
def sizes_that_do_not_divide(lib):
    layers = part(lib, "layers")
    return [
        error_of(layers.ColumnParallelLinear, 6, 7),
        error_of(layers.RowParallelLinear, 7, 6),
        error_of(layers.VocabParallelEmbedding, 7, 6),
        error_of(layers.ParallelEmbedding, 6, 7),
        error_of(part(lib, "mappings").scatter_to_model_parallel_region, torch.ones(7)),
    ]


def test_a_size_that_does_not_divide_names_both_numbers():
    for rank in scenario.ours("sizes_that_do_not_divide", 3):
        assert [(kind, "7 is not divisible by 3" in text) for kind, text in rank] == [("AssertionError", True)] * 5


@scenario.without_oracle
def where_fairscale_is_wrong(lib):
    copied, other = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    (other * 1 + part(lib, "mappings").copy_to_model_parallel_region(copied)).sum().backward()
    layer = part(lib, "layers").ParallelEmbedding(4, 6, max_norm=0.1)
    layer(torch.arange(4))
    return copied.grad, other.grad, layer.weight.detach().norm(dim=1)


def test_a_shared_gradient_is_not_overwritten_and_max_norm_uses_its_norm():
    expected = torch.full((3,), 2.0), torch.ones(3), torch.full((4,), 0.1)
    assert_same(scenario.ours("where_fairscale_is_wrong", 2), [expected] * 2, TOLERANCE[torch.float32])
    shared, norm = scenario.warned("where_fairscale_is_wrong", 2)
    assert "copy_to_model_parallel_region" in shared and "max_norm" in norm


def test_the_grid_of_ranks_matches_fairscales():
    def job(lib):
        grid, results = part(lib, "initialize"), []
        for sizes in [(1,), (2,), (2, 2), (1, 2), (8,)]:
            grid.initialize_model_parallel(*sizes, ddp_backend="gloo")
            groups = grid.get_model_parallel_group(), grid.get_data_parallel_group(), grid.get_pipeline_parallel_group()
            results.append([dist.get_process_group_ranks(group) for group in groups])
            results.append(
                [getattr(grid, name)() for name in sorted(dir(grid)) if name.endswith(("rank", "ranks", "size"))]
            )
            results.append([grid.model_parallel_is_initialized(), error_of(grid.initialize_model_parallel, 1)[0]])
            grid.destroy_model_parallel()
        kind, text = error_of(grid.initialize_model_parallel, 3)
        results.append([kind, "4 is not divisible by 3" in text, error_of(grid.get_model_parallel_rank)[0]])
        grid._MODEL_PARALLEL_GROUP = dist.new_subgroups(2)[0]
        return results, grid.model_parallel_is_initialized(), part(lib, "layers").RowParallelLinear(6, 4).weight.shape

    assert_same(on_fs_compat(job, 4), on_fairscale(job, 4))


def test_a_timeout_reaches_every_group():
    def job(lib):
        grid = part(lib, "initialize")
        grid.initialize_model_parallel(2, timeout=timedelta(seconds=77))
        groups = grid.get_model_parallel_group(), grid.get_data_parallel_group(), grid.get_pipeline_parallel_group()
        return [group._get_backend(torch.device("cpu")).options._timeout.seconds for group in groups]

    assert on_fs_compat(job, 2) == [[77, 77, 77]] * 2


@pytest.mark.parametrize("saves, resumes", [(on_fairscale, on_fs_compat), (on_fs_compat, on_fairscale)])
def test_per_rank_files_resume_in_the_other_library(saves, resumes, tmp_path):
    def run(lib, resume):
        initialize(lib)
        layers, file = part(lib, "layers"), tmp_path / f"{dist.get_rank()}.pt"
        torch.manual_seed(resume)
        net = nn.Sequential(
            layers.VocabParallelEmbedding(8, 4),
            layers.RowParallelLinear(4, 4),
            layers.ColumnParallelLinear(4, 8, gather_output=False),
        )
        optimizer, tokens = torch.optim.Adam(net.parameters(), lr=0.1), torch.arange(8)

        def train():
            for _ in range(2):
                optimizer.zero_grad()
                part(lib, "cross_entropy").vocab_parallel_cross_entropy(net(tokens), tokens).mean().backward()
                optimizer.step()

        if resume:
            for owner, state in zip((net, optimizer), torch.load(file), strict=True):
                owner.load_state_dict(state)
        else:
            train()
            torch.save([net.state_dict(), optimizer.state_dict()], file)
        train()
        return copy.deepcopy(net.state_dict())

    uninterrupted = saves(lambda lib: run(lib, False), 2)
    assert_same(resumes(lambda lib: run(lib, True), 2), uninterrupted)
