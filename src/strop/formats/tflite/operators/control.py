"""Branches, loops, calls and resource variables.

A subgraph takes everything that it reads as inputs, variables included. What is known before a call,
such as weights and the handles of variables, is handed to it as it is instead.
"""

from collections.abc import Sequence

import numpy as np

from strop.formats.base import contents, listed
from strop.formats.tflite.call import Call, converts
from strop.formats.tflite.tensors import encoding_of
from strop.graph import Expr, Graph, ModelError, TensorType, Undecided, UnsupportedError, Value
from strop.graph.dims import fresh_symbol
from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder
from strop.ops.control import If, While


@converts("VAR_HANDLE")
def variable_handle(call: Call) -> Value:
    parts = (call.options.container, call.options.shared_name)
    name = "/".join(part.decode(errors="replace") for part in parts if part)
    return call.g.constant(call.scope.variables.number(name), np.int32)


def _variable(call: Call) -> int:
    number = contents(call[0], "the handle of a variable").item()
    if number not in range(len(call.scope.variables.names)):
        raise ModelError("its first input is not the handle of a variable")
    return number


@converts("READ_VARIABLE")
def read_variable(call: Call) -> Value:
    return call.scope.variables.read(_variable(call), TensorType(call.declared().shape, call.out))


@converts("ASSIGN_VARIABLE")
def assign_variable(call: Call) -> list[Value]:
    call.scope.variables.assign(_variable(call), call[1])
    return []


@converts("CALL_ONCE")
def call_once(call: Call) -> list[Value]:
    """Runs now, and what it assigns is how the variables start."""
    g, variables = Builder(), call.scope.variables
    inner = variables.nested(variables.initial)
    call.scope.run(call.options.init_subgraph_index, g, [], inner)
    arrays = evaluate_graph(_graph(g, list(inner.current.values())), [])
    for (number, value), array in zip(inner.current.items(), arrays, strict=True):
        variables.initial[number] = Value(value.type.with_shape(array.shape), constant=array)
    return []


@converts("STABLEHLO_COMPOSITE")
def composite(call: Call) -> list[Value]:
    return call.scope.run(call.options.decomposition_subgraph_index, call.g, call.inputs)


def _graph(g: Builder, outputs: Sequence[Value]) -> Graph:
    return g.build({str(position): value for position, value in enumerate(outputs)})


class _Passage:
    """The operands of a branch or loop, followed by the variables that it may use."""

    def __init__(self, call: Call, operands: Sequence[Value]) -> None:
        self.call = call
        file = call.scope.file
        variables = call.scope.variables.changing() if file.uses_variables(*call.operator.subgraphs) else {}
        self.numbers = list(variables)
        self.count = len(operands)
        self.values = [*operands, *variables.values()]

    def enter(self, index: int, types: dict[int, TensorType]) -> tuple[Builder, list[Value], list[Value]]:
        """A subgraph's builder, outputs and last variables. It takes the values at the positions in `types`."""
        g, values = Builder(), list(self.values)
        for position, tensor in types.items():
            values[position] = g.input(str(position), tensor)
        variables = self.call.scope.variables.nested(dict(zip(self.numbers, values[self.count :], strict=True)))
        outputs = self.call.scope.run(index, g, values[: self.count], variables)
        if lost := [variables.names[number] for number in variables.current if number not in self.numbers]:
            raise UnsupportedError(f"the variables {listed(lost)} get their first value inside it")
        return g, outputs, [variables.current[number] for number in self.numbers]

    def leave(self, results: Sequence[Value]) -> list[Value]:
        """The outputs among the results, after storing the variables that end them."""
        count = len(results) - len(self.numbers)
        for number, value in zip(self.numbers, results[count:], strict=True):
            self.call.scope.variables.assign(number, value)
        return list(results[:count])


def _choose(call: Call, conditions: Sequence[Value], branches: Sequence[int]) -> list[Value]:
    """Runs the first branch whose condition holds, or else the last."""
    passage = _Passage(call, call.inputs[1:])
    types = {position: value.type for position, value in enumerate(passage.values) if value.constant is None}

    def branch(index: int) -> Graph:
        g, outputs, variables = passage.enter(index, types)
        declared = [encoding_of(call.declared(position)) for position in range(len(call.operator.outputs))]
        stored = [*declared, *(value.encoding for value in passage.values[passage.count :])]
        return _graph(g, [g.reinterpret(*pair) for pair in zip([*outputs, *variables], stored, strict=True)])

    def select(g: Builder, tests: Sequence[Value], operands: Sequence[Value], graphs: Sequence[Graph]) -> list[Value]:
        first, second = graphs[0], graphs[1]
        if len(graphs) > 2:  # The remaining choice is the second branch, and its conditions are further operands.
            inner = Builder()
            passed = [inner.input(f"in{at}", value.type) for at, value in enumerate([*operands, *tests[1:]])]
            second = _graph(inner, select(inner, passed[len(operands) :], passed[: len(operands)], graphs[1:]))
            first.inputs.update({f"unused{at}": Value(test.type) for at, test in enumerate(tests[1:])})
        return g.apply_all(If(first, second, _differing_sizes(first, second)), [tests[0], *operands, *tests[1:]])

    operands = [passage.values[position] for position in types]
    return passage.leave(select(call.g, conditions, operands, list(map(branch, branches))))


def _differing_sizes(first: Graph, second: Graph) -> tuple[Expr, ...]:
    pairs = list(zip(first.outputs.values(), second.outputs.values(), strict=True))
    if any(a.rank != b.rank for a, b in pairs):
        raise Undecided("its branches give tensors of different ranks")
    return tuple(fresh_symbol("size") for a, b in pairs for x, y in zip(a.shape, b.shape, strict=True) if x != y)


@converts("IF")
def if_(call: Call) -> list[Value]:
    branches = call.options.then_subgraph_index, call.options.else_subgraph_index
    condition = call.g.reshape(call[0], ())
    if condition.constant is not None:
        return call.scope.run(branches[0 if condition.constant else 1], call.g, call.inputs[1:])
    return _choose(call, [condition], branches)


@converts("STABLEHLO_CASE")
def case(call: Call) -> list[Value]:
    """An index that names no branch runs the last."""
    g, branches = call.g, call.options.branches or ()
    if not branches:
        raise ModelError("it has no branches")
    if len(branches) == 1:
        return call.scope.run(branches[0], g, call.inputs[1:])
    tests = [g.elementwise("equal", g.reshape(call[0], ()), number) for number in range(len(branches) - 1)]
    return _choose(call, tests, branches)


@converts("WHILE")
def while_(call: Call) -> list[Value]:
    passage, body_index = _Passage(call, call.inputs), call.options.body_subgraph_index
    values, body = passage.values, call.scope.file.subgraph(body_index)
    if len(body.outputs) != passage.count:
        raise ModelError(f"its body gives {len(body.outputs)} outputs for {passage.count} inputs")
    unchanged = [at for at, (a, b) in enumerate(zip(body.inputs, body.outputs, strict=False)) if a == b]
    carried = [at for at in range(len(values)) if at not in unchanged]
    types = {at: values[at].type for at in [*carried, *(at for at in unchanged if values[at].constant is None)]}

    varying: list[Expr] = []
    while True:  # Each round frees the sizes that the body changed, until it changes only free ones.
        g, outputs, variables = passage.enter(body_index, types)
        results = [g.reinterpret([*outputs, *variables][at], types[at].encoding) for at in carried]
        known = len(varying)
        types |= {at: _widened(types[at], result, varying) for at, result in zip(carried, results, strict=True)}
        if len(varying) == known:
            break
    test_builder, (test, *_), _ = passage.enter(call.options.cond_subgraph_index, types)
    op = While(_graph(test_builder, [test]), _graph(g, results), tuple(varying))
    last = dict(zip(carried, call.g.apply_all(op, [values[at] for at in types]), strict=True))
    return passage.leave([last.get(at, value) for at, value in enumerate(values)])


def _widened(tensor: TensorType, result: Value, varying: list[Expr]) -> TensorType:
    """`tensor` with a new symbol, added to `varying`, for each size that is different in `result`."""
    if result.rank != tensor.rank:
        raise Undecided(f"a value of the loop changes its rank, from {tensor} to {result.type}")
    shape = list(tensor.shape)
    for axis, size in enumerate(result.shape):
        if size != shape[axis] and shape[axis] not in varying:
            varying.append(fresh_symbol("size"))
            shape[axis] = varying[-1]
    return tensor.with_shape(shape)
