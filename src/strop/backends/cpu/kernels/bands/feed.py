"""The first stage of a chain: it brings rows of a tensor into the form that the next stage reads."""

from collections.abc import Iterator, Sequence

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.bands.stage import Axis, Geometry, Plane, Share, Sink, Stage
from strop.backends.cpu.kernels.bands.views import Reader, Run, Views, groups_behind, main_input
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.sweep import Sweep
from strop.backends.cpu.targets import Target
from strop.graph import Node, Op, Value
from strop.graph.dims import typical
from strop.ops.elementwise import Elementwise
from strop.plan.fusion import Group
from strop.plan.tails import broadcast_runs

# So many vectors of 32 bits fill one of bytes.
_BATCH = 4


def _copy_of(value: Value) -> Node:
    return Node(Elementwise("identity"), [value], [Value(value.type)])


def _pieces(k: Kernel, length: Index, size: int, unit: int = 1) -> Iterator[tuple[Index, int]]:
    """`(start, count)` of pieces that cover a length of whole units."""
    if not isinstance(length, Var):
        yield from k.tiles(length, size)
        return
    # The last piece starts early, unless the length is shorter than one piece.
    is_long = length >= size
    for start in k.range(0, k.select(is_long, length, 0), size):
        yield k.min(start, length - size), size
    if unit < size:
        for start in k.range(0, k.select(is_long, 0, length), unit):
            yield start, unit


class Feed(Stage):
    """Copies a tensor, or computes one of `views`, for a stage of the given geometry."""

    name = ""

    def __init__(self, value: Value, views: Views, consumer: Geometry, target: Target) -> None:
        y, x = (Axis(axis.size, axis.size) for axis in (consumer.y, consumer.x))
        geometry = Geometry(consumer.images, y, x, consumer.channels, consumer.channels, consumer.is_matrix)
        super().__init__(views.get(value) or Group(tail=[_copy_of(value)]), geometry)
        self.value, self.views, self.target = value, views, target
        behind = groups_behind(value, views)
        self.tensor = next(x for group in behind or [self.group] for x in group.inputs if x not in views)

    def estimate(self, rows: int) -> float:
        elements = rows * typical(self.geometry.x.size) * self.geometry.channels
        return elements / self.target.lanes() * (0.5 + 0.5 * len(self.group.tail))

    def _is_even(self) -> bool:
        """Whether each input goes on from one row to the next as it does from pixel to pixel."""
        shape, first = self.group.output.shape, 0 if self.geometry.is_matrix else 1
        return all(len(broadcast_runs(x, shape, first, len(shape) - 1)) <= 1 for x in self.group.side_inputs)

    def emit(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> None:
        if self.group.head is None and main_input(self.group, self.views) is None:
            # Short rows that follow each other without a gap are taken as one.
            is_short = typical(self.geometry.x.size) * self.geometry.channels < 16 * self.target.lanes()
            is_joined = sink.plane.is_dense and is_short and self._is_even()
            for y in [top] if is_joined else k.range(top, bottom):
                width = (bottom - top if is_joined else 1) * k.size(self.geometry.x.size)
                _Row(k, sink, y, None).emit(width)
            return
        runs = Reader(k, self.views, sink.image).runs(self.value)
        sinks = [
            sink.through(Group(Node(Op(), [], [run.loaded]), list(run.tail or [_copy_of(run.loaded)]))) for run in runs
        ]
        for y in k.range(top, bottom):
            for run, own in zip(runs, sinks, strict=True):
                _Row(k, own, y, run).emit(k.size(self.geometry.x.size))


class _Row:
    """One row of a run. Without a run, of a group that loads all its inputs by itself."""

    def __init__(self, k: Kernel, sink: Sink, y: Index, run: Run | None) -> None:
        self.k, self.sink, self.y, self.run = k, sink, y, run
        self.lanes, self.start = k.target.lanes(), run.row(y) if run else None
        self.first, self.channels = (run.channel, run.count) if run else (0, sink.plane.channels)

    def emit(self, width: Index) -> None:
        k, run, lanes, channels = self.k, self.run, self.lanes, self.channels
        is_unbroken = channels == self.sink.plane.channels and (run is None or run.step == channels)
        if run and run.plane != 1:
            narrows = self.sink.plane.origin.dtype.itemsize < 4
            for x, pixels in _pieces(k, width, lanes * (_BATCH if narrows else 1)):
                self._store(x, 0, self._across(pixels * channels), self._interleaved(x, pixels))
        elif is_unbroken and self.sink.is_flat:
            for start, count in _pieces(k, width * channels, _BATCH * lanes, channels):
                self._move(0, start, self._across(count))
        elif channels >= _BATCH * lanes:
            for x in k.range(width):
                for start, count in k.tiles(channels, _BATCH * lanes):
                    self._move(x, start, self._within_pixel(count))
        else:
            wraps = is_unbroken and channels % lanes != 0
            most = Sweep((), 1, channels, lanes, _BATCH, wraps).rows_at_once
            for x, pixels in _pieces(k, width, most):
                each = [(pixel, at, count) for pixel in range(pixels) for _, at, count in self._within_pixel(channels)]
                self._move(x, 0, self._across(pixels * channels) if wraps else each)

    def _across(self, count: int) -> list[tuple[int, int, int]]:
        """The vectors that cover neighbouring elements, each as (further pixels, offset, count)."""
        return [(0, at, min(self.lanes, count - at)) for at in range(0, count, self.lanes)]

    def _within_pixel(self, count: int) -> list[tuple[int, int, int]]:
        """The same, but a last vector that would be stored in pieces moves back to overlap the one before it."""
        *whole, (_, _, rest) = self._across(count)
        width = 1 << (rest - 1).bit_length()
        return [*whole, (0, count - width, width)] if width <= self.channels else self._across(count)

    def _pixel(self, x: Index) -> Pointer:
        assert self.run is not None and self.start is not None
        return self.start + self.run.column(x)

    def _interleaved(self, x: Index, pixels: int) -> list[Var]:
        assert self.run is not None
        k, channels, vectors = self.k, self.channels, []
        for first in range(0, pixels, self.lanes):
            count = min(self.lanes, pixels - first)
            starts = [self._pixel(x) + channel * k.size(self.run.plane) + first for channel in range(channels)]
            planes = k.concat([start.load(count) for start in starts])
            whole = planes.shuffle(channel * count + pixel for pixel in range(count) for channel in range(channels))
            vectors += [whole.part(at, self.lanes) for at in range(0, count * channels, self.lanes)]
        return vectors

    def _move(self, x: Index, start: Index, vectors: Sequence[tuple[int, int, int]]) -> None:
        loads = [(self._pixel(x + pixel) + start + at).load(self.lanes, n) for pixel, at, n in vectors if self.run]
        self._store(x, start, vectors, loads)

    def _store(self, x: Index, start: Index, vectors: Sequence[tuple[int, int, int]], loads: Sequence[Var]) -> None:
        places = [self.sink.place(self.y, x, start + self.first, count, pixel, at) for pixel, at, count in vectors]
        is_scalar = not loads and len(vectors) == vectors[0][2] == 1
        self.sink.store(loads, places, lanes=1 if is_scalar else self.lanes)
