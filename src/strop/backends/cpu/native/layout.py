"""A program's table with its sizes left open, and binding those."""

import math
from dataclasses import dataclass
from operator import floordiv

import numpy as np

from strop.backends.cpu.native.records import JUMP, Row, Table
from strop.graph import Array, Bindings, Expr, RunError, TensorType
from strop.graph.dims import evaluate
from strop.graph.limits import MAX_TENSOR_BYTES, MAX_TENSOR_ELEMENTS
from strop.graph.memory import check_total
from strop.plan.memory import ArenaPlan

# All in estimated cycles.
_LEAST_SHARE = 3_000  # A hand-off and the cache misses that follow it take about half of this.
_LEAST_THEFT = 6_000
_LONGEST_SLICE = 15_000_000  # Ctrl-C is noticed between slices.
_BRIEF_CALL = 20_000
_STEP_OVERHEAD = 30

_LARGEST = 2**62
_MOST_ITEMS_IN_SLICE = 2**30
_PAGE = 4096


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass
class Layout:
    """`words` is the table, and then each step's cycles, each buffer's size and each need for scratch.

    Binding adds `dims[dim_numbers]` to the words at `dim_places`, and the offsets of `buffer_numbers`
    to those at `buffer_places`. `committing` steps at the end overwrite the states.
    """

    words: Array
    table_length: int
    dims: list[Expr]
    dim_places: Array
    dim_numbers: Array
    buffer_places: Array
    buffer_numbers: Array
    arena: ArenaPlan
    arrays: list[TensorType]
    committing: int
    slack: int

    def bind(self, bindings: Bindings, threads: int) -> Array:
        """The table for these sizes and at most this many threads."""
        words, steps = self.words.copy(), int(self.words[Table.STEPS])
        values = np.array([max(-_LARGEST, min(evaluate(dim, bindings), _LARGEST)) for dim in self.dims], np.int64)
        words[self.dim_places] = values[self.dim_numbers]
        table, cycles, sizes, scratch = np.split(words, np.cumsum([self.table_length, steps, len(self.arena.buffers)]))
        sizes = np.maximum(sizes, 0)  # Those of a branch that is not taken may be anything.
        offsets, tensor_bytes = self.arena.place(sizes.tolist())
        arrays = [_claimed_bytes(tensor, bindings) for tensor in self.arrays]
        _check_sizes([*sizes.tolist(), *arrays, scratch.max(initial=0)], tensor_bytes + sum(arrays))
        itemsizes = [*(b.itemsize for b in self.arena.buffers), *(tensor.dtype.itemsize for tensor in self.arrays)]
        if (most := max(map(floordiv, [*sizes.tolist(), *arrays], itemsizes), default=0)) > MAX_TENSOR_ELEMENTS:
            raise RunError(f"a tensor would have {most:,} elements; the limit is {MAX_TENSOR_ELEMENTS:,}")
        table[self.buffer_places] += np.array(offsets, np.int64)[self.buffer_numbers]

        rows = table[Table.ROWS :][: steps * len(Row)].reshape(steps, len(Row))
        self._schedule(rows, cycles + _STEP_OVERHEAD, threads)
        table[Table.THREADS] = rows[:, Row.THREADS].max(initial=1)
        has_loop = np.any((rows[:, Row.KERNEL] == JUMP) & (rows[:, Row.ITEMS] <= np.arange(steps)))
        table[Table.IS_BRIEF] = not has_loop and cycles.sum(dtype=float) < _BRIEF_CALL
        # Whole pages apart, so that no thread's prefetching takes lines that another is writing.
        table[Table.OPERANDS_AT] = _round_up(tensor_bytes, _PAGE)
        table[Table.SCRATCH_AT] = table[Table.OPERANDS_AT] + _round_up(
            8 * rows[:, Row.OPERAND_COUNT].max(initial=0), 128
        )
        table[Table.SCRATCH_BYTES] = _round_up(scratch.max(initial=0), _PAGE)
        table[Table.ARENA_BYTES] = (
            table[Table.SCRATCH_AT] + table[Table.SCRATCH_BYTES] * table[Table.THREADS] + self.slack
        )
        check_total(int(table[Table.ARENA_BYTES]) + sum(arrays), "the tensors and every thread's scratch", RunError)
        return table.copy()

    def _schedule(self, rows: Array, cycles: Array, threads: int) -> None:
        items = np.where(rows[:, Row.KERNEL] == JUMP, 1, np.maximum(rows[:, Row.ITEMS], 1))
        per_item = cycles / items
        sharing = np.clip(np.minimum(items, cycles // _LEAST_SHARE), 1, threads)
        per_thread = np.clip(_LONGEST_SLICE // per_item, 1, _MOST_ITEMS_IN_SLICE // sharing).astype(np.int64)
        rows[:, Row.THREADS] = sharing
        rows[:, Row.SLICE] = np.minimum(per_thread * sharing, items)
        rows[:, Row.GRAIN] = np.clip(np.ceil(_LEAST_THEFT / per_item), 1, items)
        rows[:, Row.CYCLES] = np.maximum(rows[:, Row.SLICE] * per_item, 1)
        rows[len(rows) - self.committing :, Row.CYCLES] = 0  # No pause may leave the states half written.


def _claimed_bytes(tensor: TensorType, bindings: Bindings) -> int:
    """As in the verifier and in NumPy, an empty axis does not excuse the others. A negative size gives -1."""
    shape = [evaluate(dim, bindings) for dim in tensor.shape]
    return -1 if min(shape, default=0) < 0 else tensor.dtype.itemsize * math.prod(filter(None, shape))


def _check_sizes(sizes: list[int], total: int) -> None:
    if min(sizes, default=0) < 0:
        raise RunError("a tensor would have a negative size")
    if (largest := max(sizes, default=0)) > MAX_TENSOR_BYTES:
        raise RunError(f"a tensor would take {largest:,} bytes; the limit is {MAX_TENSOR_BYTES:,}")
    check_total(total, "the tensors", RunError)
