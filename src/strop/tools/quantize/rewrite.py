"""Building the quantized graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from strop.graph import FLOAT32, Array, Encoding, Graph, Node, Quantization, State, Value
from strop.ops import Builder
from strop.ops.contraction import Contraction, Conv
from strop.ops.movement import Concat, Pad
from strop.ops.normalization import affine
from strop.ops.quantize import integer_conv, integer_matmul, quantize_dynamically
from strop.tools.quantize.calibration import Calibration
from strop.tools.quantize.plan import Plan, carried, keeps_codes
from strop.tools.quantize.recipe import Recipe

SWITCHES = "strop: which layers are integer"


class _Rewriter(Builder):
    """Knows each old value in the forms in which it has been needed so far."""

    def __init__(self, graph: Graph, recipe: Recipe, calibration: Calibration) -> None:
        super().__init__()
        self.graph, self.recipe, self.calibration = graph, recipe, calibration
        self.inputs = dict(graph.inputs)
        self.reals: dict[Value, Value] = {}
        self.coded: dict[Value, Value] = {}

    def encoding(self, old: Value) -> Encoding:
        return self.recipe.activations(*self.calibration.ranges[old])

    def real(self, old: Value) -> Value:
        if old not in self.reals:
            self.reals[old] = self.convert(self.coded[old], FLOAT32) if old in self.coded else old
        return self.reals[old]

    def codes(self, old: Value) -> Value:
        if old not in self.coded:
            self.coded[old] = self.convert(self.real(old), self.encoding(old))
        return self.coded[old]

    def record(self, old: Value, new: Value) -> None:
        new.name = old.name
        (self.reals if new.encoding == old.encoding else self.coded)[old] = new

    def unchanged(self, node: Node) -> list[Value]:
        copy = Node(node.op, list(map(self.real, node.inputs)), [], node.layers)
        copy.outputs = [Value(output.type, output.name, copy) for output in node.outputs]
        self.nodes.append(copy)
        return copy.outputs

    def carrier(self, node: Node) -> Value:
        data = list(map(self.codes, carried(node)))
        if isinstance(node.op, Concat):
            return self.concat(data, node.op.axis, out=self.encoding(node.output))
        if not keeps_codes(node):
            return self.apply(node.op, *data, out=self.encoding(node.output))
        others = list(map(self.real, node.inputs[1:]))
        if isinstance(node.op, Pad):
            others = [self.convert(fill, data[0].encoding) for fill in others]
        return self.apply(node.op, *data, *others, out=data[0].encoding)

    def integer(self, node: Node, out: Encoding = FLOAT32) -> Value:
        """A layer with its weights as codes."""
        if not isinstance(node.op, Contraction):
            return self._lookup(node)
        weights, axis = _array(node.inputs[1]), node.op.channel_axis(node.inputs[1].rank)
        bias = _array(node.inputs[2]).astype(np.float64) if len(node.inputs) > 2 else None
        if (drift := self.calibration.drifts.get(node)) is not None:
            bias = drift if bias is None else bias + drift
        if self.recipe.is_dynamic:
            return self._dynamic(node, *self._plain_codes(weights, axis), bias)
        x = self.codes(node.inputs[0])
        assert x.quantization
        encoding = self.recipe.weights(weights, axis, None if bias is None else bias / x.quantization.scale)
        assert encoding.quantization
        operands = [x, self.constant(encoding.encode(weights), None, encoding.quantization)]
        if bias is not None:
            unit = x.quantization.scale * np.asarray(encoding.quantization.scale, np.float64)
            operands.append(self.constant(np.rint(bias / unit), np.int32, Quantization(unit, 0, 0)))
        return self.apply(node.op, *operands, out=out)

    def _plain_codes(self, weights: Array, axis: int) -> tuple[Value, Value]:
        """int8 codes, and their scales as a tensor of its own."""
        encoding = replace(self.recipe, scheme="int8").weights(weights, axis)
        assert encoding.quantization
        scales = np.full(weights.shape[axis], encoding.quantization.scale, np.float32)
        return self.constant(encoding.encode(weights)), self.constant(scales)

    def _lookup(self, node: Node) -> Value:
        codes, scales = self._plain_codes(_array(node.inputs[0]), 0)
        rows = self.real(node.inputs[1])
        return self.mul(self.cast(self.gather(codes, rows), np.float32), self.gather(self.unsqueeze(scales, 1), rows))

    def _dynamic(self, node: Node, weights: Value, scales: Value, bias: Array | None) -> Value:
        """Each call measures a range per row, or per image, so that no item's result depends on its batch."""
        x = self.real(node.inputs[0])
        x, scale, zero_point = quantize_dynamically(self, x, range(1, x.rank) if isinstance(node.op, Conv) else -1)
        if isinstance(node.op, Conv):
            sums = integer_conv(self, node.op, x, weights, zero_point)
        else:
            sums = integer_matmul(self, x, weights, zero_point)
        offset = None if bias is None else self.constant(bias, np.float32)
        return affine(self, self.mul(self.cast(sums, np.float32), scale), scales, offset, None)

    def finish(self, outputs: Mapping[str, Value]) -> Graph:
        graph = self.graph
        states = [State(state.current, state.initial, self.real(state.next)) for state in graph.states]
        conditions = list(dict.fromkeys([*graph.conditions, *self.conditions]))
        return Graph(self.inputs, dict(outputs), self.nodes, states, conditions, dict(graph.metadata)).pruned()


def _array(value: Value) -> Array:
    assert value.constant is not None
    return value.constant


def quantized_graph(plan: Plan, recipe: Recipe, calibration: Calibration) -> Graph:
    """The plan's graph with its layers and carriers on codes."""
    graph = plan.graph
    g = _Rewriter(graph, recipe, calibration)

    def is_integer_border(value: Value) -> bool:
        return recipe.integer_io and value in plan.rounded

    for name, value in graph.inputs.items():
        if is_integer_border(value):
            g.inputs[name] = g.coded[value] = Value(value.type.with_encoding(g.encoding(value)), name)
    for node in graph.nodes:
        with g.layer(*node.layers):
            if node in plan.layers:
                results = [g.integer(node, g.encoding(node.output) if node.output in plan.rounded else FLOAT32)]
            else:
                results = [g.carrier(node)] if node in plan.carriers else g.unchanged(node)
        for old, new in zip(node.outputs, results, strict=True):
            g.record(old, new)
    return g.finish({name: (g.codes if is_integer_border(x) else g.real)(x) for name, x in graph.outputs.items()})


def switched_graph(graph: Graph, layers: Sequence[Node], recipe: Recipe, calibration: Calibration) -> Graph:
    """A graph that computes each layer both ways. Its extra input `SWITCHES` says which result goes on."""
    g = _Rewriter(graph, recipe, calibration)
    switches = dict(zip(layers, g.split(g.input(SWITCHES, [len(layers)], np.bool_), 0, [1] * len(layers)), strict=True))
    for node in graph.nodes:
        with g.layer(*node.layers):
            results = g.unchanged(node)
            if node in switches:
                results = [g.where(switches[node], g.integer(node), *results)]
        g.reals.update(zip(node.outputs, results, strict=True))
    return g.finish({name: g.real(value) for name, value in graph.outputs.items()})
