"""Executables made of other executables: a sequence of stages, and control flow over compiled subgraphs."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np

from strop.backends.protocol import Executable, Step, Timed
from strop.graph import Array, Bindings, RunError, Value
from strop.graph.conditions import Condition
from strop.graph.evaluate import bind_shapes, check_conditions

if TYPE_CHECKING:
    from strop.ops.control import Control, Runner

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
    writes: list[int]
    releases: list[int] = field(default_factory=list)
    checks: Sequence[Condition] = ()
    names: Sequence[str] = ()


@dataclass
class Pipeline:
    """Stages that pass host arrays to each other through slots. The sources fill the first slots.

    `constants` fills the others, with None where a stage writes. `results` are the slots of the
    outputs and then of the next states.
    """

    stages: list[Stage]
    constants: list[Array | None]
    results: list[int]
    states: int
    steps: Sequence[Step]
    watcher: Watcher | None = None

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        return self.time(sources, bindings, None)

    def time(self, sources: Sequence[Array], bindings: Bindings, seconds: Array | None) -> list[Array]:
        slots: list[Array] = [*sources, *self.constants]  # type: ignore[list-item]
        shares = _shares([stage.executable for stage in self.stages], seconds)
        for stage, share in zip(self.stages, shares, strict=True):
            written = run(stage.executable, [slots[slot] for slot in stage.reads], bindings, share)
            check_conditions(stage.checks, bindings)
            for slot, array in zip(stage.writes, written, strict=True):
                slots[slot] = array
            if self.watcher is not None:
                for name, array in zip(stage.names, written, strict=True):
                    self.watcher(name, array.copy())
            for slot in stage.releases:
                slots[slot] = None  # type: ignore[call-overload]
        # Whatever no stage made for this one result is copied, since the caller will own it.
        results, taken = [], set()
        for slot in self.results:
            is_own = slot >= len(sources) and self.constants[slot - len(sources)] is None and slot not in taken
            results.append(slots[slot] if is_own else np.array(slots[slot], order="C"))
            taken.add(slot)
        outputs = len(results) - self.states
        for state, following in zip(sources[len(sources) - self.states :], results[outputs:], strict=True):
            state[...] = following
        return results[:outputs]


@dataclass
class Subgraph:
    """A compiled branch, loop condition or loop body."""

    executable: Executable
    inputs: list[Value]
    conditions: Sequence[Condition]

    def runner(self, seconds: Array | None) -> Runner:
        def run_once(arrays: Sequence[Array], outer: Bindings) -> list[Array]:
            bindings = dict(outer)
            bind_shapes(self.inputs, arrays, bindings)
            check_conditions(self.conditions, bindings)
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
