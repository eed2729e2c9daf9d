"""Images that are never stored: a `Feed` reads their pixels from the tensors that they would be made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from strop.backends.cpu.emit import Index, Pointer
from strop.backends.cpu.kernels.assemble import folded_index
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.resize import resizer
from strop.backends.cpu.kernels.sweep import offset_of, strides_of, unravel
from strop.graph import Dim, Node, Value
from strop.graph.dims import product
from strop.ops.elementwise import Elementwise
from strop.ops.movement import Concat, Pad, Slice, Transpose
from strop.ops.resize import Resize
from strop.passes.axes import matching_runs
from strop.plan.fusion import Group

Views = Mapping[Value, Group]
"""The group that defines each tensor that is not stored."""
Digits = list[tuple[Dim, Dim]]
"""An axis that is made of several in memory: the size and stride of each, the slowest first."""


@dataclass(frozen=True)
class Run:
    """Neighbouring channels of an image that come from one tensor, through the pointwise nodes of `tail`."""

    channel: int
    count: int
    loaded: Value
    """What the elements in memory are to the tail."""
    row: Callable[[Index], Pointer]
    column: Callable[[Index], Index]
    """From the start of a row to a pixel."""
    step: Dim | None
    """Between neighbouring pixels, if it is even."""
    plane: Dim = 1
    """Between neighbouring channels."""
    tail: tuple[Node, ...] = ()

    def through(self, given: Value, tail: Sequence[Node]) -> "Run":
        """The run as elements of `given`, with more nodes after it."""
        if not self.tail:  # Under a name of its own, since later nodes may read `given` at other places.
            loaded = Value(given.type) if tail else given
            nodes = (replace(node, inputs=[loaded if x is given else x for x in node.inputs]) for node in tail)
            return replace(self, loaded=loaded, tail=tuple(nodes))
        last = self.tail[-1].output
        link = [] if last is given else [Node(Elementwise("identity"), [last], [given])]
        return replace(self, tail=(*self.tail, *link, *tail))


def main_input(group: Group, views: Views) -> Value | None:
    """The view, if any, that a group without a head reads."""
    return next((value for value in group.side_inputs if value in views), None)


def is_picking(resize: Node) -> bool:
    """Whether each pixel of a resized image is a pixel of its input, code for code."""
    op = resize.op
    assert isinstance(op, Resize)
    is_nearest = op.mode == "nearest" and op.coordinates != "tf_crop_and_resize"
    return is_nearest and resize.output.encoding == resize.inputs[0].encoding


def groups_behind(value: Value, views: Views) -> list[Group]:
    """The groups that reading a tensor stands for, earliest first."""
    if value not in views:
        return []
    return [*(group for source in views[value].inputs for group in groups_behind(source, views)), views[value]]


def digits_of(transposed: Node, image: Value) -> list[Digits]:
    """Where each axis of a transposition's result, reshaped to an image, lies in its input."""
    assert isinstance(transposed.op, Transpose)
    strides, shape = strides_of(transposed.inputs[0].shape), transposed.output.shape
    digits: list[Digits] = [[] for _ in image.shape]
    for before, after in matching_runs(shape, image.shape):
        if len(after) > 1:
            return []
        digits[after[0]] = [(shape[axis], strides[transposed.op.permutation[axis]]) for axis in before]
    return digits


class Reader:
    """Finds the runs of [images, rows, columns, channels] tensors within one image."""

    def __init__(self, k: Kernel, views: Views, image: Index) -> None:
        self.k, self.views, self.image = k, views, image

    def runs(self, value: Value) -> list[Run]:
        return [self._tabulated(run, value.shape[2]) if run.step is None else run for run in self._runs(value)]

    def _tabulated(self, run: Run, width: Dim) -> Run:
        """Pixels at uneven distances are found once for all rows."""
        k, columns = self.k, self.k.scratch(np.int64, width)
        for x in k.range(k.size(width)):
            (columns + x).store(k.index(run.column(x)))
        return replace(run, column=lambda x: (columns + x).load())

    def _runs(self, value: Value) -> list[Run]:
        if (group := self.views.get(value)) is None:
            axes = zip(value.shape, strides_of(value.shape), strict=True)
            return [self._laid_out(value, value, [[axis] for axis in axes])]
        if (node := group.head) is None:
            source = main_input(group, self.views) or next(x for x in group.side_inputs if x.constant is None)
            return [run.through(source, group.tail) for run in self._runs(source)]
        if isinstance(node.op, Concat):
            runs = self._joined(node.inputs)
        elif isinstance(node.op, Slice):
            runs = self._sliced(node.op, node.inputs[0])
        elif isinstance(node.op, Pad):
            runs = self._mirrored(node.op, node.inputs[0])
        elif isinstance(node.op, Resize):
            runs = self._resized(node.op, node.inputs[0]) if is_picking(node) else [self._interpolated(node)]
        else:
            runs = [self._transposed(group)]
        return [run.through(node.output, group.tail) for run in runs]

    def _laid_out(self, stored: Value, image: Value, digits: Sequence[Digits]) -> Run:
        k = self.k

        def offset(axis: int, index: Index) -> Index:
            sizes, strides = [size for size, _ in digits[axis]], [stride for _, stride in digits[axis]]
            return offset_of(k, unravel(k, index, sizes), strides)

        start = k.input(stored) + offset(0, self.image)
        step = digits[2][0][1] if len(digits[2]) == 1 else None
        plane = digits[3][0][1] if digits[3] else 1
        return Run(0, int(image.shape[3]), stored, lambda y: start + offset(1, y), partial(offset, 2), step, plane)

    def _transposed(self, group: Group) -> Run:
        """A transposition, or the reshape after one. Pointwise nodes may come before it and after it."""
        assert group.head is not None
        moved = group if isinstance(group.head.op, Transpose) else self.views[group.head.inputs[0]]
        assert moved.head is not None
        source = moved.head.inputs[0]
        before = self.views.get(source)
        stored = next(x for x in before.side_inputs if x.constant is None) if before else source
        run = self._laid_out(stored, group.output, digits_of(moved.head, group.output))
        run = run.through(stored, before.tail) if before else run
        return run if moved is group else run.through(moved.head.output, moved.tail)

    def _joined(self, parts: Sequence[Value]) -> list[Run]:
        runs, start = [], 0
        for part in parts:
            runs += [replace(run, channel=start + run.channel) for run in self._runs(part) if run.count]
            start += int(part.shape[3])
        return runs

    def _sliced(self, op: Slice, whole: Value) -> list[Run]:
        top, left, first = self.k.size(op.starts[1]), self.k.size(op.starts[2]), int(op.starts[3])

        def cut(run: Run, start: int, stop: int) -> Run:
            return replace(
                run,
                channel=start - first,
                count=stop - start,
                row=lambda y: run.row(top + y * op.steps[1]) + (start - run.channel),
                column=lambda x: run.column(left + x * op.steps[2]),
                step=None if run.step is None else run.step * op.steps[2],
            )

        spans = [
            (run, max(run.channel, first), min(run.channel + run.count, first + int(op.shape[3])))
            for run in self._runs(whole)
        ]
        return [cut(run, start, stop) for run, start, stop in spans if start < stop]

    def _interpolated(self, node: Node) -> Run:
        """Each row is computed into a line of scratch."""
        k, image = self.k, node.output
        maker, line = resizer(k, Group(node), []), k.scratch(image.dtype, product(image.shape[2:]))

        def row(y: Index) -> Pointer:
            maker.emit_row(0, [self.image, y], line)
            return line

        channels = int(image.shape[3])
        return Run(0, channels, image, row, lambda x: x * channels, channels)

    def _resized(self, op: Resize, small: Value) -> list[Run]:
        k = self.k

        def nearest(axis: int, at: Index) -> Index:
            old, new = k.size(small.shape[axis + 1]), k.size(op.size[axis])
            place, before, after = (k.index(number).to(np.float32) for number in (at, old, new))
            ((index, _),) = op.taps(k.math, axis, place, before, after, 0)
            return k.min(k.math.cast(index, np.int32).to(np.int64), old - 1)

        return self._picked(small, nearest)

    def _mirrored(self, op: Pad, inner: Value) -> list[Run]:
        k = self.k

        def inside(axis: int, at: Index) -> Index:
            return folded_index(k, op.mode, k.index(at - k.size(op.pads[axis + 1][0])), k.size(inner.shape[axis + 1]))

        return self._picked(inner, inside)

    def _picked(self, value: Value, pick: Callable[[int, Index], Index]) -> list[Run]:
        """The image whose rows (axis 0) and columns (axis 1) are those of another that `pick` names."""

        def moved(run: Run) -> Run:
            return replace(run, row=lambda y: run.row(pick(0, y)), column=lambda x: run.column(pick(1, x)), step=None)

        return [moved(run) for run in self._runs(value)]
