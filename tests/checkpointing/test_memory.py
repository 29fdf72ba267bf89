"""A checkpoint keeps its inputs and nothing else, and offloading sends exactly those away."""

import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fs_compat.nn.checkpoint import _offload
from fs_compat.nn.checkpoint.checkpoint_activations import _KEEP_ONLY_THEIR_INPUT
from tests.checkpointing.modules import Custom, Record, batch, mlp
from tests.helpers.scenarios import Scenarios

scenario = Scenarios(lambda lib: gc.disable())  # Memory must come back at once, not at the next collection.
BATCH_BYTES = batch().nbytes


class Allocations(TorchDispatchMode):
    """Sees every tensor that an operation returns, and says how many bytes of them are still alive."""

    def __init__(self, module):
        super().__init__()
        self._weights = {StorageWeakRef(p.untyped_storage()) for p in module.parameters()}
        self._sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self._sizes[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
        return result

    def alive(self):
        return sum(size for ref, size in self._sizes.items() if not ref.expired() and ref not in self._weights)


def three_inputs():
    block = Custom(lambda self, x, *, gate, more, size: self.deep(x * gate * more.states[0]).sin().sum())
    block.deep = mlp(mlp(), mlp())
    return block


def bytes_kept(net):
    """After the forward and after the backward, with the inputs no longer held by the caller."""
    leaf = batch(0, True)
    with Allocations(net) as allocations:
        loss = net(leaf + 1, gate=leaf + 2, more=Record([leaf + 3]), size=4)
    after_forward = allocations.alive() - loss.nbytes
    loss.backward()
    return after_forward, allocations.alive() - loss.nbytes


@scenario
def kept(lib):
    forms = [lib.checkpoint_wrapper(three_inputs(), use_reentrant=form) for form in (None, False, True)]
    return bytes_kept(three_inputs()), [bytes_kept(net) for net in forms]


def test_only_the_inputs_are_kept_and_only_until_backward():
    [(unwrapped, forms)] = scenario.ours("kept")
    assert unwrapped[0] >= 8 * BATCH_BYTES
    assert forms == [(3 * BATCH_BYTES, 0)] * 3


@scenario
def offloaded(lib):
    packed = []

    results = []
    with pytest.MonkeyPatch.context() as patch:
        # On the CPU there is nowhere to send a tensor. These really let go of it.
        patch.setattr(_offload, "_send", lambda tensor: packed.append(tensor.nbytes) or tensor.tolist())
        patch.setattr(_offload, "_fetch", torch.tensor)
        for offload, form in [(False, False), (True, False), (True, True)]:
            packed.clear()
            after_forward, _ = bytes_kept(lib.checkpoint_wrapper(three_inputs(), offload, use_reentrant=form))
            results.append((after_forward, [size for size in packed if size]))
    return results


def test_offloading_takes_exactly_the_inputs_and_nothing_else_holds_them():
    assert scenario.ours("offloaded") == [[(3 * BATCH_BYTES, []), *[(0, [BATCH_BYTES] * 3)] * 2]]


@scenario
def activations_that_run_directly(lib):
    def saves_only_its_input(module):
        x, saved = batch(0, True) * 1, []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), torch.tensor):
            module(x)
        return set(filter(None, saved)) == {x.data_ptr()}

    kinds = [*_KEEP_ONLY_THEIR_INPUT, functools.partial(nn.GELU, "tanh"), nn.ReLU, nn.Softsign]
    return [saves_only_its_input(lib.checkpoint_wrapper(kind())) for kind in kinds], saves_only_its_input(nn.Softsign())


def test_activations_keep_only_their_input_whether_or_not_they_are_recomputed():
    [(wrapped, unwrapped_softsign)] = scenario.ours("activations_that_run_directly")
    assert all(wrapped) and not unwrapped_softsign


@scenario
def freed(lib):
    net = lib.checkpoint_wrapper(mlp(nn.BatchNorm1d(8)))
    net(batch()).sum().backward()
    net(batch())
    reference = weakref.ref(net)
    del net
    return reference() is None


def test_a_module_is_freed_with_its_last_reference():
    assert scenario.ours("freed") == [True]
