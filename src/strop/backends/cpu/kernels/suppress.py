"""Non-maximum suppression."""

import math

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_per_axis
from strop.backends.cpu.kernels.sweep import row_kernel
from strop.graph import Node
from strop.ops.detection import SuppressBoxes
from strop.plan.fusion import Group

_NONE = 2**31 - 1


class _Suppressor:
    """Works on the candidates of one class, in arrays by coordinate. A dropped one's score becomes NaN."""

    def __init__(self, node: Node, op: SuppressBoxes, machine: Machine) -> None:
        self.node, self.op, self.lanes = node, op, machine.target.lanes()
        batch, self.classes, self.boxes = node.inputs[1].shape
        self.k, self.rows = row_kernel(machine, "suppress boxes", batch * self.classes, 10 * self.boxes)
        k = self.k
        self.scores, *self.corners = (k.scratch(np.float32, self.boxes + self.lanes) for _ in range(5))
        self.numbers = k.scratch(np.int32, self.boxes)
        self.overlap, self.least, self.sigma = (load_real(k, k.input(x), x.encoding, 1) for x in node.inputs[2:])

    def _passes(self, score: Var) -> Var:
        return score >= self.least if self.op.keeps_equal_score else score > self.least

    def generate(self) -> Kernel:
        k, limit = self.k, self.k.size(self.op.limit)
        epilogue = Epilogue.plain(k, self.node.outputs[1])
        for row in self.rows:
            remaining = [self._collect(row)]
            for rank in k.range(limit, carry=remaining):
                best = self._best(remaining[0])
                kept = [k.full(-1, np.int32), k.full(0, np.float32)]
                with k.when(best != _NONE, kept):
                    kept[:] = (self.numbers + best).load(), (self.scores + best).load()
                    self._drop_near(best, remaining[0])
                (k.output(self.node.outputs[0]) + row * limit + rank).store(kept[0])
                epilogue.store(kept[1:], [Place(row, rank, 1)])
                remaining[0] = k.select(best != _NONE, remaining[0], 0)
        return k

    def _collect(self, row: Index) -> Var:
        """Gather the boxes whose scores pass, and give their count."""
        k, (boxes, scores), length = self.k, self.node.inputs[:2], self.k.size(self.boxes)
        first, count = k.divmod(row, k.size(self.classes))[0] * length, [k.full(0)]
        for at in k.range(length, carry=count):
            score = load_real(k, k.input(scores) + row * length + at, scores.encoding, 1)
            with k.when(self._passes(score), count):
                box = load_real(k, k.input(boxes) + (first + at) * 4, boxes.encoding, 4)
                ends = box.part(0, 2), box.part(2, 2)
                ordered = k.concat([k.math.minimum(*ends), k.math.maximum(*ends)])
                for lane, coordinate in enumerate(self.corners):
                    (coordinate + count[0]).store(ordered.part(lane))
                (self.scores + count[0]).store(score)
                (self.numbers + count[0]).store(k.index(at).to(np.int32))
                count[0] += 1
        (self.scores + count[0]).store(k.full(math.nan, np.float32, self.lanes))
        return count[0]

    def _best(self, count: Var) -> Var:
        """The position of the first of the highest scores, or `_NONE`."""
        k, lanes = self.k, self.lanes
        top, first = [k.full(-math.inf, np.float32, lanes)], [k.full(_NONE, np.int32, lanes)]
        for at in k.range(0, count, lanes, top):
            top[0] = k.max(top[0], (self.scores + at).load(lanes))
        highest = k.fold(top[0], k.max)
        for at in k.range(0, count, lanes, first):
            positions = k.vector(range(lanes), np.int32) + k.index(at).to(np.int32)
            first[0] = k.min(first[0], k.select((self.scores + at).load(lanes) == highest, positions, _NONE))
        return k.fold(first[0], k.min)

    def _drop_near(self, best: Var, count: Var) -> None:
        k, lanes = self.k, self.lanes
        own = [(coordinate + best).load().splat(lanes) for coordinate in self.corners]
        (self.scores + best).store(k.full(math.nan, np.float32))
        for at in k.range(0, count, lanes):
            other = [(coordinate + at).load(lanes) for coordinate in self.corners]
            height, width = (
                k.math.minimum(other[axis + 2], own[axis + 2]) - k.math.maximum(other[axis], own[axis])
                for axis in (0, 1)
            )
            shared = k.max(height, 0) * k.max(width, 0)
            overlap = k.select(shared > 0, shared / (_area(other) + _area(own) - shared), 0)
            self._rescore(self.scores + at, overlap)

    def _rescore(self, scores: Pointer, overlap: Var) -> None:
        k = self.k
        drops = overlap >= self.overlap if self.op.drops_equal_overlap else overlap > self.overlap
        result = [k.select(drops, math.nan, scores.load(self.lanes))]
        with k.when(self.sigma > 0, result):
            softened = result[0] * k.math.exp(-0.5 / self.sigma * overlap * overlap)
            result[0] = k.select(self._passes(softened), softened, math.nan)
        scores.store(result[0])


def _area(corners: list[Var]) -> Var:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    assert isinstance(node.op, SuppressBoxes)
    return [_Suppressor(node, node.op, machine).generate()]


FAMILY = Family((SuppressBoxes,), _generate, declines_per_axis, takes_tail=False)
