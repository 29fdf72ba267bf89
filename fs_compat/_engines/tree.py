"""Order the backward of the units under one root.

[Note: when a call's backward is over]
A call's backward begins when the gradient of one of its outputs is ready. It is over when all its parameters have
their gradients. Frozen, unused and reentrantly checkpointed parameters give no such sign; but autograd works from the
newest node to the oldest, so it is also over when the backward of a call that had ended before it begins.
That order holds only among the nodes of one device, since each device has a thread of its own.
"""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch.autograd.graph import Node

from fs_compat._engines import differences
from fs_compat._engines.protocol import Body, Engine, Root, Settings
from fs_compat._engines.runner import Call, Runner
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.autograd import NO_PASS, after_this_pass, current_node, current_pass, devices_of


def _forward_under(roots: Sequence[Root], engine: Engine, body: Body) -> tuple[torch.Tensor, ...]:
    """See [Note: torch's root]. The roots have no backward, so they are shown no outputs."""
    if roots:
        roots[0](functools.partial(_forward_under, roots[1:], engine, body))
    else:
        engine.forward(body)
    return ()


class Tree:
    """The runners under one root. The first is the root's."""

    def __init__(self, units: Sequence[tuple[Sequence[Bundle], Settings]]) -> None:
        self.runners = [Runner(self, *unit) for unit in units]
        self._depth = 0  # of forward calls
        self.stopped = False
        self.pending: weakref.WeakSet[Call] = weakref.WeakSet()  # Calls whose backward may yet come.
        self.touched: dict[Runner, None] = {}  # by the present backward pass
        self._passes: list[int] = []
        self._open: dict[Call, list[Node]] = {}  # Calls whose backward is under way, and the nodes where it began.
        alike: dict[tuple[type[Engine], torch.device], list[Engine]] = {}
        for runner in self.runners:
            alike.setdefault((type(runner.engine), runner.settings.device), []).append(runner.engine)
        self._roots = [kind.root_of(engines) for (kind, _), engines in alike.items()]

    @property
    def is_running(self) -> bool:
        return self._depth > 0 or (bool(self._passes) and current_pass() != NO_PASS)

    @property
    def was_interrupted(self) -> bool:
        """Whether an error ended a backward pass."""
        return bool(self._passes) and not self.is_running

    def forward(self, engine: Engine, body: Body) -> None:
        roots = [] if self.is_running else self._roots
        self._depth += 1
        try:
            _forward_under(roots, engine, body)
        finally:
            self._depth -= 1

    def begin_backward(self, call: Call) -> None:
        if self.stopped:
            raise RuntimeError(
                "This backward belongs to a forward from before the FSDP model was moved, cast or reconfigured. "
                "Run the forward again."
            )
        backward_pass = call.backward_pass = current_pass()
        if backward_pass not in self._passes:
            self._passes.append(backward_pass)
            callback = functools.partial(self._end_pass, backward_pass)
            after_this_pass(callback)
            weakref.finalize(callback, self._stop_if_unfinished, backward_pass)
        node = current_node()
        for other in list(self._open):
            if other.start > call.end and other.backward_pass == backward_pass and self._ran_before(other, node):
                self.end_backward(other)
        self._open.setdefault(call, []).append(node)
        self.pending.discard(call)
        if call.runner not in self.touched:
            differences.check_before_backward(call.runner.shards, call.runner.settings)
            self._touch(call.runner)
        call.runner.begin_backward(call)

    def _ran_before(self, later: Call, node: Node) -> bool:
        """Whether autograd has finished a later call, now that it is at `node`.

        See [Note: when a call's backward is over].
        """
        if later.runner.settings.device.type == "cpu":
            return True
        if not self._open[later]:  # Already seen to use several devices.
            return False
        on_one_device = len(devices_of([node, *self._open[later]], later.node_numbers)) == 1
        if not on_one_device:
            self._open[later].clear()
        return on_one_device

    def _touch(self, runner: Runner) -> None:
        self.touched[runner] = None
        runner.begin_pass()

    def end_backward(self, call: Call) -> None:
        del self._open[call]
        call.runner.end_backward()

    def _end_pass(self, backward_pass: int) -> None:
        for call in sorted((c for c in self._open if c.backward_pass == backward_pass), key=lambda c: -c.start):
            self.end_backward(call)
        if backward_pass != self._passes[0]:
            return
        for runner in self.runners:
            # A unit that this pass skipped may hold a gradient from no_sync(), or be handed a stale offloaded one.
            needs_a_turn = runner.settings.world_size > 1 and (runner.holds_unreduced or runner.settings.offload)
            if needs_a_turn and runner.sync and runner not in self.touched:
                self._touch(runner)
                runner.engine.begin_backward()
        for runner in self.touched:
            runner.engine.end_backward()
        after_this_pass(self._finish)  # Queued now, it comes after torch's own last step.

    def _finish(self) -> None:
        for runner in self.touched:
            runner.finish_pass()
        for runner in self.runners:
            if runner.sync:
                runner.free()  # The optimizer is about to change the shards.
        self.touched.clear()
        self._passes.clear()

    def _stop_if_unfinished(self, backward_pass: int) -> None:
        """autograd drops the callbacks of a pass that raises. The next forward then starts afresh."""
        if self._passes[:1] == [backward_pass]:
            self.stop()

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self._open.clear()  # Its nodes hold the calls, in a cycle that the collector cannot see.
            for runner in self.runners:
                runner.stop()
