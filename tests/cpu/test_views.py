"""Moves of data that chains read through: they give the reference's results, and take no step of their own."""

import numpy as np
import pytest

from strop.backends.cpu.kernels.kernel import Machine
from strop.backends.cpu.lower import lower
from strop.backends.cpu.lower.signs import match_signs
from strop.backends.cpu.targets import TARGETS
from strop.ops.resize import Resize
from tests.cpu.harness import check, every_target
from tests.cpu.layer_cases import CHANNELS, Case

MOVES = {"transpose", "concat", "slice", "pad", "resize", "map"}


def image(case, channels=CHANNELS):
    return case.image(channels=channels, sizes=(3, 7, 18), ranks=(2,))


def layer(case, x):
    return case.pick(case.pointwise, case.conv)(x)


def squashed(case, x):
    return case.pick(x, case.g.elementwise("hard_swish", x, out=x.encoding))


def planar_input(case):
    x = case.input((2, case.pick(2, 3, 4), 5, case.pick(7, 16, 70)), symbolic=1)
    return layer(case, case.tail(case.g.transpose(squashed(case, x), (0, 2, 3, 1))))


def joined(case):
    x = image(case)
    return layer(case, case.tail(case.g.concat([x, squashed(case, x), case.g.narrow(x, 3, 0, 1)], 3)))


def enlarged(case):
    x = image(case)
    size = (2 * x.shape[1], 3 * x.shape[2] - 1)
    large = case.g.apply(Resize(size, coordinates=case.pick("half_pixel", "align_corners")), x, out=x.encoding)
    return layer(case, case.tail(case.g.narrow(large, 2, 1, size[1] - 1)))


def interpolated(case):
    case.kind, case.is_quantized, case.is_dynamic = "float32", False, False
    x = image(case)
    large = case.g.apply(Resize((2 * x.shape[1], 3 * x.shape[2] - 1), case.pick("linear", "cubic")), x)
    return layer(case, case.g.add(large, case.input(large.shape)))


def mirrored(case):
    pads = [(0, 0), (case.pick(0, 2), 1), (2, case.pick(0, 5)), (0, 0)]
    return layer(case, case.g.pad(image(case), pads, mode=case.pick("reflect", "edge", "symmetric", "wrap")))


def strided(case):
    x = image(case, (5, 24, 70))
    parts = [case.g.slice(x, {1: (None, None, -1), 2: (None, None, 2), 3: (at, at + 3, 1)}) for at in (2, 0)]
    return layer(case, case.g.concat(parts, 3))


def depth_to_space(case):
    g, x = case.g, image(case, (12, 48, 102))
    n, height, width, depth = x.shape
    moved = g.transpose(g.reshape(x, (n, height, width, 2, 3, depth // 6)), (0, 1, 3, 2, 4, 5))
    return layer(case, g.reshape(squashed(case, moved), (n, 2 * height, 3 * width, depth // 6)))


def sliced_shortcut(case):
    x = image(case, (8, 24, 70))
    half = case.g.narrow(x, 3, 3, x.shape[3] // 2)
    return case.g.add(same_size(case, half, half.shape[3]), half, out=case.encoding())


def padded_shortcut(case):
    x, more = case.pointwise(image(case)), case.pick(1, 4, 40)
    wide = case.g.pad(x, [(0, 0)] * 3 + [(0, more)])
    return case.g.add(same_size(case, x, wide.shape[3]), wide, out=case.encoding())


def scaled_by_image(case):
    x = image(case)
    gate = case.input((case.arrays[0].shape[0], 1, 1, x.shape[3]), symbolic=1)
    return layer(case, case.g.mul(x, gate, out=case.encoding()))


def same_size(case, x, channels, taps=None):
    taps = taps or case.pick(1, 3)
    return case.g.conv(x, *case.weights(x, (channels, taps, taps, x.shape[3])), padding="same", out=case.encoding())


BUILDERS = (
    planar_input,
    joined,
    enlarged,
    interpolated,
    mirrored,
    strided,
    depth_to_space,
    sliced_shortcut,
    padded_shortcut,
    scaled_by_image,
)


def drawn(build, seed):
    case = Case([seed, *build.__name__.encode()])
    return case.g.build(build(case)), case.arrays


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni", "neon-dot"])))
@pytest.mark.parametrize("build", BUILDERS)
def test_view_matches_reference(build, target):
    for seed in range(3):
        check(*drawn(build, seed + 3 * list(TARGETS).index(target.name)), target, tolerance=3e-5, threads=1 + seed)


@pytest.mark.parametrize("kind", ["float32", "int8"])
@pytest.mark.parametrize("move", ["flip", "transpose"])
@pytest.mark.parametrize("other", ["moved", "source"])
def test_a_tensor_behind_a_view_is_also_read_in_place(other, move, kind):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = kind, kind == "int8", False
    g, x = case.g, case.input((1, 5, 5, 16))
    y = g.elementwise("hard_swish", x, out=x.encoding)
    moved = g.slice(y, {1: (None, None, -1)}) if move == "flip" else g.transpose(y, (0, 2, 1, 3))
    total = g.add(moved, y if other == "moved" else x, out=case.encoding())
    check(g.build(same_size(case, total, 8)), case.arrays, "generic")


@pytest.mark.parametrize("build", BUILDERS)
def test_view_takes_no_step(build):
    for seed in range(4):
        steps = lower(drawn(build, seed)[0], Machine(TARGETS["avx2"])).steps
        assert MOVES.isdisjoint(step.name for step in steps)


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni"])))
def test_callers_arrays_are_not_read_past_their_end(target):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = "float32", False, False
    g, x = case.g, case.input((1, 4, 4, 19))
    shortcut = g.add(same_size(case, x, 40), g.pad(x, [(0, 0)] * 3 + [(0, 21)]))
    shown = same_size(case, x, 21)
    graph = g.build([shortcut, g.reshape(shown, (-1,)), *(g.pool("max", y, (2, 2), strides=2) for y in (x, shown))])
    names = [step.name for step in lower(graph, Machine(target)).steps]
    assert "pad" in names
    check(graph, [np.abs(case.arrays[0])], target)


@pytest.mark.parametrize("target", list(every_target(["avx512-vnni", "neon-dot"])))
@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_inner_codes_take_the_sign_that_the_target_multiplies(kind, target):
    case = Case(1)
    case.kind, case.is_quantized, case.is_dynamic = kind, True, False
    inner = same_size(case, image(case, (24,)), 24)
    graph = case.g.build(case.g.add(same_size(case, inner, 24), inner, out=case.encoding()))
    check(graph, case.arrays, target)
    match_signs(graph, target)
    assert inner.dtype == target.integer_dots[0].data
    assert [value.dtype for value in (*graph.sources, *graph.results)] == [np.dtype(kind)] * 2


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni", "neon"])))
@pytest.mark.parametrize("seed", range(6))
def test_channels_first_results_are_enlarged_plane_by_plane(seed, target):
    case = Case(seed)
    case.kind, case.is_quantized = ("uint8", True) if seed % 3 == 2 else ("float32", False)
    g, x = case.g, case.input((2, 5, case.pick(16, 23), 3), symbolic=3)
    op = Resize((2 * x.shape[1], case.pick(2, 5) * x.shape[2]), ("nearest", "linear", "cubic")[seed // 2])
    graph = g.build(g.transpose(g.apply(op, x, out=x.encoding), (0, 3, 1, 2)))
    assert lower(graph, Machine(target)).steps[-1].name == "resize"
    check(graph, case.arrays, target, steps=int(op.mode != "nearest"))


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni", "neon"])))
@pytest.mark.parametrize("function", ["max", "average"])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_channels_first_pool_needs_no_transposition(is_dynamic, function, target):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = "float32", False, is_dynamic
    g, x = case.g, case.input((2, 3, 6, 68 if target.vector_bytes == 64 else 35), symbolic=1)
    graph = g.build(g.move_axis(g.pool(function, g.move_axis(x, 1, -1), (3, 3), padding="same"), -1, 1))
    assert [step.name for step in lower(graph, Machine(target)).steps] == [f"{function} pool"]
    check(graph, case.arrays, target)


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni"])))
@pytest.mark.parametrize("seed", range(5))
def test_a_stored_concatenation_gathers_its_parts(seed, target):
    case = Case(seed)
    x = case.image(channels=(7, 29, 70), ranks=(2,))
    graph = case.g.build(case.g.concat([case.g.narrow(x, 3, 1, 5), case.g.clip(x, 0, 1), x], 3))
    assert [step.name for step in lower(graph, Machine(target)).steps] == ["concat"] or x.shape[:3] == (1, 1, 1)
    check(graph, case.arrays, target)


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni"])))
@pytest.mark.parametrize("seed", range(5))
def test_a_narrow_head_runs_before_pixels_are_moved(seed, target):
    case = Case(seed)
    g, x = case.g, image(case)
    large = g.conv(x, *case.weights(x, (24, 2, 2, x.shape[3])), strides=2, transposed=True, out=case.encoding())
    graph = g.build(same_size(case, squashed(case, large), 3, taps=1))
    assert lower(graph, Machine(target)).steps[-1].name == "transpose"
    check(graph, case.arrays, target, tolerance=3e-5)


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni"])))
@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_classes_of_an_enlarged_image_are_chosen_among_planes(kind, target):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = kind, kind == "int8", False
    g, x = case.g, case.input((2, 3, 17, 21))
    graph = g.build(g.arg_reduce("max", g.apply(Resize((6, 34)), x, out=x.encoding), 3))
    assert lower(graph, Machine(target)).steps[0].name == "transpose"
    check(graph, case.arrays, target)


@pytest.mark.parametrize("target", list(every_target(["avx2", "avx512-vnni"])))
@pytest.mark.parametrize("side", [(2, 1, 1, 3), (1, 5, 1, 3), (1, 1, 7, 3), (2, 5, 7, 1), (2, 1, 7, 1)])
@pytest.mark.parametrize("is_matrix", [False, True])
def test_a_feed_follows_broadcasts_across_short_rows(is_matrix, side, target):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = "float32", False, False
    x = case.g.mul(case.input((2, 5, 7, 3)), case.input(side))
    y = case.g.matmul(x, *case.weights(x, (3, 8), axis=1)) if is_matrix else same_size(case, x, 8, taps=1)
    check(case.g.build(y), case.arrays, target)


def test_a_narrow_head_runs_before_a_transposition_of_an_input():
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = "float32", False, False
    graph = case.g.build(same_size(case, case.g.transpose(case.input((2, 5, 4, 16)), (0, 2, 1, 3)), 2, taps=1))
    target = next(every_target(["avx2"])).values[0]
    assert lower(graph, Machine(target)).steps[0].name == "product"
    check(graph, case.arrays, target)


@pytest.mark.parametrize("target", list(every_target(["avx512"])))
def test_clamped_parts_of_four_bytes_compile(target):
    case = Case(0)
    case.kind, case.is_quantized, case.is_dynamic = "uint8", True, False
    g, x = case.g, case.input((1, 4, 4, 8))
    check(g.build(g.concat([g.clip(g.narrow(x, 3, 4, 4), 0, 1), g.narrow(x, 3, 0, 4)], 3)), case.arrays, target)
