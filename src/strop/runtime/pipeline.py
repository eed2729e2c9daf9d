"""Executables made of other executables: a sequence of stages, and control flow over compiled subgraphs."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from strop.backends.protocol import Executable, Step, Timed
from strop.graph import Array, Bindings, RunError, Value
from strop.graph.conditions import Checklist
from strop.graph.evaluate import bind_shapes

if TYPE_CHECKING:
    from strop.ops.control import Control, Runner
    from strop.ops.sizes import BindSizes

Watcher = Callable[[str, Array], None]


def run(executable: Executable, sources: Sequence[Array], bindings: Bindings, seconds: Array | None) -> list[Array]:
    """Run an executable, and add each step's time to `seconds` if that is given."""
    if seconds is None:
        return executable.run(sources, bindings)
    if hasattr(executable, "time"):  # `isinstance` with a protocol would take longer than a small step.
        return cast(Timed, executable).time(sources, bindings, seconds)
    start = time.perf_counter()
    results = executable.run(sources, bindings)
    seconds += (time.perf_counter() - start) / max(len(seconds), 1)
    return results


def _shares(parts: Sequence[Executable], seconds: Array | None) -> Iterator[Array | None]:
    """The part of `seconds` that belongs to each executable's steps."""
    if seconds is None:
        return itertools.repeat(None, len(parts))
    ends = itertools.accumulate((len(part.steps) for part in parts), initial=0)
    return (seconds[start:end] for start, end in itertools.pairwise(ends))


@dataclass
class Stage:
    """An executable, with the slots that it reads, writes, and is the last to need."""

    executable: Executable
    reads: list[int]
    writes: slice
    releases: list[int] = field(default_factory=list)
    checks: Checklist | None = None
    names: Sequence[str] = ()


def _picker(places: Sequence[int]) -> Callable[[list[Array]], Sequence[Array]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Pipeline:
    """Stages that pass host arrays to each other through slots. The sources fill the first slots.

    `constants` fills the others, with None where a stage writes. `results` are the slots of the
    outputs and then of the next states. Small models spend most of their time here, so a call looks little up.
    """

    def __init__(
        self,
        stages: list[Stage],
        constants: list[Array | None],
        results: list[int],
        states: int,
        steps: Sequence[Step],
        watcher: Watcher | None = None,
    ) -> None:
        self.stages, self.constants, self.states, self.steps, self.watcher = stages, constants, states, steps, watcher
        self._pickers = [(stage, _picker(stage.reads)) for stage in stages]
        self._pick_results = _picker(results)
        # Whatever no stage made for this one result is copied, since the caller will own it.
        made = {slot for stage in stages for slot in range(stage.writes.start, stage.writes.stop)}
        firsts = {slot: place for place, slot in reversed(list(enumerate(results))) if slot in made}
        self._borrowed = [place for place, slot in enumerate(results) if firsts.get(slot) != place]

    def run(self, sources: Sequence[Array], bindings: Bindings, seconds: Array | None = None) -> list[Array]:
        slots: list[Any] = [*sources, *self.constants]
        shares = None if seconds is None else _shares([stage.executable for stage in self.stages], seconds)
        for stage, pick in self._pickers:
            if shares is None:
                slots[stage.writes] = stage.executable.run(pick(slots), bindings)
            else:
                slots[stage.writes] = run(stage.executable, pick(slots), bindings, next(shares))
            if stage.checks and (failure := stage.checks.failure(bindings)):
                raise RunError(failure)
            if self.watcher:
                for name, array in zip(stage.names, slots[stage.writes], strict=True):
                    self.watcher(name, array.copy())
            for slot in stage.releases:
                slots[slot] = None
        if len(slots) != len(sources) + len(self.constants):
            raise RunError("a backend gave the wrong number of results")
        results = [*self._pick_results(slots)]
        for place in self._borrowed:
            results[place] = np.array(results[place], order="C")
        if self.states:
            for state, following in zip(sources[-self.states :], results[-self.states :], strict=True):
                state[...] = following
            del results[-self.states :]
        return results

    time = run


@dataclass
class Sizer:
    """Gives symbols the sizes that an earlier stage has computed."""

    op: BindSizes
    label: str
    steps: Sequence[Step] = ()

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        try:
            self.op.bind(sources[0], bindings)
        except RunError as error:
            raise RunError(f"{self.label}: {error}") from None
        return []


@dataclass
class Subgraph:
    """A compiled branch, loop condition or loop body."""

    executable: Executable
    inputs: list[Value]
    conditions: Checklist

    def runner(self, seconds: Array | None) -> Runner:
        def run_once(arrays: Sequence[Array], outer: Bindings) -> list[Array]:
            bindings = dict(outer)
            bind_shapes(self.inputs, arrays, bindings)
            if failure := self.conditions.failure(bindings):
                raise RunError(failure)
            return run(self.executable, arrays, bindings, seconds)

        return run_once


@dataclass
class Driven:
    """A branch or loop that Python steers. `op` has lost its subgraphs' nodes, which `subgraphs` hold compiled."""

    op: Control
    label: str
    subgraphs: list[Subgraph]
    outputs: list[Value]
    steps: Sequence[Step]

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        return self.time(sources, bindings, None)

    def time(self, sources: Sequence[Array], bindings: Bindings, seconds: Array | None) -> list[Array]:
        start, before = time.perf_counter(), 0 if seconds is None else seconds.sum()
        shares = _shares([inner.executable for inner in self.subgraphs], None if seconds is None else seconds[1:])
        runners = [inner.runner(share) for inner, share in zip(self.subgraphs, shares, strict=True)]
        try:
            results = self.op.drive(runners, sources, bindings)
        except RunError as error:
            raise RunError(f"{self.label}: {error}") from None
        if self.op.defines:
            bind_shapes(self.outputs, results, bindings)
        if seconds is not None:
            seconds[0] += time.perf_counter() - start - (seconds.sum() - before)
        # A loop that never ran hands back its own inputs.
        return [result.copy() if any(result is source for source in sources) else result for result in results]
