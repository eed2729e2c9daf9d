"""Turning float layers between a dequantization and a quantization into layers on quantized types.

Dequantizations move down and quantizations up, past whatever only moves data, until they touch a
layer that computes. Every place where the graph rounds to a quantized type stays.
"""

from typing import Any

import numpy as np

from strop.graph import FLOAT32, Node, Value
from strop.ops.contraction import Contraction
from strop.ops.elementwise import Elementwise
from strop.ops.movement import Concat, Gather, Pad, Reshape, Slice, Transpose
from strop.ops.reduction import Pool, Reduce, Softmax
from strop.ops.resize import Resize
from strop.passes.axes import long_axes
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, is_conversion, made_by, rule, scalar


def _codes(value: Value) -> Value | None:
    """The quantized tensor of which this one is the dequantization."""
    node = value.producer
    if node is None or not is_conversion(node) or value.encoding != FLOAT32:
        return None
    return node.inputs[0] if node.inputs[0].quantization else None


def _is_narrow(value: Value | None) -> bool:
    """Whether it is quantized as activations are: per tensor, in at most 16 bits."""
    return value is not None and bool(value.quantization) and value.dtype.itemsize <= 2 and not value.type.is_per_axis


def _quantizes(node: Node) -> bool:
    return is_conversion(node) and node.inputs[0].encoding == FLOAT32 and _is_narrow(node.output)


@rule(Match((Reshape, Transpose, Slice, Gather, Pad, Concat)))
def dequantize_later(g: Rewriter, node: Node) -> Value | None:
    """move(dequantize(q)) == dequantize(move(q))"""
    data = node.inputs if isinstance(node.op, Concat) else node.inputs[:1]
    codes = [found for value in data if (found := _codes(value))]
    if len(codes) < len(data) or len({value.encoding for value in codes}) > 1:
        return None
    others = node.inputs[len(data) :]
    if isinstance(node.op, Pad) and others:
        (fill,) = others
        if codes[0].type.is_per_axis:
            return None
        others = [g.convert(fill, codes[0].encoding)]
        if scalar(fill) is None or scalar(fill) != scalar(others[0]):
            return None
    return g.convert(g.apply(node.op, *codes, *others), FLOAT32)


@rule(Match(Contraction))
def integer_contraction(g: Rewriter, node: Any) -> Value | None:
    """A product of dequantized operands is the scaled product of their codes."""
    x, w = map(_codes, node.inputs[:2])
    if x is None or w is None or w.dtype.itemsize > 1 or not node.op.is_integer(Node(node.op, [x, w], node.outputs)):
        return None
    product = g.apply(node.op, x, w)
    return g.convert(g.add(product, node.inputs[2]) if len(node.inputs) > 2 else product, node.output.encoding)


def _bias_vector(g: Rewriter, product: Any, addend: Value) -> Value | None:
    """The constant behind an addend, if it can be the bias of this integer product."""
    stored, channels = _codes(addend) or addend, product.output.shape[-1]
    if len(product.inputs) > 2 or not product.op.is_integer(product) or stored.constant is None:
        return None
    if stored.shape[-1:] != (channels,) or stored.rank > product.output.rank or len(long_axes(stored.shape)) > 1:
        return None
    return g.reshape(stored, (channels,)) if stored.type.size == channels else None


@rule(Match("add", Match(Contraction, name="product"), "addend"))
def integer_bias(g: Rewriter, node: Node, product: Any, addend: Value) -> Value | None:
    """A quantized bias joins the sum if its steps are whole numbers of the sum's units."""
    bias = _bias_vector(g, product, addend)
    if bias is None or bias.quantization is None:
        return None
    units = bias.quantization.scale / product.op.sum_scale(product)
    if bias.dtype == np.int32:
        is_exact = np.allclose(units, 1, rtol=1e-5, atol=0)
    else:
        is_exact = bias.dtype.itemsize <= 2 and bool(np.all((units == np.rint(units)) & (units <= 2**14)))
    return g.apply(product.op, *product.inputs, bias) if is_exact else None


@rule(Match(Elementwise, "x"))
def requantize(g: Rewriter, node: Node, x: Value) -> Value | None:
    """quantize(dequantize(q)) is one conversion, or none."""
    codes = _codes(x)
    return g.convert(codes, node.output.encoding) if codes and _is_narrow(codes) and _quantizes(node) else None


@rule(Match(Elementwise, Match((Reshape, Transpose, Pad, Concat), name="move")))
def quantize_earlier(g: Rewriter, node: Node, move: Node) -> Value | None:
    """quantize(move(x)) == move(quantize(x))"""
    if not _quantizes(node):
        return None
    return g.apply(move.op, *(g.convert(value, node.output.encoding) for value in move.inputs))


@rule(Match(Elementwise, Match("clip", "x", name="clip")))
def quantize_before_clip(g: Rewriter, node: Node, clip: Any, x: Value) -> Value | None:
    """Rounding keeps order, so it commutes with clipping. Zero must pass, because NaN rounds to it."""
    low, high = clip.op.parameters
    if not _quantizes(node) or not low <= 0 <= high or x.producer is None or _codes(x):
        return None
    return g.clip(g.convert(x, node.output.encoding), low, high)


@rule(Match(Elementwise, Match((Contraction, Elementwise, Pool, Reduce, Softmax, Resize), name="layer")))
def quantized_layer(g: Rewriter, node: Node, layer: Node) -> Value | None:
    """quantize(f(dequantize(q))) is `f` on quantized types."""
    if not _quantizes(node) or is_conversion(layer):
        return None
    inputs = layer.inputs
    if not made_by(layer.output, Contraction):
        inputs = [codes if _is_narrow(codes := _codes(value)) and codes else value for value in inputs]
    if not any(value.quantization for value in inputs):
        return None
    return g.apply(layer.op, *inputs, out=node.output.encoding)


RULES = (
    dequantize_later,
    integer_contraction,
    integer_bias,
    requantize,
    quantize_earlier,
    quantize_before_clip,
    quantized_layer,
)
