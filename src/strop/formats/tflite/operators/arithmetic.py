"""Elementwise operators and changes of quantization."""

import functools

import numpy as np

from strop.formats.tflite.call import Call, codes, converts
from strop.formats.tflite.operators import int16
from strop.graph import ModelError, Value

_FUNCTIONS = {
    **{name.upper(): name for name in ("abs", "neg", "sign", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos")},
    **{name.upper(): name for name in ("floor", "ceil", "tanh", "hard_swish", "prelu", "pow", "atan2")},
    **{name.upper(): name for name in ("minimum", "maximum", "floor_div", "floor_mod", "squared_difference")},
    **{name.upper(): name for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")},
    "LOGISTIC": "sigmoid",
    "ROUND": "rint",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "LOGICAL_NOT": "not",
    "BITWISE_XOR": "xor",
}
_RANGES = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def _apply(call: Call, name: str) -> Value:
    if int16.has_table(name, call[0]):
        return int16.tabulated(call.g, name, call[0], call.out)
    return call.g.elementwise(name, *call.inputs, out=call.out)


@converts(*_FUNCTIONS)
def function(call: Call) -> Value:
    return _apply(call, _FUNCTIONS[call.kind])


@converts("ADD", "SUB", "MUL", "DIV")
def arithmetic(call: Call) -> Value:
    name = "and" if call.kind == "MUL" and call.out.dtype == np.bool_ else call.kind.lower()
    return call.activate(call.g.elementwise(name, *call.inputs, out=call.out))


@converts("ADD_N")
def add_n(call: Call) -> Value:
    return functools.reduce(call.g.add, call.inputs[1:], call[0])


@converts(*_RANGES)
def relu(call: Call) -> Value:
    return call.g.clip(call[0], *_RANGES[call.kind], out=call.out)


@converts("LEAKY_RELU")
def leaky_relu(call: Call) -> Value:
    return call.g.elementwise("leaky_relu", call[0], parameters=[call.options.alpha], out=call.out)


@converts("ELU")
def elu(call: Call) -> Value:
    return call.g.elementwise("elu", call[0], parameters=[1.0], out=call.out)


@converts("GELU")
def gelu(call: Call) -> Value:
    return _apply(call, "gelu_tanh" if call.options.approximate else "gelu")


@converts("RIGHT_SHIFT")
def right_shift(call: Call) -> Value:
    """The count is clamped to the type's width."""
    return call.g.elementwise("shift_right", call[0], call.g.clip(call[1], 0, call[0].dtype.itemsize * 8 - 1))


@converts("SELECT", "SELECT_V2")
def select(call: Call) -> Value:
    g, condition = call.g, call[0]
    if call.kind == "SELECT" and condition.rank == 1 < call[1].rank:  # It chooses whole rows.
        condition = g.unsqueeze(condition, range(1, call[1].rank))
    return g.where(condition, codes(g, call[1]), codes(g, call[2]))


@converts("QUANTIZE", "DEQUANTIZE")
def convert(call: Call) -> Value:
    return call.g.convert(call[0], call.out)


@converts("DENSIFY")
def densify(call: Call) -> Value:
    """Sparse constants are made dense when they are read."""
    return call[0]


@converts("FAKE_QUANT")
def fake_quant(call: Call) -> Value:
    """Rounds to a grid that is shifted, if need be, until zero lies on it."""
    g, options = call.g, call.options
    if not options.min < options.max or not 2 <= options.num_bits <= 16:
        raise ModelError(f"{options.num_bits} bits from {options.min} to {options.max} are not a valid range")
    first, last = np.float32(options.narrow_range), np.float32(2**options.num_bits - 1)
    step = (np.float32(options.max) - np.float32(options.min)) / (last - first)
    zero = np.floor(np.clip(first - np.float32(options.min) / step, first, last) + np.float32(0.5))
    low, high = float((first - zero) * step), float((last - zero) * step)
    steps = g.elementwise("round_away", g.mul(g.sub(g.clip(call[0], low, high), low), float(1 / step)))
    return g.add(g.mul(steps, float(step)), low)


@converts("BUCKETIZE")
def bucketize(call: Call) -> Value:
    g = call.g
    boundaries = np.array(call.options.boundaries or (), np.float32)
    x = call[0] if call[0].encoding.is_real else g.cast(call[0], np.float32)
    is_below = g.elementwise("less", g.unsqueeze(x, -1), boundaries)
    return g.sub(boundaries.size, g.reduce("sum", g.cast(is_below, np.int32), -1))
