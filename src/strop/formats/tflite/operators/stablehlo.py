"""The StableHLO operators that LiteRT runs, and REDUCE_WINDOW. Composites and cases are in `control`."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from strop.formats.tflite.call import Call, converts
from strop.graph import ModelError, UnsupportedError, Value
from strop.graph.dims import maximum
from strop.ops import Builder, rearrange
from strop.ops.indexing import Combine, GatherND, ScatterND
from strop.ops.window import reach

_FUNCTIONS = {
    "STABLEHLO_ADD": "add",
    "STABLEHLO_MULTIPLY": "mul",
    "STABLEHLO_MAXIMUM": "maximum",
    "STABLEHLO_MINIMUM": "minimum",
    "STABLEHLO_AND": "and",
    "STABLEHLO_OR": "or",
    "STABLEHLO_SHIFT_LEFT": "shift_left",
}
_BODY_FUNCTIONS = _FUNCTIONS | {
    "ADD": "add",
    "MUL": "mul",
    "MAXIMUM": "maximum",
    "MINIMUM": "minimum",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
}
_WINDOW_FUNCTIONS = dict(enumerate(("add", "mul", "minimum", "maximum", "and", "or"), 1))
_COMBINERS: dict[str | None, Combine] = {
    None: "replace",
    "add": "add",
    "mul": "mul",
    "maximum": "max",
    "minimum": "min",
}
_LARGEST_WINDOW = 4096


def _apply(g: Builder, function: str, x: Value, y: Value) -> Value:
    on_bools = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"} if x.dtype == np.bool_ else {}
    return g.elementwise(on_bools.get(function, function), x, y)


@converts(*_FUNCTIONS)
def binary(call: Call) -> Value:
    return _apply(call.g, _FUNCTIONS[call.kind], call[0], call[1])


def _body_function(call: Call, index: int) -> str | None:
    """The one function that a subgraph applies; None if it is empty."""
    kinds = [operator.kind for operator in call.scope.file.subgraph(index).operators]
    if len(kinds) > 1 or (kinds and kinds[0] not in _BODY_FUNCTIONS):
        raise UnsupportedError(f"its body must be one sum, product, minimum, maximum or logical operator, got {kinds}")
    return _BODY_FUNCTIONS[kinds[0]] if kinds else None


def _pad(g: Builder, x: Value, fill: Value, spacing: Sequence[int], low: Sequence[int], high: Sequence[int]) -> Value:
    """Dilates, and then pads each end, or crops it where the amount is negative."""
    x = rearrange.dilate(g, x, spacing, fill)
    x = g.pad(x, [(max(before, 0), max(after, 0)) for before, after in zip(low, high, strict=True)], fill=fill)
    return g.slice(x, {axis: (-min(low[axis], 0), min(high[axis], 0) or None, 1) for axis in range(x.rank)})


@converts("STABLEHLO_PAD")
def pad(call: Call) -> Value:
    options = call.options
    spacing = [gap + 1 for gap in options.interior_padding or ()]
    return _pad(call.g, call[0], call[1], spacing, options.edge_padding_low or (), options.edge_padding_high or ())


def _reduce_window(g: Builder, function: str, x: Value, start: Value, *geometry: Sequence[int]) -> Value:
    """`geometry` is the window's sizes, strides and dilations."""
    window, strides, dilations = geometry
    if any(len(figures) != x.rank or min(figures, default=1) < 1 for figures in geometry):
        raise ModelError(f"a window of {window} with strides {strides} and dilations {dilations} does not fit {x.type}")
    if math.prod(window) > _LARGEST_WINDOW:
        raise UnsupportedError(f"a window of {window} is past the limit of {_LARGEST_WINDOW} elements")
    seen = []
    for tap in itertools.product(*map(range, window)):
        cuts = {}
        for axis, (at, taps, step, gap) in enumerate(zip(tap, *geometry, strict=True)):
            cuts[axis] = (at * gap, at * gap + maximum(x.shape[axis] - reach(taps, gap) + 1, 0), step)
        seen.append(g.slice(x, cuts))
    return functools.reduce(functools.partial(_apply, g, function), seen, g.reshape(start, ()))


@converts("REDUCE_WINDOW")
def reduce_window(call: Call) -> Value:
    if (function := _WINDOW_FUNCTIONS.get(call.options.reduce_function)) is None:
        raise UnsupportedError(f"the function number {call.options.reduce_function} is not supported")
    return _reduce_window(call.g, function, call[0], call[1], *map(call.numbers, (2, 3, 4)))


@converts("STABLEHLO_REDUCE_WINDOW")
def padded_reduce_window(call: Call) -> Value:
    g, options, x = call.g, call.options, call[0]
    function = _body_function(call, options.body_subgraph_index)
    if function is None or len(call.operator.inputs) != 2:
        raise UnsupportedError("it must reduce one tensor by one operator")
    ones, padding = [1] * x.rank, options.padding or [0, 0] * x.rank
    x = _pad(g, x, call[1], options.base_dilations or ones, padding[::2], padding[1::2])
    geometry = (options.window_dimensions, options.window_strides, options.window_dilations)
    return _reduce_window(g, function, x, call[1], *(figures or ones for figures in geometry))


def _coordinates(
    g: Builder, starts: Sequence[Value], start_axes: Sequence[int], window: dict[int, tuple[int, int]], rank: int
) -> list[Value]:
    """For each axis of an operand of this rank, which index each element of a tensor of windows has along it.

    `starts` hold the windows' first indices along `start_axes`. `window` gives, for each axis of the
    operand that a window spans, its position in the tensor of windows and its length.
    """
    places = [place for place, _ in window.values()]
    spread = [g.unsqueeze(start, places) for start in starts]
    coordinates = []
    for axis in range(rank):
        index = spread[start_axes.index(axis)] if axis in start_axes else g.mul(spread[0], 0)
        if axis in window:
            place, length = window[axis]
            index = g.add(index, g.unsqueeze(g.iota(length), range(1, spread[0].rank - place)))
        coordinates.append(index)
    return coordinates


def _starts(g: Builder, indices: Value, vector_axis: int) -> list[Value]:
    indices = g.cast(indices, np.int64)
    return [indices] if vector_axis == indices.rank else rearrange.unstack(g, indices, vector_axis)


def _stacked(g: Builder, coordinates: Sequence[Value]) -> Value:
    shape = functools.reduce(g.add, coordinates).shape
    return rearrange.stack(g, [g.broadcast(index, shape) for index in coordinates], -1)


@converts("STABLEHLO_GATHER")
def gather(call: Call) -> Value:
    """A slice that would reach outside is moved back in."""
    g, options, x = call.g, call.options, call[0]
    sizes, start_axes = options.slice_sizes or [], options.start_index_map or []
    starts = [
        g.elementwise("minimum", g.relu(start), g.sizes(x.shape[axis] - sizes[axis]))
        for axis, start in zip(start_axes, _starts(g, call[1], options.index_vector_dim), strict=True)
    ]
    spanned = [axis for axis in range(x.rank) if axis not in (options.collapsed_slice_dims or ())]
    window = {axis: (place, sizes[axis]) for axis, place in zip(spanned, options.offset_dims or (), strict=True)}
    return g.apply(GatherND(), x, _stacked(g, _coordinates(g, starts, start_axes, window, x.rank)))


@converts("STABLEHLO_SCATTER")
def scatter(call: Call) -> Value:
    """Updates that fall outside go to a spare element, which is dropped."""
    g, options, x, updates = call.g, call.options, call[0], call[2]
    function = _body_function(call, options.update_computation_subgraph_index)
    if function not in _COMBINERS or len(call.operator.inputs) != 3:
        raise UnsupportedError("it must update one tensor by replacement, sum, product, minimum or maximum")
    spanned = [axis for axis in range(x.rank) if axis not in (options.inserted_window_dims or ())]
    places = options.update_window_dims or ()
    window = {axis: (place, int(updates.shape[place])) for axis, place in zip(spanned, places, strict=True)}
    starts = _starts(g, call[1], options.index_vector_dim)
    coordinates = _coordinates(g, starts, options.scatter_dims_to_operand_dims or [], window, x.rank)
    flat, is_inside = g.constant(0, np.int64), g.constant(True)
    for index, size in zip(coordinates, map(g.sizes, x.shape), strict=True):
        flat = g.add(g.mul(flat, size), index)
        fits = g.elementwise("and", g.elementwise("greater_equal", index, 0), g.elementwise("less", index, size))
        is_inside = g.elementwise("and", is_inside, fits)
    targets = g.unsqueeze(g.broadcast(g.where(is_inside, flat, -1), updates.shape), -1)
    result = g.apply(ScatterND(_COMBINERS[function]), g.pad(g.reshape(x, (-1,)), [(0, 1)]), targets, updates)
    return g.reshape(g.narrow(result, 0, 0, x.type.size), x.shape)
