"""The gpu backend's kernels against the reference backend, under the device's own record and a Mali-like one."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from strop.backends.gpu import MALI_LIKE
from strop.backends.gpu.kernels.kernel import Kernel, Machine
from strop.backends.gpu.kernels.product import choose_tile
from strop.graph import Encoding, Quantization, RunError
from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder
from strop.ops.functions import FUNCTIONS
from strop.ops.indexing import GatherElements, GatherND
from strop.ops.resize import Resize, resize
from tests.cpu import kernel_cases, layer_cases
from tests.gpu.support import both_records, check, compute, graph_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]

WITHOUT_KERNELS = (
    *("sources", "scatter", "top_k", "recurrent", "fourier"),
    *("suppress", "nonzero", "regions", "determinant"),
)
SEEDS = {"own": (0, 2), "mali": (1, 3)}
PARAMETERS = {"clip": (1, 5), "leaky_relu": (0.1,), "elu": (1.5,), "hard_sigmoid": (0.2, 0.5)}


@both_records
@pytest.mark.parametrize("family", layer_cases.FAMILIES)
def test_layers_match_reference(family, record):
    for seed in SEEDS[record]:
        check(*layer_cases.draw(family, seed), record, tolerance=3e-5)


@both_records
@pytest.mark.parametrize("family", [family for family in kernel_cases.FAMILIES if family not in WITHOUT_KERNELS])
def test_other_kernels_match_reference(family, record):
    for seed in SEEDS[record]:
        graph, arrays, options = kernel_cases.draw(family, seed)
        check(graph, arrays, record, **options)


def test_mali_like_tiles_keep_at_most_32_sums():
    k = Kernel(Machine(MALI_LIKE, divides_exactly=False))
    tiles = [choose_tile(k, *size) for size in itertools.product(range(1, 40), repeat=2)]
    assert max(tile.rows * tile.vectors * tile.lanes for tile in tiles) == MALI_LIKE.accumulators == 32
    assert max(tile.lanes for tile in tiles) == 4


def _edges(dtype):
    if dtype.kind == "f":
        return np.array([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -3, 89.4, 1e10, -1e30, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([n for n in (0, 1, -1, 2, -7, 8, 33, 64, limits.min, limits.max) if n >= limits.min], dtype)


def _assert_same(graph, arrays, record, rtol=0):
    pairs = zip(graph.outputs, compute(graph, arrays, record), evaluate_graph(graph, arrays), strict=True)
    for name, actual, expected in pairs:
        assert actual.dtype == expected.dtype
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected, err_msg=name)
        else:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, rtol / 2, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "record"), [("float32", "mali"), ("int8", "own"), ("uint64", "mali"), ("bool", "own")]
)
def test_every_function_agrees_at_the_edges_of_its_dtype(dtype, record):
    dtype = np.dtype(dtype)
    arrays = [np.array(side, dtype) for side in zip(*itertools.product(_edges(dtype), repeat=2), strict=True)]
    domains = {"f": ("real", "number", "any"), "b": ("bits", "any")}.get(dtype.kind, ("number", "bits", "any"))

    def every_function(g, *inputs):
        return {
            name: g.elementwise(name, *inputs[: function.arity], parameters=PARAMETERS.get(name, ()))
            for name, function in FUNCTIONS.items()
            if function.domain in domains and function.arity < 3
        }

    _assert_same(graph_of(every_function, *arrays), arrays, record, rtol=2e-6)


def test_casts_saturate_and_round_to_even():
    x = np.concatenate([_edges(np.dtype(np.float32)), np.float32([1 + 2**-11, 1 + 3 * 2**-8, 65520, 2**31, 1e-7])])
    kinds = ("int8", "uint16", "int32", "uint64", "bool", "float16", ml_dtypes.bfloat16)
    _assert_same(graph_of(lambda g, x: [g.cast(x, kind) for kind in kinds], x), [x], "own")


def _quantized(dtype, scale, zero_point=0):
    return Encoding(dtype, Quantization(scale, zero_point))


@both_records
def test_quantized_ties_round_to_even(record):
    g = Builder()
    weights = g.constant(np.ones((1, 1, 1), np.int8), None, Quantization(1))
    x, real = g.input("x", (1, 6, 1), np.int8, Quantization(1)), g.input("real", (7,))
    graph = g.build([g.conv(x, weights, out=_quantized(np.int8, 4)), g.convert(real, _quantized(np.int8, 2, 1))])
    arrays = [np.int8([1, 2, 5, 10, -2, -10]).reshape(1, 6, 1), np.float32([1, 3, 5, -1, -3, 600, np.nan])]
    requantized, quantized = compute(graph, arrays, record)
    assert requantized.ravel().tolist() == [0, 0, 1, 2, 0, -2]
    assert quantized.tolist() == [1, 3, 3, 1, -1, 127, 1]


def test_quantized_sums_outgrow_32_bits():
    g = Builder()
    weights = g.constant(np.full((40_000, 2), 255, np.uint8), None, Quantization(1))
    graph = g.build(g.matmul(g.input("x", (1, 40_000), np.uint8, Quantization(1)), weights))
    assert compute(graph, [np.full((1, 40_000), 255, np.uint8)])[0].tolist() == [[np.float32(40_000 * 255**2)] * 2]


def test_functions_of_bytes_give_the_reference_bits():
    g = Builder()
    x = g.input("x", (256,), np.int8, Quantization(0.037, -9))
    graph = g.build([g.elementwise(name, x, out=_quantized(np.uint8, 1 / 256)) for name in ("sigmoid", "gelu")])
    _assert_same(graph, [np.arange(-128, 128, dtype=np.int8)], "mali")


def test_nan_and_infinity_pass_through_extremes():
    x = np.float32([np.nan, np.inf, -np.inf, -np.inf, 1, np.nan, 2, 3]).reshape(1, 8, 1)
    graph = graph_of(lambda g, x: [g.relu(x), g.pool("max", x, 2, strides=2), g.reduce("min", x, 1)], x)
    _assert_same(graph, [x], "own")


@both_records
def test_long_lines_stay_accurate(record):
    """They are long enough for a whole work-group to share each one."""
    x = np.random.default_rng(0).random((2, 2**18 + 3), np.float32)
    graph = graph_of(lambda g, x: [g.reduce("mean", x, 1), g.softmax(x), g.normalize(x)], x)
    check(graph, [x], record, tolerance=2e-6)


def test_a_crop_beyond_the_input_is_filled():
    x = np.arange(30, dtype=np.float32).reshape(1, 3, 5, 2)
    op = Resize((4, 7), "linear", "tf_crop_and_resize", region=((-0.3, 0.9), (0.1, 1.2)), outside=-7)
    check(graph_of(lambda g, x: resize(g, x, op), x), [x], "own")


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, at: g.gather(x, at),
        lambda g, x, at: g.apply(GatherElements(0), x, at),
        lambda g, x, at: g.apply(GatherND(), x, at),
    ],
)
def test_an_index_outside_its_axis_is_an_error(build):
    for index in (np.int64([3]), np.int64([-4]), np.int64([2**32]), np.int64([-(2**63)]), np.uint64([2**64 - 1])):
        with pytest.raises(RunError, match="outside an axis of 3 elements"):
            compute(graph_of(build, np.zeros(3, np.float32), index), [np.zeros(3, np.float32), index])


def test_sizes_become_tensors():
    g = Builder()
    x = g.input("x", ("rows", "columns"), np.int64)
    _assert_same(
        g.build([g.add(x, g.iota(x.shape[1])), g.mul(g.sizes(x.shape), 3)]), [np.ones((2, 11), np.int64)], "own"
    )


def test_empty_tensors():
    x = np.zeros((0, 5), np.float32)

    def build(g, x):
        ones = g.constant(np.ones((2, 5), np.float32))
        return [g.relu(x), g.reduce("sum", x, 0), g.pad(x, [(1, 1), (0, 0)], fill=3), g.concat([x, ones], 0)]

    _assert_same(graph_of(build, x), [x], "mali")
