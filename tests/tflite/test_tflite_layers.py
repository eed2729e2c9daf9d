"""Generated one-operator files against LiteRT: convolutions, matrix products, pooling and resizing."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import strop
from tests.tflite.files import assert_agree, cases

SCHEMES = "float32 uint8 int8 int16 dynamic dynamic-per-tensor"


def operands(f, scheme, shape, weights_shape, axis, *, depth):
    """Input, weights, bias and output for a layer that sums `depth` products."""
    channels, dtype = weights_shape[axis], "float32" if "dynamic" in scheme else scheme
    x_quantization, out = f.quantization(dtype), f.quantization(dtype, 4 * depth**0.5)
    x = f.input(shape, dtype, x_quantization)
    scales = f.rng.uniform(0.004, 0.01, 1 if scheme in ("uint8", "dynamic-per-tensor") else channels)
    if scheme == "float32":
        w = f.weights(weights_shape)
    else:
        zero = f.between(110, 140) if scheme == "uint8" else 0
        w = f.weights(weights_shape, "uint8" if zero else "int8", (scales, zero, axis))
    if dtype == "float32":
        bias = f.weights([channels])
    else:
        unit = np.float32(x_quantization[0]) * scales.astype(np.float32)
        bias = f.constant(f.rng.uniform(-1, 1, channels) / unit, "int64" if dtype == "int16" else "int32", (unit, 0))
    return x, w, bias, f.output(dtype, out)


def window_options(f, axes="HW", *, dilated=True):
    options = {f"stride{axis}": f.between(1, 3) for axis in axes}
    options |= {f"dilation{axis}Factor": f.between(1, 2) for axis in axes if dilated}
    return options | {"padding": f.pick(0, 1), "fusedActivationFunction": f.between(0, 3)}


def image(f, channels):
    return [f.between(1, 2), f.between(5, 11), f.between(5, 11), channels]


@cases({"CONV_2D": SCHEMES})
def test_convolution(f, kind, dtype):
    groups, depth = f.pick(1, 1, 2) if "dynamic" not in dtype else 1, f.between(1, 9)
    weights_shape = [groups * f.between(2, 18), *f.shape(2, 3), depth]
    *inputs, out = operands(f, dtype, image(f, groups * depth), weights_shape, 0, depth=4 * depth)
    f.op(kind, inputs, out, "Conv2D", **window_options(f))
    assert_agree(f)


@cases({"CONV_2D": SCHEMES})
def test_pointwise_convolution(f, kind, dtype):
    depth = f.between(1, 40)
    *inputs, out = operands(f, dtype, image(f, depth), [f.between(2, 40), 1, 1, depth], 0, depth=depth)
    f.op(kind, inputs, out, "Conv2D", **window_options(f) | {"strideH": 1, "strideW": 1})
    assert_agree(f)


@cases({"DEPTHWISE_CONV_2D": "float32 uint8 int8 int16 dynamic"})
def test_depthwise_convolution(f, kind, dtype):
    channels, multiplier = f.between(2, 20), f.pick(1, 1, 3)
    *inputs, out = operands(f, dtype, image(f, channels), [1, *f.shape(2, 3), channels * multiplier], 3, depth=4)
    f.op(kind, inputs, out, "DepthwiseConv2D", depthMultiplier=multiplier, **window_options(f))
    assert_agree(f)


@cases({"TRANSPOSE_CONV": "float32 uint8 int8 int16 dynamic"})
def test_transposed_convolution(f, kind, dtype):
    options, window, result = window_options(f, dilated=False), f.shape(2, 4), image(f, f.between(2, 9))
    spans = [size - options["padding"] * (taps - 1) for size, taps in zip(result[1:3], window, strict=True)]
    shape = [result[0], -(-spans[0] // options["strideH"]), -(-spans[1] // options["strideW"]), 3]
    x, w, bias, out = operands(f, dtype, shape, [result[3], *window, 3], 0, depth=6)
    f.op(kind, [f.constant(result), w, x, bias][: f.pick(3, 4)], out, "TransposeConv", **options)
    assert_agree(f)


def test_convolution_in_three_dimensions(f):
    inputs = [f.input([2, 5, 6, 7, 3]), f.weights([*f.shape(3, 3), 3, 4]), f.weights([4])]
    f.op("CONV_3D", inputs, f.output(), "Conv3D", **window_options(f, "DHW"))
    options = window_options(f, "DHW") | {"padding": 0}
    space = [-(-size // options[f"stride{axis}"]) for size, axis in zip((5, 6, 7), "DHW", strict=True)]
    inputs = [f.constant([1, 5, 6, 7, 4]), f.weights([*f.shape(3, 3), 4, 3]), f.input([1, *space, 3]), f.weights([4])]
    f.op("CONV_3D_TRANSPOSE", inputs, f.output(), "Conv3D", **options)
    assert_agree(f)


@cases({"FULLY_CONNECTED": SCHEMES})
def test_fully_connected(f, kind, dtype):
    depth = f.between(1, 70)
    x, w, bias, out = operands(
        f, dtype, [*f.shape(f.between(1, 3), 3), depth], [f.between(2, 40), depth], 0, depth=depth
    )
    options = {"keepNumDims": f.pick(0, 1), "asymmetricQuantizeInputs": f.pick(0, 1)}
    f.op(kind, [x, w, f.pick(bias, -1)], out, "FullyConnected", fusedActivationFunction=f.between(0, 3), **options)
    assert_agree(f)


@cases({"BATCH_MATMUL": "float32 int8 int16 dynamic sums"})
def test_batch_matmul(f, kind, dtype):
    (rows, depth, columns), adjoint_x, adjoint_y = f.shape(3, 20), f.pick(1, -1), f.pick(1, -1)
    x_type, w_type, out_type = {"dynamic": ("float32", "int8", "float32"), "sums": ("int8", "int8", "int32")}.get(
        dtype, [dtype] * 3
    )
    # LiteRT refuses zero points where the result is the plain sums.
    quantization = (lambda _: (0.03, 0)) if dtype == "sums" else f.quantization
    x = f.input([2, 3, *(rows, depth)[::adjoint_x]], x_type, quantization(x_type))
    w_shape = [*f.pick([], [3], [2, 1]), *(depth, columns)[::adjoint_y]]
    w = f.weights(w_shape, "int8", (0.01, 0)) if dtype == "dynamic" else f.input(w_shape, w_type, quantization(w_type))
    options = {"adjX": adjoint_x < 0, "adjY": adjoint_y < 0, "asymmetricQuantizeInputs": f.pick(0, 1)}
    f.op(kind, [x, w], f.output(out_type, f.quantization(out_type, 50)), "BatchMatMul", **options)
    assert_agree(f)


@cases({"AVERAGE_POOL_2D MAX_POOL_2D": "float32 uint8 int8 int16", "L2_POOL_2D": "float32"})
def test_pooling(f, kind, dtype):
    quantization = f.quantization(dtype)
    options = window_options(f, dilated=False) | {"filterHeight": f.between(1, 4), "filterWidth": f.between(2, 4)}
    x = f.input(image(f, f.between(1, 20)), dtype, quantization)
    f.op(kind, [x], f.output(dtype, quantization), "Pool2D", **options)
    assert_agree(f)


@cases({"RESIZE_BILINEAR": "float32 uint8 int8 int16", "RESIZE_NEAREST_NEIGHBOR": "float32 int8 int16"})
def test_resize(f, kind, dtype):
    quantization, flag = f.quantization(dtype), f.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    inputs = [f.input(image(f, 3), dtype, quantization), f.sizes(f.shape(2, 20))]
    f.op(kind, inputs, f.output(dtype, quantization), kind.title().replace("_", ""), **flag)
    assert_agree(f)


@cases({"FULLY_CONNECTED": "int8 float32"})
def test_four_bit_weights(f, kind, dtype):
    nibbles = f.rng.integers(-7, 8, 6 * 16) & 15
    packed = (nibbles[::2] | nibbles[1::2] << 4).astype(np.uint8)
    w = f.tensor([6, 16], "INT4", (f.rng.uniform(0.05, 0.1, 6), 0), data=packed)
    f.op(
        kind,
        [f.input([3, 16], dtype, f.quantization(dtype)), w, -1],
        f.output(dtype, f.quantization(dtype)),
        "FullyConnected",
    )
    assert_agree(f)


def test_dynamic_range_weights_marked_unsigned(f):
    f.op("FULLY_CONNECTED", [f.input([2, 8]), f.weights([3, 8], "uint8", (0.01, 0)), -1], f.output(), "FullyConnected")
    assert_agree(f)


def test_blockwise_weights(f):
    scales = f.constant(f.rng.uniform(0.05, 0.1, (6, 2)), "float16")
    quantization = schema.QuantizationParametersT(detailsType=2, details=schema.BlockwiseQuantizationT(scales, -1, 32))
    w = f.tensor([6, 64], "INT4", data=f.rng.integers(0, 256, 192, np.uint8))
    f.graph.tensors[w].quantization = quantization
    f.op("FULLY_CONNECTED", [f.input([3, 64]), w, -1], f.output(), "FullyConnected")
    assert_agree(f, tolerance=1 / 255)  # LiteRT rounds the scales to bfloat16.


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights(f, block):
    is_kept = f.rng.random((5, 16 // block)) < 0.4
    segments, indices = np.append(0, is_kept.sum(1).cumsum()), is_kept.nonzero()[1]
    vectors = [schema.Int32VectorT(values.tolist()) for values in (segments, indices)]
    levels = [schema.DimensionMetadataT(0, 5), schema.DimensionMetadataT(1, 0, 1, vectors[0], 1, vectors[1])]
    sparsity = schema.SparsityParametersT([0, 1], [], levels)
    if block > 1:
        sparsity = schema.SparsityParametersT([0, 1, 2], [1], [*levels, schema.DimensionMetadataT(0, block)])
    w = f.tensor([5, 16], "float32", data=f.rng.standard_normal(indices.size * block, np.float32), sparsity=sparsity)
    f.op("FULLY_CONNECTED", [f.input([2, 16]), w, f.weights([5])], f.output(), "FullyConnected")
    f.op("DENSIFY", [w], f.output())
    assert_agree(f, delegated=False)


@pytest.mark.parametrize("padding", [1, 2])
def test_mediapipe_transposed_convolution(f, padding):
    taps, stride = f.pick((2, 2), (3, 2), (4, 2), (3, 1))
    size = [step * stride if padding == 1 else (step - 1) * stride + taps for step in (5, 6)]
    inputs = [f.input([1, 5, 6, 3]), f.weights([4, taps, taps, 3]), f.weights([4])]
    options = struct.pack("<3i", padding, stride, stride)
    f.op("Convolution2DTransposeBias", inputs, f.output(shape=[1, *size, 4]), custom=options)
    assert_agree(f)


def test_mediapipe_unpooling_puts_each_maximum_back(f):
    options = struct.pack("<6i", 2, 2, 2, 2, 2, 0) + bytes(16)
    pooled = [f.tensor([1, 2, 3, 5], "float32") for _ in range(2)]
    f.op("MaxPoolingWithArgmax2D", [f.input([1, 4, 6, 5])], pooled, custom=options)
    f.op("MaxUnpooling2D", pooled, f.output(), custom=options)
    (x,) = f.feeds.values()
    largest = x.reshape(1, 2, 2, 3, 2, 5).max((2, 4)).repeat(2, 1).repeat(2, 2)
    np.testing.assert_array_equal(strop.load(bytes(f), cache=False)(x), np.where(x == largest, x, 0))
