"""Gathering, scattering, sorting and selecting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.registry import Floats, Ints, converts, one_of
from strop.graph import ModelError, Value
from strop.graph.dims import minimum
from strop.ops import indexing, rearrange
from strop.ops.builder import positive_axis
from strop.ops.detection import SuppressBoxes, suppress_boxes
from strop.ops.normalization import along
from strop.ops.unusual import CountNgrams


@converts("Gather")
def gather(g: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return g.gather(x, indices, axis)


@converts("GatherElements")
def gather_elements(g: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return g.apply(indexing.GatherElements(positive_axis(axis, x.rank)), x, indices)


@converts("GatherND", "com.microsoft.GatherND")
def gather_nd(g: OnnxBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return g.apply(indexing.GatherND(batch_dims), x, indices)


def _scatter(
    g: OnnxBuilder, make: Callable[[Any], indexing.Scatter], x: Value, indices: Value, updates: Value, reduction: str
) -> Value:
    if one_of("reduction", reduction, "none", "add", "mul", "max", "min", "mean") != "mean":
        return g.apply(make("replace" if reduction == "none" else reduction), x, indices, updates)
    one = g.constant(1, x.encoding.decoded)
    counts = g.apply(make("add"), g.broadcast(one, x.shape), indices, g.broadcast(one, updates.shape))
    return g.elementwise(
        "div" if x.encoding.is_real else "floor_div", g.apply(make("add"), x, indices, updates), counts
    )


@converts("ScatterElements", "Scatter")
def scatter_elements(
    g: OnnxBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = positive_axis(axis, x.rank)
    return _scatter(g, lambda combine: indexing.ScatterElements(combine, axis), x, indices, updates, reduction)


@converts("ScatterND")
def scatter_nd(g: OnnxBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(g, indexing.ScatterND, x, indices, updates, reduction)


@converts("TensorScatter")
def tensor_scatter(
    g: OnnxBuilder, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = positive_axis(axis, cache.rank)
    places = along(g, g.iota(update.shape[axis]), update, axis)
    if starts:
        places = g.add(places, along(g, starts, update, 0))
    if one_of("mode", mode, "linear", "circular") == "circular":
        places = g.elementwise("floor_mod", places, g.sizes(cache.shape[axis]))
    return scatter_elements(g, cache, g.broadcast(places, update.shape), update, axis=axis)


@converts("ReverseSequence")
def reverse_sequence(g: OnnxBuilder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError(f"the axes of batch and time must be 0 and 1, got {batch_axis} and {time_axis}")
    times, batches = g.unsqueeze(g.iota(x.shape[time_axis]), batch_axis), g.iota(x.shape[batch_axis])
    ends = g.unsqueeze(lengths, time_axis)
    places = g.where(g.elementwise("less", times, ends), g.sub(g.sub(ends, 1), times), times)
    if time_axis:
        return gather_nd(g, x, g.unsqueeze(places, 2), batch_dims=1)
    rows = g.add(g.mul(g.elementwise("minimum", places, g.sizes(x.shape[0])), g.sizes(x.shape[1])), batches)
    return g.gather(g.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), rows)


@converts("OneHot")
def one_hot(g: OnnxBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = g.length(g.cast(depth, np.int64))
    indices = g.cast(indices, np.int64)
    if g.opset >= 11:
        indices = g.where(g.elementwise("less", indices, 0), g.add(indices, g.sizes(count)), indices)
    off, on = rearrange.unstack(g, values, 0, 2)
    return rearrange.one_hot(g, indices, count, on, off, axis)


@converts("TopK")
def top_k(g: OnnxBuilder, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    # Unsorted results may come in any order, so sorted ones serve for both.
    return g.apply_all(indexing.TopK(positive_axis(axis, x.rank), g.length(k), bool(largest)), [x])


@converts("NonZero")
def non_zero(g: OnnxBuilder, x: Value) -> Value:
    return g.transpose(indexing.nonzero(g, x if x.rank else g.reshape(x, [1])), (1, 0))


@converts("Compress")
def compress(g: OnnxBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    places = g.squeeze(indexing.nonzero(g, condition), 1)
    return g.gather(g.reshape(x, [-1]) if axis is None else x, places, axis or 0)


@converts("Unique")
def unique(g: OnnxBuilder, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    rows = g.reshape(x, [-1]) if axis is None else g.move_axis(x, axis, 0)
    distinct, *others = indexing.unique(g, rows, sort=bool(sorted))
    return [g.move_axis(distinct, 0, axis or 0), *others]


@converts("NonMaxSuppression")
def non_max_suppression(
    g: OnnxBuilder,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if one_of("center_point_box", center_point_box, 0, 1):
        centres, sides = g.split(boxes, -1, [2, 2])
        boxes = g.concat([g.sub(centres, g.mul(sides, 0.5)), g.add(centres, g.mul(sides, 0.5))], -1)
    most = minimum(g.length(g.clip(limit, 0, 2**31 - 1)), boxes.shape[1]) if limit else 0
    kept, _ = suppress_boxes(g, SuppressBoxes(most), boxes, scores, overlap or 0.0, least or -np.inf)
    places = indexing.nonzero(g, g.elementwise("greater_equal", kept, 0))
    chosen = g.cast(gather_nd(g, kept, places), np.int64)
    return g.concat([g.narrow(places, 1, 0, 2), g.unsqueeze(chosen, 1)], 1)


@converts("TfIdfVectorizer")
def tf_idf_vectorizer(
    g: OnnxBuilder,
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Value:
    ends = [*ngram_counts[1:], len(pool_int64s)]
    ngrams = [
        tuple(pool_int64s[at : at + length])
        for length, (start, end) in enumerate(zip(ngram_counts, ends, strict=True), 1)
        for at in range(max(start, 0), min(end, len(pool_int64s)), length)
    ]
    if len(ngrams) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise ModelError(f"its pool holds {len(ngrams)} n-grams for the indexes {ngram_indexes}")
    pairs = zip(ngrams, ngram_indexes, strict=True)
    counted = tuple(pair for pair in pairs if min_gram_length <= len(pair[0]) <= max_gram_length)
    counts = g.apply(CountNgrams(counted, max(ngram_indexes) + 1, max_skip_count), x)
    if one_of("mode", mode, "TF", "IDF", "TFIDF") == "IDF":
        counts = g.clip(counts, high=1)
    return g.mul(counts, np.array(weights)) if weights and mode != "TF" else counts
