"""`CpuExecutable`: a program loaded into this process. Loading one imports neither LLVM nor any generator."""

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np

from strop.backends.cpu.native import system
from strop.backends.cpu.native.image import Image, Library
from strop.backends.cpu.native.layout import Layout
from strop.backends.cpu.native.process import Process
from strop.backends.cpu.native.records import HASH_FACTOR, KNOWN_TABLES, Context, Signature, Table
from strop.backends.protocol import Lock, Shortcuts, Step
from strop.graph import Array, Bindings, RunError, TensorType
from strop.graph.dims import evaluate

_ALIGNMENT = 64
_RECENT_TABLES = 256

Errors = Mapping[int, tuple[tuple[str, ...], tuple[str, ...]]]
"""The layers and the messages of each row that can fail."""


@dataclass
class Parts:
    """An executable as plain data with no address in it, which is what the disk cache keeps."""

    shared: Image
    kernels: Image
    kernel_count: int
    weights: Array
    layout: Layout
    sources: list[TensorType]
    outputs: list[TensorType]
    states: int
    steps: list[Step]
    step_rows: list[int]
    errors: Errors


def _fail(errors: Errors, failure: int) -> NoReturn:
    row, status = divmod(failure, 2**32)
    layers, messages = errors[row]
    raise RunError(f"{', '.join(map(repr, layers))}: {messages[status - 1]}")


def _new_arena(table: Array) -> Array:
    """With up to a quarter to spare, untouched, or else a shape that grows would fault in fresh pages at every call."""
    size = table.item(Table.ARENA_BYTES)
    try:
        return system.allocate(size + -size % (1 << size.bit_length() - 3))
    except MemoryError as error:
        raise RunError(f"there is not enough memory for this call: {error}") from None


def _bind(layout: Layout, process: Process, values: int | tuple[int, ...]) -> tuple[Array, int]:
    table = layout.bind(values if isinstance(values, tuple) else (values,), process.calculate)
    return table, table.item(Table.THREADS)


class CpuExecutable:
    """Nothing that this holds refers back to it, so its code and memory are freed the moment that it is dropped."""

    def __init__(self, parts: Parts) -> None:
        if system.address(parts.weights) % _ALIGNMENT:  # As they may be after a plain pickle.
            weights = system.allocate(parts.weights.size)
            weights[:] = parts.weights
            parts.weights = weights
        self.parts = parts
        self.steps: Sequence[Step] = parts.steps
        self._process = Process.get(parts.shared)
        self._library = Library(parts.kernels)
        self._kernels = np.array([self._library[f"kernel_{n}"] for n in range(parts.kernel_count)], np.int64)
        self._dtypes = [np.dtype(tensor.dtype.type) for tensor in (*parts.sources, *parts.outputs)]
        symbols = parts.layout.formulas.symbols
        self._pick_values: Callable[[Bindings], Any] = itemgetter(*symbols) if symbols else lambda bindings: ()
        self._table = functools.lru_cache(_RECENT_TABLES)(functools.partial(_bind, parts.layout, self._process))
        self._known: list[Array | None] = [None] * KNOWN_TABLES
        self._free_arenas: list[Array] = []
        *_, self._with_table = self._entries([None] * len(self._dtypes), [], threading.RLock())

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuExecutable, (self.parts,)

    def _entries(self, names: Sequence[str | None], states: list[Array], lock: Lock) -> list[Callable[..., Any]]:
        parts, process = self.parts, self._process
        objects = {
            Context.ARRAY_TYPE: np.ndarray,
            Context.DICT_TYPE: dict,
            Context.NONE: None,
            Context.KNOWN_TABLES: self._known,
            Context.FREE_ARENAS: self._free_arenas,
            Context.POP_ARENA: self._free_arenas.pop,
            Context.NEW_ARENA: _new_arena,
            Context.STATES: states,
            Context.ACQUIRE: lock.acquire,
            Context.RELEASE: lock.release,
            Context.FAIL: functools.partial(_fail, parts.errors),
        }
        arrays = {
            Context.POOL: process.pool,
            Context.KERNELS: self._kernels,
            Context.WEIGHTS: parts.weights,
            Context.MAIN_THREAD: process.main_thread,
        }
        words = {
            Context.INPUTS: len(parts.sources) - parts.states,
            Context.SOURCES: len(parts.sources),
            Context.OUTPUTS: len(parts.outputs),
            Context.CLOCK: time.CLOCK_MONOTONIC,
            Context.NEW_ARRAY: process.new_array,
            **{field: id(thing) for field, thing in objects.items()},
            **{field: system.address(array) for field, array in arrays.items()},
        }
        context = np.zeros(Context.SIGNATURES + len(names) * len(Signature), np.int64)
        context[list(words)] = list(words.values())
        signatures = context[Context.SIGNATURES :].reshape(-1, len(Signature))
        signatures[:, Signature.DTYPE] = list(map(id, self._dtypes))
        signatures[:, Signature.RANK] = [tensor.rank for tensor in (*parts.sources, *parts.outputs)]
        signatures[:, Signature.ITEM_BYTES] = [dtype.itemsize for dtype in self._dtypes]
        signatures[:, Signature.NAME] = list(map(id, names))
        return process.entries((context, objects, arrays, self._library, self._dtypes, names))

    def _table_for(self, bindings: Bindings) -> Array:
        table, threads = self._table(self._pick_values(bindings))
        if threads > 1:
            self._process.provide(threads)
        return table

    def run(self, sources: Sequence[Array], bindings: Bindings, nanoseconds: Array | None = None) -> list[Array]:
        table = self._table_for(bindings)
        outputs = self._with_table(table, nanoseconds, *sources)
        if outputs is None:
            outputs = self._with_table(table, nanoseconds, *self._plain(sources, bindings))
        return [*outputs]

    def _plain(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        """The sources as the entry takes them. Another backend may have made them, so they are checked."""
        arrays = []
        for source, tensor, dtype in zip(sources, self.parts.sources, self._dtypes, strict=False):
            array, shape = np.asarray(source, order="C"), tuple(evaluate(dim, bindings) for dim in tensor.shape)
            if (array.dtype, array.shape) != (dtype, shape):
                raise RunError(f"the cpu backend needs {dtype}{list(shape)}, got {array.dtype}{list(array.shape)}")
            arrays.append(array.view(dtype))
        return arrays

    def time(self, sources: Sequence[Array], bindings: Bindings, seconds: Array) -> list[Array]:
        nanoseconds = np.zeros(self.parts.layout.steps, np.int64)
        outputs = self.run(sources, bindings, nanoseconds)
        seconds += nanoseconds[self.parts.step_rows] * 1e-9
        return outputs

    def shortcuts(self, inputs: Sequence[str], outputs: Sequence[str], states: list[Array], lock: Lock) -> Shortcuts:
        in_order, by_name, into, _ = self._entries([*inputs, *[None] * self.parts.states, *outputs], states, lock)
        # A call that bad data ends must leave the caller's buffers as they were.
        return Shortcuts(in_order, by_name) if self.parts.errors else Shortcuts(in_order, by_name, into)

    def learn(self, sources: Sequence[Array], bindings: Bindings) -> None:
        place = 0
        for size in (size for source in sources for size in source.shape):
            place = (place * HASH_FACTOR + size) & 0xFFFFFFFF
        self._known[place % KNOWN_TABLES] = self._table_for(bindings)
