"""Constant scales and shifts, such as batch normalization, merged with each other and into weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.graph import Array, Node, Value
from strop.ops.contraction import Contraction, Conv, MatMul
from strop.ops.elementwise import Cast, Elementwise, Pointwise
from strop.ops.functions import FUNCTIONS
from strop.ops.reduction import Normalize
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, kind_of, made_by, rule

_AFFINE = ("add", "sub", "mul", "div", "neg")
_STEPPED = frozenset({"floor", "ceil", "trunc", "rint", "round_away", "floor_div", "floor_mod", "remainder", "sign"})
_LOOK_AHEAD = 4
# Moving a shift past a product or another shift loses as many digits as the shift is larger than the data.
_LARGEST_MOVED_SHIFT = 1024
_ONE, _ZERO = np.ones((), np.float64), np.zeros((), np.float64)


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, with float64 constants."""

    x: Value
    scale: Array
    shift: Array

    @staticmethod
    def of(node: Node | None) -> Affine | None:
        """What a node computes, if it has this form and the shape of `x`."""
        if node is None or (function := kind_of(node)) not in _AFFINE:
            return None
        if function == "neg":
            return Affine(node.inputs[0], -_ONE, _ZERO)
        x, other = node.inputs
        if is_reversed := other.constant is None:
            x, other = other, x
        if other.constant is None or x.shape != node.output.shape or (is_reversed and function == "div"):
            return None
        number = other.constant.astype(np.float64)
        if function in ("add", "sub"):
            sign = 1 if function == "add" else -1
            return Affine(x, sign * _ONE, number) if is_reversed else Affine(x, _ONE, sign * number)
        with np.errstate(all="ignore"):
            return Affine(x, number if function == "mul" else 1 / number, _ZERO)

    @property
    def steps(self) -> int:
        """How many nodes it takes."""
        return int(np.any(self.scale.astype(self.x.dtype) != 1)) + int(self.shift.any())

    @property
    def is_tame(self) -> bool:
        """Whether its constants are far from the ends of the range of floats."""
        sizes = np.abs(self.scale[self.scale != 0])
        return bool(np.all((sizes > 2.0**-60) & (sizes < 2.0**60)) and np.all(np.abs(self.shift) < 2.0**60))

    @property
    def can_move(self) -> bool:
        return self.is_tame and bool(np.all(np.abs(self.shift) <= _LARGEST_MOVED_SHIFT))

    def per_channel(self) -> tuple[Array, Array] | None:
        """Scale and shift as vectors, if they vary along the last axis alone."""
        if any(part.size != (part.shape or (1,))[-1] for part in (self.scale, self.shift)):
            return None
        channels = int(self.x.shape[-1])
        return np.broadcast_to(self.scale.ravel(), channels), np.broadcast_to(self.shift.ravel(), channels)

    def build(self, g: Rewriter) -> Value:
        scaled = g.mul(self.x, self.scale) if np.any(self.scale.astype(self.x.dtype) != 1) else self.x
        return g.add(scaled, self.shift) if self.shift.any() else scaled


def _feeds_a_step(g: Rewriter, value: Value, depth: int = _LOOK_AHEAD) -> bool:
    """Whether the last bit matters, as it does in `floor(size * 2 / 3)`."""
    for reader in g.readers(value):
        op = reader.op
        if isinstance(op, Cast) and op.dtype.kind in "biu":
            return True
        if isinstance(op, Elementwise) and (op.function in _STEPPED or FUNCTIONS[op.function].is_predicate):
            return True
        passes_on = len(reader.outputs) == 1 and (isinstance(op, Pointwise) or op.moves_data)
        if passes_on and depth and _feeds_a_step(g, reader.output, depth - 1):
            return True
    return False


@rule(Match(_AFFINE))
def merge_scales_and_shifts(g: Rewriter, node: Node) -> Value | None:
    """(x * a + b) * c + d == x * (a * c) + (b * c + d), wherever that takes fewer nodes. Also x * 1 and x + 0."""
    if (total := Affine.of(node)) is None:
        return None
    if total.steps == 0:
        return total.x
    for length in (2, 3):
        inner = Affine.of(total.x.producer) if g.is_sole(total.x) else None
        if inner is None or not (inner.can_move and total.is_tame):
            return None
        largest = max(part.size for one in (inner, total) for part in (one.scale, one.shift))
        if np.broadcast(inner.scale, inner.shift, total.scale, total.shift).size > largest:
            return None
        total = Affine(
            inner.x, np.asarray(inner.scale * total.scale), np.asarray(inner.shift * total.scale + total.shift)
        )
        if total.steps < length:
            return total.build(g) if total.is_tame and not _feeds_a_step(g, node.output) else None
    return None


def _float_parameters(node: Node) -> tuple[Array, Array] | None:
    """The weights and bias of a float layer, if they are constant."""
    if any(value.dtype != node.output.dtype or value.dtype.kind != "f" for value in node.inputs):
        return None
    w = node.inputs[1].constant
    bias = node.inputs[2].constant if len(node.inputs) > 2 else _ZERO
    return None if w is None or bias is None else (w, bias)


def _with_parameters(g: Rewriter, layer: Node, x: Value, w: Array, bias: Array) -> Value:
    weights = layer.inputs[1] if w is layer.inputs[1].constant else g.constant(w)
    return g.repeat(layer, x, weights, *([g.constant(bias, w.dtype)] if bias.any() else []))


@rule(Match(_AFFINE))
def fold_into_layer_before(g: Rewriter, node: Node) -> Value | None:
    """(x @ w + b) * s + t == x @ (w * s) + (b * s + t), for `s` and `t` per output channel."""
    affine = Affine.of(node)
    layer = affine and affine.x.producer
    if not affine or not layer or not isinstance(layer.op, Contraction) or not g.is_sole(affine.x):
        return None
    parameters, vectors = _float_parameters(layer), affine.per_channel()
    if parameters is None or vectors is None or not affine.is_tame:
        return None
    (w, bias), (scale, shift) = parameters, vectors
    if np.any(scale != 1):
        if _feeds_a_step(g, node.output):
            return None
        w = w * scale.astype(w.dtype).reshape((-1,) + (1,) * (w.ndim - 1 - layer.op.channel_axis(w.ndim)))
    return _with_parameters(g, layer, layer.inputs[0], w, bias * scale + shift)


def _is_normalized(x: Value) -> bool:
    """A normalization applies its gain and shift for nothing, and folding them would spoil exact half weights."""
    gain = Affine.of(x.producer)
    return bool(made_by(gain.x if gain else x, Normalize))


@rule(Match(Contraction))
def fold_into_layer_after(g: Rewriter, node: Any) -> Value | None:
    """(x * s + t) @ w == x @ (s * w) + t @ w, for `s` and `t` per input channel. Padding would not be shifted."""
    affine, parameters = Affine.of(node.inputs[0].producer), _float_parameters(node)
    if not affine or not parameters or not g.is_sole(node.inputs[0]) or not affine.can_move:
        return None
    if isinstance(node.op, MatMul) and _is_normalized(affine.x):
        return None
    (w, bias), vectors = parameters, affine.per_channel()
    if vectors is None or not w.size or _feeds_a_step(g, node.output):
        return None

    def like_weights(vector: Array) -> Array:
        if isinstance(node.op, MatMul):
            return vector.astype(w.dtype)[:, None]
        rows = np.repeat(vector.astype(w.dtype).reshape(node.op.groups, -1), len(w) // node.op.groups, 0)
        return np.expand_dims(rows, tuple(range(1, w.ndim - 1)))

    scale, shift = vectors
    if shift.any():
        if isinstance(node.op, MatMul) and w.ndim == 2:
            bias = bias + (w * like_weights(shift)).sum(0, np.float64)
        elif isinstance(node.op, Conv) and all(pair == (0, 0) for pair in node.op.pads):
            bias = bias + (w * like_weights(shift)).sum(tuple(range(1, w.ndim)), np.float64)
        else:
            return None
    return _with_parameters(g, node, affine.x, w * like_weights(scale) if np.any(scale != 1) else w, bias)


@rule(Match(Elementwise, Match(Contraction, name="layer"), "addend"))
def fold_integer_bias(g: Rewriter, node: Any, layer: Node, addend: Value) -> Value | None:
    """A constant per channel, added to or taken from plain integer sums, is their bias."""
    if node.op.function not in ("add", "sub") or node.output.encoding.is_real or addend.constant is None:
        return None
    channels = layer.output.shape[-1]
    if addend.shape[-1:] != (channels,) or addend.type.size != channels:
        return None
    bias = g.elementwise(node.op.function, layer.inputs[2] if len(layer.inputs) > 2 else 0, addend)
    return g.repeat(layer, *layer.inputs[:2], g.reshape(bias, (channels,)))


RULES = (merge_scales_and_shifts, fold_into_layer_before, fold_into_layer_after, fold_integer_bias)
