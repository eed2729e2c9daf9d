"""Spelling branches, loops and recurrent layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strop.formats.onnx.writing.emitter import Term
from strop.formats.onnx.writing.scope import Scope, spells
from strop.graph import Dim, Node, UnsupportedError, Value
from strop.ops.contraction import MatMul
from strop.ops.control import If, While
from strop.ops.loops import Fail, StackingLoop
from strop.ops.recurrent import Gru, Lstm, Recurrent, Rnn


@spells(If)
def if_(w: Scope, node: Node, op: If, condition: Value, *operands: Value) -> list[Term]:
    flag, terms = w.get(condition), [w.get(x, real=False) for x in operands]
    branches = {}
    for name, graph in (("then_branch", op.first), ("else_branch", op.second)):
        inner = Scope(w.file, w)
        branches[name] = inner.close([], inner.run(graph, terms))
    return w.node("If", [flag], [y.dtype for y in node.outputs], **branches)


@spells(Fail)
def fail(w: Scope, node: Node, op: Fail) -> list[Term]:
    raise UnsupportedError(f"a branch does not fit these shapes ({op.message})")


@spells(While, StackingLoop)
def loop(w: Scope, node: Node, op: While | StackingLoop, *operands: Value) -> list[Term]:
    count = len(node.outputs) - (len(op.stacks) if isinstance(op, StackingLoop) else 0)
    terms = [w.get(x, real=False) for x in operands]
    proceed = w.reshape(w.run(op.first, terms)[0], ())
    inner = Scope(w.file, w)
    counters = [inner.formal(np.dtype(dtype)) for dtype in (np.int64, np.bool_)]
    formal = [inner.formal(term.dtype) for term in terms[:count]]
    results = inner.run(op.second, [*formal, *terms[count:]])
    again = inner.reshape(inner.run(op.first, [*results[:count], *terms[count:]])[0], ())
    shapes = [value.shape for value in op.second.inputs.values()]
    body = inner.close([*((term, ()) for term in counters), *zip(formal, shapes, strict=False)], [again, *results])
    return w.node("Loop", [None, proceed, *terms[:count]], [y.dtype for y in node.outputs], body=body)


class _Cell(Scope):
    """The body of a Scan, with the primitives that a recurrent operator's `step` needs."""

    def __init__(self, outer: Scope, operands: Mapping[str, Term], units: Dim) -> None:
        super().__init__(outer.file, outer)
        self.operands, self.units = operands, units

    def part(self, whole: Term, index: int, axis: int) -> Term:
        return self.op("Slice", whole, self.size(index * self.units), self.size((index + 1) * self.units), [axis])

    def row(self, name: str, part: int = 0) -> Term:
        return self.operands[name] if name.startswith("projection") else self.part(self.operands[name], part, 0)

    def products(self, row: Term, matrix: str, parts: range) -> list[Term]:
        return [self.op("Gemm", row, self.row(matrix, part), transB=1) for part in parts]

    def least(self, row: Term) -> Term:
        return self.op("ReduceMin", row, [-1])

    def greatest(self, row: Term) -> Term:
        return self.op("ReduceMax", row, [-1])

    def average(self, row: Term) -> Term:
        return self.op("ReduceMean", row, [-1])


def _scanned(w: Scope, node: Node, op: Recurrent, given: Mapping[str, Value]) -> list[Term]:
    """Any recurrent layer, as a Scan over its own steps."""
    operands = {name: w.get(value) for name, value in given.items()}
    time, _, width = given["gates"].shape
    times = w.iota(time, np.int64)
    cell = _Cell(w, operands, width // op.gate_count)
    *states, gates = (cell.formal(operands["gates"].dtype) for _ in range(len(op.states) + 1))
    now = cell.formal(times.dtype)
    parts = [cell.part(gates, at, 1) for at in range(op.gate_count)]
    following = op.step(cell, parts, states, [output.encoding for output in node.outputs[1:]])
    shown = following[0]
    if "lengths" in operands:
        goes_on = now < cell.op("Unsqueeze", cell.cast(operands["lengths"], np.int64), [1])
        following = [cell.where(goes_on, new, old) for new, old in zip(following, states, strict=True)]
        shown = cell.where(goes_on, shown, 0)
    *last, sequence = w.node(
        "Scan",
        [*(operands[name] for name in op.states), operands["gates"], times],
        [gates.dtype] * len(node.outputs),
        body=cell.close([(term, None) for term in (*states, gates, now)], [*following, shown]),
        num_scan_inputs=2,
        scan_input_directions=[int(op.reverse)] * 2,
        scan_output_directions=[int(op.reverse)],
    )
    return [sequence, *last]


def _standard_form(op: Recurrent) -> tuple[str, Sequence[int], dict[str, Any]] | None:
    """ONNX's operator for a layer without frills, the places of its gates in ours, and its attributes."""
    bare = replace(op, reverse=False, extras=tuple(set(op.extras) - {"candidate_bias"}))
    if isinstance(op, Lstm) and sorted(op.order) == sorted("iofc") and bare == Lstm(order=op.order):
        return "LSTM", [op.order.index(gate) for gate in "iofc"], {}
    if isinstance(op, Gru) and bare == Gru(linear_before_reset=op.linear_before_reset):
        return "GRU", range(3), {"linear_before_reset": op.linear_before_reset}
    return ("RNN", [0], {}) if bare == Rnn() else None


@spells(Recurrent)
def recurrent(w: Scope, node: Node, op: Recurrent, *inputs: Value) -> list[Term]:
    given = dict(zip(op.operands, inputs, strict=True))
    form, product = _standard_form(op), given["gates"].producer
    if not (form and product and isinstance(product.op, MatMul) and product.inputs[1].rank == 2):
        return _scanned(w, node, op, given)
    x, input_weights, *bias = product.inputs
    fixed = [input_weights, given["weights"], *bias, *filter(None, [given.get("candidate_bias")])]
    if any(value.constant is None for value in fixed) or any(v.dtype != np.float32 for v in (x, *fixed, *node.outputs)):
        return _scanned(w, node, op, given)
    kind, places, attributes = form
    width, units = map(int, given["weights"].shape)

    def by_gate(array: Any) -> Any:
        return array.reshape(len(places), units, -1)[list(places)].reshape(1, *array.shape)

    biases = np.zeros((2, width), np.float32)
    biases[0] = by_gate(bias[0].constant)[0] if bias else 0
    biases[1, -units:] = given["candidate_bias"].constant if "candidate_bias" in given else 0
    stored = [by_gate(np.transpose(fixed[0].constant)), by_gate(fixed[1].constant), biases.reshape(1, -1)]  # type: ignore[arg-type]
    states = [w.op("Unsqueeze", w.get(given[name]), [0]) for name in op.states]
    sequence, *last = w.node(
        kind,
        [w.get(x), *map(w.constant, stored), None, *states],
        [np.float32] * len(node.outputs),
        hidden_size=units,
        direction="reverse" if op.reverse else "forward",
        **attributes,
    )
    return [w.op("Squeeze", sequence, [1]), *(w.op("Squeeze", state, [0]) for state in last)]
