"""Order the backward of the units under one root.

[Note: when a call's backward is over]
A call's backward begins when the gradient of one of its outputs is ready. It is over when all its parameters have
their gradients. Frozen, unused and reentrantly checkpointed parameters give no such sign; but autograd works from the
newest node to the oldest, so it is also over when the backward of a call that had ended before it begins.
"""

import functools
import weakref
from collections.abc import Sequence

from fs_compat._engines import differences
from fs_compat._engines.protocol import Settings
from fs_compat._engines.runner import Call, Runner, TrainingState
from fs_compat._shards.bundle import Bundle
from fs_compat._torch.autograd import NO_PASS, after_this_pass, current_pass


class Tree:
    """The runners under one root. The first is the root's."""

    def __init__(self, units: Sequence[tuple[Sequence[Bundle], Settings]]) -> None:
        self.runners = [Runner(self, *unit, is_root=index == 0) for index, unit in enumerate(units)]
        self.depth = 0  # of forward calls
        self.stopped = False
        self.pending: weakref.WeakSet[Call] = weakref.WeakSet()  # Calls whose backward may yet come.
        self.touched: dict[Runner, None] = {}  # by the present backward pass
        self._passes: list[int] = []
        self._open: list[Call] = []
        root, led = self.runners[0], []
        for runner in self.runners[1:]:
            if type(runner.engine) is type(root.engine) and runner.settings.device == root.settings.device:
                led.append(runner.engine)
            else:
                runner.engine.lead([])
        root.engine.lead(led)

    @property
    def is_running(self) -> bool:
        return self.depth > 0 or (bool(self._passes) and current_pass() != NO_PASS)

    @property
    def was_interrupted(self) -> bool:
        """Whether an error ended a backward pass."""
        return bool(self._passes) and not self.is_running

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
        # See [Note: when a call's backward is over].
        for later in [c for c in self._open if c.start > call.end and c.backward_pass == backward_pass]:
            self.end_backward(later)
        if call not in self._open:
            self._open.append(call)
            self.pending.discard(call)
        if call.runner not in self.touched:
            self.touched[call.runner] = None
            differences.check_before_backward(call.runner.shards, call.runner.settings)
        call.runner.begin_backward(call)

    def end_backward(self, call: Call) -> None:
        self._open.remove(call)
        call.runner.end_backward()

    def _end_pass(self, backward_pass: int) -> None:
        for call in sorted((c for c in self._open if c.backward_pass == backward_pass), key=lambda c: -c.start):
            self.end_backward(call)
        if backward_pass != self._passes[0]:
            return
        for runner in self.runners:
            # A unit that this pass skipped may hold a gradient from no_sync(), or be handed a stale offloaded one.
            if runner not in self.touched and runner.sync and (runner.holds_unreduced or runner.settings.offload):
                self.touched[runner] = None
                runner.engine.begin_backward()
        for runner in self.touched:
            runner.engine.end_backward()
        after_this_pass(self._finish)  # Queued now, it comes after torch's own last step.

    def _finish(self) -> None:
        for runner in self.touched:
            runner.engine.finish()
            runner.state = TrainingState.IDLE
            runner.holds_unreduced = not runner.sync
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
            for runner in self.runners:
                runner.stop()
