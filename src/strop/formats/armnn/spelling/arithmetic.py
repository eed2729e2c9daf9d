"""Elementwise operators and reductions."""

import numpy as np

from strop.formats.armnn.layers.arithmetic import (
    ACTIVATIONS,
    ACTIVATIONS_WITH_A,
    BINARY_LAYERS,
    OPERATIONS,
    SOFTMAX_CODES,
    UNARY_LAYERS,
)
from strop.formats.armnn.spelling.formulas import SUBSTITUTES, Primitives, Traced
from strop.formats.armnn.spelling.speller import Speller, made_by, mixes_types, spells
from strop.graph import Encoding, Node, TensorType, UnsupportedError, Value
from strop.ops.elementwise import Cast, Elementwise, Pointwise
from strop.ops.functions import FUNCTIONS
from strop.ops.rearrange import reverse
from strop.ops.reduction import ArgReduce, Normalize, Reduce, Softmax

# Written out although a layer exists: Arm NN's readers take SoftReLu for Sigmoid, and the others are recent.
_EXPANDED = ("softplus", "squared_difference", "floor_div")
_COMPOSED = ("sign", "reciprocal", "round_away", "hard_sigmoid", "silu", "gelu_tanh", "is_nan", "floor_mod", "clip")
_LOGICAL = ("and", "or", "xor", "not")


def _layer_for(op: Elementwise, is_real: bool) -> tuple[str, dict[str, object]] | None:
    """The kind and descriptor of the oldest layer that computes a function."""
    function, parameters = op.function, op.parameters
    if function == "clip" and is_real:
        bounded = {"Function": "BoundedReLu", "A": parameters[1], "B": parameters[0]}
        return "Activation", {"Function": "ReLu"} if parameters == (0, np.inf) else bounded
    if function == "tanh":
        return "Activation", {"Function": "TanH", "A": 1.0, "B": 1.0}
    if function == "neg" and is_real:
        return "Activation", {"Function": "Linear", "A": -1.0}
    for name, known in (ACTIVATIONS | ACTIVATIONS_WITH_A).items():
        if known == function:
            return "Activation", {"Function": name, "A": parameters[0] if parameters else 0.0}
    for kind, known in (UNARY_LAYERS | BINARY_LAYERS).items():
        if known == function:
            return kind, {}
    for kind, operations in OPERATIONS.items():
        for name, known in operations.items():
            if known == function:
                return kind, {"Operation": name}
    return None


@spells(Elementwise)
def _elementwise(g: Speller, node: Node, op: Elementwise) -> Value:
    x, output = node.inputs[0], node.output
    if op.function == "identity":
        return _conversion(g, x, output.type)
    if op.function == "where":
        return _select(g, node)
    if mixes_types(node):
        return g.in_reals(node)
    if op.function in _LOGICAL and x.dtype != np.bool_:
        raise UnsupportedError(f"Arm NN has no bitwise {op.name}")
    if op.function == "xor":
        return g.elementwise("not_equal", *node.inputs)
    if op.function not in _EXPANDED and (layer := _layer_for(op, x.encoding.is_real)):
        kind, descriptor = layer
        return g.emit(kind, [g.of_rank(value, output.rank) for value in node.inputs], output.type, None, **descriptor)
    formula = FUNCTIONS[op.function].formula if op.function in _EXPANDED + _COMPOSED else SUBSTITUTES.get(op.function)
    if formula is None:
        raise UnsupportedError(f"Arm NN has no {op.name}")
    m = Primitives(g)
    result = formula(m, *(Traced(m, g.real(value)) for value in node.inputs), *op.parameters)
    return g.convert(result.value, output.encoding)


def _conversion(g: Speller, x: Value, to: TensorType) -> Value:
    if x.encoding == to.encoding:
        return x
    if x.constant is not None:
        return g.constant(to.encoding.encode(x.encoding.decode(x.constant)), None, to.quantization)
    return g.emit("Quantize" if to.quantization else "Dequantize" if x.quantization else "Cast", [x], to)


def _select(g: Speller, node: Node) -> Value:
    """A gather from both branches laid end to end, which unlike arithmetic keeps infinities and NaN apart."""
    condition, *branches = node.inputs
    shape, size = node.output.shape, [int(value.type.size) for value in branches]
    table = g.concat([g.reshape(value, [-1]) for value in branches], 0, out=node.output.encoding)
    first, second = (
        np.arange(start, start + count, dtype=np.int32).reshape(np.array(value.shape, int))
        for start, count, value in zip((0, size[0]), size, branches, strict=True)
    )
    indices = g.add(g.mul(g.cast(condition, np.int32), first - second), second)
    return g.gather(table, g.broadcast(indices, shape))


@spells(Cast)
def _cast(g: Speller, node: Node, op: Cast) -> Value:
    (x,), output = node.inputs, node.output
    narrow = made_by(x, "Cast")
    if narrow and narrow.encoding == output.encoding and narrow.dtype == np.int32 and x.dtype == np.int64:
        return narrow
    return g.emit("Cast", [x], output.type)


@spells(Pointwise)
def _pointwise(g: Speller, node: Node, op: Pointwise) -> Value:
    m, operands = Primitives(g), [g.real(value) for value in node.inputs]
    plain = Encoding(node.output.encoding.decoded)
    result = op.apply(m, [Traced(m, value) for value in operands], [value.encoding for value in operands], plain)
    return g.convert(g.broadcast(result.value, node.output.shape), node.output.encoding)


@spells(Reduce)
def _reduce(g: Speller, node: Node, op: Reduce) -> Value:
    if mixes_types(node):
        return g.in_reals(node)
    if not op.axes:  # Arm NN would reduce them all.
        return g.convert(node.inputs[0], node.output.encoding)
    if op.function == "mean":
        return g.emit("Mean", node.inputs, node.output.type, Axis=op.axes, KeepDims=True)
    operation = op.function.title()
    return g.emit("Reduce", node.inputs, node.output.type, vAxis=op.axes, KeepDims=True, ReduceOperation=operation)


@spells(ArgReduce)
def _arg_reduce(g: Speller, node: Node, op: ArgReduce) -> Value:
    (x,) = node.inputs
    shape = x.shape[: op.axis] + x.shape[op.axis + 1 :] or (1,)
    searched = reverse(g, x, [op.axis]) if op.last else x
    found = g.emit("ArgMinMax", [searched], TensorType(shape, np.int32), Function=op.function.title(), Axis=op.axis)
    found = g.sub(int(x.shape[op.axis]) - 1, found) if op.last else found
    return g.cast(g.reshape(found, node.output.shape), np.int64)


@spells(Softmax)
def _softmax(g: Speller, node: Node, op: Softmax) -> Value:
    (x,), output = node.inputs, node.output
    if mixes_types(node) or (not op.log and output.dtype == np.uint8 and output.encoding != SOFTMAX_CODES):
        return g.in_reals(node)
    if op.log:
        return g.emit("LogSoftmax", [x], output.type, Beta=op.beta, Axis=op.axis)
    # Only recent releases read a Softmax's axis; the others take the last.
    rows = g.move_axis(x, op.axis, -1)
    return g.move_axis(g.emit("Softmax", [rows], output.type.with_shape(rows.shape), Beta=op.beta), -1, op.axis)


@spells(Normalize)
def _normalize(g: Speller, node: Node, op: Normalize) -> Value:
    x = g.real(node.inputs[0])
    centred = g.sub(x, g.reduce("mean", x, op.axes, keepdims=True)) if op.centre else x
    variance = g.reduce("mean", g.elementwise("square", centred), op.axes, keepdims=True)
    return g.div(centred, g.elementwise("sqrt", g.add(variance, op.epsilon)), out=node.output.encoding)
