"""How axes correspond across reshapes and transposes."""

from collections.abc import Sequence
from itertools import pairwise

from strop.graph import Dim, Shape, Undecided

Order = tuple[int, ...]


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def long_axes(shape: Shape) -> list[int]:
    """The axes that may have other than one element."""
    return [axis for axis, size in enumerate(shape) if size != 1]


def with_rank(shape: Shape, rank: int) -> Shape:
    """The shape as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape


def matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of long axes that hold the same elements before and after a reshape."""

    def ends(shape: Shape) -> dict[Dim, int]:
        found: dict[Dim, int] = {}
        count: Dim = 1
        for axis in long_axes(shape):
            count = count * shape[axis]
            found[count] = axis
        return found

    if 0 in old or 0 in new:
        raise Undecided("an empty tensor's axes do not correspond")
    old_ends, new_ends = ends(old), ends(new)
    # The totals are equal, even where their expressions differ.
    cuts = [(-1, -1), *((axis, new_ends[count]) for count, axis in list(old_ends.items())[:-1] if count in new_ends)]
    cuts.append((len(old), len(new)))
    runs = [
        ([at for at in long_axes(old) if a < at <= c], [at for at in long_axes(new) if b < at <= d])
        for (a, b), (c, d) in pairwise(cuts)
    ]
    runs = [run for run in runs if any(run)]
    if not all(before and after for before, after in runs):
        raise Undecided(f"the axes of {old} and {new} do not correspond")
    return runs


def reshape_first(transposed: Shape, order: Sequence[int], reshaped: Shape) -> tuple[Shape, Order] | None:
    """For a transpose by `order` and then a reshape, a reshape and then a transpose that do the same.

    There is none if the reshape merges axes that were apart.
    """
    stored = sorted(long_axes(transposed), key=order.__getitem__)
    places: dict[int, int] = {}
    for before, after in matching_runs(transposed, reshaped):
        first = stored.index(before[0])
        if stored[first : first + len(before)] != before:
            return None
        places.update(dict.fromkeys(after, first))
    moving = iter(sorted(places, key=places.__getitem__))
    axes = [next(moving) if axis in places else axis for axis in range(len(reshaped))]
    return tuple(reshaped[axis] for axis in axes), inverse(axes)
