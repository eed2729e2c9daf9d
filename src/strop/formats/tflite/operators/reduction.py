"""Reductions, softmax and normalizations."""

import numpy as np

from strop.formats.tflite.call import Call, converts
from strop.formats.tflite.operators.int16 import softmax16
from strop.graph import Value
from strop.ops.builder import positive_axis
from strop.ops.indexing import Cumulative
from strop.ops.normalization import l2_norm, local_response_norm

_REDUCTIONS = {
    "MEAN": "mean",
    "SUM": "sum",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}
_LEAST_NORM = 1e-6


@converts(*_REDUCTIONS)
def reduce(call: Call) -> Value:
    axes = call.numbers(1) if call[0].rank else []
    return call.g.reduce(_REDUCTIONS[call.kind], call[0], axes, keepdims=bool(call.options.keep_dims), out=call.out)


@converts("ARG_MAX", "ARG_MIN")
def arg_reduce(call: Call) -> Value:
    x = call.g.cast(call[0], np.uint8) if call[0].dtype == np.bool_ else call[0]
    return call.g.arg_reduce(call.kind.removeprefix("ARG_").lower(), x, call.number(1))


@converts("CUMSUM")
def cumulative_sum(call: Call) -> Value:
    axis = positive_axis(call.number(1), call[0].rank)
    op = Cumulative("sum", axis, bool(call.options.exclusive), bool(call.options.reverse))
    return call.g.apply(op, call[0], out=call.out)


@converts("SOFTMAX")
def softmax(call: Call) -> Value:
    if call[0].quantization and call[0].dtype == call.out.dtype == np.int16:
        return softmax16(call.g, call[0], call.options.beta)
    return call.g.softmax(call[0], beta=float(call.options.beta), out=call.out)


@converts("LOG_SOFTMAX")
def log_softmax(call: Call) -> Value:
    return call.g.softmax(call[0], log=True, out=call.out)


@converts("L2_NORMALIZATION")
def l2_normalization(call: Call) -> Value:
    return call.activate(l2_norm(call.g, call[0], epsilon=_LEAST_NORM**2, out=call.out))


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(call: Call) -> Value:
    options = call.options
    figures = {"alpha": options.alpha, "beta": options.beta, "bias": options.bias}
    return local_response_norm(call.g, call[0], options.radius, options.radius, **figures, out=call.out)
