"""The kernel that runs a chain of stages band by band."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from strop.backends.cpu.emit import Index, Pointer
from strop.backends.cpu.kernels.bands.schedule import Schedule, input_rows, most_rows, usual_rows
from strop.backends.cpu.kernels.bands.stage import Plane, Share, Sink, Stage
from strop.backends.cpu.kernels.codes import Storage
from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.graph import Dim, Value
from strop.graph.dims import ceil_div, typical

# Ctrl-C is noticed only between items, and a thread that falls behind is relieved only of whole ones.
_LONGEST_ITEM_CYCLES = 10_000_000


@dataclass(frozen=True)
class Destination:
    """A chain's results become the channels from `channel` on of this tensor."""

    tensor: Value
    channel: int = 0


def _fill(k: Kernel, start: Pointer, count: Index, number: float) -> None:
    """May write up to one vector too many."""
    lanes = k.target.lanes(start.dtype)
    for at in k.range(0, count, lanes):
        (start + at).store(k.full(number, start.dtype, lanes))


def _fill_exactly(k: Kernel, start: Pointer, count: Index, number: float) -> None:
    for at, lanes in k.tiles(count, k.target.lanes(start.dtype)):
        (start + at).store(k.full(number, start.dtype, lanes))


class _Window:
    """The buffer between two stages. It slides down the consumer's padded input, keeping rows that are read again."""

    def __init__(self, k: Kernel, consumer: Stage, rows: Dim, slice_width: int) -> None:
        self.k, self.consumer = k, consumer
        self.is_sliced, self.channels = bool(slice_width), slice_width or consumer.geometry.channels
        self.capacity, self.width = input_rows(consumer, rows), consumer.padded_width
        self.pitch = k.size(self.width * self.channels)
        spare = 4 * k.target.lanes(consumer.storage.dtype) + consumer.spare_pixels * self.channels
        self.start = k.scratch(consumer.storage.dtype, self.capacity * self.width * self.channels + spare)
        self.is_dense = self.width == consumer.geometry.x.size

    def pad_columns(self) -> None:
        """Once is enough: producers never write there."""
        k, x, channels = self.k, self.consumer.geometry.x, self.channels
        if not self.is_dense:
            for row in k.range(k.size(self.capacity)):
                line = self.start + row * self.pitch
                _fill(k, line, k.size(x.before * channels), self.consumer.fill)
                after = k.size((self.width - x.before - x.size) * channels)
                _fill(k, line + k.size((x.before + x.size) * channels), after, self.consumer.fill)

    def slide(self, top: Index, bottom: Index, held: Sequence[Index] | None) -> tuple[Index, Index, Index, Index]:
        """Make room for what the consumer's rows `top` to `bottom` read, given the padded rows `held` so far.

        Returns the padded rows now held, and the producer's rows that are missing from them.
        """
        k, y, unit = self.k, self.consumer.geometry.y, self.consumer.row_unit
        first = fresh = top * y.stride
        last = k.select(
            top < bottom, ((bottom + unit - 1) // unit * unit - 1) * y.stride + y.reach, held[1] if held else first
        )
        if held and y.reach > y.stride:
            fresh = k.max(first, held[1])
            kept, lanes = self.start + (first - held[0]) * self.pitch, k.target.lanes(self.start.dtype)
            count = k.select(first > held[0], (fresh - first) * self.pitch, 0)
            for at, size in k.tiles(count, lanes):
                (self.start + at).store((kept + at).load(size))
        before, height = k.size(y.before), k.size(y.size)
        origin = self.start - first * self.pitch
        if y.before != 0:
            _fill_exactly(
                k, origin + fresh * self.pitch, k.max(k.min(before, last) - fresh, 0) * self.pitch, self.consumer.fill
            )
        if y.after != 0 or unit > 1:
            below = k.max(fresh, before + height)
            _fill(k, origin + below * self.pitch, (last - below) * self.pitch, self.consumer.fill)
        return first, last, k.min(k.max(fresh - before, 0), height), k.min(k.max(last - before, 0), height)

    def planes(self, first: Index, share: Share) -> tuple[Plane, Plane]:
        """The buffer as the producer writes it, and as the consumer reads it."""
        k, geometry = self.k, self.consumer.geometry
        origin = self.start - first * self.pitch - (share.start * self.channels if self.is_sliced else 0)
        padded = Plane(origin, self.pitch, self.channels, self.is_dense, is_scratch=True)
        return replace(padded, origin=padded.at(k.size(geometry.y.before), k.size(geometry.x.before))), padded


def _tensor_plane(k: Kernel, start: Pointer, image: Index, height: Dim, width: Dim, channels: int) -> Plane:
    origin = start + image * k.size(height * width * channels)
    return Plane(origin, k.size(width * channels), channels, is_dense=True, is_scratch=False)


def _emit_rows(
    k: Kernel,
    stages: Sequence[Stage],
    windows: Sequence[_Window],
    destination: Destination,
    image: Index,
    rows: tuple[Index, Index],
    share: Share,
    band_rows: Index,
) -> None:
    first, last = stages[0].geometry, stages[-1].geometry
    source = _tensor_plane(k, k.input(stages[0].tensor), image, first.y.size, first.x.size, first.channels)
    result = destination.tensor
    start = k.output(result) + destination.channel
    target = _tensor_plane(k, start, image, last.y.outputs, last.x.outputs, int(result.shape[-1]))
    is_one_band = isinstance(last.y.outputs, int) and isinstance(band_rows, int) and band_rows >= last.y.outputs
    divided = stages[-2:] if share.width else stages[-1:]
    held: list[Index] = [] if is_one_band else [0] * (2 * len(windows))
    for top in [rows[0]] if is_one_band else k.range(*rows, band_rows, carry=held):
        # What each stage must compute follows from the last one backwards.
        spans = [(top, k.min(top + band_rows, rows[1]))]
        planes = [target]
        for at, window in reversed(list(enumerate(windows))):
            low, high, *missing = window.slide(*spans[0], held[2 * at : 2 * at + 2])
            if held:
                held[2 * at : 2 * at + 2] = low, high
            spans.insert(0, (missing[0], missing[1]))
            planes[:0] = window.planes(low, share)
        planes.insert(0, source)
        storages = [*(stage.storage for stage in stages[1:]), Storage(result.dtype)]
        for at, (stage, span) in enumerate(zip(stages, spans, strict=True)):
            sink = Sink(k, stage.group, stage.geometry, storages[at], planes[2 * at + 1], image)
            with k.when(span[0] < span[1]):
                stage.emit(k, planes[2 * at], sink, *span, share if stage in divided else Share())


def chain_kernel(stages: Sequence[Stage], schedule: Schedule, destination: Destination, machine: Machine) -> Kernel:
    """An item is one part of one image. Neighbouring items of one call are merged, so they repeat no work."""
    last, images = stages[-1], stages[-1].geometry.images
    width, unit = last.geometry.x.outputs, last.row_unit
    band_rows = ceil_div(schedule.band_rows // unit * typical(width), width) * unit
    most = most_rows(stages, band_rows)
    for stage, usual, largest in zip(stages, usual_rows(stages, schedule.band_rows), most, strict=True):
        stage.prepare(usual, largest)
    k = Kernel(machine, " > ".join(stage.name for stage in stages if stage.name))
    image_cycles: Dim = 0
    for stage in stages:
        pixels, usual = stage.geometry.y.outputs * stage.geometry.x.outputs, typical(stage.geometry.y.outputs)
        image_cycles = image_cycles + pixels * round(stage.cycles(usual) / stage.geometry.pixels + 0.5)
        k.multiply_adds = k.multiply_adds + images * pixels * stage.multiply_adds_per_pixel
        k.is_integer = k.is_integer or stage.is_integer
    channel_parts = schedule.channel_parts
    row_parts = schedule.row_parts * ceil_div(image_cycles, schedule.row_parts * channel_parts * _LONGEST_ITEM_CYCLES)
    k.cycles, k.items = images * image_cycles, images * row_parts * channel_parts
    windows = [
        _Window(k, stage, largest, schedule.slice_width if stage is last else 0)
        for stage, largest in zip(stages[1:], most[1:], strict=True)
    ]
    for window in windows:
        window.pad_columns()

    height = k.size(last.geometry.y.outputs)
    units = k.size(ceil_div(last.geometry.y.outputs, last.row_unit))
    # Parts merge along one direction: rows, unless only channels are divided.
    merges_channels = row_parts == 1 and not schedule.slice_width
    merged = channel_parts if merges_channels else k.size(row_parts)
    begin, end = (0, 1) if k.items == 1 else (k.begin, k.end)
    is_one_line = k.items == (channel_parts if merges_channels else row_parts)
    for line in [0] if is_one_line else k.range(k.divmod(begin, merged)[0], k.divmod(end - 1, merged)[0] + 1):
        start, stop = k.max(begin - line * merged, 0), k.min(end - line * merged, merged)
        rows: tuple[Index, Index] = 0, height
        image, share = line, Share(start, stop, channel_parts) if channel_parts > 1 else Share()
        if not merges_channels:
            image, part = k.divmod(line, channel_parts)
            share = Share(part, part + 1, channel_parts, schedule.slice_width)
        if row_parts != 1:
            rows = start * units // merged * last.row_unit, k.min(stop * units // merged * last.row_unit, height)
        _emit_rows(k, stages, windows, destination, image, rows, share, k.size(band_rows))
    return k
