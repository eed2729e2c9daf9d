"""`Probe`: one call of a model, held still so that the profiler can repeat it and look inside."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.backends.cpu.native.executable import CpuExecutable, Parts
from strop.backends.cpu.native.records import JUMP, Row, Table
from strop.backends.protocol import Executable
from strop.graph import Array, Bindings, Graph
from strop.graph.dims import evaluate
from strop.ops.control import If
from strop.runtime import pipeline
from strop.runtime.model import Model


@dataclass(frozen=True)
class Block:
    """A tensor's place in an arena, which it holds from step `first` to step `last`."""

    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Memory:
    """What the `cpu` backend holds for one unbroken run of its steps. Each thread has `scratch_bytes` of its own."""

    weight_bytes: int
    arena_bytes: int
    scratch_bytes: int
    blocks: list[Block]


def _leaves(executable: Executable, first: int = 0, in_loop: bool = False) -> Iterator[tuple[Executable, int, bool]]:
    """Each backend's own executable, the number of its first step, and whether Python runs it in a loop."""
    if isinstance(executable, pipeline.Pipeline):
        parts = [stage.executable for stage in executable.stages]
    elif isinstance(executable, pipeline.Driven):
        parts = [inner.executable for inner in executable.subgraphs]
        first, in_loop = first + 1, in_loop or not isinstance(executable.op, If)
    else:
        yield executable, first, in_loop
        return
    for part in parts:
        yield from _leaves(part, first, in_loop)
        first += len(part.steps)


def _looped(parts: Parts) -> Array:
    """For each step, whether a later row of the table jumps back over it."""
    words = parts.layout.words
    rows = words[Table.ROWS :][: words[Table.STEPS] * len(Row)].reshape(-1, len(Row))
    looped = np.zeros(len(rows), bool)
    for row in np.flatnonzero(rows[:, Row.KERNEL] == JUMP):
        looped[rows[row, Row.ITEMS] : row] = True
    return looped[parts.step_rows]


def _memory(parts: Parts, first: int, bindings: Bindings) -> Memory:
    layout, weights = parts.layout, parts.weights.size - parts.layout.slack
    if not set(layout.formulas.symbols) <= bindings.keys():  # Sizes that only a subgraph knows, or that it never got.
        return Memory(weights, 0, 0, [])
    sizes = [max(evaluate(buffer.size, bindings), 0) for buffer in layout.arena.buffers]
    offsets, total = layout.arena.place(sizes)
    # Lifetimes count the table's rows, of which jumps are no steps.
    starts = first + np.searchsorted(parts.step_rows, [buffer.first for buffer in layout.arena.buffers])
    ends = first + np.searchsorted(parts.step_rows, [buffer.last for buffer in layout.arena.buffers], "right") - 1
    places = zip(offsets, sizes, starts.tolist(), ends.tolist(), strict=True)
    blocks = [Block(offset, size, start, end) for offset, size, start, end in places if size and start <= end]
    table = layout.bind([bindings[symbol] for symbol in layout.formulas.symbols])
    return Memory(weights, total, int(table[Table.SCRATCH_BYTES]), blocks)


def _duration(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


class Probe:
    """Works on a state of its own, so the model's is not disturbed."""

    def __init__(self, model: Model, feeds: Mapping[str, Any]) -> None:
        self._model = model = model.stream()
        self._given = model._ordered(feeds)
        self._compiled, arrays, self.bindings = model._select(self._given)
        assert self._compiled.executable is not None
        self._executable = self._compiled.executable
        self._sources = [*arrays, *(np.array(initial, order="C") for initial in self._compiled.initial_states)]
        self.input_bindings = dict(self.bindings)
        self.steps = self._compiled.steps
        self.settings = model._variants.settings

    def plain_call(self) -> float:
        """The seconds of an ordinary call."""
        return _duration(self._model, *self._given)

    def timed_call(self, seconds: Array) -> float:
        """The seconds of a call that adds each step's time to `seconds`, and leaves the sizes it met in `bindings`."""
        executable, self.bindings = self._executable, dict(self.input_bindings)
        if not isinstance(executable, CpuExecutable):
            return _duration(pipeline.run, executable, self._sources, self.bindings, seconds)
        # With caches that the model has just emptied, NumPy's bookkeeping would cost more than all the clock readings.
        nanoseconds = np.zeros(executable.parts.layout.steps, np.int64)
        duration = _duration(executable.run, self._sources, self.bindings, nanoseconds)
        seconds += nanoseconds[executable.parts.step_rows] * 1e-9
        return duration

    def looped(self) -> Array:
        """For each step, whether it lies in a loop, and so may run any number of times in a call."""
        looped = np.zeros(len(self.steps), bool)
        for leaf, first, in_loop in _leaves(self._executable):
            natively = isinstance(leaf, CpuExecutable) and _looped(leaf.parts)
            looped[first : first + len(leaf.steps)] = natively | in_loop
        return looped

    def memory(self) -> list[Memory]:
        """The weights and arenas of the `cpu` backend, for the sizes of the last call."""
        leaves = _leaves(self._executable)
        return [_memory(leaf.parts, at, self.bindings) for leaf, at, _ in leaves if isinstance(leaf, CpuExecutable)]

    def graph(self) -> Graph:
        """The graph as it was read, before any optimization."""
        origin = self._model._variants.origin
        if self._compiled is self._model._general:
            return origin.graph({}, {})
        named = {info.name: np.asarray(array) for info, array in zip(self._model.inputs, self._given, strict=True)}
        shapes, values = {name: array.shape for name, array in named.items()}, dict[str, Array]()
        while (graph := origin.graph(shapes, values)).is_deferred:
            values = {name: named[name] for name in graph.specialize_on}
        return graph
