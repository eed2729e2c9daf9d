"""Packing buffers into one arena, so that those never alive together share memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from strop.graph import Dim
from strop.graph.dims import typical
from strop.graph.formulas import Number, largest

Size = TypeVar("Size", int, Number)


@dataclass(frozen=True)
class Buffer:
    """Alive from step `first` to step `last`, both included."""

    size: Dim
    first: int
    last: int
    itemsize: int = 1


@dataclass(frozen=True)
class ArenaPlan:
    """Which buffers lie below which. That holds for any sizes, so a new shape only adds them up."""

    buffers: tuple[Buffer, ...]
    below: tuple[tuple[int, tuple[int, ...]], ...]
    """Each buffer, from the bottom up, with the ones that it must clear."""
    alignment: int

    def place(self, sizes: Sequence[Size]) -> tuple[list[Size], Size]:
        """Each buffer's offset, and the arena's size, for the buffers' actual sizes or formulas for them."""
        offsets: list[Any] = [0] * len(sizes)
        ends = offsets.copy()
        for index, lower in self.below:
            offsets[index] = largest(*[ends[other] for other in lower]) if lower else 0
            ends[index] = offsets[index] + (sizes[index] + (self.alignment - 1)) // self.alignment * self.alignment
        return offsets, cast(Any, largest(0, *ends))


def _overlaps(buffers: Sequence[Buffer]) -> list[list[int]]:
    overlaps: list[list[int]] = [[] for _ in buffers]
    alive: list[int] = []
    for index in sorted(range(len(buffers)), key=lambda index: buffers[index].first):
        alive = [other for other in alive if buffers[other].last >= buffers[index].first]
        for other in alive:
            overlaps[index].append(other)
            overlaps[other].append(index)
        alive.append(index)
    return overlaps


def _first_fit(order: Sequence[int], sizes: Sequence[int], overlaps: Sequence[Sequence[int]]) -> dict[int, int]:
    offsets: dict[int, int] = {}
    for index in order:
        offset = 0
        for start, other in sorted((offsets[other], other) for other in overlaps[index] if other in offsets):
            if start - offset >= sizes[index]:
                break
            offset = max(offset, start + sizes[other])
        offsets[index] = offset
    return offsets


def plan_arena(buffers: Sequence[Buffer], alignment: int) -> ArenaPlan:
    """First fit in a few orders, keeping the tightest."""
    sizes = [max(-(-typical(buffer.size) // alignment), 1) * alignment for buffer in buffers]
    overlaps = _overlaps(buffers)
    crowding = [size + sum(sizes[other] for other in others) for size, others in zip(sizes, overlaps, strict=True)]
    lifetimes = [buffer.last - buffer.first + 1 for buffer in buffers]
    areas = [size * lifetime for size, lifetime in zip(sizes, lifetimes, strict=True)]
    orders = [sorted(range(len(buffers)), key=keys.__getitem__, reverse=True) for keys in (sizes, crowding, areas)]
    offsets = min(
        (_first_fit(order, sizes, overlaps) for order in orders),
        key=lambda offsets: max((offset + sizes[index] for index, offset in offsets.items()), default=0),
    )
    below = tuple(
        (index, tuple(other for other in overlaps[index] if offsets[other] < offsets[index]))
        for index in sorted(offsets, key=offsets.__getitem__)
    )
    return ArenaPlan(tuple(buffers), below, alignment)
