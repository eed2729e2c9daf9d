"""Generated recurrent layers against LiteRT, over several calls, since they keep state."""

import numpy as np
import pytest

from tests.support import random_array
from tests.tflite.files import assert_agree, cases

BATCH, TIME, DEPTH, UNITS = 2, 3, 5, 6
TANH = 4


def calls(f):
    return [{name: random_array(f.rng, x.shape, x.dtype) for name, x in f.feeds.items()} for _ in range(3)]


def matrix(f, shape, scheme):
    if scheme == "float32":
        return f.constant(f.rng.uniform(-0.6, 0.6, shape), "float32")
    return f.weights(shape, "int8", (f.rng.uniform(0.003, 0.005), 0))


def state(f, width, *kind):
    return f.tensor([BATCH, width], *kind or ["float32"], isVariable=True)


def sequence_shape(kind, time_major):
    return [BATCH, DEPTH] if "SEQUENCE" not in kind else [*(TIME, BATCH)[:: 1 if time_major else -1], DEPTH]


def gates(coupled, make):
    return [-1 if coupled else make(), make(), make(), make()]


def lstm_weights(f, scheme, coupled, peephole, projected):
    """The 17 inputs of one direction."""
    outputs = 4 if projected else UNITS
    inputs = gates(coupled, lambda: matrix(f, [UNITS, DEPTH], scheme))
    inputs += gates(coupled, lambda: matrix(f, [UNITS, outputs], scheme))
    inputs += gates(coupled, lambda: matrix(f, [UNITS], scheme))[:3] if peephole else [-1] * 3
    inputs += gates(coupled, lambda: f.weights([UNITS]))
    return inputs + ([matrix(f, [outputs, UNITS], scheme), f.weights([outputs])] if projected else [-1, -1])


@cases({"LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM": "float32 dynamic"})
def test_lstm(f, kind, dtype):
    coupled, peephole, projected, normalized, time_major = (f.pick(False, True) for _ in range(5))
    options = {"fusedActivationFunction": f.pick(TANH, TANH, 1), "cellClip": f.pick(0, 0.8), "projClip": f.pick(0, 0.7)}
    options |= {"asymmetricQuantizeInputs": f.pick(0, 1)} | ({} if kind == "LSTM" else {"timeMajor": time_major})
    inputs, outputs = [f.input(sequence_shape(kind, time_major))], [f.output()]
    directions = range(2 if kind.startswith("BI") else 1)
    for _ in directions:
        inputs += lstm_weights(f, dtype, coupled, peephole, projected)
    inputs += [state(f, width) for _ in directions for width in (4 if projected else UNITS, UNITS)]
    if kind.startswith("BI"):
        is_stacked = dtype == "float32" and f.pick(False, True)
        inputs.append(f.input(sequence_shape(kind, time_major)) if is_stacked or f.pick(False, True) else -1)
        for _ in directions:
            inputs += gates(coupled, lambda: matrix(f, [UNITS, DEPTH], dtype)) if is_stacked else [-1] * 4
        options["mergeOutputs"] = time_major and f.pick(False, True)  # Else LiteRT leaves parts unwritten.
        outputs += [] if options["mergeOutputs"] else [f.output()]
    elif normalized:
        inputs += gates(coupled, lambda: f.weights([UNITS]))
    f.op(kind, inputs, outputs, kind.title().replace("_", "").replace("Lstm", "LSTM"), **options)
    assert_agree(f, calls(f), tolerance=1e-4 if dtype == "float32" else 1 / 127)


@cases({"LSTM UNIDIRECTIONAL_SEQUENCE_LSTM": "plain normalized projected"})
def test_integer_lstm(f, kind, dtype):
    coupled, hidden = f.pick(False, True), (1 / 128, f.between(-9, 9))
    outputs = 4 if dtype == "projected" else UNITS

    def bias(size=UNITS):
        return f.constant(f.rng.integers(-3000, 3000, size))

    inputs = [f.input(sequence_shape(kind, False), "int8", f.quantization("int8", 2))]
    inputs += gates(coupled, lambda: matrix(f, [UNITS, DEPTH], "int8"))
    inputs += gates(coupled, lambda: matrix(f, [UNITS, outputs], "int8"))
    inputs += [-1, -1, -1, *gates(coupled, bias)]
    inputs += [matrix(f, [outputs, UNITS], "int8"), bias(outputs)] if dtype == "projected" else [-1, -1]
    inputs += [state(f, outputs, "int8", hidden), state(f, UNITS, "int16", (2**-11, 0))]
    inputs += gates(coupled, lambda: f.weights([UNITS], "int16", (2**-15, 0))) if dtype == "normalized" else [-1] * 4
    intermediates = [*(f.tensor([0], "int16", (2**-12, 0)) for _ in range(4)), f.tensor([0], "int8", hidden)]
    table = kind.title().replace("_", "").replace("Lstm", "LSTM")
    f.op(kind, inputs, f.output("int8", hidden), table, intermediates=intermediates, fusedActivationFunction=TANH)
    assert_agree(f, calls(f))


def test_basic_lstm(f):
    inputs = [f.input([BATCH, DEPTH]), f.input([BATCH, UNITS]), matrix(f, [4 * UNITS, DEPTH + UNITS], "float32")]
    inputs += [f.weights([4 * UNITS]), f.input([BATCH, UNITS])]
    f.op("LSTM", inputs, [f.output() for _ in range(4)], "LSTM", kernelType=1, fusedActivationFunction=TANH, version=2)
    assert_agree(f)


@cases({"RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN": "float32 dynamic"})
def test_rnn(f, kind, dtype):
    def direction():
        return [matrix(f, [UNITS, DEPTH], dtype), matrix(f, [UNITS, UNITS], dtype), f.weights([UNITS]), state(f, UNITS)]

    # LiteRT's bidirectional layer disagrees with its unidirectional one when it is both dynamic and time-major,
    # and reads an auxiliary input that has no weights only when it is time-major.
    time_major = f.pick(False, True) and not (kind.startswith("BI") and dtype == "dynamic")
    options = {"fusedActivationFunction": f.between(0, 4), "asymmetricQuantizeInputs": f.pick(0, 1)}
    options |= {} if kind == "RNN" else {"timeMajor": time_major}
    inputs, outputs = [f.input(sequence_shape(kind, time_major)), *direction()], [f.output()]
    if kind.startswith("BI"):
        extra = f.pick(0, int(time_major), 3 if dtype == "float32" else 0)
        auxiliary = [f.input(sequence_shape(kind, time_major))] if extra else []
        auxiliary += [matrix(f, [UNITS, DEPTH], dtype) for _ in range(extra - 1)]
        inputs += [*direction(), *auxiliary, -1, -1, -1][:7]
        outputs.append(f.output())
    table = {"R": "RNN", "U": "SequenceRNN", "B": "BidirectionalSequenceRNN"}[kind[0]]
    f.op(kind, inputs, outputs, table, **options)
    assert_agree(f, calls(f), tolerance=1e-4 if dtype == "float32" else 1 / 127)


@pytest.mark.parametrize("scheme", ["float32", "dynamic", "int8"])
def test_svdf(f, scheme):
    rank, dtype = f.between(1, 2), "int8" if scheme == "int8" else "float32"
    inputs = [f.input([BATCH, DEPTH], dtype, f.quantization(dtype)), matrix(f, [rank * UNITS, DEPTH], scheme)]
    if scheme == "int8":
        history = f.constant(f.rng.integers(-512, 512, [rank * UNITS, TIME]), "int16", (2**-9, 0))
        bias = f.constant(np.arange(UNITS) * 2**17, "int32", (2**-20, 0))
        inputs += [history, bias, state(f, rank * UNITS * TIME, "int16", (2**-11, 0))]
    else:
        inputs += [matrix(f, [rank * UNITS, TIME], scheme), f.weights([UNITS]), state(f, rank * UNITS * TIME)]
    f.op("SVDF", inputs, f.output(dtype, f.quantization(dtype)), "SVDF", rank=rank, fusedActivationFunction=1)
    assert_agree(f, calls(f))
