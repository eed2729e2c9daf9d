"""Attention, recognised between its two matrix products, and its projections merged into one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from strop.graph import FLOAT32, Node, Value
from strop.graph.dims import static
from strop.ops.attention import Attention
from strop.ops.contraction import MatMul
from strop.ops.elementwise import Elementwise, Pointwise
from strop.ops.movement import Broadcast, Reshape
from strop.ops.reduction import Softmax
from strop.passes.axes import with_rank
from strop.passes.driver import Rewriter
from strop.passes.patterns import Constant, Either, Match, made_by, rule, unshaped

# A score added to a fill this low is lost in it, so that replacing and adding are the same.
_ABSORBING_FILL = -1e20

_PRODUCT = Match(MatMul, "q", "k", name="product")
_SCORES = Either(
    _PRODUCT,
    Match("mul", _PRODUCT, Constant("factor", single=True)),
    Match("div", _PRODUCT, Constant("divisor", single=True)),
)
_MASKED = Either(
    _SCORES,
    Match("add", _SCORES, "mask"),
    Match(Elementwise, "seen", _SCORES, Constant("fill", single=True)),
    Match(Elementwise, "hidden", Constant("fill", single=True), _SCORES),
)


_SHARES = Match(Softmax, _MASKED, name="softmax", shared=True)
_ZERO_FOR_NAN = Match(Elementwise, Match(Elementwise, _SHARES, name="test"), 0, _SHARES)


@rule(Match(MatMul, "a", "b"))
def separate_heads_from_batch(g: Rewriter, node: Node, a: Value, b: Value) -> Value | None:
    """Some exporters merge the two leading axes for a batched product. It needs no such help."""
    if a.rank != 3 or b.rank != 3 or a.shape[0] != b.shape[0] or a.constant is not None or b.constant is not None:
        return None
    for merged in (a, b):
        if (split := unshaped(merged)).rank == 4 and split.shape[2:] == merged.shape[1:]:
            operands = (g.reshape(x, split.shape[:2] + x.shape[1:]) for x in (a, b))
            return g.reshape(g.repeat(node, *operands), node.output.shape)
    return None


@rule(Match(Softmax, Match(Reshape, "x")))
def reshape_after_softmax(g: Rewriter, node: Any, x: Value) -> Value | None:
    """Rows are rows, however they are grouped."""
    if node.op.axis != node.output.rank - 1 or x.shape[-1:] != node.output.shape[-1:]:
        return None
    return g.reshape(g.apply(replace(node.op, axis=x.rank - 1), x, out=node.output.encoding), node.output.shape)


@rule(Match(MatMul, Either(_SHARES, _ZERO_FOR_NAN), "v"))
def recognise_attention(
    g: Rewriter, node: Node, q: Value, k: Value, v: Value, product: Node, softmax: Any, **parts: Any
) -> Value | None:
    """softmax(scale * q @ k + mask) @ v"""
    shares, mask = softmax.output, parts.get("mask")
    if any(value.encoding != FLOAT32 for value in (q, k, v, product.output, shares, node.output)):
        return None
    if softmax.op != Softmax(shares.rank - 1) or shares.rank > 4 or shares.shape != product.output.shape:
        return None
    is_guarded = "test" in parts  # PyTorch turns the NaN of a fully masked row into zeros.
    if len(g.readers(shares)) > 1 + is_guarded or g.is_result(shares) or node.inputs[0].shape != shares.shape:
        return None
    if is_guarded and parts["test"].op.function != "is_nan":
        return None
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2] or parts.get("divisor") == 0:
        return None
    if k.constant is not None or v.constant is not None:  # Two dense layers, which are faster with packed weights.
        return None
    if "fill" in parts:
        if not parts["fill"] <= _ABSORBING_FILL:
            return None
        fill, zero = g.constant(parts["fill"]), g.constant(0.0)
        mask = g.where(parts["seen"], zero, fill) if "seen" in parts else g.where(parts["hidden"], fill, zero)

    def by_position(x: Value, order: Sequence[int]) -> Value:
        return g.transpose(g.reshape(x, with_rank(x.shape, 4)), order)

    operands = by_position(q, (0, 2, 1, 3)), by_position(k, (0, 3, 1, 2)), by_position(v, (0, 2, 1, 3))
    op = Attention(parts.get("factor", 1.0) / parts.get("divisor", 1.0), zero_masked_rows=is_guarded)
    return g.reshape(g.transpose(g.apply(op, *operands, *filter(None, [mask])), (0, 2, 1, 3)), node.output.shape)


@rule(Match(Attention, "q", "k", "v", Match(Broadcast, "mask", shared=True)))
def drop_mask_broadcast(g: Rewriter, node: Node, q: Value, k: Value, v: Value, mask: Value) -> Value:
    return g.repeat(node, q, k, v, mask)


def _side_by_side(g: Rewriter, parts: Sequence[Value], widths: Sequence[int], depth: int = 8) -> Value | None:
    """The parts joined along their last axis, by doing once whatever each does; None unless they all do the same."""
    parts = [unshaped(part) if part.type.size == 1 else part for part in parts]
    first = parts[0]
    if len(set(parts)) == 1 and with_rank(first.shape, 1)[-1] == 1:
        return first
    if any(part.quantization or part.dtype != first.dtype for part in parts):
        return None
    if all(part.constant is not None for part in parts):
        rank = max(1, *(part.rank for part in parts))
        shapes = [(*with_rank(part.shape, rank)[:-1], width) for part, width in zip(parts, widths, strict=True)]
        return g.concat([g.broadcast(part, shape) for part, shape in zip(parts, shapes, strict=True)], -1)
    nodes = [node for part in parts if (node := made_by(part, (Pointwise, MatMul)))]
    if not depth or len(nodes) < len(parts) or any(node.op != nodes[0].op for node in nodes):
        return None
    if not all(g.is_sole(part) or part.type.size == 1 for part in parts):
        return None
    columns: list[Sequence[Value]] = list(zip(*(node.inputs for node in nodes), strict=False))
    shared: list[Value] = []
    if isinstance(nodes[0].op, MatMul):
        rows, weights = columns[:2]
        if len(set(rows)) > 1 or any(
            w.constant is None or w.shape[-1] != n for w, n in zip(weights, widths, strict=True)
        ):
            return None
        shared, columns = [rows[0]], [weights]
        if any(len(node.inputs) > 2 for node in nodes):
            columns.append([node.inputs[2] if len(node.inputs) > 2 else g.constant(0, first.dtype) for node in nodes])
    joined = [found for column in columns if (found := _side_by_side(g, column, widths, depth - 1))]
    return g.apply(nodes[0].op, *shared, *joined) if len(joined) == len(columns) else None


@rule(Match(Attention))
def merge_projections(g: Rewriter, node: Node) -> Value | None:
    """Queries, keys and values that are products of one tensor are columns of one wider product."""
    for first in (0, 1):  # Across two sequences, only keys and values share their input.
        heads = node.inputs[first:3]
        flat = [reshape.inputs[0] for x in heads if (reshape := made_by(x, Reshape)) and g.is_sole(x)]
        if len(set(flat)) < len(heads) or len({(x.shape[:2], x.shape[3]) for x in heads}) > 1:
            continue
        widths = static(x.shape[2] * x.shape[3] for x in heads)
        if tuple(x.shape[-1] for x in flat) != widths or not (joined := _side_by_side(g, flat, widths)):
            continue
        batch, length, _, depth = heads[0].shape
        split = g.split(g.reshape(joined, (batch, length, sum(widths) // depth, depth)), 2, [x.shape[2] for x in heads])
        return g.repeat(node, *node.inputs[:first], *split, *node.inputs[3:])
    return None


FINDING = (separate_heads_from_batch, reshape_after_softmax, recognise_attention)
TIDYING = (drop_mask_broadcast, merge_projections)
