"""Attention, recognised between its two matrix products, and its projections merged into one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from strop.graph import FLOAT32, Node, Shape, Value
from strop.graph.dims import static
from strop.ops.attention import Attention
from strop.ops.contraction import MatMul
from strop.ops.elementwise import Elementwise, Pointwise
from strop.ops.movement import Broadcast, Reshape, Transpose
from strop.ops.reduction import Softmax
from strop.passes.affine import Affine
from strop.passes.axes import with_rank
from strop.passes.driver import Rewriter
from strop.passes.patterns import Constant, Either, Match, made_by, rule, unshaped

# A score added to a fill this low is lost in it, so that replacing and adding are the same.
_ABSORBING_FILL = -1e20
_LEAST_SCALE = 1e-6
_MOVES = (Reshape, Transpose, Broadcast)

_PRODUCT = Match(MatMul, "q", "k", name="product")
_SCORES = Either(
    _PRODUCT,
    Match("mul", _PRODUCT, Constant("factor", single=True)),
    Match("div", _PRODUCT, Constant("divisor", single=True)),
)
_MASKED_ONCE = Either(
    _SCORES,
    Match("add", _SCORES, "mask"),
    Match(Elementwise, "seen", _SCORES, Constant("fill", single=True)),
    Match(Elementwise, "hidden", Constant("fill", single=True), _SCORES),
)
_MASKED = Either(_MASKED_ONCE, Match("add", _MASKED_ONCE, "second_mask"))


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


def _stretches(*shapes: Shape) -> bool:
    """Whether broadcasting enlarges any of these. Otherwise they are equal, though files may name their sizes apart."""
    return len({tuple(size == 1 for size in shape) for shape in shapes}) > 1


@rule(Match(MatMul, Either(_SHARES, _ZERO_FOR_NAN), "v"))
def recognise_attention(
    g: Rewriter, node: Node, q: Value, k: Value, v: Value, product: Node, softmax: Any, **parts: Any
) -> Value | None:
    """softmax(scale * q @ k + mask) @ v"""
    shares, mask = softmax.output, parts.get("mask")
    if any(value.encoding != FLOAT32 for value in (q, k, v, product.output, shares, node.output)):
        return None
    if softmax.op != Softmax(shares.rank - 1) or shares.rank > 4 or _stretches(shares.shape, product.output.shape):
        return None
    is_guarded = "test" in parts  # PyTorch turns the NaN of a fully masked row into zeros.
    if len(g.readers(shares)) > 1 + is_guarded or g.is_result(shares) or node.inputs[0].shape != shares.shape:
        return None
    if is_guarded and parts["test"].op.function != "is_nan":
        return None
    if _stretches(q.shape[:-2], k.shape[:-2], v.shape[:-2]) or parts.get("divisor") == 0:
        return None
    if k.constant is not None or v.constant is not None:  # Two dense layers, which are faster with packed weights.
        return None
    if "fill" in parts:
        if not parts["fill"] <= _ABSORBING_FILL:
            return None
        fill, zero = g.constant(parts["fill"]), g.constant(0.0)
        mask = g.where(parts["seen"], zero, fill) if "seen" in parts else g.where(parts["hidden"], fill, zero)
    if second := parts.get("second_mask"):  # Layers that share both then share their sum.
        mask = g.add(mask, second) if mask else second

    def by_position(x: Value, order: Sequence[int]) -> Value:
        return g.transpose(g.reshape(x, with_rank(x.shape, 4)), order)

    operands = by_position(q, (0, 2, 1, 3)), by_position(k, (0, 3, 1, 2)), by_position(v, (0, 2, 1, 3))
    op = Attention(parts.get("factor", 1.0) / parts.get("divisor", 1.0), zero_masked_rows=is_guarded)
    return g.reshape(g.transpose(g.apply(op, *operands, *filter(None, [mask])), (0, 2, 1, 3)), node.output.shape)


@rule(Match(Attention, "q", "k", "v", Match(Broadcast, "mask", shared=True)))
def drop_mask_broadcast(g: Rewriter, node: Node, q: Value, k: Value, v: Value, mask: Value) -> Value:
    return g.repeat(node, q, k, v, mask)


@rule(Match(Attention))
def fold_scales_into_attention(g: Rewriter, node: Any) -> Value | None:
    """(q * a) @ (k * b) == (q @ k) * (a * b), which saves a pass over a decoder's whole cache."""
    for position, x in enumerate(node.inputs[:2]):
        scaled = Affine.of(_before_moves(x).producer)
        if scaled and scaled.scale.size == 1 and not scaled.shift.any() and scaled.x.encoding == FLOAT32:
            scale = node.op.scale * scaled.scale.item()
            if _LEAST_SCALE < abs(scale) < 1 / _LEAST_SCALE:
                operands = list(node.inputs)
                operands[position] = _moved_like(g, x, scaled.x)
                return g.apply(replace(node.op, scale=scale), *operands, out=node.output.encoding)
    return None


def _before_moves(x: Value) -> Value:
    while move := made_by(x, _MOVES):
        x = move.inputs[0]
    return x


def _moved_like(g: Rewriter, x: Value, source: Value) -> Value:
    """What `x` would be if its moves started from another tensor."""
    move = made_by(x, _MOVES)
    return g.apply(move.op, _moved_like(g, move.inputs[0], source)) if move else source


def _shared_heads(g: Rewriter, x: Value) -> Value | None:
    """The heads that `x` holds several neighbouring copies of."""
    swap = made_by(x, Transpose)
    axis, merged = (swap.op.permutation[2], swap.inputs[0]) if swap else (2, x)
    repeat = made_by(unshaped(merged), Broadcast)
    if not repeat or repeat.output.rank != 5:
        return None
    wide = repeat.output.shape
    before, (heads, copies), after = wide[:axis], wide[axis : axis + 2], wide[axis + 2 :]
    if merged.shape != (*before, heads * copies, *after) or repeat.inputs[0].shape != (*before, heads, 1, *after):
        return None
    shared = g.reshape(repeat.inputs[0], (*before, heads, *after))
    return g.apply(swap.op, shared) if swap else shared


@rule(Match(Attention))
def share_repeated_heads(g: Rewriter, node: Node) -> Value | None:
    """Exporters spell grouped queries by copying keys and values for each head. Attention reads them as they are."""
    q, k, v, *mask = node.inputs
    keys, values = _shared_heads(g, k), _shared_heads(g, v)
    return g.repeat(node, q, keys, values, *mask) if keys and values and keys.shape[2] == values.shape[2] else None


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
TRIMMING = (fold_scales_into_attention, share_repeated_heads)
TIDYING = (drop_mask_broadcast, merge_projections)
