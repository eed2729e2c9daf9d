"""A group's tail: applying its pointwise nodes to results in registers, and storing what comes out."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import (
    Storage,
    narrow_half,
    pack_codes,
    round_steps,
    to_working,
    widen_half,
    zero_point,
)
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.shuffles import interleaved, load_picked
from strop.graph import Array, Dim, Encoding, Node, Op, Value
from strop.graph.dims import product
from strop.ops.elementwise import Elementwise, Pointwise, Reinterpret
from strop.ops.movement import Slice
from strop.ops.quantize import Quantize
from strop.plan.fusion import Group
from strop.plan.tails import broadcast_runs, tail_steps

# These turn finite steps into finite steps, and into small ones unless their scales are absurd.
_TAME_FUNCTIONS = ("identity", "add", "sub", "mul", "minimum", "maximum")
_CHEAP_FUNCTIONS = (*_TAME_FUNCTIONS, "clip", "abs", "neg", "square", "where", "prelu", "leaky_relu", "hard_swish")
_BYTES = np.dtype(np.uint8)


@dataclass(frozen=True)
class Place:
    """Where a vector belongs in the output, seen as a matrix. Only its first `count` lanes are real.

    With a constant `column` and `count`, it may run on into later rows, unless a side input wraps round there.
    """

    row: Index
    column: Index
    count: Index
    address: Pointer | None = None
    """Where to store it, if not at its own place in the output."""


@dataclass(frozen=True)
class _Steps:
    """A quantized tensor whose rounding is put off: its codes are `table[clamp(rint(steps) + zero, *limits)]`."""

    steps: list[Var]
    encoding: Encoding
    limits: tuple[int, int]
    bound: float
    """On the size of the steps; infinite if one may be NaN."""
    is_whole: bool = False
    table: Array | None = None
    codes: list[Var] | None = None
    """The stored codes, where the steps were loaded from memory."""
    result: Encoding | None = None
    """The encoding of the table's entries."""


def tail_cycles(group: Group) -> int:
    """A rough cost of the tail for one vector."""
    return len(group.tail) + 8 * sum(map(_is_costly, group.tail))


def _is_costly(node: Node) -> bool:
    """Whether a node takes many instructions, or narrows its result, which takes few only for several vectors."""
    if isinstance(node.op, Elementwise):
        return node.op.function not in _CHEAP_FUNCTIONS
    return node.output.dtype.itemsize < min(node.inputs[0].dtype.itemsize, 4)


class Epilogue:
    """Stores a kernel's results through the group's tail, keeping every rounding that separate layers would make.

    The output is seen as a matrix whose columns are its axes from `axis` on: the last one by default,
    and never from earlier than `columns_axis(group)`. Vectors lie along a row. `image` is their index on the
    first axis, where a kernel knows it.
    """

    def __init__(
        self,
        k: Kernel,
        group: Group,
        axis: int | None = None,
        storage: Storage | None = None,
        image: Index | None = None,
    ) -> None:
        self.k, self.group, self.image = k, group, image
        self.shape = group.output.shape
        self.axis = max(len(self.shape) - 1, 0) if axis is None else axis
        self.storage = storage or Storage(group.output.dtype)
        self._tables: dict[bytes, Pointer] = {}
        self._steps = tail_steps(group)
        self._decoded = {
            value: Value(value.type.with_encoding(Encoding(np.float32)), constant=value.encoding.decode(value.constant))
            for value in group.side_inputs
            if value.constant is not None and (value.type.is_per_axis or value.encoding.is_half)
        }

    @classmethod
    def plain(cls, k: Kernel, output: Value, axis: int | None = None) -> "Epilogue":
        """One that only encodes and stores, for an output of a group without a tail."""
        return cls(k, Group(Node(Op(), [], [output])), axis)

    def store(
        self,
        results: Sequence[Var],
        places: Sequence[Place],
        *,
        in_steps: bool = False,
        bound: float = math.inf,
        order: Sequence[int] | None = None,
        lanes: int | None = None,
    ) -> None:
        """Finish and store one vector per place. Four at a time fill a vector of bytes, so pass many.

        `results` are the head's: real numbers (or plain integers), stored codes, or with `in_steps`
        unrounded steps of its quantization, which are finite and no larger than any `bound`. A group
        without a head takes no results, but `lanes`. With `order`, lane `i` of each run of vectors
        belongs at lane `order[i]` of the run's places.
        """
        lanes = lanes or results[0].lanes
        dtype = self.storage.dtype
        if (
            not self.group.tail
            and order is None
            and Storage(results[0].dtype) == Storage(self.group.output.dtype) == self.storage
        ):
            self._put(results, places, lanes)
            return
        packs = _is_packed(self.group.output.encoding, dtype)
        if order is not None and (self.group.side_inputs or not packs or len(order) > 4 // dtype.itemsize * lanes):
            results, order = _in_order(self.k, results, order), None
        for at in range(0, len(places), 4):
            batch = places[at : at + 4]
            known: dict[Value, list[Var] | _Steps] = {}
            if self.group.head is not None:
                known[self.group.head.output] = self._from_head(list(results[at : at + 4]), in_steps, bound)
            for value in self.group.side_inputs:
                known[value] = self._load(value, batch, lanes)
            for node in self._steps:
                known[node.output] = self._apply(node, known)
            run = list(order or range(lanes))
            labels = [start + lane for start in range(0, len(batch) * lanes, len(run)) for lane in run]
            self._write(known[self.group.output], batch, labels)

    def _from_head(self, results: list[Var], in_steps: bool, bound: float) -> list[Var] | _Steps:
        assert self.group.head is not None
        encoding = self.group.head.output.encoding
        if results[0].dtype == encoding.dtype and (encoding.quantization or encoding.is_half):
            return self._from_codes(results, encoding)
        if encoding.quantization and not in_steps:
            with self.k.late_numbers():
                results = [result / encoding.quantization.scale for result in results]
        return self._computed(results, self.group.head.output, bound)

    def _from_codes(self, stored: list[Var], encoding: Encoding) -> list[Var] | _Steps:
        if encoding.is_half:
            return [widen_half(self.k, part) for part in stored]
        if encoding.quantization is None:
            return stored
        wide = np.int32 if encoding.dtype.itemsize < 4 else np.int64
        steps = [(part.to(wide) - zero_point(encoding)).to(np.float32) for part in stored]
        return _Steps(steps, encoding, encoding.code_range, _code_span(encoding), is_whole=True, codes=stored)

    def _computed(self, results: list[Var], value: Value, bound: float) -> list[Var] | _Steps:
        encoding = value.encoding
        if encoding.quantization:
            return _Steps(results, encoding, encoding.code_range, bound)
        is_rounded_when_stored = value is self.group.output and self.storage.dtype == encoding.dtype
        if encoding.is_half and not is_rounded_when_stored:
            return [widen_half(self.k, narrow_half(self.k, result, encoding.dtype)) for result in results]
        return results

    def address(self, value: Value, place: Place) -> tuple[Pointer, bool]:
        """A side input's element for a place's first lane, and whether the input varies along the row."""
        k = self.k
        columns = broadcast_runs(value, self.shape, self.axis, len(self.shape))
        varies = any(varies for _, varies in columns)
        stride: Dim = columns[0][0] if varies else 1
        pointer, row = k.input(value), place.row
        runs = broadcast_runs(value, self.shape, 0, self.axis)
        if self.image is not None and runs[:1] == [(self.shape[0], True)] and len(runs) == 2:  # That saves a division.
            runs, row = runs[:1], self.image
        while any(moves for _, moves in runs):
            length, moves = runs.pop()
            row, index = k.divmod(row, k.size(length)) if runs else (0, row)
            if moves:
                pointer, stride = pointer + index * k.size(stride), stride * length
        return pointer + place.column if varies else pointer, varies

    def _load(self, value: Value, places: Sequence[Place], lanes: int) -> list[Var] | _Steps:
        value = self._decoded.get(value, value)
        codes = [self._load_codes(value, place, lanes) for place in places]
        working = [to_working(self.k, part, value.encoding).splat(lanes) for part in codes]
        if value.quantization is None:
            return working
        codes = [part.splat(lanes) for part in codes]
        return _Steps(
            working, value.encoding, value.encoding.code_range, _code_span(value.encoding), is_whole=True, codes=codes
        )

    def _load_codes(self, value: Value, place: Place, lanes: int) -> Var:
        """A side input's elements for a place; a scalar if they are all one."""
        if value in self.group.channel_ranges:
            return self._load_range(self.group.channel_ranges[value], place, lanes)
        columns, column, count = product(self.shape[self.axis :]), place.column, place.count
        if isinstance(count, int) and not count:  # A tile's spare vector lies past the row's end.
            return self.k.full(0, value.dtype, lanes)
        if isinstance(columns, int) and isinstance(column, int) and isinstance(count, int) and column + count > columns:
            source, varies = self.address(value, replace(place, column=0))
            moves = any(moves for _, moves in broadcast_runs(value, self.shape, 0, self.axis)[-1:])
            down = moves * (columns if varies else 1)
            offsets = [at // columns * down + at % columns * varies for at in range(column, column + count)]
            return load_picked(source, offsets, lanes)
        source, varies = self.address(value, place)
        return source.load(lanes, count) if varies else source.load()

    def _load_range(self, node: Node, place: Place, lanes: int) -> Var:
        """The result of a slice or padding of the last axis, from its input."""
        k, channels = self.k, int(node.inputs[0].shape[-1])
        row = k.input(node.inputs[0]) + place.row * channels
        if isinstance(node.op, Slice):
            return (row + int(node.op.starts[-1]) + place.column).load(lanes, place.count)
        column = k.index(place.column)
        loaded, fill = (row + k.min(column, channels)).load(lanes), k.input(node.inputs[1]).load()
        return k.select(k.first_lanes(channels - column, lanes), loaded, fill)

    def _apply(self, node: Node, known: dict[Value, list[Var] | _Steps]) -> list[Var] | _Steps:
        output = node.output.encoding
        if table := self._steps[node]:
            pending = known[table.source]
            assert isinstance(pending, _Steps)
            return _through_table(pending, table.entries, output)
        if isinstance(node.op, Reinterpret):
            return self._from_codes(self._plain_codes(known[node.inputs[0]]), output)
        assert isinstance(node.op, Pointwise)
        inputs = [self._decoded.get(value, value).encoding for value in node.inputs]
        operands = [self._working(known[value]) for value in node.inputs]
        if isinstance(node.op, Quantize) and output.dtype.itemsize == 1:
            return self._quantized(operands, output)
        is_quantized = all(encoding.quantization for encoding in (*inputs, output))
        op = node.op

        def formula(*each: Var) -> Var:
            return op.apply(self.k.math, each, inputs, output)

        with self.k.late_numbers() if is_quantized else nullcontext():
            results = interleaved(formula, *operands) if _is_costly(node) else list(map(formula, *operands))
        return self._computed(results, node.output, _bound_of(node) if is_quantized else math.inf)

    def _quantized(self, operands: Sequence[list[Var]], output: Encoding) -> list[Var]:
        """`Quantize`, with packing instructions that saturate by themselves."""
        k, shift, steps = self.k, 1.5 * 2**23, []
        for x, scale, zero in zip(*operands, strict=True):
            ratio = x / scale
            near = k.min(k.max(k.select(ratio != ratio, 0, ratio), -512), 512)
            steps.append((near + shift) - (shift - zero.to(np.float32)))
        return self._plain_codes(_Steps(steps, output, output.code_range, 1024))

    def _working(self, tensor: list[Var] | _Steps) -> list[Var]:
        if not isinstance(tensor, _Steps):
            return tensor
        zero = zero_point(tensor.result or tensor.encoding)
        if tensor.table is not None:
            return [(codes.to(np.int32) - zero).to(np.float32) for codes in self._plain_codes(tensor)]
        if tensor.is_whole and tensor.limits == tensor.encoding.code_range:
            return tensor.steps
        steps = tensor.steps if tensor.bound < math.inf else [self.k.select(x != x, 0, x) for x in tensor.steps]
        return [round_steps(self.k, x, tensor.limits[0] - zero, tensor.limits[1] - zero) for x in steps]

    def _plain_codes(self, tensor: list[Var] | _Steps) -> list[Var]:
        """The codes, one vector per place."""
        if not isinstance(tensor, _Steps):
            return tensor
        lanes, count, dtype = tensor.steps[0].lanes, len(tensor.steps), (tensor.result or tensor.encoding).dtype
        if tensor.codes is not None and tensor.table is None and tensor.limits == tensor.encoding.code_range:
            return tensor.codes
        if dtype.itemsize > 2:
            whole = [x.to(np.float64).to(np.int64) + zero_point(tensor.encoding) for x in self._working(tensor)]
            return [self.k.min(self.k.max(x, tensor.limits[0]), tensor.limits[1]).to(dtype) for x in whole]
        packed = self._pack(tensor, Storage(dtype), list(range(count * lanes)))
        return [part.part(at, lanes) for part in packed for at in range(0, part.lanes, lanes)][:count]

    def _pack(self, tensor: _Steps, storage: Storage, labels: list[int]) -> list[Var]:
        """The codes in as few vectors of an 8-bit or 16-bit dtype as hold them."""
        k, lanes, dtype = self.k, tensor.steps[0].lanes, storage.dtype
        low = tensor.encoding.code_range[0]
        if tensor.table is not None:
            (indices,) = self._pack(replace(tensor, table=None, result=None), Storage(_BYTES, low), labels)
            entries = tensor.table.view(_BYTES)
            if entries.tobytes() not in self._tables:
                self._tables[entries.tobytes()] = k.weights(k.target.instructions.arrange_table(entries))
            width = 1 << (indices.lanes - 1).bit_length()
            found = k.target.instructions.lookup(k, self._tables[entries.tobytes()], indices.part(0, width))
            return [found.view(tensor.table.dtype).to(dtype) - storage.offset]
        if tensor.codes is not None and tensor.limits == tensor.encoding.code_range:
            return [k.concat(tensor.codes).shuffle(np.argsort(labels)).to(dtype) - storage.offset]
        steps = tensor.steps
        if tensor.bound >= 2**30:
            steps = [k.select(x != x, 0, k.min(k.max(x, -(2.0**20)), 2.0**20)) for x in steps]
        zero = zero_point(tensor.encoding) - storage.offset
        limits = (tensor.limits[0] - storage.offset, tensor.limits[1] - storage.offset)
        run = 4 // dtype.itemsize
        return [
            pack_codes(
                k,
                steps[at : at + run],
                tensor.bound,
                dtype,
                zero,
                limits,
                [x - at * lanes for x in labels[at * lanes :][: run * lanes]],
            )
            for at in range(0, len(steps), run)
        ]

    def _write(self, tensor: list[Var] | _Steps, places: Sequence[Place], labels: list[int]) -> None:
        k, dtype, encoding = self.k, self.storage.dtype, self.group.output.encoding
        lanes = len(labels) // len(places)
        if isinstance(tensor, _Steps) and _is_packed(encoding, dtype):
            stored = self._pack(tensor, self.storage, labels)
        elif isinstance(tensor, _Steps) and dtype.kind == "f":
            shift = zero_point(encoding) - self.storage.offset
            stored = [x.to(dtype) + shift if shift else x.to(dtype) for x in self._working(tensor)]
        elif Encoding(dtype).is_half:
            stored = [narrow_half(k, x, dtype) for x in self._plain_codes(tensor)]
        else:
            stored = [
                x.to(dtype) - self.storage.offset if self.storage.offset else x.to(dtype)
                for x in self._plain_codes(tensor)
            ]
        self._put(stored, places, lanes)

    def _put(self, stored: Sequence[Var], places: Sequence[Place], lanes: int) -> None:
        k = self.k
        pieces = [(vector, at) for vector in stored for at in range(0, vector.lanes, lanes)]
        # Neighbours in memory that lie in one register are stored together.
        runs: list[tuple[Pointer, Var, int, Index]] = []
        for place, (vector, at) in zip(places, pieces, strict=False):
            target = place.address or k.output(self.group.output) + place.row * self._row_length() + place.column
            count = place.count
            if runs and runs[-1][1] is vector and isinstance(count, int) and isinstance(done := runs[-1][3], int):
                start = runs[-1][0]
                if runs[-1][2] + done == at and start + done == target:
                    target, _, at, _ = runs.pop()
                    count += done
            runs.append((target, vector, at, count))
        for target, vector, at, count in runs:
            if not isinstance(count, int):
                target.store(vector.part(at, lanes), count)
            elif count:
                _store_part(k, target, vector, at, count)

    def _row_length(self) -> Index:
        return self.k.size(product(self.shape[self.axis :]))


def _store_part(k: Kernel, target: Pointer, vector: Var, at: int, count: int) -> None:
    """Four bytes go as one word, since LLVM would widen so short a vector and narrow it again."""
    if vector.dtype.kind in "iu" and count * vector.dtype.itemsize == 4 and at % count == vector.lanes % count == 0:
        words = vector.view(np.uint32)
        if words.lanes > 8:  # LLVM never finishes simplifying the words that are picked from a clamped pack this wide.
            (words,) = k.target.instructions.pin(k, [words])
        target.view(np.uint32).store(words.part(at // count))
    else:
        target.store(vector.part(at, count))


def _is_packed(encoding: Encoding, dtype: np.dtype[np.generic]) -> bool:
    return encoding.quantization is not None and dtype.kind in "iu" and dtype.itemsize <= 2


def _in_order(k: Kernel, results: Sequence[Var], order: Sequence[int]) -> list[Var]:
    lanes = results[0].lanes
    count = len(order) // lanes
    runs = [k.concat(results[at : at + count]).shuffle(np.argsort(order)) for at in range(0, len(results), count)]
    return [run.part(at, lanes) for run in runs for at in range(0, run.lanes, lanes)]


def _code_span(encoding: Encoding) -> float:
    return 256.0**encoding.dtype.itemsize


def _bound_of(node: Node) -> float:
    """On the steps that a node gives from quantized inputs."""
    if not isinstance(node.op, Elementwise) or node.op.function not in _TAME_FUNCTIONS or not node.output.quantization:
        return math.inf
    largest = [
        _code_span(value.encoding) * np.max(value.quantization.scale) for value in node.inputs if value.quantization
    ]
    bound = float((np.prod(largest) if node.op.function == "mul" else sum(largest)) / node.output.quantization.scale)
    return bound if bound < 2**30 else math.inf


def _through_table(pending: _Steps, table: Array, output: Encoding) -> _Steps:
    """Follow a pending tensor by a table. One that only shifts and clamps codes costs nothing."""
    low, high = pending.encoding.code_range
    limits = int(table[0]), int(table[-1])
    shift = zero_point(output) - zero_point(pending.encoding)
    if not np.array_equal(table, np.clip(np.arange(low, high + 1) + shift, *limits)) or limits[0] > limits[1]:
        return replace(pending, table=table, result=output)
    codes_out = None if pending.codes is None else [(x + shift).view(output.dtype) for x in pending.codes]
    keeps_codes = limits == output.code_range and limits == (low + shift, high + shift)
    return _Steps(
        pending.steps, output, limits, pending.bound, pending.is_whole, None, codes_out if keeps_codes else None
    )
