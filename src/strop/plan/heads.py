"""Letting attention read its heads where they lie: in a merged product, or in a cache that has heads first."""

from dataclasses import dataclass

from strop.graph import Node, TensorType, Value
from strop.graph.dims import is_static
from strop.ops.attention import Attention
from strop.ops.builder import Builder
from strop.ops.movement import Slice, Transpose
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, made_by, rule

_SWAP = Transpose((0, 2, 1, 3))


@dataclass(frozen=True)
class HeadView:
    """`count` heads from `start`. With `heads_first`, the tensor is [batch, heads, length, depth]."""

    start: int
    count: int
    heads_first: bool = False

    def type_of(self, x: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], x.shape[1 + self.heads_first], self.count, x.shape[3]))

    def of(self, g: Builder, x: Value) -> Value:
        return g.narrow(g.apply(_SWAP, x) if self.heads_first else x, 2, self.start, self.count)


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


def _source_of(x: Value) -> tuple[Value, HeadView]:
    start, count = 0, int(x.shape[2])
    if (node := made_by(x, Slice)) is not None and isinstance(first := node.op.starts[2], int):
        whole = node.inputs[0]
        if node.op == Slice((0, 0, first, 0), (1, 1, 1, 1), (*whole.shape[:2], count, whole.shape[3])):
            x, start = whole, first
    if x.producer is not None and x.producer.op == _SWAP:
        return x.producer.inputs[0], HeadView(start, count, heads_first=True)
    return x, HeadView(start, count)


@rule(Match(Attention))
def read_heads_in_place(g: Rewriter, node: Node) -> Value | None:
    """Attention on slices of the heads, or on tensors with heads and positions swapped, needs no copies."""
    op, given = node.op, node.inputs[:3]
    if type(op) is not Attention or not is_static(x.shape[2] for x in given):
        return None
    sources, views = zip(*map(_source_of, given), strict=True)
    if list(sources) == given:
        return None
    viewing = AttentionOnViews(op.scale, op.softcap, op.zero_masked_rows, views)
    return g.apply(viewing, *sources, *node.inputs[3:], out=node.output.encoding)
