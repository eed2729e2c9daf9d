"""Non-maximum suppression. Candidates are taken best first, and each is compared only with the boxes kept so far."""

import math

import numpy as np

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.kernels.bits import lanes_before, lowest_bit, ordered, set_bits, word_of
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_per_axis
from strop.backends.cpu.kernels.sweep import row_kernel, spans
from strop.graph import Dim, Node
from strop.graph.dims import minimum
from strop.ops.detection import SuppressBoxes
from strop.plan.fusion import Group

_BLOCK = 64
_GONE = -(2**31)


class _Queue:
    """Scores by position, with the highest of each block beside them, so that finding the best reads few."""

    def __init__(self, k: Kernel, capacity: Dim) -> None:
        self.k, self.lanes = k, k.target.lanes()
        self.keys = k.scratch(np.int32, capacity + _BLOCK)
        self.tops = k.scratch(np.int32, capacity // _BLOCK + 1 + self.lanes)

    def put(self, position: Index, score: Var, is_alive: Var | bool = True) -> None:
        (self.keys + position).store(self.k.select(is_alive, ordered((score + 0.0).view(np.int32)), _GONE))

    def close(self, count: Var) -> Var:
        """After the last `put`. Gives the number of blocks."""
        k, blocks = self.k, (count + (_BLOCK - 1)) // _BLOCK
        (self.keys + count).store(k.full(_GONE, np.int32, _BLOCK))
        for block in k.range(blocks):
            self.refresh(block)
        (self.tops + blocks).store(k.full(_GONE, np.int32, self.lanes))
        return blocks

    def refresh(self, block: Index) -> None:
        (self.tops + block).store(self.k.fold((self.keys + block * _BLOCK).load(_BLOCK), self.k.max))

    def remove(self, position: Var) -> None:
        """Whole vectors are stored, since a load of one would have to wait for a store of less."""
        k, block = self.k, position // _BLOCK
        is_gone = k.vector(range(_BLOCK), np.int32) == (position - block * _BLOCK).to(np.int32)
        keys = k.select(is_gone, _GONE, (self.keys + block * _BLOCK).load(_BLOCK))
        (self.keys + block * _BLOCK).store(keys)
        tops = self.tops + (block & -self.lanes)
        is_own = k.vector(range(self.lanes), np.int32) == (block & self.lanes - 1).to(np.int32)
        tops.store(k.select(is_own, k.fold(keys, k.max), tops.load(self.lanes)))

    def highest(self, blocks: Var) -> Var:
        k, top = self.k, [self.k.full(_GONE, np.int32, self.lanes)]
        for at in k.range(0, blocks, self.lanes, top):
            top[0] = k.max(top[0], (self.tops + at).load(self.lanes))
        return k.fold(top[0], k.max)

    def find(self, key: Var, blocks: Var) -> Var:
        """The first position that holds the highest key."""
        k, first = self.k, [self.k.full(0)]
        for at in k.range(0, blocks, self.lanes, first, lambda: first[0] < 0):
            found = word_of((self.tops + at).load(self.lanes) == key)
            first[0] = k.select(found != 0, lowest_bit(found) + at, -1)
        start = first[0] * _BLOCK
        return start + lowest_bit(word_of((self.keys + start).load(_BLOCK) == key))


class _Suppressor:
    def __init__(self, node: Node, op: SuppressBoxes, machine: Machine) -> None:
        self.node, self.op, self.lanes = node, op, machine.target.lanes()
        batch, self.classes, self.boxes = node.inputs[1].shape
        self.k, self.rows = row_kernel(
            machine, "suppress boxes", batch * self.classes, self.boxes + 100 * minimum(op.limit, self.boxes)
        )
        k = self.k
        self.queue = _Queue(k, self.boxes)
        # Each candidate's box, and how many of the kept boxes its score has been lowered for.
        self.numbers, self.compared = (k.scratch(np.int32, self.boxes) for _ in range(2))
        self.kept_corners = [k.scratch(np.float32, self.boxes + self.lanes) for _ in range(4)]
        self.overlap, self.least, self.sigma = (load_real(k, k.input(x), x.encoding, 1) for x in node.inputs[2:])
        self.is_soft = (sigma := node.inputs[4]).constant is None or sigma.encoding.decode(sigma.constant) > 0
        self.epilogue = Epilogue.plain(k, node.outputs[1])

    def _passes(self, score: Var) -> Var:
        return score >= self.least if self.op.keeps_equal_score else score > self.least

    def generate(self) -> Kernel:
        k, limit = self.k, self.k.size(self.op.limit)
        for row in self.rows:
            blocks = self.queue.close(self._collect(row))
            state = [k.full(0), self.queue.highest(blocks)]
            for _ in k.repeat(lambda: (state[0] < limit) & (state[1] != _GONE), state):  # noqa: B023
                is_kept = self._judge(row, self.queue.find(state[1], blocks), ordered(state[1]), state[0])
                state[:] = state[0] + is_kept.to(np.int64), self.queue.highest(blocks)
            for rank in k.range(state[0], limit):
                self._write(row, rank, k.full(-1, np.int32), k.full(0, np.float32))
        return k

    def _write(self, row: Index, rank: Index, number: Var, score: Var) -> None:
        (self.k.output(self.node.outputs[0]) + row * self.k.size(self.op.limit) + rank).store(number)
        self.epilogue.store([score], [Place(row, rank, 1)])

    def _collect(self, row: Index) -> Var:
        """Queue the boxes whose scores pass, and give their count."""
        k, scores, length, count = self.k, self.node.inputs[1], self.k.size(self.boxes), [self.k.full(0)]
        source = k.input(scores) + row * length
        for at, vectors in spans(k, length, self.lanes, _BLOCK // self.lanes, count):
            word = k.full(0)
            for offset, lanes in vectors:
                passes = self._passes(load_real(k, source + at + offset, scores.encoding, self.lanes, lanes))
                word |= (word_of(passes) & lanes_before(k, lanes, self.lanes)) << offset
            for number in (at + bit for bit in set_bits(k, word, count)):
                self.queue.put(count[0], load_real(k, source + number, scores.encoding, 1))
                (self.numbers + count[0]).store(number.to(np.int32))
                (self.compared + count[0]).store(k.full(0, np.int32))
                count[0] += 1
        return count[0]

    def _judge(self, row: Index, position: Var, bits: Var, kept: Var) -> Var:
        """Keep the best candidate, drop it, or queue it again with a lower score. Gives whether it was kept."""
        k, boxes, score = self.k, self.node.inputs[0], bits.view(np.float32)
        number, first = (self.numbers + position).load(), k.divmod(row, k.size(self.classes))[0] * k.size(self.boxes)
        box = load_real(k, k.input(boxes) + (first + number.to(np.int64)) * 4, boxes.encoding, 4)
        ends = box.part(0, 2), box.part(2, 2)
        corners = [end.part(axis) for end in (k.math.minimum(*ends), k.math.maximum(*ends)) for axis in (0, 1)]
        if self.is_soft:
            is_dropped, squares = self._compare(corners, (self.compared + position).load().to(np.int64), kept)
            is_lowered = (self.sigma > 0) & (squares > 0)
            lowered = score * k.math.exp(-0.5 / self.sigma * squares)
            self.queue.put(position, lowered, ~is_dropped & is_lowered & self._passes(lowered))
            self.queue.refresh(position // _BLOCK)
            (self.compared + position).store(kept.to(np.int32))
            is_kept = ~is_dropped & ~is_lowered
        else:  # The next candidate is then found while this one is still being compared.
            self.queue.remove(position)
            is_kept = ~self._compare(corners, k.full(0), kept)[0]
        with k.when(is_kept):
            self._write(row, kept, number, score)
            for coordinates, coordinate in zip(self.kept_corners, corners, strict=True):
                (coordinates + kept).store(coordinate)
        return is_kept

    def _compare(self, own: list[Var], start: Var, stop: Var) -> tuple[Var, Var]:
        """Whether one of these kept boxes drops a box, and the sum of its squared overlaps with them."""
        k, lanes = self.k, self.lanes
        totals = [k.full(-math.inf, np.float32, lanes), k.full(0, np.float32, lanes)]
        for at in k.range(start, stop, lanes, totals):
            other = [(coordinates + at).load(lanes) for coordinates in self.kept_corners]
            height, width = (k.min(other[n + 2], own[n + 2]) - k.max(other[n], own[n]) for n in (0, 1))
            shared = k.max(height, 0) * k.max(width, 0)
            overlap = shared / (_area(other) + _area(own) - shared)
            overlap = k.select(k.first_lanes(stop - at, lanes) & (overlap > 0), overlap, 0)
            totals[:] = k.max(totals[0], overlap), k.fma(overlap, overlap, totals[1])
        most = k.fold(totals[0], k.max)
        is_dropped = most >= self.overlap if self.op.drops_equal_overlap else most > self.overlap
        return is_dropped & (start < stop), k.fold(totals[1], Var.__add__)


def _area(corners: list[Var]) -> Var:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    assert isinstance(node.op, SuppressBoxes)
    return [_Suppressor(node, node.op, machine).generate()]


FAMILY = Family((SuppressBoxes,), _generate, declines_per_axis, takes_tail=False)
