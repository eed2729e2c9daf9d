"""The largest or smallest elements of each line, in order.

Elements become integer keys, the best one least. Those that beat the worst one kept so far gather in a buffer, which is
sorted and cut down whenever it fills. Sorting is stable, so of equal elements the earlier comes first.
"""

from collections.abc import Iterator

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.emit.values import DType
from strop.backends.cpu.kernels import map as map_kernels
from strop.backends.cpu.kernels.bits import ordered, set_bits, word_of
from strop.backends.cpu.kernels.codes import to_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_per_axis
from strop.backends.cpu.kernels.sweep import row_kernel, spans, unravel
from strop.graph import Dim, Node, Value
from strop.graph.dims import ceil_div, minimum, product
from strop.ops.indexing import TopK
from strop.ops.movement import Transpose
from strop.plan.fusion import Group

_DIGITS = 256


class _Buffer:
    """Keys and their positions. A sort moves them between two sides; `side` is the offset of one."""

    def __init__(self, k: Kernel, dtype: DType, capacity: Dim) -> None:
        self.k, self.lanes = k, k.target.lanes(dtype)
        self.capacity, room = k.size(capacity), ceil_div(capacity, self.lanes) * self.lanes + self.lanes
        self.room, self.keys, self.positions = k.size(room), k.scratch(dtype, 2 * room), k.scratch(np.int32, 2 * room)

    def put(self, at: Index, key: Var, position: Var) -> None:
        (self.keys + at).store(key)
        (self.positions + at).store(position)

    def sort(self, side: Var, count: Var) -> Var:
        """Gives the side that then holds them."""
        k, result, few = self.k, [side], 32 + 10 * self.lanes
        is_few = (isinstance(self.capacity, int) and self.capacity <= few) or count <= few
        with k.when(is_few, result):
            result[0] = self._by_rank(side, count)
        if isinstance(is_few, Var):
            with k.when(~is_few, result):
                result[0] = self._by_digits(side, count)
        return result[0]

    def _by_rank(self, side: Var, count: Var) -> Var:
        """Each key's place is the number of those that come before it."""
        k, lanes, keys, other = self.k, self.lanes, self.keys + side, self.room - side
        ranks = k.local(keys.dtype, lanes)
        for start in k.range(0, count, lanes):
            own, stop, before = (keys + start).load(lanes), k.min(start + lanes, count), [k.full(0, keys.dtype, lanes)]
            for at in k.range(start, carry=before):
                before[0] += ((keys + at).load() <= own).to(keys.dtype)
            for at in k.range(start, stop, carry=before):
                is_earlier = k.index(at - start).to(keys.dtype) < k.vector(range(lanes), keys.dtype)
                key = (keys + at).load()
                before[0] += ((key < own) | (is_earlier & (key == own))).to(keys.dtype)
            for at in k.range(stop, count, carry=before):
                before[0] += ((keys + at).load() < own).to(keys.dtype)
            ranks.store(before[0])
            for at in k.range(start, stop):
                rank = (ranks + (at - start)).load().to(np.int64)
                self.put(other + rank, (keys + at).load(), (self.positions + side + at).load())
        return other

    def _by_digits(self, side: Var, count: Var) -> Var:
        """A byte at a time from the lowest, for as many bytes as the keys' range needs."""
        k, lanes, unsigned = self.k, self.lanes, f"u{self.keys.dtype.itemsize}"
        ends = [(self.keys + side).load(lanes)] * 2
        for at in k.range(lanes, count, lanes, ends):
            keys = (self.keys + side + k.min(at, count - lanes)).load(lanes)
            ends[:] = k.min(ends[0], keys), k.max(ends[1], keys)
        least, starts = k.fold(ends[0], k.min), k.local(np.int32, _DIGITS)
        state = [side, (k.fold(ends[1], k.max) - least).view(unsigned), k.full(0, unsigned)]

        def tallied() -> Iterator[tuple[Index, Var, Var]]:
            for at in k.range(state[0], state[0] + count):
                key = (self.keys + at).load()
                tally = starts + ((key - least).view(unsigned) >> state[2] & _DIGITS - 1).to(np.int64)
                tally.store((number := tally.load()) + 1)
                yield at, key, number

        for _ in k.repeat(lambda: state[1] != 0, state):
            for at in k.range(0, _DIGITS, k.target.lanes()):
                (starts + at).store(k.full(0, np.int32, k.target.lanes()))
            list(tallied())
            total, other = [k.full(0, np.int32)], self.room - state[0]
            for digit in k.range(_DIGITS, carry=total):
                number = (starts + digit).load()
                (starts + digit).store(total[0])
                total[0] += number
            for at, key, place in tallied():
                self.put(other + place.to(np.int64), key, (self.positions + at).load())
            state[:] = other, state[1] >> 8, state[2] + 8
        return state[0]


class _Selector:
    """`x` holds the input's lines, each in one piece."""

    def __init__(self, node: Node, op: TopK, x: Value, machine: Machine) -> None:
        self.node, self.op, self.x, length = node, op, x, node.inputs[0].shape[op.axis]
        lines = product(size for axis, size in enumerate(node.inputs[0].shape) if axis != op.axis)
        dtype = np.dtype(np.int64 if x.dtype.itemsize > 4 else np.int32)
        self.lanes = lanes = machine.target.lanes(dtype)
        self.k, self.rows = row_kernel(machine, "top k", lines, 30 + length // 4 + 60 * op.count)
        capacity = minimum((ceil_div(2 * op.count, lanes) + 1) * lanes, length)
        self.buffer, self.holds_all = _Buffer(self.k, dtype, capacity), capacity == length
        self.length, self.count = self.k.size(length), self.k.size(op.count)

    def _keys(self, stored: Var) -> Var:
        k, encoding, dtype = self.k, self.x.encoding, self.buffer.keys.dtype
        if encoding.is_half or stored.is_float:
            real = to_real(k, stored, encoding) + 0.0  # So that -0 and 0 are one.
            keys = k.select(real != real, int(np.iinfo(dtype).max), ordered(real.view(dtype)))
        else:
            wraps = stored.dtype.kind == "u" and stored.dtype.itemsize == dtype.itemsize
            keys = stored.to(dtype) ^ int(np.iinfo(dtype).min) if wraps else stored.to(dtype)
        return ~keys if self.op.largest else keys

    def generate(self) -> Kernel:
        k, buffer, (values, indices), axis = self.k, self.buffer, self.node.outputs, self.op.axis
        shape = product(values.shape[:axis]), product(values.shape[axis + 1 :])
        epilogue = Epilogue.plain(k, values, axis + 1)
        with k.when(isinstance(self.count, int) or self.count > 0):
            for line in self.rows:
                source, (outer, column) = k.input(self.x) + line * self.length, unravel(k, line, shape)
                positions = buffer.positions + self._select(source)
                for rank in k.range(self.count):
                    position, row = (positions + rank).load().to(np.int64), outer * self.count + rank
                    stored = (source + position).load()
                    result = stored if values.encoding == self.x.encoding else to_real(k, stored, self.x.encoding)
                    epilogue.store([result], [Place(row, column, 1)])
                    (k.output(indices) + row * k.size(shape[1]) + column).store(position)
        return k

    def _select(self, source: Pointer) -> Var:
        """Gives the side of the buffer that begins with the line's best."""
        k, buffer, lanes = self.k, self.buffer, self.lanes
        for at, ((_, count),) in spans(k, buffer.capacity, lanes):
            positions = k.vector(range(lanes), np.int32) + k.index(at).to(np.int32)
            buffer.put(at, self._keys((source + at).load(lanes, count)), positions)
        if self.holds_all:
            return buffer.sort(k.full(0), k.index(self.length))
        state = [k.full(0), k.index(buffer.capacity), k.index(buffer.capacity), k.full(True, bool)]
        for _ in k.repeat(lambda: state[3], state):
            side = buffer.sort(state[0], state[1])
            held, seen = self._gather(source, side, state[2])
            state[:] = side, held, seen, held > self.count
        return state[0]

    def _gather(self, source: Pointer, side: Var, seen: Var) -> list[Var]:
        """Add better elements until the buffer is full. Gives how many it holds, and how many have been looked at."""
        k, buffer, lanes = self.k, self.buffer, self.lanes
        worst, spilled = (buffer.keys + side + self.count - 1).load(), k.local(buffer.keys.dtype, lanes)
        state = [k.index(self.count), seen]
        for _ in k.repeat(lambda: (state[1] < self.length) & (state[0] + lanes <= buffer.capacity), state):
            start, held = k.min(state[1], self.length - lanes), state[:1]  # The last vector overlaps the one before it.
            keys = self._keys((source + start).load(lanes))
            with k.when((word := word_of(keys < worst)) != 0, held):
                spilled.store(keys)
                for lane in set_bits(k, word & k.full(-1) << state[1] - start, held):
                    buffer.put(side + held[0], (spilled + lane).load(), (start + lane).to(np.int32))
                    held[0] += 1
            state[:] = held[0], state[1] + lanes
        return state


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    (x,), op = node.inputs, node.op
    assert isinstance(op, TopK)
    move = Transpose((*range(op.axis), *range(op.axis + 1, x.rank), op.axis))
    if product(x.shape[op.axis + 1 :]) == 1:
        return [_Selector(node, op, x, machine).generate()]
    lines = Value(move.infer(x.type))
    moving = map_kernels.FAMILY.generate(Group(Node(move, [x], [lines])), machine)
    return [*moving, _Selector(node, op, lines, machine).generate()]


FAMILY = Family((TopK,), _generate, declines_per_axis, takes_tail=False)
