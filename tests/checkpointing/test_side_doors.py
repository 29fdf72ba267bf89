"""What leaves a forward other than as its result had other effects on fairscale, so that is announced."""

import gc
import types

import pytest
import torch
from torch import nn

from tests.checkpointing.modules import Bag, Custom, Record, batch, mlp
from tests.helpers.scenarios import Scenarios

IN_AN_ARGUMENT, CHANGED, ELSEWHERE = "one of the arguments", "changed a container", "with a hook or in a global"
GLOBAL = {}
scenario = Scenarios()
EXPECTED = {}


def door(name, extra, leave, *warnings):
    """A forward calls `leave(extra, hidden)`. That gives one warning for each fragment."""

    def body(self, x, extra):
        hidden = self.linear(x)
        leave(extra, hidden)
        return hidden.tanh()

    def job(lib):
        lib.checkpoint_wrapper(Custom(body))(batch(), extra)
        return gc.isenabled()

    scenario[name], EXPECTED[name] = job, warnings


class KeepsItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * 2


def leave_garbage(extra, hidden):
    cycle = [hidden.sum()]
    cycle.append(cycle)


def outlast_collections(extra, hidden):
    GLOBAL["loss"] = hidden.sum()
    return [[] for _ in range(50_000)]


door("appended", [], lambda extra, h: extra.append(h.sum()), IN_AN_ARGUMENT, CHANGED)
door("set on a namespace", types.SimpleNamespace(), lambda extra, h: setattr(extra, "loss", h.sum()), IN_AN_ARGUMENT)
door("appended without its graph", [], lambda extra, h: extra.append(h.detach()), CHANGED)
door("a counter in a dict", {"calls": 0}, lambda extra, h: extra.update(calls=1), CHANGED)
door("popped", [[torch.ones(2)]], lambda extra, h: extra[0].pop(), CHANGED)
door("replaced in a dataclass", Record([torch.ones(2)]), lambda extra, h: extra.states.__setitem__(0, h.data), CHANGED)
door("only read", [torch.ones(2), {}, (), "text", Record([torch.ones(1)])], lambda extra, h: None)
door("an object that is never copied", Bag(0), lambda extra, h: setattr(extra, "hidden", 1))
door("a global", None, lambda extra, h: GLOBAL.update(loss=h.sum()), ELSEWHERE)
door("a view in a global", None, lambda extra, h: GLOBAL.update(first=h[0]), ELSEWHERE)
door("a global in a long forward", None, outlast_collections, ELSEWHERE)
door("a global without its graph", None, lambda extra, h: GLOBAL.update(loss=h.detach().sum()))
door("garbage", None, leave_garbage)


@pytest.mark.parametrize("name", EXPECTED)
def test_each_door_has_its_warning(name):
    assert scenario.ours(name) == [True]
    warned = scenario.warned(name)
    assert len(warned) == len(EXPECTED[name]), warned
    assert all(fragment in warning for fragment, warning in zip(EXPECTED[name], warned, strict=True)), warned


@scenario
def kept_for_other_reasons(lib):
    wrap, outputs = lib.checkpoint_wrapper, []
    watched = mlp()
    watched[-1].register_forward_hook(lambda module, args, output: outputs.append(output))
    for module in [
        watched,  # On fairscale too, the tensor that a checkpoint returns has a gradient.
        Custom(lambda self, x: KeepsItsInput.apply(self.linear(x))),
        mlp(wrap(mlp(), offload_to_cpu=True)),
        mlp(lib.FSDP(mlp()), lib.FSDP(mlp(), flatten_parameters=False)),
        mlp(nn.utils.spectral_norm(nn.Linear(8, 8))),
        mlp(torch.compile(mlp(), backend="aot_eager")),
    ]:
        wrap(module)(batch())


def test_what_libraries_keep_is_not_taken_for_a_loss():
    assert scenario.warned("kept_for_other_reasons") == []
