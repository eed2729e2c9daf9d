"""Generated one-operator files against LiteRT: elementwise operators, reductions and normalizations."""

import numpy as np
import pytest

from tests.tflite.files import assert_agree, cases

QUANTIZED = ("int8", "uint8", "int16")


@cases(
    {
        "ABS EXP RELU RELU6 GELU LEAKY_RELU": "float32 int8 int16",
        "HARD_SWISH RELU_N1_TO_1 RELU_0_TO_1": "float32 int8 uint8",
        "ELU": "float32 int8",
        "NEG SIGN": "float32 int32",
        "SQUARE SIN COS FLOOR CEIL ROUND": "float32",
        "LOGICAL_NOT": "bool",
    }
)
def test_unary(f, kind, dtype):
    x = f.input(f.shape(f.between(1, 4)), dtype, f.quantization(dtype))
    options = {"GELU": {"table": "Gelu", "approximate": f.pick(False, True)}}
    options["LEAKY_RELU"] = {"table": "LeakyRelu", "alpha": f.pick(0.1, 1.5)}
    f.op(kind, [x], f.output(dtype, f.quantization(dtype, 40 if kind == "EXP" else 4)), **options.get(kind, {}))
    assert_agree(f)


@cases({"SQRT RSQRT LOG": "float32 int8 int16"})
def test_unary_of_positive_numbers(f, kind, dtype):
    scale, zero = quantization = {"int8": (0.03, -128), "int16": (0.0003, 0)}.get(dtype, (1, 0))
    x = f.given(f.rng.uniform(0.1, 7, 40) / scale + zero, dtype, quantization if dtype in QUANTIZED else None)
    f.op(kind, [x], f.output(dtype, f.quantization(dtype)))
    assert_agree(f)


@cases({"LOGISTIC TANH SOFTMAX": "float32 int8 uint8 int16", "LOG_SOFTMAX L2_NORMALIZATION": "float32 int8 uint8"})
def test_functions_with_a_fixed_output_range(f, kind, dtype):
    shift = 128 * (dtype == "uint8")
    ranges = {"TANH": (1 / 128, shift), "L2_NORMALIZATION": (1 / 128, shift), "LOG_SOFTMAX": (1 / 16, 127 + shift)}
    out = (2**-15, 0) if dtype == "int16" else ranges.get(kind, (1 / 256, shift - 128))
    tables = {"SOFTMAX": {"table": "Softmax", "beta": f.pick(1.0, 0.5)}, "L2_NORMALIZATION": {"table": "L2Norm"}}
    x = f.input([*f.shape(f.between(0, 3)), 19], dtype, f.quantization(dtype, f.pick(2, 8)))
    f.op(kind, [x], f.output(dtype, out if dtype in QUANTIZED else None), **tables.get(kind, {}))
    assert_agree(f, steps=2 if (kind, dtype) == ("TANH", "int16") else 1)  # LiteRT's table is that far from tanh.


@cases(
    {
        "ADD SUB MUL": "float32 int8 uint8 int16 int32 int64",
        "MINIMUM MAXIMUM": "float32 int8 uint8 int16 int32",
        "SQUARED_DIFFERENCE": "float32 int8",
        "PRELU": "float32 int8 uint8",
        "BITWISE_XOR": "int32 uint32",
        "LOGICAL_AND LOGICAL_OR": "bool",
    }
)
def test_binary(f, kind, dtype):
    shape = f.shape(f.between(1, 4))
    other = [f.pick(1, size, size) for size in shape[f.between(0, len(shape) - 1) :]]
    shared = f.quantization(dtype) if kind in ("MINIMUM", "MAXIMUM") else None
    x = f.input(shape, dtype, shared or f.quantization(dtype))
    y = f.pick(f.input, f.weights)(other, dtype, shared or f.quantization(dtype))
    options = {"table": kind.title(), "fusedActivationFunction": f.between(0, 3)} if len(kind) == 3 else {}
    f.op(kind, [x, y], f.output(dtype, shared or f.quantization(dtype, 8)), **options)
    assert_agree(f)


@cases({"DIV FLOOR_DIV FLOOR_MOD POW": "float32 int32", "ATAN2": "float32", "RIGHT_SHIFT": "int32"})
def test_division_and_its_kin(f, kind, dtype):
    x = f.rng.uniform(0.5, 5, 30) if kind == "POW" else f.rng.uniform(-50, 50, 30)
    y = f.rng.uniform(1, 5, 30) * (1 if kind == "POW" else f.rng.choice([-1, 1, 9], 30))
    f.op(kind, [f.given(x, dtype), f.given(y, dtype)], f.output(dtype), "Div" if kind == "DIV" else None)
    assert_agree(f)


@cases({"DIV": "uint8 int8"})
def test_quantized_division(f, kind, dtype):
    zero = 128 * (dtype == "uint8")
    divisor = f.given(f.rng.integers(20, 120, 30) * f.rng.choice([-1, 1], 30) + zero, dtype, (0.02, zero))
    f.op(kind, [f.input([30], dtype, f.quantization(dtype)), divisor], f.output(dtype, f.quantization(dtype)), "Div")
    assert_agree(f)


@cases({"EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL": "float32 int8 int64"})
def test_comparison(f, kind, dtype):
    operands = [f.rng.integers(0, 4, shape) for shape in ([3, 7], [7])]
    quantizations = [(0.5, 1), (0.25, 0)] if dtype == "int8" else [None, None]
    f.op(kind, list(map(f.given, operands, [dtype] * 2, quantizations)), f.output("bool"))
    assert_agree(f)


@cases({"SELECT SELECT_V2": "float32 int8 int32"})
def test_select(f, kind, dtype):
    condition = f.input([3] if kind == "SELECT" else [4], "bool")
    f.op(kind, [condition, f.input([3, 4], dtype), f.input([3, 4], dtype)], f.output(dtype))
    assert_agree(f)


@pytest.mark.parametrize(
    "pair", ["float32 int8", "float32 uint8", "float32 int16", "int8 uint8", "uint8 int8", "int8 int8", "int16 int8"]
)
def test_quantize(f, pair):
    source, target = pair.split()
    f.op("QUANTIZE", [f.input([50], source, f.quantization(source))], f.output(target, f.quantization(target)))
    assert_agree(f)


@pytest.mark.parametrize("dtype", [*QUANTIZED, "float16", "per axis"])
def test_dequantize(f, dtype):
    per_axis = ("int8", ([0.1, 0.2, 0.3], [0, 1, 2], 1))
    f.op(
        "DEQUANTIZE",
        [f.input([2, 3, 4], *per_axis if dtype == "per axis" else (dtype, f.quantization(dtype)))],
        f.output(),
    )
    assert_agree(f)


@pytest.mark.parametrize("source", ["float32", "int32", "uint8", "bool", "int64"])
def test_cast(f, source):
    x = f.given(f.rng.uniform(0, 3, 20).astype("float32").astype(source))
    for target in ("float32", "int16", "bool", "int64", "float16"):
        f.op("CAST", [x], f.output(target))
    assert_agree(f)


@cases(
    {
        "MEAN SUM": "float32 int8 uint8 int16 int32",
        "REDUCE_MAX REDUCE_MIN": "float32 int8 int64",
        "REDUCE_PROD": "float32",
        "REDUCE_ANY REDUCE_ALL": "bool",
    }
)
def test_reduction(f, kind, dtype):
    rank, quantization = f.between(1, 4), f.quantization(dtype)
    axes = [f.between(-rank, rank - 1) for _ in range(f.between(1, 2))]
    out = f.output(dtype, quantization if "REDUCE" in kind else f.quantization(dtype, 6))
    f.op(kind, [f.input(f.shape(rank), dtype, quantization), f.sizes(axes)], out, "Reducer", keepDims=f.pick(0, 1))
    assert_agree(f)


@cases({"ARG_MAX ARG_MIN": "float32 int8 bool"})
def test_arg_reduction(f, kind, dtype):
    index_type, number = f.pick(("int32", 2), ("int64", 4))
    inputs = [f.input(f.shape(3, 9), dtype, f.quantization(dtype)), f.sizes([f.between(-3, 2)])]
    f.op(kind, inputs, f.output(index_type), kind.title().replace("_", ""), outputType=number)
    assert_agree(f)


@cases({"CUMSUM": "float32 int32"})
def test_cumulative_sum(f, kind, dtype):
    inputs = [f.input(f.shape(3), dtype), f.constant(f.between(-3, 2))]
    f.op(kind, inputs, f.output(dtype), "Cumsum", exclusive=f.pick(0, 1), reverse=f.pick(0, 1))
    assert_agree(f)


def test_prelu_on_sixteen_bits(f):
    inputs = [f.input([4, 9], "int16", f.quantization("int16")), f.weights([9], "int8", (0.004, 0))]
    f.op("PRELU", inputs, f.output("int16", f.quantization("int16")))
    assert_agree(f)


def test_rarer_functions(f):
    x = f.input([2, 3, 4, 7])
    f.op("ADD_N", [x, f.input([2, 3, 4, 7]), x], f.output())
    f.op("BUCKETIZE", [x], f.output("int32"), "Bucketize", boundaries=[-1, 0, 0.5])
    f.op("FAKE_QUANT", [x], f.output(), "FakeQuant", min=-0.9, max=1.3, numBits=f.pick(4, 8))
    figures = {"radius": f.between(0, 8), "bias": 2.0, "alpha": 0.3, "beta": f.pick(0.5, 0.75, 1.2)}
    f.op("LOCAL_RESPONSE_NORMALIZATION", [x], f.output(), "LocalResponseNormalization", **figures)
    assert_agree(f)


def test_spectrum(f):
    rows, columns = f.pick((1, 16), (4, 8), (8, 4))
    spectrum = f.op("RFFT2D", [f.input([2, f.between(1, 6), 7]), f.constant([rows, columns])], f.output("complex64"))
    for kind in ("REAL", "IMAG", "COMPLEX_ABS"):
        f.op(kind, [spectrum], f.output())
    f.op("CAST", [spectrum], f.output())
    f.op("COMPLEX_ABS", [f.given(np.array([3 + 4j, -1j], "complex64"))], f.output())
    assert_agree(f)


@pytest.mark.parametrize("target", ["int32", "uint8", "int64"])
def test_bitcast(f, target):
    f.op("BITCAST", [f.input([3, 2])], f.output(target))
    assert_agree(f)
