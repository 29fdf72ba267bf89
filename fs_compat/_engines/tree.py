"""Order the backward of the units under one root.

[Note: when a call's backward is over]
A call's backward begins when the gradient of one of its outputs is ready. It is over when all its parameters have
their gradients. Frozen, unused and reentrantly checkpointed parameters give no such sign; but autograd works from the
newest node to the oldest, so it is also over when the backward of a call that had ended before it begins.
That order holds only among the nodes of one device, since each device has a thread of its own.
"""

import functools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import unserializable_hook

from fs_compat._engines.protocol import Engine, Root, Settings
from fs_compat._engines.runner import Call, Runner
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.autograd import NO_PASS, after_this_pass, current_node, current_pass, devices_of


class Tree:
    """The runners under one root. The first is the root's."""

    def __init__(self, units: Sequence[tuple[Sequence[Bundle], Settings]]) -> None:
        self.runners = [Runner(bundles, settings, self._end_backward) for bundles, settings in units]
        self.stopped = False
        self._roots = _roots_for(self.runners)
        self._forward_depth = 0
        self._awaited_calls: weakref.WeakSet[Call] = weakref.WeakSet()  # Their backward may yet come.
        # The outermost backward pass, then those that reentrant checkpoints have started inside it.
        self._passes: list[int] = []
        self._runners_in_pass: dict[Runner, None] = {}  # An ordered set, so that all ranks reduce in one order.
        self._open_calls: dict[Call, list[Node]] = {}  # Their backward is under way, and began at these nodes.

    @property
    def is_running(self) -> bool:
        if self._forward_depth > 0:
            return True
        return bool(self._passes) and current_pass() != NO_PASS

    @property
    def was_interrupted(self) -> bool:
        """Whether an error ended a backward pass."""
        return bool(self._passes) and not self.is_running

    @property
    def awaits_backward(self) -> bool:
        return bool(self._awaited_calls)

    def forward(self, runner: Runner, function: Callable[[], object]) -> object:
        """Call `function` while the runner's unit is unsharded."""
        if torch.is_inference_mode_enabled():  # The engine's buffers must be fit for training afterwards.
            with torch.inference_mode(False), torch.no_grad():
                return self.forward(runner, torch.inference_mode()(function))
        call = Call(runner)
        roots = [] if self.is_running else self._roots  # See [Note: torch's root].
        self._forward_depth += 1
        try:
            runner.forward(roots, functools.partial(self._run_and_hook, call, function))
        finally:
            self._forward_depth -= 1
        return call.take_result()

    def _run_and_hook(self, call: Call, function: Callable[[], object]) -> tuple[torch.Tensor, ...]:
        """Hooks run in the order of their registration, so these come before those that the engine adds."""
        starts = call.run(function)
        if starts:
            self._awaited_calls.add(call)
            # The mark keeps torch.save from warning about a hook on an output.
            hook = unserializable_hook(functools.partial(self._begin_backward, call))
            for tensor in starts:
                tensor.register_hook(hook)
        return starts

    def _begin_backward(self, call: Call, gradient: torch.Tensor) -> None:
        if self.stopped:
            raise RuntimeError(
                "This backward belongs to a forward from before the FSDP model was moved, cast or reconfigured. "
                "Run the forward again."
            )
        call.backward_pass = current_pass()
        if call.backward_pass not in self._passes:
            self._begin_pass(call.backward_pass)

        # See [Note: when a call's backward is over].
        node = current_node()
        for other in list(self._open_calls):
            is_later = other.start > call.end
            if is_later and other.backward_pass == call.backward_pass and self._is_on_one_device(other, node):
                self._end_backward(other)

        self._open_calls.setdefault(call, []).append(node)
        self._awaited_calls.discard(call)
        self._runners_in_pass[call.runner] = None
        call.runner.begin_backward(call)

    def _is_on_one_device(self, call: Call, node: Node) -> bool:
        """Whether one thread of autograd runs both `node` and the whole backward of the call."""
        if call.runner.settings.device.type == "cpu":
            return True
        first_nodes = self._open_calls[call]
        if not first_nodes:
            return False
        if len(devices_of([node, *first_nodes], call.node_numbers)) == 1:
            return True
        first_nodes.clear()  # Spares the next walk over the call's graph.
        return False

    def _end_backward(self, call: Call) -> None:
        del self._open_calls[call]
        call.runner.end_backward()

    def _begin_pass(self, backward_pass: int) -> None:
        self._passes.append(backward_pass)
        callback = functools.partial(self._end_pass, backward_pass)
        after_this_pass(callback)
        # autograd drops the callbacks of a pass that raises, and gives no other sign.
        weakref.finalize(callback, self._stop_if_unfinished, backward_pass)

    def _end_pass(self, backward_pass: int) -> None:
        newest_first = sorted(self._open_calls, key=lambda call: call.start, reverse=True)
        for call in newest_first:
            if call.backward_pass == backward_pass:
                self._end_backward(call)
        if backward_pass != self._passes[0]:
            return
        for runner in self.runners:
            if runner.must_join_pass():
                self._runners_in_pass[runner] = None
                runner.join_pass()
        # A gradient may have arrived after its call was ended.
        for runner in self._runners_in_pass:
            runner.engine.end_backward()
        after_this_pass(self._finish_pass)  # Queued now, it comes after torch's own last step.

    def _finish_pass(self) -> None:
        for runner in self._runners_in_pass:
            runner.finish_pass()
        for runner in self.runners:
            if runner.syncs:
                runner.reshard()  # The optimizer is about to change the shards.
        self._runners_in_pass.clear()
        self._passes.clear()

    def _stop_if_unfinished(self, backward_pass: int) -> None:
        """The next forward then starts afresh."""
        if self._passes and self._passes[0] == backward_pass:
            self.stop()

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped = True
        self._open_calls.clear()  # Its nodes hold the calls, in a cycle that the collector cannot see.
        for runner in self.runners:
            runner.stop()


def _roots_for(runners: Sequence[Runner]) -> list[Root]:
    """One for each kind of engine on each device."""
    alike: dict[tuple[type[Engine], torch.device], list[Engine]] = {}
    for runner in runners:
        alike.setdefault((type(runner.engine), runner.settings.device), []).append(runner.engine)
    return [kind.root_of(engines) for (kind, _), engines in alike.items()]
