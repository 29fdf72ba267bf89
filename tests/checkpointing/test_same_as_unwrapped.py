"""Checkpointing changes memory and nothing else. Where fairscale's changed more, there is one warning."""

import copy
import functools
import inspect
import io
import pickle
import types

import pytest
import torch
from torch import nn

from fs_compat._torch.recomputation import COMPILER_UPDATES_STATISTICS_ONCE
from tests.checkpointing.modules import Bag, Custom, Pair, Record, batch, gradients, mlp, train
from tests.helpers.scenarios import Scenarios
from tests.support.equality import assert_same

FORMS = {
    "default": {},
    "offloaded": {"offload_to_cpu": True},
    "reentrant": {"use_reentrant": True},
    "reentrant_offloaded": {"use_reentrant": True, "offload_to_cpu": True},
}
NON_REENTRANT = ["default", "offloaded"]
scenario = Scenarios()
WARNINGS = {}


def case(*warnings, forms=FORMS):
    """Run a function of `wrap` with each form of checkpointing and with none. It gives one warning per fragment."""

    def register(function):
        def compare(options, lib):
            results = []
            for wrap in (functools.partial(lib.checkpoint_wrapper, **options), lambda module: module):
                torch.manual_seed(0)
                results.append(function(wrap))
            return results

        for form in forms:
            scenario[f"{function.__name__}-{form}"] = functools.partial(compare, FORMS[form])
            WARNINGS[f"{function.__name__}-{form}"] = warnings

    return register


@case()
def same_object_type_names_and_signature(wrap):
    block = mlp()
    wrapped = wrap(block)
    return wrapped is block, type(block), repr(block), list(block.state_dict()), str(inspect.signature(block.forward))


@case()
def wrapped_twice_nested_and_called_directly(wrap):
    return train(wrap(wrap(mlp(wrap(mlp(nn.Dropout())), wrap(nn.GELU())))), lambda net, x: net.forward(x))


@case()
def relu_at_its_edges(wrap):
    x = torch.tensor([-torch.inf, -1, -0.0, 0, 1e-40, 1, torch.inf, torch.nan], requires_grad=True)
    output = wrap(nn.ReLU())(input=x)
    output.backward(torch.arange(8.0))
    return output.detach().nan_to_num(7), x.grad


@case("deep copy")
def deep_copies(wrap):
    stack = nn.TransformerEncoder(wrap(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), 2)
    return train(stack), train(copy.deepcopy(stack.layers[0])), train(stack)


@case()
def pickles(wrap):
    file = io.BytesIO()
    torch.save(mlp(wrap(mlp())), file)
    file.seek(0)
    return train(torch.load(file, weights_only=False)), train(pickle.loads(pickle.dumps(wrap(mlp()))))


@case()
def keywords_of_any_name(wrap):
    def body(self, /, x, *, debug, use_reentrant, function, preserve_rng_state, context_fn=None, **rest):
        return self.linear(x * debug).tanh() * use_reentrant + function * rest["module"]

    x, scale = batch(0, True), batch(1, True)
    net = wrap(Custom(body))
    net(x=x, debug=scale, use_reentrant=2, function=3, preserve_rng_state=None, module=4).sum().backward()
    return gradients(net, x, scale)


@case()
def dropout_leaves_the_generator_as_it_was(wrap):
    layer = wrap(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3))
    layer(src=batch(), src_mask=torch.zeros(6, 6)).pow(3).sum().backward()
    return gradients(layer), torch.rand(1)


@case()
def one_tensor_passed_twice_stays_one(wrap):
    net, x = wrap(Custom(lambda self, a, b: self.linear(a).tanh() if a is b else b.exp())), batch(0, True)
    net(x, b=x).sum().backward()
    return gradients(net, x)


@case(forms=NON_REENTRANT)
def results_changed_in_place(wrap):
    net = wrap(Custom(lambda self, x: (self.linear(x[None]), self.linear(x).sin())))
    first, second = net(batch())
    (first.relu_() * second.mul_(2)).sum().backward()
    return gradients(net)


@case()
def results_of_any_type(wrap):
    results = []
    for pack, unpack in [
        (lambda h: {"logits": h, "cache": None}, lambda out: out["logits"]),
        (lambda h: Record([h]), lambda out: out.states[0]),
        (lambda h: Pair(h, ("text", 3)), lambda out: out.hidden),
        (lambda h: [h, h.argmax(), None], lambda out: out[0]),
        (lambda h: types.SimpleNamespace(all=[h]), lambda out: out.all[0]),
        (lambda h: h.max(0), lambda out: out.values),
        (Bag, lambda out: out.hidden),
    ]:
        net = wrap(Custom(lambda self, x, pack=pack: pack(self.linear(x).tanh())))
        output = net(batch())
        unpack(output).sum().backward()
        results.append((type(output).__name__, gradients(net)))
    return results, wrap(Custom(lambda self, x: None))(batch())


@case("nested in a module's result")
def nested_results(wrap):
    net = wrap(Custom(lambda self, x: (x + 1, [{"loss": self.linear(x).pow(2).sum()}])))
    net(batch())[1][0]["loss"].backward()
    return gradients(net)


@case("nested in the arguments")
def nested_arguments(wrap):
    x, y, z = (batch(seed, True) for seed in range(3))
    net = wrap(Custom(lambda self, pair, more: pair.hidden.sin() * pair.extras["y"].cos() * more.states[0].tanh()))
    net.requires_grad_(False)(Pair(x, {"y": y}), more=Record([z])).sum().backward()
    return gradients(x, y, z)


@case("nested in a module's result")
def packed_sequences(wrap):
    net = wrap(nn.GRU(8, 4))
    output, _ = net(nn.utils.rnn.pack_sequence([batch(0), batch(1)[:3]]))
    nn.utils.rnn.pad_packed_sequence(output)[0].sum().backward()
    return gradients(net)


@case("changed a container")
def a_cache_passed_in_is_filled_once(wrap):
    def body(self, x, cache):
        cache["keys"] = torch.cat([cache["keys"], x]) if cache else x
        return self.linear(cache["keys"]).tanh()

    net, cache = wrap(Custom(body)), {}
    (net(batch(0), cache).sum() + net(batch(1), cache).sum()).backward()
    return gradients(net), cache


@case()
def arguments_that_cannot_be_copied_or_that_contain_themselves(wrap):
    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError

    loop, bag = [batch(1)], Bag(torch.zeros(1))
    loop.append(loop)
    net = wrap(Custom(lambda self, frozen, loop, given: self.linear(frozen["x"] * loop[1][0]).sin() * (given is bag)))
    loss = net(Frozen(x=batch()), loop, bag).sum()
    bag.hidden += 1
    loss.backward()
    return gradients(net)


@case()
def frozen_modules_and_integer_inputs(wrap):
    frozen, table = wrap(mlp()).requires_grad_(False), wrap(nn.Sequential(nn.Embedding(4, 8), nn.Tanh()))
    frozen(table(torch.arange(4))).sum().backward()
    with torch.inference_mode():
        inferred = table(torch.arange(4)).clone()
    return frozen(batch()).requires_grad, gradients(table), inferred.tolist()


@case("autocast dtype")
def bfloat16_autocast(wrap):
    net = wrap(mlp())
    with torch.autocast("cpu", torch.bfloat16):
        loss = net(batch()).float().pow(2).sum()
    loss.backward()
    return gradients(net)


@case()
def batchnorm_updates_once(wrap):
    inner = wrap(mlp(nn.BatchNorm1d(8, momentum=None), nn.BatchNorm1d(8, track_running_stats=False)))
    net = wrap(mlp(nn.BatchNorm1d(8), inner))
    results = train(net)
    with torch.no_grad():
        return results, net.eval()(batch())


@case("BatchNorm in training mode")
def batchnorm_under_no_grad(wrap):
    net = wrap(mlp(nn.BatchNorm1d(8)))
    with torch.no_grad():
        net(batch())
    return dict(net.state_dict())


@case("BatchNorm in training mode")
def batchnorm_used_twice(wrap):
    block = wrap(mlp(nn.BatchNorm1d(8)))
    return train(nn.Sequential(block, block))


@case("InstanceNorm")
def instancenorm_updates_once(wrap):
    return train(wrap(mlp(nn.InstanceNorm1d(6, track_running_stats=True))))


@case()
def derived_weights_are_not_taken_for_stored_losses(wrap):
    with pytest.warns(FutureWarning):
        return train(wrap(mlp(nn.utils.weight_norm(nn.Linear(8, 8)))))


@case("was assigned")
def a_forward_assigned_to_the_instance(wrap):
    net = mlp()
    net.forward = types.MethodType(lambda self, x: self[0](x).sin() + self[2](x), net)
    return train(wrap(net))


@case()
def backward_twice(wrap):
    net = wrap(mlp(nn.Dropout()))
    loss = net(batch()).pow(2).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return gradients(net)


@case("Custom.balance is stored", forms=NON_REENTRANT)
def a_loss_stored_on_the_module(wrap):
    def body(self, x):
        self.balance = self.linear(x).pow(2).mean()
        return x.tanh()

    block = Custom(body)
    return train(wrap(mlp(block)), lambda net, x: net(x) + block.balance)


@case("Custom.losses is stored", forms=NON_REENTRANT)
def a_loss_appended_to_a_list(wrap):
    net = wrap(Custom(lambda self, x: self.losses.append(self.linear(x).sin().sum()) or x.tanh(), losses=[]))
    return train(net, lambda net, x: net(x) + net.losses[-1])


@case("with a hook or in a global", forms=NON_REENTRANT)
def a_loss_that_a_hook_keeps(wrap):
    net, losses = wrap(mlp()), []
    train(net)  # The hook comes later, as after a warm-up.
    net[0].register_forward_hook(lambda module, args, output: losses.append(output.pow(2).mean()))

    def call(net, x):
        losses.clear()
        return net(x) + losses[0]

    return train(net, call)


@case(forms=NON_REENTRANT)
def autograd_grad_and_a_gradient_penalty(wrap):
    net, x = wrap(mlp()), batch(0, True)
    [slope] = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.pow(2).sum(), net[0].weight)


@case(forms=NON_REENTRANT)
def a_block_used_twice_under_ddp(wrap):
    block = wrap(mlp())
    return train(nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), block, block)))


def compiled(net, **options):
    torch.compiler.reset()
    torch.compile(net, backend="aot_eager", **options)(batch()).sum().backward()
    return gradients(net), dict(net.state_dict())


@case(forms=["default"])
def compiles_as_one_graph(wrap):
    return compiled(mlp(wrap(mlp(wrap(nn.Tanh()), wrap(nn.ReLU()))), wrap(nn.GELU())), fullgraph=True)


@case(forms=["default"])
def compiles_with_batchnorm(wrap):
    return compiled(mlp(wrap(mlp(nn.BatchNorm1d(8)))), fullgraph=COMPILER_UPDATES_STATISTICS_ONCE)


@case(forms=["default", "reentrant_offloaded"])
def compiles_around_a_graph_break(wrap):
    return compiled(mlp(wrap(mlp(nn.BatchNorm1d(8), Custom(torch.compiler.disable(lambda self, x: self.linear(x)))))))


@pytest.mark.parametrize("name", WARNINGS)
def test_same_as_unwrapped(name):
    [(checkpointed, unwrapped)] = scenario.ours(name)
    assert_same(checkpointed, unwrapped)
    warned = scenario.warned(name)
    assert len(warned) == len(WARNINGS[name]), warned
    assert all(fragment in warning for fragment, warning in zip(WARNINGS[name], warned, strict=True)), warned
