"""What is known outside a branch or loop, brought inside it."""

from dataclasses import replace
from typing import Any

from strop.graph import Graph, Value
from strop.ops.control import If, While
from strop.ops.loops import StackingLoop
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, rule


def _with_constants(graph: Graph, constants: dict[int, Value]) -> Graph:
    """A subgraph without the inputs at these positions, which it holds as constants instead."""
    graph = graph.copy()
    inputs = {}
    for position, (name, value) in enumerate(graph.inputs.items()):
        if position in constants:
            value.constant = constants[position].constant
        else:
            inputs[name] = value
    return replace(graph, inputs=inputs)


@rule(Match((If, While, StackingLoop)))
def move_constants_inside(g: Rewriter, node: Any) -> list[Value] | None:
    """Weights that are passed to subgraphs become their own, so that they can be folded and packed."""
    op = node.op
    stacked = len(op.stacks) if isinstance(op, StackingLoop) else 0
    leading, first_fixed = (1, 0) if isinstance(op, If) else (0, len(node.outputs) - stacked)
    operands = node.inputs[leading:]
    declared = [list(subgraph.inputs.values()) for subgraph in op.subgraphs]
    constants = {
        position: value
        for position, value in enumerate(operands)
        if position >= first_fixed
        and value.constant is not None
        and all(inputs[position].type == value.type for inputs in declared)
    }
    if not constants:
        return None
    inner = op.with_subgraphs([_with_constants(subgraph, constants) for subgraph in op.subgraphs])
    remaining = [value for position, value in enumerate(operands) if position not in constants]
    return g.apply_all(inner, [*node.inputs[:leading], *remaining])


@rule(Match(If))
def take_known_branch(g: Rewriter, node: Any) -> list[Value] | None:
    """A branch on a constant is the branch that it takes."""
    condition, *operands = node.inputs
    if condition.constant is None:
        return None
    branch: Graph = node.op.subgraphs[0 if condition.constant.item() else 1].copy()
    outer = dict(zip(branch.inputs.values(), operands, strict=True))
    if branch.conditions or branch.states or any(own.type != given.type for own, given in outer.items()):
        return None
    results = [outer.get(value, value) for value in branch.outputs.values()]
    if any(result.type != output.type for result, output in zip(results, node.outputs, strict=True)):
        return None
    for inner in branch.nodes:
        inner.inputs = [outer.get(value, value) for value in inner.inputs]
    g.nodes += branch.nodes
    return results


RULES = (take_known_branch, move_constants_inside)
