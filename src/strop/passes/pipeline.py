"""The order in which rewrites run."""

from collections.abc import Sequence

from strop.graph import Graph
from strop.passes import (
    activations,
    affine,
    attention,
    channels,
    constants,
    control,
    layout,
    moves,
    quantized,
    rows,
    shortcuts,
    windows,
)
from strop.passes.counts import merge_counts
from strop.passes.driver import Rewriter
from strop.passes.patterns import Rule
from strop.passes.precision import cast_as_conversion, narrowing, widen

_MOST_LAYOUT_ROUNDS = 8

_CLEANING = (constants.fold_constants, *moves.MERGING)
_MOVING = (*_CLEANING, *moves.REORDERING)
_RECOGNISING = (*activations.RULES, *rows.RULES, moves.reshape_after_pointwise)
_FOLDING = (*affine.RULES, *windows.RULES, *shortcuts.RULES, *channels.SINKING, moves.transpose_weights_instead)


def optimize(graph: Graph, precision: str = "float32") -> Graph:
    """A graph with the same inputs, outputs and results, and less work in it. The argument is not edited."""
    last_rules = narrowing(precision)
    return graph if graph.is_deferred else _optimized(graph.pruned().copy(), last_rules)


def _optimized(graph: Graph, last_rules: Sequence[Rule]) -> Graph:
    g = Rewriter(graph)
    # Patterns that span transposes are looked for while these still stand where the file has them.
    g.run(*_CLEANING, *control.RULES, cast_as_conversion, widen, *quantized.RULES, windows.dilate_conv)
    g.run(constants.fold_dequantized_constant, *_CLEANING, *_RECOGNISING, *attention.FINDING, channels.find_shuffle)
    _settle_layout(g)
    g.run(*_MOVING, *_RECOGNISING, *_FOLDING)
    if layout.plan_orders(g):  # Folding has removed what kept two transposes apart.
        _settle_layout(g)
        g.run(*_MOVING, *_RECOGNISING, *_FOLDING)
    g.run(*_CLEANING, *attention.TIDYING, channels.shuffle_as_transpose, *last_rules)
    for node in graph.nodes:
        node.op = node.op.with_subgraphs([_optimized(subgraph, last_rules) for subgraph in node.op.subgraphs])
    return merge_counts(graph).pruned()


def _settle_layout(g: Rewriter) -> None:
    g.run(*_MOVING, *attention.TRIMMING)
    for _ in range(_MOST_LAYOUT_ROUNDS):
        if not (orders := layout.plan_orders(g)):
            break
        g.run(layout.follow(orders), *_MOVING)
