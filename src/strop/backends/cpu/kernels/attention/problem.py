"""What both ways of computing attention know about a layer."""

from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.sweep import offset_of, strides_of
from strop.graph import Dim, Encoding, Node, Value
from strop.ops.attention import Attention
from strop.plan.heads import AttentionOnViews
from strop.plan.tails import broadcast_strides

LOWEST = float(np.finfo(np.float32).min)
"""The running maximum starts here rather than at -inf, so that a wholly masked block subtracts to -inf, not NaN."""


@dataclass(frozen=True)
class Heads:
    """`count` heads from `start` of a tensor, in which they may come before the positions."""

    tensor: Value
    start: Dim
    count: Dim
    are_first: bool

    @property
    def encoding(self) -> Encoding:
        return self.tensor.encoding

    @property
    def depth(self) -> int:
        return int(self.tensor.shape[3])

    def row(self, k: Kernel, batch: Index, position: Index, head: Index) -> Pointer:
        head = head + k.size(self.start)
        indices = (batch, head, position) if self.are_first else (batch, position, head)
        return k.input(self.tensor) + offset_of(k, indices, strides_of(self.tensor.shape)[:3])


class Problem:
    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, Attention)
        self.op, inputs = node.op, node.inputs[:3]
        if isinstance(self.op, AttentionOnViews):
            heads = [
                Heads(x, view.start, view.count, view.heads_first)
                for x, view in zip(inputs, self.op.views, strict=True)
            ]
        else:
            heads = [Heads(x, 0, x.shape[2], are_first=False) for x in inputs]
        self.q, self.keys, self.values = heads
        self.batch, self.queries, self.heads, _ = node.output.shape
        self.length = self.op.views[1].length if isinstance(self.op, AttentionOnViews) else inputs[1].shape[1]
        self.mask = node.inputs[3] if node.inputs[3:] else None
        scores = (self.batch, self.heads, self.queries, self.length)
        self.mask_strides = broadcast_strides(self.mask, scores) if self.mask else ()

    def key_head(self, k: Kernel, head: Index) -> Index:
        return k.divmod(head, k.size(self.heads // self.keys.count))[0]

    def output_row(self, k: Kernel, batch: Index, query: Index, head: Index) -> Index:
        return (batch * k.size(self.queries) + query) * k.size(self.heads) + head

    def capped(self, k: Kernel, scores: Var) -> Var:
        return k.math.tanh(scores / self.op.softcap) * self.op.softcap if self.op.softcap else scores

    def inverse(self, k: Kernel, total: Var) -> Var:
        """What the weighted values are multiplied by, given the sum of their weights. No keys at all give zeros."""
        gives_zeros = self.op.zero_masked_rows or k.size(self.length) == 0
        return k.select(gives_zeros, k.select(total == 0, 0, 1 / total), 1 / total)
