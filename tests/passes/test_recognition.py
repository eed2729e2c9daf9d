"""Fused operators, found in the ways that exporters spell them."""

import math

import numpy as np
import pytest

from strop.ops import Builder
from strop.ops.attention import window_mask
from strop.ops.quantize import integer_matmul, quantize_dynamically
from tests.passes.rewriting import checked, names, weights


def _mean(g, x):
    return g.reduce("mean", x, -1, keepdims=True)


def _torch_layer_norm(g, x):
    centred = g.sub(x, _mean(g, x))
    return g.div(g.sub(x, _mean(g, x)), g.elementwise("sqrt", g.add(_mean(g, g.elementwise("pow", centred, 2)), 1e-3)))


def _keras_layer_norm(g, x):
    variance = _mean(g, g.elementwise("squared_difference", x, _mean(g, x)))
    factor = g.mul(g.elementwise("rsqrt", g.add(variance, 1e-3)), weights(g, 8))
    return g.add(g.mul(x, factor), g.sub(weights(g, 8), g.mul(_mean(g, x), factor)))


def _flax_layer_norm(g, x):
    mean, mean_square = (g.unsqueeze(g.mul(g.reduce("sum", y, -1), 1 / 8), -1) for y in (x, g.mul(x, x)))
    variance = g.elementwise("maximum", 0, g.sub(mean_square, g.mul(mean, mean)))
    return g.mul(g.sub(x, mean), g.mul(g.elementwise("rsqrt", g.add(variance, 1e-6)), weights(g, 8)))


def _rms_norm(g, x):
    return g.mul(x, g.div(1, g.elementwise("sqrt", g.add(_mean(g, g.mul(x, x)), 1e-6))))


def _softmax(g, x):
    exponential = g.elementwise("exp", g.sub(x, g.reduce("max", x, 0, keepdims=True)))
    return g.div(exponential, g.reduce("sum", exponential, 0, keepdims=True))


def _erf_gate(g, x):
    return g.add(g.elementwise("erf", g.div(x, math.sqrt(2))), 1)


def _tanh_gate(g, x):
    inner = g.add(x, g.mul(0.044715, g.elementwise("pow", x, 3)))
    return g.add(1, g.elementwise("tanh", g.mul(inner, math.sqrt(2 / math.pi))))


SPELLINGS = {
    "silu": (lambda g, x: g.mul(g.elementwise("sigmoid", x), x), ["Silu"]),
    "hard swish": (lambda g, x: g.div(g.mul(x, g.clip(g.add(x, 3), 0, 6)), 6), ["HardSwish"]),
    "scaled gate": (lambda g, x: g.mul(x, g.mul(g.clip(g.add(x, 3), 0, 6), 0.16666667)), ["HardSwish"]),
    "hard sigmoid": (lambda g, x: g.mul(x, g.elementwise("hard_sigmoid", x, parameters=(1 / 6, 0.5))), ["HardSwish"]),
    "other slope": (
        lambda g, x: g.mul(x, g.elementwise("hard_sigmoid", x, parameters=(0.2, 0.5))),
        ["HardSigmoid", "Mul"],
    ),
    "gelu": (lambda g, x: g.mul(g.mul(x, _erf_gate(g, x)), 0.5), ["Gelu"]),
    "halved first": (lambda g, x: g.mul(g.mul(x, 0.5), _erf_gate(g, x)), ["Gelu"]),
    "tanh gelu": (lambda g, x: g.mul(x, g.mul(0.5, _tanh_gate(g, x))), ["GeluTanh"]),
    "bounded relu": (lambda g, x: g.elementwise("minimum", g.elementwise("maximum", -0.5, x), 1), ["Clip"]),
    "apart": (lambda g, x: g.clip(g.clip(x, 1, 2), -1, 0), ["Clip", "Clip"]),
    "leaky": (lambda g, x: g.elementwise("maximum", g.mul(x, 0.1), x), ["LeakyRelu"]),
    "fourth power": (lambda g, x: g.elementwise("pow", x, 4), ["Square", "Square"]),
    "inverse": (lambda g, x: g.elementwise("pow", x, np.float32([[[-1]]])), ["Reciprocal"]),
    "torch layer norm": (_torch_layer_norm, ["Normalize"]),
    "keras layer norm": (_keras_layer_norm, ["Normalize", "Mul", "Add"]),
    "flax layer norm": (_flax_layer_norm, ["Normalize", "Mul"]),
    "rms norm": (_rms_norm, ["Normalize"]),
    "softmax": (_softmax, ["Softmax"]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    g = Builder()
    build, expected = SPELLINGS[name]
    assert names(checked(g, build(g, g.input("x", ("t", 8))))) == expected


def _float_dense(g, x):
    return g.add(g.matmul(x, weights(g, 8, 8)), weights(g, 8))


def _dynamic_dense(g, x):
    codes, scale, zero_point = quantize_dynamically(g, x)
    w = g.cast(g.mul(weights(g, 8, 8), 40), np.int8)
    sums = g.cast(integer_matmul(g, codes, w, zero_point), np.float32)
    return g.add(g.mul(sums, g.mul(scale, 0.01 + len(g.nodes) / 1e4)), weights(g, 8))


MASKS = {
    "causal and added": lambda g, x: g.add(
        g.where(window_mask(g, *x.shape[2:]), x, -1e30), g.input("bias", x.shape[3:])
    ),
    "none": lambda g, scores: scores,
    "added": lambda g, scores: g.add(scores, g.broadcast(g.input("mask", ("n", 1, 1, "t")), scores.shape)),
    "filled": lambda g, scores: g.where(g.input("mask", ("t", "t"), bool), -3e38, scores),
}


@pytest.mark.parametrize("dense", [_float_dense, _dynamic_dense])
@pytest.mark.parametrize("mask", MASKS)
def test_self_attention_is_one_product_and_one_operator(dense, mask):
    g = Builder()
    x = g.input("x", ("n", "t", 8))
    q, k, v = (g.transpose(g.reshape(dense(g, x), (*x.shape[:2], 2, 4)), (0, 2, 1, 3)) for _ in range(3))
    shares = g.softmax(MASKS[mask](g, g.div(g.matmul(q, g.transpose(k, (0, 1, 3, 2))), 2)))
    found = names(checked(g, g.reshape(g.transpose(g.matmul(shares, v), (0, 2, 1, 3)), x.shape)))
    assert (found.count("MatMul"), found[-1]) == (1, "Attention")
    assert not {"Transpose", "Broadcast"} & set(found)


def test_attention_across_sequences_with_scaled_operands():
    g = Builder()
    x, memory = g.input("x", ("t", 8)), g.input("memory", ("h", 8))
    q, k, v = (g.move_axis(g.reshape(_float_dense(g, y), (-1, 2, 4)), 1, 0) for y in (x, memory, memory))
    shares = g.softmax(g.matmul(g.mul(q, 0.7), g.mul(g.transpose(k, (0, 2, 1)), 0.7)))
    found = names(checked(g, g.move_axis(g.matmul(shares, v), 0, 1)))
    assert found == ["MatMul", "MatMul", "Slice", "Slice", "Attention"]


@pytest.mark.parametrize("masked", [False, True])
def test_attention_with_heads_merged_into_the_batch(masked):
    g = Builder()
    x = g.input("x", ("n", "t", 8))
    n, t, _ = x.shape
    projections = g.mul(_float_dense(g, x), 0.5), _float_dense(g, x), _float_dense(g, x)
    q, k, v = (g.reshape(g.move_axis(g.reshape(y, (n, t, 2, 4)), 2, 1), (-1, t, 4)) for y in projections)
    scores = g.matmul(q, g.move_axis(k, 1, 2))
    if masked:
        scores = g.reshape(g.add(g.reshape(scores, (n, 2, t, t)), g.input("mask", (n, 1, t, t))), scores.shape)
    y = g.move_axis(g.reshape(g.matmul(g.softmax(scores), v), (n, 2, t, 4)), 1, 2)
    assert names(checked(g, y)) == ["MatMul", "Slice", "Slice", "Slice", "Attention"]


def test_attention_from_a_packed_projection_with_zeros_for_masked_rows():
    g = Builder()
    x = g.input("x", ("n", 3, 8))
    packed = g.transpose(g.reshape(g.matmul(x, weights(g, 8, 24)), (-1, 3, 3, 2, 4)), (2, 0, 3, 1, 4))
    q, k, v = (g.gather(packed, g.constant(index)) for index in range(3))
    mask = np.float32([[0, 0, -np.inf], [-np.inf] * 3, [0, 0, 0]])
    shares = g.softmax(g.add(g.matmul(q, g.move_axis(k, 2, 3)), mask))
    y = g.move_axis(g.matmul(g.where(g.elementwise("is_nan", shares), 0, shares), v), 1, 2)
    assert names(checked(g, y)) == ["MatMul", "Slice", "Slice", "Slice", "Attention"]


def test_attention_whose_shares_are_an_output_stays_apart():
    g = Builder()
    x = g.input("x", (2, 3, 4))
    shares = g.softmax(g.matmul(x, g.move_axis(x, 1, 2)))
    assert "Attention" not in names(checked(g, [g.matmul(shares, x), shares]))
