"""Branches and loops. Their subgraphs take everything that they read as inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from strop.graph import Array, Bindings, Expr, Graph, ModelError, Node, Op, TensorType
from strop.graph.conditions import same
from strop.graph.evaluate import evaluate_graph

Runner = Callable[[Sequence[Array], Bindings], list[Array]]


def _check_fit(given: Sequence[TensorType], wanted: Sequence[TensorType], free: Sequence[Expr], what: str) -> None:
    if [(x.rank, x.encoding) for x in given] != [(x.rank, x.encoding) for x in wanted]:
        raise ModelError(f"{what} must be {', '.join(map(str, wanted))}, got {', '.join(map(str, given))}")
    for x, expected in zip(given, wanted, strict=True):
        for size, dim in zip(x.shape, expected.shape, strict=True):
            if dim not in free:
                same(size, dim, f"the sizes of {what}")


def _types(values: object) -> list[TensorType]:
    assert isinstance(values, dict)
    return [value.type for value in values.values()]


@dataclass(frozen=True)
class Control(Op):
    """`varying` are new symbols for the sizes that differ between branches or iterations."""

    first: Graph
    second: Graph
    varying: tuple[Expr, ...] = ()
    moves_data = True
    is_pure = False

    @property
    def defines(self) -> tuple[Expr, ...]:
        return self.varying

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.first, self.second

    def with_subgraphs(self, subgraphs: Sequence[Graph]) -> Self:
        return replace(self, first=subgraphs[0], second=subgraphs[1])

    def drive(self, runners: Sequence[Runner], arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        """The control flow itself, given something that runs each subgraph."""
        raise NotImplementedError

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        def runner(graph: Graph) -> Runner:
            return lambda inputs, outer: evaluate_graph(graph, inputs, dict(outer))

        return self.drive([runner(graph) for graph in self.subgraphs], arrays, bindings)


@dataclass(frozen=True)
class If(Control):
    """Runs `first` if its first input is true, else `second`, on its other inputs.

    Each output size on which the branches differ takes the next of `varying`.
    """

    def infer(self, condition: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        if condition.dtype != np.bool_ or condition.size != 1:
            raise ModelError(f"the condition must be one bool, got {condition}")
        for branch in self.subgraphs:
            _check_fit(operands, _types(branch.inputs), (), "a branch's inputs")
        fresh = iter(self.varying)
        results = [
            a.with_shape(x if x == y else next(fresh, x) for x, y in zip(a.shape, b.shape, strict=False))
            for a, b in zip(_types(self.first.outputs), _types(self.second.outputs), strict=False)
        ]
        for branch in self.subgraphs:
            _check_fit(_types(branch.outputs), results, self.varying, "a branch's outputs")
        return tuple(results)

    def drive(self, runners: Sequence[Runner], arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        return runners[0 if arrays[0].item() else 1](arrays[1:], bindings)


@dataclass(frozen=True)
class While(Control):
    """While `first` (the condition) gives true, replaces the leading inputs by the outputs of `second` (the body).

    Both subgraphs take all inputs; those past the body's outputs never change. A size that grows is
    one of `varying` in the subgraphs' inputs.
    """

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        wanted = _types(self.second.inputs)
        _check_fit(operands, wanted, self.varying, "the loop's inputs")
        _check_fit(_types(self.first.inputs), wanted, (), "the condition's inputs")
        carried = wanted[: len(self.second.outputs)]
        _check_fit(_types(self.second.outputs), carried, self.varying, "the body's outputs")
        if [(x.dtype, x.size) for x in _types(self.first.outputs)] != [(np.dtype(bool), 1)]:
            raise ModelError("the loop's condition must give one bool")
        return tuple(carried)

    def drive(self, runners: Sequence[Runner], arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        carried, fixed = list(arrays[: len(self.second.outputs)]), arrays[len(self.second.outputs) :]
        while runners[0]([*carried, *fixed], bindings)[0].item():
            carried = runners[1]([*carried, *fixed], bindings)
        return carried
