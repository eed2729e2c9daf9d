"""Convolutions, products and pools on every target. Quantized ones must give the reference's bits."""

import math
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import strop
from strop.backends.cpu.kernels.bands.arithmetic import products_of
from strop.backends.cpu.kernels.bands.outliers import split_outliers
from strop.backends.cpu.kernels.bands.schedule import Schedule, choose_schedule, usual_rows
from strop.backends.cpu.kernels.bands.stage import geometry_of
from strop.backends.cpu.kernels.bands.winograd import winograd_stages
from strop.backends.cpu.kernels.bands.winograd_matrices import transform
from strop.backends.cpu.kernels.kernel import Machine
from strop.backends.cpu.lower import chains, lower
from strop.backends.cpu.native.codegen import assembly
from strop.backends.cpu.targets import TARGETS, choose_target
from strop.backends.cpu.targets.catalog import runs_here
from strop.backends.cpu.targets.x86 import AVX512_VBMI
from strop.graph import Encoding, Quantization
from strop.passes import optimize
from strop.plan.fusion import Group
from strop.plan.tails import tail_steps
from tests.cpu.harness import check, compute, every_target
from tests.cpu.layer_cases import FAMILIES, Case, draw

QUICK_SEEDS, ALL_SEEDS = 3, 16


def check_seeds(family, target, seeds):
    for seed in seeds:  # Each target gets cases of its own.
        graph, arrays = draw(family, seed * len(TARGETS) + list(TARGETS).index(target.name))
        check(graph, arrays, target, tolerance=3e-5, threads=1 + seed % 3)


@pytest.mark.parametrize("target", list(every_target()))
@pytest.mark.parametrize("family", FAMILIES)
def test_layer_matches_reference(family, target):
    check_seeds(family, target, range(QUICK_SEEDS))


@pytest.mark.slow
@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni", "neon-i8mm"])))
@pytest.mark.parametrize("family", FAMILIES)
def test_more_layers_match_reference(family, target):
    check_seeds(family, target, range(QUICK_SEEDS, ALL_SEEDS))


@pytest.mark.parametrize("target", list(every_target()))
@pytest.mark.parametrize("weight", [127, -128, 9, -33])
def test_extreme_codes_do_not_saturate(target, weight):
    g = strop.Builder()
    x = g.input("x", (12, 64), np.uint8)
    weights = np.full((64, 32), 3, np.int8)
    weights[:, ::5] = weight
    (sums,) = compute(g.build(g.matmul(x, g.constant(weights))), [np.full((12, 64), 255, np.uint8)], target)
    assert (sums[:, ::5] == 255 * 64 * weight).all()
    assert (sums[:, 1] == 255 * 64 * 3).all()


@pytest.mark.parametrize("target", list(every_target()))
def test_requantization_rounds_ties_to_even(target):
    g = strop.Builder()
    x = g.input("x", (1, 1, 6, 1), np.int8, Quantization(1))
    w = g.constant(np.ones((1, 1, 1, 1), np.int8), quantization=Quantization(1))
    graph = g.build(g.conv(x, w, out=Encoding(np.int8, Quantization(4))))
    (codes,) = compute(graph, [np.array([1, 2, 5, 10, -2, -10], np.int8).reshape(1, 1, 6, 1)], target)
    assert codes.ravel().tolist() == [0, 0, 1, 2, 0, -2]


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_result_is_the_same_for_any_thread_count(kind):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = kind, kind == "int8", False
    x = case.input((2, 37, 41, 32))
    graph = case.g.build(case.dense3x3(case.pointwise(case.depthwise(case.dense3x3(x)))))
    results = [compute(graph, case.arrays, next(every_target(["avx2"])).values[0], threads)[0] for threads in (1, 2, 7)]
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


def test_winograd_weights_are_the_same_for_any_tile():
    """Threads get smaller bands, and with those other tiles."""
    case, target = Case(0), TARGETS["avx2"]
    case.kind, case.is_quantized = "float32", False
    x = case.input((1, 14, 14, 96))
    node = case.g.conv(x, *case.weights(x, (96, 3, 3, 96))).producer
    for stage in winograd_stages(Group(node), geometry_of(node), products_of(node), target):
        found = set()
        for vectors in (1, 2, 3):
            stage.tile = replace(stage.tile, vectors=vectors)
            found.add(
                stage._packed_weights()
                .reshape(stage.positions, 12 // vectors, -1, 8 * vectors)
                .swapaxes(1, 2)
                .tobytes()
            )
        assert len(found) == 1


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([*TARGETS["avx2"].product_dots, *TARGETS["neon"].product_dots]),
    st.sampled_from([10, 60, 255]),
)
def test_outliers_and_fitting_weights_add_up(seed, dot, largest):
    packed = np.random.default_rng(seed).integers(-largest, largest + 1, (2, 3, 8, 5, dot.depth), np.int16)
    fitting, outliers = split_outliers(packed, dot)
    total = fitting.astype(int)
    panels = np.repeat(np.arange(2), np.diff(outliers.starts))
    np.add.at(total, (panels, outliers.runs, outliers.steps), outliers.weights)
    assert (total == packed).all()
    for weights, together in ((fitting, dot.span), (outliers.weights, 1)):
        lanes = weights.astype(int).reshape(-1, together, 10, dot.depth // 2)
        extremes = lanes * np.iinfo(dot.data).min, lanes * np.iinfo(dot.data).max
        assert np.maximum(*extremes).sum((1, 3)).max(initial=0) < 2**15
        assert np.minimum(*extremes).sum((1, 3)).min(initial=0) >= -(2**15)


@given(st.sampled_from([(1, 1), (2, 3), (4, 3), (2, 5), (4, 2)]), st.integers(1, 3))
def test_integer_winograd_is_exact(sizes, stride):
    outputs, taps = sizes
    rng, matrices = np.random.default_rng(0), transform(outputs, taps, stride, integer=True)
    data, weights = rng.integers(-255, 256, (outputs - 1) * stride + taps), rng.integers(-255, 256, taps)
    result = matrices.output @ ((matrices.weights @ weights) * (matrices.data @ data))
    assert (result == matrices.scale * np.correlate(data, weights)[::stride]).all()


@pytest.mark.parametrize("kind", ["float32", "int8"])
@pytest.mark.parametrize(
    ("window", "strides", "channels"),
    [
        ((3, 3), 2, 17),
        ((7, 7), 2, 3),
        ((5, 3), (1, 2), 16),
        ((3, 1), (2, 3), 130),
        ((1, 5), 3, 16),
        ((11,), 1, 20),
        ((3, 3), (3, 1), 16),
        ((3, 4), (1, 4), 16),
    ],
)
def test_every_winograd_form(monkeypatch, kind, window, strides, channels):
    """The cost model picks few of them at sizes this small."""
    case, target = Case(channels), choose_target(None)
    case.kind, case.is_quantized, case.is_dynamic = kind, kind == "int8", channels % 2 == 1
    x = case.input((2, *(19, 22)[: len(window)], channels), symbolic=len(window) + 1)
    weights = case.weights(x, (20, *window, channels))
    graph = case.g.build(case.g.conv(x, *weights, strides=strides, padding="same", out=case.encoding()))

    def forms(group):
        return list(winograd_stages(group, geometry_of(group.head), products_of(group.head), target))

    count = len(forms(Group(graph.nodes[0])))
    assert count or kind == "int8"
    for at in range(count):
        monkeypatch.setattr(chains, "stage_of", lambda group, _, at=at: forms(group)[at])
        check(graph, case.arrays, target, tolerance=3e-5, threads=2)


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni", "neon-dot"])))
@pytest.mark.parametrize("seed", range(4))
def test_slices_of_channels(monkeypatch, target, seed):
    def sliced(stages, machine):
        schedule = choose_schedule(stages, machine)
        if len([stage for stage in stages if stage.name]) == 1:
            return replace(schedule, cycles=math.inf)
        width = math.lcm(stages[-2].channel_unit(usual_rows(stages, 3)[-2]), stages[-1].channel_unit(3))
        return Schedule(3, 1, -(-stages[-1].geometry.channels // width), 0, width)

    monkeypatch.setattr(chains, "choose_schedule", sliced)
    case = Case(seed)
    case.kind, case.is_quantized = ("int8", True) if seed % 2 else ("float32", False)
    x = case.input((2, 9, 8, 5), symbolic=3)
    x = case.tail(case.g.conv(x, *case.weights(x, (case.pick(256, 277), 1, 1, 5)), out=case.encoding()))
    x = case.conv(x, x.shape[-1], x.shape[-1]) if seed < 3 else case.pool(x)
    check(case.g.build(case.tail(x)), case.arrays, target, tolerance=3e-5, threads=2)


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni"])))
def test_a_huge_bias_is_exact(target):
    """The first two channels are settled by their bias alone. In the last, the sum moves the result past 32 bits."""
    g, scales = strop.Builder(), np.array([1e-8, 1e-8, 1e-3, 101.5 / 2**31])
    x = g.input("x", (2, 8), np.uint8, Quantization(1))
    w = g.constant(np.full((8, 4), 100, np.int8), quantization=Quantization(scales, 0, 1))
    bias = g.constant([2**31 - 1, -(2**31), 0, 2**31 - 2000], np.int32, Quantization(scales, 0, 0))
    graph = g.build(g.matmul(x, w, bias, out=Encoding(np.int8, Quantization(1, 3))))
    (codes,) = compute(graph, [np.array([[0] * 8, [100] * 8], np.uint8)], target)
    assert codes.tolist() == [[24, -18, 3, 104], [24, -18, 83, 105]]


def test_a_function_of_one_byte_tensor_is_one_table():
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = "int8", True, False
    g, x = case.g, case.input((3, 100))
    real = g.convert(g.elementwise("sigmoid", x, out=case.encoding()), np.float32)
    graph = g.build(g.mul(x, g.convert(g.elementwise("erf", real), case.encoding()), out=case.encoding()))
    ((node, table),) = tail_steps(Group(tail=graph.nodes)).items()
    assert (node, table.source) == (graph.nodes[-1], x)
    check(graph, case.arrays, choose_target(None))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 16, 70])
@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_tables_by_byte_permutes(kind, channels):
    case = Case(channels)
    case.kind, case.is_quantized, case.is_dynamic = kind, True, False
    x = case.g.elementwise("sigmoid", case.input((1, 9, 30, channels)), out=case.encoding())
    results = [x, case.g.elementwise("hard_swish", case.depthwise(case.pointwise(x)), out=case.encoding())]
    check(case.g.build(results), case.arrays, AVX512_VBMI)


def half_precision_targets():
    yield pytest.param("float16", TARGETS["neon-dot"], marks=pytest.mark.qemu, id="neon-float16")
    yield pytest.param("bfloat16", TARGETS["avx512"], id="avx512-bfloat16")


@pytest.mark.parametrize(("precision", "plain"), list(half_precision_targets()))
@pytest.mark.parametrize("channels", [3, 24, 37])
def test_half_precision_instructions(precision, plain, channels):
    case = Case(channels)
    case.kind, case.is_quantized, case.is_dynamic = "float32", False, False
    x = case.g.relu(case.conv(case.input((1, 9, 11, channels)), channels=channels))
    graph = optimize(case.g.build(case.pointwise(case.conv(x, channels, channels))), precision=precision)
    target = plain.for_precision(precision, {"fullfp16", "avx512bf16"})
    code = assembly(lower(graph, Machine(target)).module, target)
    assert re.search(r"fmla\s+v\d+\.[48]h|vdpbf16ps", code)
    is_emulated = target.architecture == "x86_64" and not runs_here(target)
    # Sums in float16 round at every step, and one rounding to bfloat16 may fall the other way.
    check(graph, case.arrays, target.emulated() if is_emulated else target, tolerance=8e-3)


@pytest.mark.parametrize("length", [37, "length"])
def test_run_time_operands_multiply_in_bfloat16_when_asked(length):
    g, rng = strop.Builder(), np.random.default_rng(0)
    graph = optimize(g.build(g.matmul(g.input("x", (9, length)), g.input("w", (length, 40)))), precision="bfloat16")
    target = TARGETS["avx512"].for_precision("bfloat16", {"avx512bf16"})
    assert "vdpbf16ps" in assembly(lower(graph, Machine(target)).module, target)
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((9, 37), (37, 40))]
    check(graph, arrays, target if runs_here(target) else target.emulated())


@pytest.mark.parametrize("target", list(every_target(["avx512", "avx2", "neon", "generic"])))
@pytest.mark.parametrize("rows", [1, "rows"])
@pytest.mark.parametrize("origin", [np.float16, ml_dtypes.bfloat16])
def test_one_row_reads_widened_weights_as_halves(origin, rows, target):
    g, rng = strop.Builder(), np.random.default_rng(0)
    weights = (rng.standard_normal((130, 300)) * 10 ** rng.uniform(-7, 0, 300)).astype(origin).astype(np.float32)
    graph = g.build(g.matmul(g.input("x", (rows, 130)), g.constant(weights)))
    if origin != np.float16 or target.converts_float16:
        assert any(packed.dtype.itemsize == 2 for _, packed in lower(graph, Machine(target)).weights)
    (row,) = compute(graph, [np.eye(1, 130, 77, np.float32)], target)
    np.testing.assert_array_equal(row[0], weights[77])


def test_a_quantized_product_stays_exact_at_any_run_time_length():
    g, unit = strop.Builder(), Quantization(1)
    operands = (g.input(name, shape, np.uint8, unit) for name, shape in (("x", (2, "n")), ("w", ("n", 3))))
    model = strop.compile(g.build(g.matmul(*operands, out=Encoding(np.float32))), backends=["cpu"])
    for length in (5, 33_024, 33_025, 40_000):
        sums = model(np.full((2, length), 255, np.uint8), np.full((length, 3), 255, np.uint8))
        assert (sums == np.float32(255**2 * length)).all()


def test_a_wide_depthwise_layer_stays_inside_its_window():
    """Its last set of taps reaches three pixels further, which is more than the slack after the scratch memory."""
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = "int8", True, False
    x = case.input((1, 4, 4, 4096))
    w = case.g.constant(np.ones((4096, 5, 5, 1), np.int8), quantization=Quantization(0.01))
    graph = case.g.build(case.g.conv(x, w, groups=4096, padding="same", out=case.encoding()))
    check(graph, case.arrays, "neon-dot")


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni"])))
@pytest.mark.parametrize("channels", [1, 16])
def test_a_column_is_padded_sideways_for_the_next_layer(channels, target):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = "float32", False, False
    g, x = case.g, case.input((1, 9, 1, channels))
    x = g.conv(x, *case.weights(x, (channels, 3, 1, 1)), groups=channels, padding="same")
    check(g.build(g.conv(x, *case.weights(x, (3, 3, 3, channels)), padding="same")), case.arrays, target)


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni"])))
@pytest.mark.parametrize("kind", ["float32", "uint8"])
@pytest.mark.parametrize(("groups", "columns", "depth"), [(2, 1, 35), (4, 1, 8), (2, 2, 9)])
def test_groups_that_together_are_as_wide_as_a_folded_tile(groups, columns, depth, kind, target):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = kind, kind == "uint8", False
    x = case.input((2, 4, 8, groups * depth))
    weights = case.weights(x, (groups * columns, 1, 1, depth))
    check(case.g.build(case.g.conv(x, *weights, groups=groups, out=case.encoding())), case.arrays, target)
