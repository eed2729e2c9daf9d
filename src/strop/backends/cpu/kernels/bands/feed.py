"""The first stage of a chain: it brings rows of a tensor into the form that the next stage reads."""

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.kernels.bands.stage import Axis, Geometry, Plane, Share, Sink, Stage
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.targets import Target
from strop.graph import Node, Value
from strop.graph.dims import typical
from strop.ops.elementwise import Elementwise
from strop.plan.fusion import Group


def copy_of(value: Value) -> Group:
    return Group(tail=[Node(Elementwise("identity"), [value], [Value(value.type)])])


class Feed(Stage):
    """Computes a pointwise group, which may be a mere copy, for a stage of the given geometry."""

    name = ""

    def __init__(self, group: Group, consumer: Geometry, target: Target) -> None:
        y, x = (Axis(axis.size, axis.size) for axis in (consumer.y, consumer.x))
        super().__init__(group, Geometry(consumer.images, y, x, consumer.channels, consumer.channels))
        self.target = target

    def estimate(self, rows: int) -> float:
        elements = rows * typical(self.geometry.x.size) * self.geometry.channels
        return elements / self.target.lanes() * (0.5 + 0.5 * len(self.group.tail))

    def emit(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> None:
        channels, width, lanes = self.geometry.channels, k.size(self.geometry.x.size), self.target.lanes()

        def run(y: Index, x: Index, start: Index, count: int) -> None:
            places = [sink.place(y, x, start, min(lanes, count - at), offset=at) for at in range(0, count, lanes)]
            sink.store([], places, lanes=lanes if count > 1 else 1)

        # Short rows that follow each other without a gap are taken as one.
        is_joined = sink.is_flat and sink.plane.is_dense and typical(self.geometry.x.size) * channels < 16 * lanes
        for y in [top] if is_joined else k.range(top, bottom):
            for x in [0] if sink.is_flat else k.range(width):
                length = (bottom - top if is_joined else 1) * width * channels if sink.is_flat else channels
                if not isinstance(length, Var):
                    for start, count in k.tiles(length, 4 * lanes):
                        run(y, x, start, count)
                    continue
                # The last piece starts early, unless the row is shorter than one piece.
                is_long = length >= 4 * lanes
                for start in k.range(0, k.select(is_long, length, 0), 4 * lanes):
                    run(y, x, k.min(start, length - 4 * lanes), 4 * lanes)
                if channels < 4 * lanes:
                    for start in k.range(0, k.select(is_long, 0, length), channels):
                        run(y, x, start, channels)
