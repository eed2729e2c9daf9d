"""Every kernel family but products and pools, on every target, against the reference backend."""

import numpy as np
import pytest

import strop
from strop.backends.cpu.backend import CpuBackend
from strop.backends.cpu.kernels.kernel import Machine
from strop.backends.cpu.lower import lower
from strop.backends.cpu.program import Jump
from strop.backends.cpu.targets.catalog import choose_target, runs_here
from strop.backends.protocol import Options
from strop.graph import RunError
from strop.ops import Builder
from strop.ops.attention import attention
from strop.ops.blocks import BlockProduct
from strop.ops.control import If
from strop.ops.indexing import GatherElements, ScatterND
from strop.ops.quantize import quantize_dynamically
from strop.ops.random import Random
from strop.ops.recurrent import Gru, Lstm, Rnn, recurrent
from strop.ops.reduction import ArgReduce
from strop.ops.resize import Resize, resize, resize_image
from tests.cpu import kernel_cases
from tests.cpu.harness import check, compute, every_target

# The other targets differ from these only in their integer multiply-adds.
DISTINCT = ("avx512", "avx2", "neon", "generic")


def _check_draws(family, target, seeds):
    for seed in seeds:
        graph, arrays, options = kernel_cases.draw(family, seed)
        try:
            check(graph, arrays, target, **options)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {[(node.op, node.inputs) for node in graph.nodes]}")
            raise


@pytest.mark.parametrize("target", list(every_target()))
@pytest.mark.parametrize("family", kernel_cases.FAMILIES)
def test_matches_reference(family, target):
    first = 10 * sum(target.name.encode())
    is_under_qemu = target.architecture == "aarch64" and not runs_here(target)
    _check_draws(family, target, range(first, first + (1 if is_under_qemu else 2)))


@pytest.mark.slow
@pytest.mark.parametrize("target", list(every_target(DISTINCT)))
@pytest.mark.parametrize("family", kernel_cases.FAMILIES)
def test_matches_reference_on_more_cases(family, target):
    first = 10 * sum(target.name.encode()) + 2
    _check_draws(family, target, range(first, first + 7))


@pytest.mark.parametrize(
    "family", ["chain", "transpose", "broadcast", "concat", "sources", "reduce", "softmax", "cumulative"]
)
def test_takes_empty_tensors(family):
    for seed in range(6):
        graph, arrays, options = kernel_cases.draw(family, seed, sizes=(0, 1, 3, 9))
        check(graph, arrays, choose_target(None), **options)


def _run(build, *arrays):
    g = Builder()
    inputs = [g.input(f"x{at}", array.shape, array.dtype) for at, array in enumerate(arrays)]
    return compute(g.build(build(g, *inputs)), arrays, choose_target(None))


@pytest.mark.parametrize(
    "index", [np.int64(3), np.int64(-4), np.int32(1_000_000), np.int64(-(2**63)), np.uint64(2**64 - 1)]
)
@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, at: g.gather(x, at),
        lambda g, x, at: g.apply(GatherElements(0), x, at),
        lambda g, x, at: g.apply(ScatterND(), x, g.unsqueeze(at, 0), g.constant([1.0])),
    ],
)
def test_an_index_outside_its_axis_is_an_error(build, index):
    with pytest.raises(RunError, match="outside an axis of 3 elements"):
        _run(build, np.zeros(3, np.float32), np.array([index]))


def test_a_branch_checks_what_it_assumes_about_sizes_only_when_taken():
    g, halving, keeping = Builder(), Builder(), Builder()
    pairs = halving.reshape(halving.input("x", ("n",)), (-1, 2))
    first = halving.build(halving.reduce("sum", halving.reduce("max", pairs, 1), 0))
    second = keeping.build(keeping.reduce("sum", keeping.input("x", ("n",)), 0))
    model = strop.compile(g.build(g.apply(If(first, second), g.input("halves", (), bool), g.input("x", ("n",)))))
    assert {step.backend for step in model.explain()} == {"cpu"}
    assert model(True, np.arange(4, dtype=np.float32)) == 4
    assert model(False, np.arange(5, dtype=np.float32)) == 10
    with pytest.raises(RunError, match="element counts"):
        model(True, np.arange(5, dtype=np.float32))


def test_resize_keeps_its_conventions():
    row = np.array([1, 2, 3], np.float32).reshape(1, 3, 1)
    (nearest,) = _run(lambda g, x: resize(g, x, Resize((6,), rounding="floor")), row)
    assert nearest.ravel().tolist() == [1, 1, 1, 2, 2, 3]
    (linear,) = _run(lambda g, x: resize_image(g, x, (4,), "linear", half_pixel=True), row[:, :2] * 4 - 4)
    assert linear.ravel().tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("function", ["max", "min"])
def test_nan_wins_an_extreme(function, axis):
    (found,) = _run(lambda g, x: g.reduce(function, x, axis), np.where(np.eye(41), np.nan, 1).astype(np.float32))
    assert np.isnan(found).all()


@pytest.mark.parametrize("shape", [(2**22, 1), (2**19, 8)])
def test_long_sums_stay_accurate(shape):
    (mean,) = _run(lambda g, x: g.reduce("mean", x, 0), np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(mean, 0.1, rtol=2e-5)


def test_log_softmax_keeps_small_results():
    (logs,) = _run(lambda g, x: g.softmax(x, log=True), np.array([0, -18, -18], np.float32))
    np.testing.assert_allclose(logs, [-2 * np.exp(-18), -18, -18], rtol=1e-6)


def test_a_key_masked_by_the_lowest_float_is_ignored():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 2, 8), np.float32)
    mask = np.where(np.arange(9) < 5, 0, np.finfo(np.float32).min).astype(np.float32)
    np.testing.assert_allclose(*_run(attention, q, k, v, mask), *_run(attention, q, k[:, :5], v[:, :5]), atol=1e-6)


def test_unseeded_noise_is_fresh_and_normal():
    g = Builder()
    graph = g.build([g.apply(Random("normal", (100_000,))) for _ in range(2)])
    executable = CpuBackend(Options()).compile(graph)
    draws = np.array([*executable.run([], {}), *executable.run([], {})])
    np.testing.assert_allclose(np.cov(draws), np.eye(4), atol=0.03)
    np.testing.assert_allclose([draws.mean(), (draws**4).mean()], [0, 3], atol=0.1)


@pytest.mark.parametrize("target", list(every_target(DISTINCT)))
@pytest.mark.parametrize("shape", [(2, 9001, 2), (1, 37, 3), (3, "n", 7)])
def test_folds_a_few_long_columns(shape, target):
    g = Builder()
    x, sizes = g.input("x", shape), [5003 if size == "n" else size for size in shape]
    results = [g.softmax(x, 1), g.reduce("mean", x, 1), g.apply(ArgReduce("max", 1, last=True), x), g.normalize(x, 1)]
    check(g.build(results), [np.random.default_rng(0).standard_normal(sizes, np.float32).round(1) + 1], target)


@pytest.mark.parametrize("target", list(every_target(DISTINCT)))
@pytest.mark.parametrize(("shape", "axes"), [((3, 20_001), None), (("n", 37), 1), ((2, "n"), 1), ((5, 3), 0)])
def test_dynamic_quantization_gives_the_same_bits(shape, axes, target):
    g = Builder()
    x = g.input("x", shape)
    graph = g.build([*quantize_dynamically(g, x, axes), *quantize_dynamically(g, x, axes, dtype=np.int8)])
    data = np.random.default_rng(0).standard_normal([70 if size == "n" else size for size in shape], np.float32)
    for special in (0, 1e30, -np.inf, np.nan, -np.nan):
        data[0], data[1], data[-1, -1] = abs(data[0]), 0, special
        with np.errstate(all="ignore"):
            check(graph, [data], target, tolerance=0)


@pytest.mark.parametrize("shape", [(5, 33), (1, 70_000)])
def test_a_norm_stores_no_squares(shape):
    g = Builder()
    graph = g.build(g.reduce("sum", g.elementwise("square", g.input("x", shape)), 1))
    assert {step.kernel for step in strop.compile(graph).explain()} == {"reduce"}
    check(graph, [np.random.default_rng(0).standard_normal(shape, np.float32)], choose_target(None))


@pytest.mark.parametrize(
    ("op", "batch"),
    [(Lstm(reverse=True), 1), (Gru(linear_before_reset=True), "batch"), (Rnn(), 6)],
    ids=["lstm", "gru", "rnn"],
)
def test_threads_divide_a_large_cell_and_change_no_bit(op, batch):
    rng, g, units = np.random.default_rng(0), Builder(), 384
    weights = g.constant(rng.standard_normal((op.gate_count * units, units), np.float32) / 20)
    gates, lengths = g.input("gates", ("time", batch, op.gate_count * units)), g.input("lengths", (batch,), np.int32)
    extras = {"peephole": g.constant(rng.standard_normal(3 * units, np.float32))} if isinstance(op, Lstm) else {}
    graph = g.build(recurrent(g, op, gates, None, weights, lengths=lengths, **extras))
    target, count = choose_target(None), 5 if batch == "batch" else batch
    assert any(isinstance(step, Jump) for step in lower(graph, Machine(target, 2)).steps)
    for time in (0, 3, 4):
        arrays = [rng.standard_normal((time, count, gates.shape[2]), np.float32), np.arange(count, dtype=np.int32) + 3]
        check(graph, arrays, target)
    for alone, shared in zip(*(compute(graph, arrays, target, threads) for threads in (1, 2)), strict=True):
        assert alone.tobytes() == shared.tobytes()


@pytest.mark.parametrize("columns", [7, 33])
def test_a_block_product_narrower_than_its_tile_takes_a_bias(columns):
    rng, g = np.random.default_rng(0), Builder()
    x, scales, zeros, bias = (
        rng.standard_normal(shape, np.float32) for shape in [(3, 32), *[(columns, 1)] * 2, columns]
    )
    constants = map(g.constant, (rng.integers(0, 256, (columns, 1, 16), np.uint8), scales, zeros))
    check(g.build(g.add(g.apply(BlockProduct(4), g.input("x", x.shape), *constants), bias)), [x], choose_target(None))
