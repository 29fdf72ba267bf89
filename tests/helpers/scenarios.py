"""Run many small scenarios in one set of ranks, since starting ranks costs more than they do."""

import functools
import traceback
import warnings
from typing import NamedTuple

from fs_compat import CompatibilityWarning, _messages
from tests.support.libraries import on_fairscale, on_fs_compat


class Outcome(NamedTuple):
    value: object
    warned: list[str]
    error: str | None


class Scenarios(dict):
    """Decorate functions of a library with an instance. `ours` and `theirs` give what one returned on each rank."""

    def __init__(self, stand_ins=lambda lib: None):
        super().__init__()
        self.stand_ins = stand_ins
        self._ours_alone = set()
        self._outcomes = functools.cache(self._run)

    def __call__(self, scenario):
        self[scenario.__name__] = scenario
        return scenario

    def without_oracle(self, scenario):
        """For what fairscale cannot run."""
        self._ours_alone.add(scenario.__name__)
        return self(scenario)

    def with_oracle(self):
        return [name for name in self if name not in self._ours_alone]

    def ours(self, name, world_size=1):
        return [outcome.value for outcome in self._finished(name, on_fs_compat, world_size)]

    def theirs(self, name, world_size=1):
        return [outcome.value for outcome in self._finished(name, on_fairscale, world_size)]

    def warned(self, name, world_size=1):
        """fs_compat's warnings on the rank that gave the most."""
        return max((outcome.warned for outcome in self._finished(name, on_fs_compat, world_size)), key=len)

    def _finished(self, name, runner, world_size):
        outcomes = [rank[name] for rank in self._outcomes(runner, world_size)]
        for outcome in outcomes:
            assert outcome.error is None, outcome.error
        return outcomes

    def _run(self, runner, world_size):
        def job(lib):
            self.stand_ins(lib)
            names = self.with_oracle() if runner is on_fairscale else self
            return {name: _outcome(self[name], lib) for name in names}

        return runner(job, world_size, seconds=400)


def _outcome(scenario, lib):
    _messages._already_said.clear()
    value = error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = scenario(lib)
        except Exception:
            error = traceback.format_exc()
    return Outcome(value, [str(w.message) for w in caught if w.category is CompatibilityWarning], error)


def error_of(function, *args, **kwargs):
    """The type and text of what a call raises, as a value that a rank can return."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__, str(error)
    return None
