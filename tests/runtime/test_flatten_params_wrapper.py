"""FlattenParamsWrapper on its own."""

import copy
import pickle

import fairscale.nn
import pytest
import torch
from torch import nn

from fs_compat.nn import FlattenParamsWrapper
from fs_compat.nn.misc.flatten_params_wrapper import FlatParameter
from tests.runtime.models import block, train, weights
from tests.runtime.suite import run
from tests.support.equality import assert_same


def tied_block():
    model = nn.Sequential(nn.Linear(6, 6), block(), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    return model


def use(lib):
    results = []
    for groups in (
        lambda m: {},
        lambda m: {"param_list": [[m[0].bias], list(m[1].parameters())], "flat_param_names": "ab"},
    ):
        module = tied_block()
        model = lib.FlattenParamsWrapper(module, **groups(module))
        results += [train(model), list(model.named_parameters()), model.metadata(0), model.num_params_managed]
        results += [[view.detach().clone() for view in model.get_param_views()], model[0].in_features]
        flat = copy.deepcopy(dict(model.flat_state_dict()))
        model.load_state_dict(tied_block().state_dict())
        with model.unflatten_params():
            results.append(([name for name, _ in model.named_parameters()], model.is_flattened, weights(model)))
        model.load_state_dict(flat)
        results += [flat, train(model.double(), dtype=torch.double)]
        results[-8] = [(name, p.detach().clone()) for name, p in results[-8]]
    return results


def test_same_as_fairscale():
    assert_same(run(use, "fsdp1", 1), run(use, "fairscale", 1))


def test_copies_have_their_own_weights():
    def job(lib):
        model = lib.FlattenParamsWrapper(tied_block())
        train(model)
        return [train(each) for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model)]

    first, second, original = run(job, "fsdp1", 1)[0]
    assert_same([first, second], [original] * 2)


def test_a_flat_parameter_that_fairscale_pickled():
    theirs = fairscale.nn.FlattenParamsWrapper(block().requires_grad_(False)).flat_param
    _, arguments, state = theirs.__reduce_ex__(2)
    ours = FlatParameter(*arguments)
    ours.__setstate__(state)
    assert ours.metadata() == theirs.metadata()
    assert_same(list(ours.get_param_views()), list(theirs.get_param_views()))


def test_bad_groups_leave_the_module_alone():
    module = block()
    module[0].bias.requires_grad_(False)
    with pytest.raises(ValueError, match="two groups"):
        FlattenParamsWrapper(module, [[module[0].weight], [module[0].weight]])
    with pytest.raises(ValueError, match="flat_param_names"):
        FlattenParamsWrapper(module, [module[0].weight], ["a", "b"])
    with pytest.raises(AssertionError, match="requires_grad"):
        FlattenParamsWrapper(module)
    assert len(list(module.parameters())) == 4
