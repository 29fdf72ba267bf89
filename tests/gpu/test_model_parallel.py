"""The model-parallel layers, their loss and their random streams give on GPUs what fairscale's give."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.gpu.harness import Cases, assert_like_fairscale

cases = Cases()


def model_parallel(lib):
    package = lib.module("nn.model_parallel")
    if not lib.module("nn.model_parallel.initialize").model_parallel_is_initialized():
        package.initialize_model_parallel(dist.get_world_size())
    return package


def trained(lib, model, autocast=False):
    loss_of = lib.module("nn.model_parallel.cross_entropy").vocab_parallel_cross_entropy
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    tokens = torch.arange(32).view(4, 8).cuda()
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=autocast):
            logits = model(tokens)
        losses.append(loss_of(logits.float(), tokens.flip(0)).mean())
        losses[-1].backward()
        optimizer.step()
    return losses, logits.dtype, model.state_dict()


def language_model(lib, embedding="VocabParallelEmbedding"):
    model_parallel(lib)
    layers = lib.module("nn.model_parallel.layers")
    return nn.Sequential(
        getattr(layers, embedding)(32, 16),
        layers.ColumnParallelLinear(16, 64, gather_output=False),
        nn.Tanh(),
        layers.RowParallelLinear(64, 16, input_is_parallel=True),
        layers.ColumnParallelLinear(16, 16, stride=2),
        layers.RowParallelLinear(16, 16),
        layers.ColumnParallelLinear(16, 32, gather_output=False),
    )


@cases
def moved_to_the_gpu(lib):
    model = language_model(lib).cuda()
    return trained(lib, model), model[1].get_master_weight(), model[3].get_master_weight()


@cases
def under_autocast(lib):
    return trained(lib, language_model(lib, "ParallelEmbedding").cuda(), autocast=True)


@cases
def random_streams_and_their_checkpoint(lib):
    model_parallel(lib)
    random = lib.module("nn.model_parallel.random")
    random.model_parallel_cuda_manual_seed(5)

    def noisy(x):
        with random.get_cuda_rng_tracker().fork():
            x = x * torch.rand(4, device="cuda")
        return x * torch.rand(4, device="cuda")

    x = torch.ones(4, device="cuda", requires_grad=True)
    output = random.checkpoint(noisy, random.checkpoint(noisy, x))
    output.sum().backward()
    return output, x.grad, noisy(x)


@pytest.mark.parametrize("name", cases.jobs)
@pytest.mark.parametrize("world_size", [1, 2])
def test_same_as_fairscale(name, world_size):
    ours, theirs = (cases.outcomes(name, library, world_size) for library in ["fsdp1", "fairscale"])
    assert_like_fairscale(ours, theirs)
    assert max(outcome.peak for outcome in ours) <= max(outcome.peak for outcome in theirs)
