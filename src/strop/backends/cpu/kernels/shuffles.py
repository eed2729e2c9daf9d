"""Loading vectors whose elements are not neighbours in memory."""

from collections.abc import Callable, Iterator, Sequence

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import to_real
from strop.backends.cpu.kernels.kernel import Kernel
from strop.graph import Dim, Encoding

_WIDEST_SHUFFLE = 4
"""Elements up to this far apart are loaded together and shuffled."""
_FLOATS_IN_SEGMENT = 4


def is_near(stride: Dim, limit: int = _WIDEST_SHUFFLE) -> bool:
    return isinstance(stride, int) and abs(stride) <= limit


def interleaved(function: Callable[..., Var], *operands: Sequence[Var]) -> list[Var]:
    """`map(function, *operands)`, computed on one long vector.

    LLVM splits each of its instructions in turn. The processor then sees independent instructions side by
    side, where it could not look far enough ahead to overlap whole polynomials.
    """
    count, lanes = len(operands[0]), operands[0][0].lanes
    if lanes == 1 or count == 1:
        return list(map(function, *operands))
    most = 1 << count.bit_length() - 1
    result = function(*(vectors[0].k.concat(vectors[:most]) for vectors in operands))
    rest = interleaved(function, *(vectors[most:] for vectors in operands)) if count > most else []
    return [*(result.part(at * lanes, lanes) for at in range(most)), *rest]


def permuted(vector: Var, picks: Var) -> Var:
    """The lanes of a vector that run-time integers name. LLVM finds the instruction, where there is one."""
    k, result = vector.k, "undef"
    for lane in range(picks.lanes):
        element = k.pure(f"extractelement {vector}, {picks.part(lane)}", vector.dtype)
        result = k.pure(f"insertelement {vector.type} {result}, {element}, i32 {lane}", vector.dtype).ref
    return Var(k, result, vector.dtype, vector.lanes)


def load_picked(source: Pointer, offsets: Sequence[int], lanes: int) -> Var:
    """The elements at offsets that lie close together, reading nothing before the lowest or past the highest."""
    low, span = min(offsets), max(offsets) - min(offsets) + 1
    if list(offsets) == list(range(low, low + span)):
        return (source + low).load(lanes, span)
    # Loads of a power of two are single instructions; the second overlaps the first.
    width = 1 << span.bit_length() - 1
    last = (source + low + span - width).load(width) if span > width else None
    picks = [at - low if at - low < width else at - low + 2 * width - span for at in offsets]
    return (source + low).load(width).shuffle([*picks, *[-1] * (lanes - len(picks))], last)


def load_strided(k: Kernel, source: Pointer, stride: Dim, lanes: int, count: Index) -> Var:
    """A vector of elements `stride` apart. Only with a stride of 0 or 1 may `count` be a run-time value."""
    if stride == 1 or lanes == 1:
        return source.load(lanes, count)
    if stride == 0:
        return source.load().splat(lanes)
    assert isinstance(count, int)
    if is_near(stride):
        return load_picked(source, [lane * int(stride) for lane in range(count)], lanes)
    return k.concat([(source + lane * k.size(stride)).load() for lane in range(count)]).part(0, lanes)


def load_transposed(k: Kernel, rows: Sequence[Pointer], count: int, lanes: int) -> list[Var]:
    """`count` vectors, of which the `i`th holds element `i` of each row. `count` elements fill at most a segment.

    The loads already move elements between segments, so that only cheap shuffles within them remain.
    """
    side = min(1 << (count - 1).bit_length(), lanes)
    pieces = [row.load(side, count) for row in rows]
    pieces += pieces[-1:] * (lanes - len(pieces))
    vectors, half = [k.concat(pieces[at::side]) for at in range(side)], side // 2
    woven = [start + lane + other for start in range(0, lanes, side) for lane in range(half) for other in (0, lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle([lane + part for lane in woven], b) for a, b in pairs for part in (0, half)]
    return vectors[:count]


def columns_of(k: Kernel, rows: Sequence[Pointer], length: Index, encoding: Encoding) -> Iterator[tuple[Index, Var]]:
    """Each position along the rows, and a vector of the real numbers that they hold there."""
    for start, count in k.tiles(length, _FLOATS_IN_SEGMENT):
        for at, column in enumerate(load_transposed(k, [row + start for row in rows], count, len(rows))):
            yield start + at, to_real(k, column, encoding)


def rows_of(
    k: Kernel, columns: Pointer, length: int, width: int
) -> Iterator[tuple[Index, int, list[tuple[Index, Var]]]]:
    """The reverse of `columns_of`, for `length` columns of `width` floats that lie one after the other.

    Gives a position, a count, and for a few rows their number and a vector of that many elements from there.
    """
    lanes = k.target.lanes()
    for start, count in k.tiles(length, lanes):
        for row in k.range(0, width, _FLOATS_IN_SEGMENT):
            sources = [columns + (start + at) * width + row for at in range(count)]
            vectors = load_transposed(k, sources, _FLOATS_IN_SEGMENT, lanes)
            yield start, count, [(row + at, vector) for at, vector in enumerate(vectors)]
