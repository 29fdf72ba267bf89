import torch

from tests.support.equality import assert_same
from tests.support.libraries import on_fairscale, on_fs_compat


def test_they_give_what_fairscale_gives():
    def job(lib):
        activations, containers = map(lib.module, ["nn.checkpoint.checkpoint_activations", "internal.containers"])
        state = activations.get_rng_state()
        first = torch.rand(2)
        activations.set_rng_state(state)
        with activations.autocast(False):
            again = torch.rand(2), activations.is_autocast_enabled()
        arrays = containers.to_np({"a": [first, 1]})
        handle = lib.module("internal.params").Workhandle(3)
        states = [(each.name, each.value) for each in lib.module("optim.grad_scaler").OptState]
        return state, first, again, type(arrays["a"][0]), containers.from_np(arrays), vars(handle), states

    assert_same(on_fs_compat(job, 1), on_fairscale(job, 1))
