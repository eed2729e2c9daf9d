"""How a chain's work is cut: into bands that fit the cache, and into items for threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from strop.backends.cpu.kernels.bands.feed import Feed
from strop.backends.cpu.kernels.bands.stage import Stage
from strop.backends.cpu.kernels.bands.window import WindowStage
from strop.backends.cpu.kernels.kernel import Machine
from strop.graph import Dim, Expr
from strop.graph.dims import ceil_div, minimum, typical

# Rough rates, in bytes per cycle and thread, of what does not come from the second-level cache.
_TENSOR_RATE = 24
_WEIGHT_RATE = 20
_EXCHANGE_RATE = 4  # From another core's cache, which may be on another die.
_BAND_CYCLES = 150
_HAND_OFF_CYCLES = 1500


@dataclass(frozen=True)
class Schedule:
    band_rows: int
    """Of the last stage, at a typical width."""
    row_parts: int
    channel_parts: int
    cycles: float
    """An estimate for one image, on all threads."""
    slice_width: int = 0
    """If not zero, the last two stages go through the image once for each slice of so many channels."""


def input_rows(stage: Stage, rows: Any) -> Any:
    """The rows that a stage reads for a band of its own."""
    y = stage.geometry.y
    return (ceil_div(rows, stage.row_unit) * stage.row_unit - 1) * y.stride + y.reach


def usual_rows(stages: Sequence[Stage], rows: int) -> list[int]:
    """The rows that each stage computes for a band in the middle of an image."""
    counts = [rows]
    for stage in stages[:0:-1]:
        y = stage.geometry.y
        counts.insert(0, min(counts[0] * y.stride, input_rows(stage, counts[0]), typical(y.size)))
    return counts


def most_rows(stages: Sequence[Stage], rows: Dim) -> list[Dim]:
    """The same for the first band of an item, which has no rows left from the one before."""
    counts = [minimum(rows, stages[-1].geometry.y.outputs)]
    for stage in stages[:0:-1]:
        counts.insert(0, minimum(input_rows(stage, counts[0]), stage.geometry.y.size))
    return counts


def _slice_width(stages: Sequence[Stage], rows: int) -> int:
    """The fewest channels that the last two stages can take at a time; zero if they need all."""
    *_, producer, last = stages
    unit = math.lcm(producer.channel_unit(usual_rows(stages, rows)[-2]), last.channel_unit(rows))
    return unit if 2 * unit <= last.geometry.channels else 0


def _band_cycles(stages: Sequence[Stage], rows: int, parts: float, divided: int, machine: Machine) -> float:
    """For one of `parts` parts of the channels of the last `divided` stages."""
    first, last = stages[0], stages[-1]
    cycles, held, moved = 0.0, rows * last.output_row_bytes / parts, 0.0
    for at, (stage, count) in enumerate(zip(stages, usual_rows(stages, rows), strict=True), -len(stages)):
        cycles += stage.cycles(count) / (parts if at >= -divided else 1) + _BAND_CYCLES
        if isinstance(stage, Feed):  # It reads its input only once.
            continue
        row_bytes = stage.input_row_bytes / (parts if at > -divided else 1)
        held += stage.scratch_bytes(count) + input_rows(stage, count) * row_bytes
        if stage is not first:
            moved += max(stage.geometry.y.reach - stage.geometry.y.stride, 0) * row_bytes
    weights = sum(stage.weight_bytes for stage in stages) / parts
    room = 0.45 * machine.target.l2_bytes
    spilled = min(held, 2 * max(held - room, 0)) * 2 / _TENSOR_RATE
    reread = weights / _WEIGHT_RATE if weights + held > room else weights / (4 * _WEIGHT_RATE)
    return cycles + moved / 10 + spilled + reread + (held > machine.target.l1_bytes) * held / 128


def _schedule(
    stages: Sequence[Stage], row_parts: int, channel_parts: int, is_sliced: bool, machine: Machine
) -> Schedule:
    last = stages[-1]
    unit, channels = last.row_unit, last.geometry.output_channels
    units = ceil_div(ceil_div(typical(last.geometry.y.outputs), unit), row_parts)
    # Even divisions into a few bands, and bands of a few rows.
    counts = [count for count in (1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 96, 192, 384) if count <= units]
    sizes = {*counts, *(ceil_div(units, count) for count in counts[:5])}

    def cycles(size: int) -> float:
        whole, rest = divmod(units, size)
        parts, turns = float(channel_parts), 1.0
        if is_sliced:
            if not (width := _slice_width(stages, size * unit)):
                return math.inf
            parts = channels / width
            turns = min(math.ceil(parts / channel_parts), parts)
        total = whole * _band_cycles(stages, size * unit, parts, 1 + is_sliced, machine)
        return turns * (total + (_band_cycles(stages, rest * unit, parts, 1 + is_sliced, machine) if rest else 0))

    total, size = min((cycles(size), size) for size in sizes)
    if row_parts > 1:  # Each part computes again the rows that it shares with the one above.
        plain, haloed = usual_rows(stages, size * unit), map(typical, most_rows(stages, size * unit))
        extra = zip(stages, plain, haloed, strict=True)
        total += sum(stage.cycles(few) * (many - few) / few for stage, few, many in extra) * (row_parts - 1) / row_parts
    width = _slice_width(stages, size * unit) if is_sliced else 0
    shares, slices = row_parts * channel_parts, ceil_div(channels, width or channels)
    source = stages[0].geometry
    read = typical(source.y.size) * typical(source.x.size) * source.channels * stages[0].tensor.dtype.itemsize
    written = last.geometry.pixels * channels * last.group.output.dtype.itemsize
    # Threads that divide rows mostly read what they wrote themselves, but those that divide channels do not.
    total += read / row_parts * (1 - 1 / channel_parts) / _EXCHANGE_RATE
    if read / row_parts > machine.target.l2_bytes / 2:
        read *= ceil_div(slices, channel_parts)
    if shares > 1 or read + written > machine.target.l2_bytes:
        total += (read / row_parts + written / shares) / _TENSOR_RATE
    total += (shares > 1) * _HAND_OFF_CYCLES
    return Schedule(size * unit, row_parts, slices if width else channel_parts, total, width)


def choose_schedule(stages: Sequence[Stage], machine: Machine) -> Schedule:
    last, threads = stages[-1], machine.threads
    height = last.geometry.y.outputs
    rows = ceil_div(typical(height), last.row_unit)
    splits = {(1, 1)}
    for channel_parts in range(1, min(threads, last.channel_parts) + 1):
        if threads % channel_parts == 0 or channel_parts == last.channel_parts:
            splits.add((min(threads // channel_parts, rows), channel_parts))
    # A symbolic count of rows is often a batch of one, which only its channels can divide.
    if isinstance(height, Expr) and last.geometry.x.outputs == 1 and last.weight_bytes > machine.target.l2_bytes / 2:
        splits = {max(splits, key=lambda split: split[::-1])}
    options = [_schedule(stages, *split, False, machine) for split in sorted(splits)]
    layers = [stage for stage in stages if not isinstance(stage, Feed)]
    if len(layers) == 2 and isinstance(last, WindowStage) and not isinstance(layers[0], WindowStage):
        options.append(_schedule(stages, 1, threads, True, machine))
    return min(options, key=lambda schedule: schedule.cycles)
