"""Spelling products, pools, resizing and box suppression."""

from dataclasses import replace
from typing import Any

import numpy as np

from strop.formats.onnx.writing.emitter import Term
from strop.formats.onnx.writing.scope import Scope, channels_first, spells
from strop.graph import Node, Quantization, UnsupportedError, Value
from strop.graph.dims import is_static, static
from strop.ops import Builder
from strop.ops.contraction import Contraction, Conv, ConvTranspose, MatMul
from strop.ops.detection import SuppressBoxes
from strop.ops.reduction import Pool, extreme
from strop.ops.resize import Resize
from strop.ops.sampling import RoiAlign
from strop.ops.window import Pads, Windowed

_UNPADDED = ((0, 0), (0, 0))
_STEPPED = {
    "step_asymmetric": "asymmetric",
    "step_align_corners": "align_corners",
    "step_half_pixel": "half_pixel",
    "step_centres": "half_pixel",
}


def _flat(pads: Pads) -> list[Any]:
    return [pair[side] for side in (0, 1) for pair in pads]


def _placing(op: Windowed, pads: Pads | None) -> dict[str, Any]:
    # ONNX Runtime's integer pooling refuses dilations, even of 1.
    return {
        "strides": op.strides,
        "dilations": op.dilations if max(op.dilations) > 1 else None,
        "pads": pads and _flat(pads),
    }


def _bias(w: Scope, node: Node, op: Contraction) -> Term | None:
    """An integer layer's bias goes in units of its sum, which is the form that runtimes fuse."""
    if len(node.inputs) < 3:
        return None
    bias = node.inputs[2]
    if bias.constant is not None and op.is_integer(node):
        units = op.integer_bias(node, bias.constant)
        if np.abs(units).max(initial=0) < 2**31:
            bias = Builder().constant(units, np.int32, Quantization(op.sum_scale(node), 0, 0))
    return w.get(bias)


def _is_narrow(node: Node) -> bool:
    return not node.output.encoding.is_real and max(value.dtype.itemsize for value in node.inputs[:2]) == 1


@spells(MatMul)
def matmul(w: Scope, node: Node, op: MatMul, x: Value, weights: Value, *_: Value) -> Term:
    a, b, bias = w.get(x), w.get(weights), _bias(w, node, op)
    if bias and weights.rank == 2 and node.output.encoding.is_real and (x.rank == 2 or op.is_integer(node)):
        if x.rank == 2:
            return w.op("Gemm", a, b, bias)
        # Only Gemm adds a bias before it rounds.
        rows = Value(x.type.with_shape([x.type.size // x.shape[-1], x.shape[-1]]))
        product = Value(node.output.type.with_shape([rows.shape[0], weights.shape[1]]))
        w.put(rows, w.reshape(a, rows.shape))
        w.put(product, w.op("Gemm", w.get(rows), b, bias))
        return w.reshape(w.get(product), node.output.shape)
    dtype = node.output.encoding.decoded
    y = (
        w.op("MatMulInteger", a, b, dtype=dtype)
        if _is_narrow(node)
        else w.op("MatMul", w.cast(a, dtype), w.cast(b, dtype))
    )
    return y + bias if bias else y


def _add_per_channel(w: Scope, y: Term, bias: Term | None, rank: int) -> Term:
    return y + w.op("Unsqueeze", bias, list(range(1, rank - 1))) if bias else y


@spells(Conv)
def conv(w: Scope, node: Node, op: Conv, x: Value, weights: Value, *_: Value) -> None:
    order, is_fixed = channels_first(x.rank), is_static(_flat(op.pads))
    data, kernel, bias = w.get(x, order), w.get(weights, order), _bias(w, node, op)
    if not is_fixed:
        padded = Value(x.type)
        w.put(padded, w.pad(data, (*_UNPADDED, *op.pads)), order)
        data = w.get(padded, order)
    window = weights.shape[1:-1]
    attributes = _placing(op, op.pads if is_fixed else None)
    attributes["group"] = op.groups
    attributes["kernel_shape"] = window if is_static(window) else None
    if _is_narrow(node):
        y = _add_per_channel(w, w.op("ConvInteger", data, kernel, dtype=np.int32, **attributes), bias, x.rank)
    elif node.output.encoding.is_real:
        y = w.op("Conv", data, kernel, *filter(None, [bias]), **attributes)
    else:
        raise UnsupportedError(f"ONNX has no convolution of {x.dtype} by {weights.dtype}")
    w.put(node.output, y, order)


@spells(ConvTranspose)
def conv_transpose(w: Scope, node: Node, op: ConvTranspose, x: Value, weights: Value, *_: Value) -> None:
    if not node.output.encoding.is_real:
        raise UnsupportedError("ONNX has no transposed convolution of plain integers")
    order, (outputs, *window, depth) = channels_first(x.rank), weights.shape
    if op.groups == 1:
        kernel = w.get(weights, (x.rank - 1, *range(x.rank - 1)))
    else:
        grouped = w.reshape(w.get(weights), [op.groups, outputs // op.groups, *window, depth])
        swapped = w.op("Transpose", grouped, perm=channels_first(x.rank + 1))
        kernel = w.reshape(swapped, [op.groups * depth, outputs // op.groups, *window])
    data, bias = w.get(x, order), _bias(w, node, op)
    if is_static(_flat(op.pads)) and min(_flat(op.pads)) >= 0:
        y = w.op("ConvTranspose", data, kernel, *filter(None, [bias]), group=op.groups, **_placing(op, op.pads))
    else:
        whole = w.op("ConvTranspose", data, kernel, group=op.groups, **_placing(op, None))
        cut = w.pad(whole, [(-before, -after) for before, after in (*_UNPADDED, *op.pads)])
        y = _add_per_channel(w, cut, bias, x.rank)
    w.put(node.output, y, order)


def _fits(pads: Pads, window: tuple[int, ...]) -> bool:
    """Whether runtimes take these pads as a pool's attribute."""
    return is_static(_flat(pads)) and all(max(pair) < taps for pair, taps in zip(pads, window, strict=True))


@spells(Pool)
def pool(w: Scope, node: Node, op: Pool, x: Value) -> None:
    order = channels_first(x.rank)
    data = w.get(x, order)

    def pooled(term: Term, pads: Pads | None, **attributes: Any) -> Term:
        return w.op(op.name, term, kernel_shape=op.window, **_placing(op, pads), **attributes)

    if op.function == "max":
        real = data if w.is_float(data) or data.dtype.itemsize == 1 else w.cast(data, np.float64)
        if _fits(op.pads, op.window):
            y = pooled(real, op.pads)
        else:
            y = pooled(w.pad(real, (*_UNPADDED, *op.pads), extreme(real.dtype, lowest=True)), None)
        y = w.cast(y, data.dtype)
    elif _fits(op.pads, op.window) and op.counted in (None, op.pads):
        y = pooled(data, op.pads, count_include_pad=op.counted is not None)
    else:  # The mean of everything, over the share of each window that counts.
        counted = op.counted or ((0, 0),) * len(op.pads)
        space = [size + before + after for size, (before, after) in zip(x.shape[1:-1], counted, strict=True)]
        ones = w.op("Expand", w.constant(1, data.dtype), w.sizes([1, 1, *space]))
        overhang = [(a - c, b - d) for (a, b), (c, d) in zip(op.pads, counted, strict=True)]
        share = pooled(w.pad(ones, (*_UNPADDED, *overhang)), None)
        y = pooled(w.pad(data, (*_UNPADDED, *op.pads)), None) / w.maximum(share, 1 / np.prod(op.window))
    w.put(node.output, y, order)


def _equivalent(op: Resize, x: Value) -> Resize | None:
    """The same resizing in ONNX's own conventions, unless those could pick other neighbours."""
    if op.coordinates not in (*_STEPPED, "tf_half_pixel_for_nn"):
        return op
    is_centred = op.coordinates in ("step_centres", "tf_half_pixel_for_nn")
    rounding = "round_prefer_ceil" if is_centred else op.rounding
    standard = replace(op, coordinates=_STEPPED.get(op.coordinates, "half_pixel"), rounding=rounding)
    if op.mode != "nearest":
        return None if is_centred else standard
    if not is_static((*x.shape[1:-1], *op.size)):
        return None
    lengths = enumerate(zip(static(x.shape[1:-1]), static(op.size), strict=True))
    agree = all(np.array_equal(op.table(axis, *pair)[0], standard.table(axis, *pair)[0]) for axis, pair in lengths)
    return standard if agree else None


def _resized_by_gathering(w: Scope, op: Resize, x: Value, data: Term) -> Term:
    for axis, (old, new) in enumerate(zip(x.shape[1:-1], op.size, strict=True)):
        at = w.reshape(w.iota(new, np.float32), [new, *[1] * (x.rank - 3 - axis)])
        lengths = w.scalar(old, np.float32), w.scalar(new, np.float32)
        parts = []
        for index, weight in op.taps(w, axis, at, *lengths, op.reach(axis, old, new)):
            taken = w.op("Gather", data, w.reshape(w.cast(index, np.int64), [new]), axis=axis + 2)
            parts.append(taken if op.mode == "nearest" else taken * weight)
        data = sum(parts[1:], parts[0])
    return data


@spells(Resize)
def resize(w: Scope, node: Node, op: Resize, x: Value) -> None:
    order = channels_first(x.rank)
    data, standard = w.get(x, order), _equivalent(op, x)
    scaled = [
        np.float32(scale) * old
        for scale, old in zip(op.scales or (), x.shape[1:-1], strict=False)
        if isinstance(old, int)
    ]
    if standard is None or (op.scales and len(scaled) == len(op.size) and tuple(map(int, scaled)) != op.size):
        w.put(node.output, _resized_by_gathering(w, op, x, data), order)
        return
    region = op.region and w.constant(_flat(((0, 1), (0, 1), *op.region)), np.float32)  # type: ignore[arg-type]
    scales = op.scales and w.constant([1, 1, *op.scales], np.float32)
    y = w.op(
        "Resize",
        data,
        *([region, scales] if scales else [region, None, w.sizes([x.shape[0], x.shape[-1], *op.size])]),
        mode=op.mode,
        coordinate_transformation_mode=standard.coordinates,
        nearest_mode=standard.rounding,
        cubic_coeff_a=float(op.cubic_a),
        exclude_outside=op.exclude_outside,
        antialias=op.antialias,
        extrapolation_value=float(op.outside),
    )
    w.put(node.output, y, order)


@spells(RoiAlign)
def roi_align(w: Scope, node: Node, op: RoiAlign, x: Value, regions: Value, batches: Value) -> None:
    y = w.op(
        "RoiAlign",
        w.get(x, channels_first(4)),
        w.get(regions),
        w.cast(w.get(batches), np.int64),
        mode=op.mode,
        output_height=op.size[0],
        output_width=op.size[1],
        sampling_ratio=op.samples,
        coordinate_transformation_mode="half_pixel" if op.half_pixel else "output_half_pixel",
    )
    w.put(node.output, y, channels_first(4))


def _threshold(w: Scope, value: Value, *, includes_equal: bool) -> Term:
    if not includes_equal:
        return w.reshape(w.get(value), [1])
    if value.constant is None:
        raise UnsupportedError("NonMaxSuppression treats a value equal to a computed threshold otherwise")
    return w.constant([np.nextafter(value.constant, np.float32(-np.inf))], np.float32)


@spells(SuppressBoxes)
def suppress_boxes(
    w: Scope, node: Node, op: SuppressBoxes, boxes: Value, scores: Value, overlap: Value, least: Value, sigma: Value
) -> list[Term]:
    if sigma.constant != 0:
        raise UnsupportedError("ONNX has no soft non-maximum suppression")
    thresholds = (
        _threshold(w, overlap, includes_equal=op.drops_equal_overlap),
        _threshold(w, least, includes_equal=op.keeps_equal_score),
    )
    kept = w.op("NonMaxSuppression", w.get(boxes), w.get(scores), w.size(op.limit), *thresholds, dtype=np.int64)
    # Rows of (batch, class, box) come grouped, so a row's rank is its distance from its group's start.
    batch, label, box = (w.op("Gather", kept, column, axis=1) for column in range(3))
    groups, group = scores.shape[0] * scores.shape[1], batch * w.scalar(scores.shape[1]) + label
    ones = group * 0 + 1

    def scattered(fill: Term, count: Any, places: Term, updates: Term, **attributes: Any) -> Term:
        return w.op("ScatterElements", w.op("Expand", fill, w.size(count)), places, updates, **attributes)

    starts = w.op("CumSum", scattered(w.scalar(0), groups, group, ones, reduction="add"), 0, exclusive=1)
    places = group * w.scalar(op.limit) + w.op("CumSum", ones, 0, exclusive=1) - w.op("Gather", starts, group)
    found = (
        (w.constant(-1, np.int32), w.cast(box, np.int32)),
        (w.constant(0, np.float32), w.op("GatherND", w.get(scores), kept)),
    )
    return [w.reshape(scattered(fill, groups * op.limit, places, part), node.outputs[0].shape) for fill, part in found]
