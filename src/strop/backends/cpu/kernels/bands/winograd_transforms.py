"""Winograd's transforms as code, on tiles of vectors."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.kernel import Kernel
from strop.graph import Array


def _combine(k: Kernel, factors: Sequence[float], terms: Sequence[Var]) -> Var:
    pairs = sorted(((f, term) for f, term in zip(factors, terms, strict=True) if f), key=lambda pair: pair[0] != 1)
    total = pairs[0][1] if pairs[0][0] == 1 else pairs[0][1] * pairs[0][0]
    for factor, term in pairs[1:]:
        if abs(factor) == 1:
            total = total + term if factor > 0 else total - term
        else:
            total = k.fma(term, factor, total) if term.is_float else total + term * factor
    return total


def apply_data(k: Kernel, matrix: Array, terms: Sequence[Var]) -> list[Var]:
    """Rows for the points p and -p share their even and odd halves."""
    results: list[Var] = []
    while len(results) < len(matrix):
        row, following = matrix[len(results)], matrix[(len(results) + 1) % len(matrix)]
        if np.count_nonzero(row) > 2 and np.array_equal(abs(row), abs(following)):
            same, opposite = (_combine(k, (row * (row == sign * following)).tolist(), terms) for sign in (1, -1))
            results += [same + opposite, same - opposite]
        else:
            results.append(_combine(k, row.tolist(), terms))
    return results


def apply_output(k: Kernel, matrix: Array, terms: Sequence[Var]) -> list[Var]:
    """Columns for the points p and -p enter each row as their sum or their difference."""
    pairs: list[int] = []
    for at in range(matrix.shape[1] - 1):
        if at - 1 not in pairs and matrix[:, at].all() and np.array_equal(abs(matrix[:, at]), abs(matrix[:, at + 1])):
            pairs.append(at)
    results = []
    for row in matrix.tolist():
        merged = list(terms)
        for at in pairs:
            merged[at] = terms[at] + terms[at + 1] if row[at] == row[at + 1] else terms[at] - terms[at + 1]
            row[at + 1] = 0
        results.append(_combine(k, row, merged))
    return results


def transform_tile(
    k: Kernel,
    apply: Callable[[Kernel, Array, Sequence[Var]], list[Var]],
    matrices: tuple[Array, Array],
    source: Pointer,
    steps: tuple[Index, Index],
    lanes: int,
) -> Iterator[tuple[Index, list[Var]]]:
    """The rows of `down @ tile @ across.T` for a tile of vectors, last first, each with its number."""
    down, across = matrices
    rows, columns = len(down), across.shape[1]

    def half_done(column: Index) -> list[Var]:
        start = source + column * steps[1]
        return apply(k, down, [(start + at * steps[0]).load(lanes) for at in range(down.shape[1])])

    if columns == 1 or rows * columns <= k.target.registers - 8:
        halves = [half_done(column) for column in range(columns)]
        for row in reversed(range(rows)):
            yield row, apply(k, across, [half[row] for half in halves])
        return
    held = k.local(source.dtype, rows * columns * lanes)
    for column in k.range(columns):
        for at, value in enumerate(half_done(column)):
            (held + column * lanes + at * columns * lanes).store(value)
    for turn in k.range(rows):
        line = held + (rows - 1 - turn) * (columns * lanes)
        yield rows - 1 - turn, apply(k, across, [(line + at * lanes).load(lanes) for at in range(columns)])
