"""Quantization with scales and zero points as operands, against plain NumPy."""

import numpy as np
import pytest

from strop.graph import ModelError
from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder
from strop.ops.contraction import Conv
from strop.ops.quantize import dequantize, integer_conv, integer_matmul, quantize, quantize_dynamically
from tests.support import random_array

both_ways = pytest.mark.parametrize("constant", [False, True], ids=["run-time", "constant"])


def run(build, x, *operands, constant=False):
    g = Builder()
    arrays = [x] if constant else [x, *operands]
    values = [g.input(str(index), array.shape, array.dtype) for index, array in enumerate(arrays)]
    return evaluate_graph(g.build(build(g, *values, *map(g.constant, operands if constant else ()))), arrays)


@both_ways
def test_the_zero_point_is_added_after_rounding(constant):
    x = np.float32([1, 3, 5, -1, -3, 600, np.nan])
    (codes,) = run(quantize, x, np.array(2, np.float32), np.array(1, np.int8), constant=constant)
    assert codes.tolist() == [1, 3, 3, 1, -1, 127, 1]


@both_ways
@pytest.mark.parametrize(("shape", "block"), [((5,), 0), ((2, 3), 2)])
def test_scales_per_axis_and_per_block(shape, block, constant):
    rng = np.random.default_rng(0)
    x, scale = random_array(rng, (2, 5), np.float32), rng.uniform(0.01, 0.1, shape).astype(np.float32)
    zero = random_array(rng, shape, np.uint8)

    def there_and_back(g, x, *operands):
        codes = quantize(g, x, *operands, axis=-1, block=block)
        return [codes, dequantize(g, codes, *operands, axis=-1, block=block)]

    codes, real = run(there_and_back, x, scale, zero, constant=constant)
    scale, zero = (np.repeat(part, block or 1, -1)[..., :5].astype(np.float32) for part in (scale, zero))
    np.testing.assert_array_equal(codes, np.clip(np.rint(x / scale) + zero, 0, 255))
    np.testing.assert_array_equal(real, (codes - zero) * scale)


def test_a_negative_scale_still_works():
    (real,) = run(dequantize, np.int8([1, -2]), np.array(-0.5, np.float32), constant=True)
    assert real.tolist() == [-0.5, 1]


def test_too_few_scales_are_refused():
    with pytest.raises(ModelError, match="number of scales"):
        run(quantize, np.ones((2, 3), np.float32), np.ones(2, np.float32), constant=True)


@pytest.mark.parametrize(
    ("x", "codes", "scale", "zero"),
    [([-1, 0.5, 4.1], [0, 75, 255], 0.02, 50), ([1, 2.55], [100, 255], 0.01, 0), ([0, 0], [0, 0], 1, 0)],
)
def test_dynamic_quantization_covers_the_data_and_zero(x, codes, scale, zero):
    found = run(quantize_dynamically, np.float32(x))
    assert [part.tolist() for part in found] == [codes, pytest.approx(scale), zero]


@both_ways
@pytest.mark.parametrize(("x_shape", "w_shape"), [((), ()), ((3,), (5,)), ((2, 3, 1), (1,))])
def test_integer_matmul(x_shape, w_shape, constant):
    rng = np.random.default_rng(1)
    x, w, x_zero, w_zero = (random_array(rng, shape, np.uint8) for shape in [(2, 3, 4), (4, 5), x_shape, w_shape])
    (sums,) = run(integer_matmul, x, w, x_zero, w_zero, constant=constant)
    per_row = x_zero[:, None] if x_zero.ndim == 1 else x_zero
    np.testing.assert_array_equal(sums, (x.astype(int) - per_row) @ (w.astype(int) - w_zero))


@both_ways
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("x_shape", "w_shape"), [((), ()), ((2, 1, 1), (4,))])
def test_integer_convolution_pads_with_the_zero_point(x_shape, w_shape, groups, constant):
    rng, op = np.random.default_rng(2), Conv((2,), (1,), ((1, 2),), groups)
    shapes = [(2, 6, 4), (4, 3, 4 // groups), x_shape, w_shape]
    x, w, x_zero, w_zero = (random_array(rng, shape, np.uint8) for shape in shapes)
    (sums,) = run(lambda g, *values: integer_conv(g, op, *values), x, w, x_zero, w_zero, constant=constant)
    np.testing.assert_array_equal(sums, op.reference(x.astype(int) - x_zero, w.astype(int) - w_zero.reshape(-1, 1, 1)))
