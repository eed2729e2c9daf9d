"""Letting attention read its heads where they lie: in a merged product, or in a cache that has heads first."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from strop.graph import Dim, Node, Shape, TensorType, Value
from strop.graph.dims import is_static
from strop.ops.attention import Attention
from strop.ops.builder import Builder
from strop.ops.movement import Reshape, Slice, Transpose
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, made_by, rule

_SWAP = Transpose((0, 2, 1, 3))


@dataclass(frozen=True)
class HeadView:
    """The first `length` positions of `count` heads from `start`, in a tensor that may have `heads_first`."""

    start: int
    count: int
    length: Dim
    heads_first: bool = False

    def type_of(self, x: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], self.length, self.count, x.shape[3]))

    def of(self, g: Builder, x: Value) -> Value:
        heads = g.narrow(g.apply(_SWAP, x) if self.heads_first else x, 2, self.start, self.count)
        return g.narrow(heads, 1, 0, self.length)


@dataclass(frozen=True)
class AttentionOnViews(Attention):
    """Sees its first three inputs through `views`."""

    views: tuple[HeadView, ...] = ()

    def infer(self, q: TensorType, k: TensorType, v: TensorType, mask: TensorType | None = None) -> TensorType:
        q, k, v = (view.type_of(x) for view, x in zip(self.views, (q, k, v), strict=True))
        return super().infer(q, k, v, mask)

    def expand(self, g: Builder, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        q, k, v = (view.of(g, x) for view, x in zip(self.views, (q, k, v), strict=True))
        return super().expand(g, q, k, v, mask)


def _cut(x: Value, axes: Collection[int]) -> tuple[Value, Shape]:
    """What `x` is a block of, cut along some of these axes only, and where that starts."""
    if (node := made_by(x, Slice)) is not None and set(node.op.steps) == {1}:
        whole = node.inputs[0]
        if all(axis in axes or size == whole.shape[axis] for axis, size in enumerate(x.shape)):
            return whole, node.op.starts
    return x, (0,) * x.rank


def _source_of(g: Rewriter, x: Value) -> tuple[Value, HeadView]:
    batch, length, count, depth = x.shape
    view = HeadView(0, int(count), length)
    if (flat := made_by(x, Reshape)) and flat.inputs[0].shape == (batch, length, count * depth):
        whole, (*_, first) = _cut(flat.inputs[0], [2])
        are_whole_heads = is_static([first, depth]) and depth != 0 and first % depth == whole.shape[2] % depth == 0
        if whole is not flat.inputs[0] and are_whole_heads:
            return g.reshape(whole, (batch, length, -1, depth)), replace(view, start=int(first // depth))
    whole, (_, earliest, first, _) = _cut(x, [1, 2])
    if earliest == 0 and isinstance(first, int):
        x, view = whole, replace(view, start=first)
    if x.producer is None or x.producer.op != _SWAP:
        return x, view
    whole, starts = _cut(x.producer.inputs[0], [2])
    return whole if starts[2] == 0 else x.producer.inputs[0], replace(view, heads_first=True)


@rule(Match(Attention))
def read_heads_in_place(g: Rewriter, node: Node) -> Value | None:
    """Attention on slices of the heads, or on tensors with heads and positions swapped, needs no copies."""
    op, given = node.op, node.inputs[:3]
    if type(op) is not Attention or not is_static(x.shape[2] for x in given):
        return None
    sources, views = zip(*(_source_of(g, x) for x in given), strict=True)
    if list(sources) == given:
        return None
    viewing = AttentionOnViews(op.scale, op.softcap, op.zero_masked_rows, views)
    return g.apply(viewing, *sources, *node.inputs[3:], out=node.output.encoding)
