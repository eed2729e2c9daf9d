"""Telling whether a graph treats the items of a batch alone, so that they can be computed in any portions."""

from strop.graph import Dim, Expr, Graph, Node, Value
from strop.graph.dims import substitute, symbols_of
from strop.ops.attention import Attention
from strop.ops.contraction import Contraction
from strop.ops.elementwise import Pointwise, Reinterpret
from strop.ops.movement import Concat, Gather, Pad, Reshape, Slice, Transpose
from strop.ops.reduction import ArgReduce, Normalize, Pool, Reduce, Softmax
from strop.ops.resize import Resize

# Where these mix items, the batch leaves the first axis of their result, or that changes its size.
_TOLD_BY_SHAPE = (Pointwise, Reinterpret, Contraction, Attention, Pool, Resize, Reduce, ArgReduce, Transpose, Concat)


def _keeps_items_apart(node: Node, batched: list[Value], batch: str) -> bool:
    op, output = node.op, node.outputs[0]
    if isinstance(op, Reshape):
        return True
    if any(value.shape[0] != output.shape[0] for value in batched):
        return False
    if isinstance(op, Gather):
        return batched == [node.inputs[1 if op.axis == 0 else 0]] and node.inputs[0] is not node.inputs[1]
    if isinstance(op, Slice):
        return op.steps[0] == 1 and batch not in symbols_of(op.starts)
    if isinstance(op, Pad):
        return op.pads[0] == (0, 0) and batch not in symbols_of(op.symbolic_attributes())
    if isinstance(op, Softmax | Normalize):
        return 0 not in (op.axes if isinstance(op, Normalize) else [op.axis])
    return isinstance(op, _TOLD_BY_SHAPE) and all(value.rank == output.rank for value in batched)


def batch_symbol(graph: Graph) -> str | None:
    """The first axis of every input and output, if no item's results depend on another item or on their count."""
    firsts = {value.shape[0] if value.rank else 1 for value in (*graph.sources, *graph.results)}
    if graph.states or len(firsts) != 1 or not isinstance(size := firsts.pop(), Expr) or not (batch := size.name):
        return None

    def mentions_batch(*dims: Dim) -> bool:
        return batch in symbols_of(dims)

    def is_batched(value: Value) -> bool:
        """Whether each item has an unbroken part of it, as large as any other's."""
        first, *others = value.shape or (1,)
        return first == substitute(first, {batch: 1}) * size and mentions_batch(first) and not mentions_batch(*others)

    if not all(map(is_batched, graph.sources)) or any(mentions_batch(x.left, x.right) for x in graph.conditions):
        return None
    for node in graph.nodes:
        if batched := list(filter(is_batched, node.inputs)):
            if not (node.outputs and all(map(is_batched, node.outputs)) and _keeps_items_apart(node, batched, batch)):
                return None
        elif batch in node.symbols() or node.op.defines or not node.op.is_pure:
            return None
    return batch
