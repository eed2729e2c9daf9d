"""What all stages share: their geometry, the rows that they read, and where they write."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import Storage
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Kernel
from strop.graph import Dim, Node
from strop.graph.dims import product, typical
from strop.ops.reduction import Pool
from strop.ops.window import Windowed, reach
from strop.plan.fusion import Group
from strop.plan.tails import columns_axis


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis, from `size` inputs to `outputs` results."""

    size: Dim
    outputs: Dim
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    counted: tuple[Dim, Dim] = (0, 0)
    """The padding that an average counts."""

    @cached_property
    def reach(self) -> int:
        return reach(self.taps, self.dilation)

    @property
    def is_padded(self) -> bool:
        return (self.before, self.after) != (0, 0)

    @property
    def is_single(self) -> bool:
        return self.size == 1 and not self.is_padded


@dataclass(frozen=True)
class Geometry:
    """Any layer as a 2-D one. A sequence, or the rows of a matrix, is an image one pixel wide."""

    images: Dim
    y: Axis
    x: Axis
    channels: int
    output_channels: int
    is_matrix: bool = False

    @property
    def pixels(self) -> int:
        """Per output image, for cost models."""
        return typical(self.y.outputs) * typical(self.x.outputs)

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps


def geometry_of(node: Node) -> Geometry:
    op, source, result = node.op, node.inputs[0].shape, node.output.shape
    if not isinstance(op, Windowed):
        rows = product(source[:-1])
        return Geometry(1, Axis(rows, rows), Axis(1, 1), int(node.inputs[1].shape[-2]), int(result[-1]), is_matrix=True)
    window = op.window if isinstance(op, Pool) else node.inputs[1].shape[1:-1]
    counted = (op.counted if isinstance(op, Pool) else None) or [(0, 0)] * len(window)
    axes = [
        Axis(source[at + 1], result[at + 1], int(taps), op.strides[at], op.dilations[at], *op.pads[at], counted[at])
        for at, taps in enumerate(window)
    ]
    axes, channels = [axis for axis in axes if not axis.is_single], (int(source[-1]), int(result[-1]))
    if not axes:
        return Geometry(1, Axis(source[0], source[0]), Axis(1, 1), *channels, is_matrix=True)
    return Geometry(source[0], axes[0], axes[1] if axes[1:] else Axis(1, 1), *channels)


@dataclass(frozen=True)
class Plane:
    """Rows of pixels. `origin` is where row 0 would begin, even if only later rows are held."""

    origin: Pointer
    pitch: Index
    channels: int
    is_dense: bool
    """Each row follows the last without a gap."""
    is_scratch: bool
    """So reading a little too far is safe."""

    def at(self, y: Index, x: Index = 0) -> Pointer:
        return self.origin + y * self.pitch + x * self.channels


class Sink:
    """Takes a stage's results for one image through its epilogue into a plane."""

    def __init__(
        self, k: Kernel, group: Group, geometry: Geometry, storage: Storage, plane: Plane, image: Index
    ) -> None:
        self.plane, self.image, self._channels = plane, image, geometry.output_channels
        self.through = partial(Sink, k, geometry=geometry, storage=storage, plane=plane, image=image)
        """The sink of another group into the same plane."""
        self.is_flat = columns_axis(group) == 0 and plane.channels == self._channels
        """Whether one vector may hold several pixels."""
        self.epilogue = Epilogue(k, group, 0 if self.is_flat else None, storage, None if geometry.is_matrix else image)
        self._width = k.size(geometry.x.outputs)
        self._first_row = image * k.size(geometry.y.outputs)

    def place(self, y: Index, x: Index, channel: Index, count: int, further: int = 0, offset: int = 0) -> Place:
        """`count` channels of a pixel. Constant displacements, in pixels and channels, are cheaper kept apart."""
        pixel = (self._first_row + y) * self._width + x
        shift = further * self.plane.channels + offset
        address = self.plane.at(y, x) + channel + shift
        if self.is_flat:
            return Place(0, pixel * self._channels + channel + shift, count, address)
        return Place(pixel + further, channel + offset, count, address)

    def store(self, results: Sequence[Var], places: Sequence[Place], **how: Any) -> None:
        self.epilogue.store(results, places, **how)


@dataclass(frozen=True)
class Share:
    """Parts `start` to `stop` of a layer's output channels: of `parts` equal ones, or of slices of a given `width`."""

    start: Index = 0
    stop: Index = 1
    parts: int = 1
    width: int = 0

    def of(self, k: Kernel, count: int, channels: int) -> tuple[Index, Index]:
        """Its range among `count` units of so many channels."""
        if self.width:
            return self.start * (self.width // channels), k.min(self.stop * (self.width // channels), count)
        return self.start * count // self.parts, self.stop * count // self.parts

    @property
    def is_last(self) -> Var | bool:
        """The last part also takes the channels that fill no unit."""
        return self.stop == self.parts


class Stage:
    """One layer and its epilogue. It reads a plane in padded coordinates, and never checks a border."""

    name: str
    storage: Storage
    """The form in which it wants its input."""
    fill: float = 0
    """What the padding holds, in that form."""
    row_unit: int = 1
    """It computes rows in aligned sets of this many, reading the inputs of whole sets."""
    column_unit: int = 1
    channel_parts: int = 1
    """Into how many shares its output channels can be divided."""
    weight_bytes: int = 0
    multiply_adds_per_pixel: int = 0
    is_integer: bool = False
    overreads: bool = False
    """If so, it cannot read a caller's array directly."""
    spare_pixels: int = 0
    """How many it may read past the end of its input."""
    ends_chain: bool = False

    def __init__(self, group: Group, geometry: Geometry) -> None:
        self.group, self.geometry = group, geometry
        self.tensor = group.inputs[0]
        """The stored tensor that it reads, if it begins a chain."""
        self._estimates: dict[int, float] = {}

    @cached_property
    def padded_width(self) -> Dim:
        x = self.geometry.x
        return x.before + x.size + x.after + -x.outputs % self.column_unit * x.stride

    @cached_property
    def input_row_bytes(self) -> int:
        """For cost models, as is the next."""
        return typical(self.padded_width) * self.geometry.channels * self.storage.dtype.itemsize

    @cached_property
    def output_row_bytes(self) -> int:
        return typical(self.geometry.x.outputs) * self.geometry.output_channels * self.group.output.dtype.itemsize

    def cycles(self, rows: int) -> float:
        """An estimate for one band of this many output rows."""
        if rows not in self._estimates:
            self._estimates[rows] = self.estimate(rows)
        return self._estimates[rows]

    def estimate(self, rows: int) -> float:
        raise NotImplementedError

    def channel_unit(self, rows: int) -> int:
        """If it can compute a slice of its channels for such bands, the slice's width must be a multiple of this."""
        return 0

    def scratch_bytes(self, rows: int) -> int:
        """An estimate of the working memory of its own for such a band."""
        return 0

    def prepare(self, usual_rows: int, most_rows: Dim) -> None:
        """Settle the tile for the bands that it will be asked for."""

    def emit(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> None:
        """Compute the output rows from `top` up to `bottom`, of which there is at least one."""
        raise NotImplementedError
