"""Free sizes, sizes that depend on data, and control flow."""

import numpy as np
import pytest

import strop
from strop.formats.onnx.writer import write
from strop.graph import StropError
from strop.graph.evaluate import bind_shapes, check_conditions
from tests.onnx_format.support import assert_alike, check, f32, load, model, normal, oracle

SIZE = "shape = Shape(x) n = Gather(shape, first)"
CONSTANTS = {"first": [0], "zero": 0, "one": 1, "rest": [-1], "half": f32(0.5), "three": f32(3), "tenths": f32(0.7)}


def vectors(*lengths):
    return [{"x": normal(length)} for length in lengths]


def kinds(data):
    graph = strop.read(data)
    assert not graph.is_deferred
    return [node.op.name for node in graph.walk()]


def check_both_ways(data, *calls):
    check(data, *calls)
    written = write(strop.read(data))
    check(written, *calls)
    for feeds in calls:
        assert_alike(oracle(written, feeds), oracle(data, feeds))


@pytest.mark.parametrize(
    ("detour", "folds"),
    [
        ("scaled = Mul(real, half) whole = Floor(scaled)", True),
        ("scaled = Div(real, three) whole = Ceil(scaled)", True),
        ("scaled = Sub(real, half) whole = Div(scaled, three)", True),
        ("whole = Mul(real, tenths)", False),  # 10 * 0.7 is 7 in float32, and less if exact.
        ("scaled = Div(real, three) whole = Mul(scaled, three)", False),
    ],
)
def test_sizes_computed_in_floats(detour, folds):
    nodes = f"{SIZE} real = Cast <to=1> (n) {detour} end = Cast <to=7> (whole) y = Slice(x, first, end)"
    data = model(f"(float[n] x) => (float[m] y) {{ {nodes} }}", **CONSTANTS)
    assert ("BindSizes" not in kinds(data)) == folds
    check_both_ways(data, *vectors(1, 2, 7, 10, 30))


def test_a_product_of_sizes_folds():
    data = model("(float[a,b] x) => (float[m] y) { s = Shape(x) n = ReduceProd(s) y = Reshape(x, n) }")
    assert kinds(data) == ["Reshape"]


def test_known_sizes_survive_beside_one_from_data():
    text = "(float[12,2] x, int64[1] n) => (y) { shape = Concat <axis=0> (n, rest, two) y = Reshape(x, shape) }"
    data = model(text, rest=[-1], two=[2])
    assert strop.read(data).outputs["y"].shape[2] == 2
    check_both_ways(data, *({"x": normal(12, 2), "n": np.array([n])} for n in (3, 0, 4)))


def test_sizes_from_data_pass_through_later_layers():
    text = """(float[n] x) => (float[m] y) {
        positive = Greater(x, half) places = NonZero(positive) flat = Reshape(places, rest) kept = Gather(x, flat)
        count = Size(kept) steps = Range(zero, count, one) ranks = Cast <to=1> (steps) y = Add(kept, ranks) }"""
    check_both_ways(model(text, **CONSTANTS), *vectors(1, 9, 20), {"x": f32(0, 0)})


@pytest.mark.parametrize("names", [("a", "b"), ("?", "?"), ("n", "n")])
def test_a_free_size_may_be_one_and_broadcast(names):
    data = model("(float[{}] x, float[{}] z) => (y) {{ y = Add(x, z) }}".format(*names))
    check(data, {"x": normal(3), "z": normal(3)}, {"x": normal(1), "z": normal(4)})
    with pytest.raises(StropError):
        load(data)(normal(2), normal(3))


@pytest.mark.parametrize("last", ["y = Mul(x, kept)", "shape = Shape(kept) y = Expand(x, shape)"])
def test_a_free_size_of_one_broadcasts_against_a_size_from_data(last):
    data = model(f"(float[n] x, bool[4] keep) => (y) {{ kept = Compress(all, keep) {last} }}", all=normal(4))
    check(data, *({"x": normal(n), "keep": np.array([True, False, True, True])} for n in (3, 1)))


def test_ranks_and_attributes_that_only_a_call_tells():
    check(model("(float[a,b] x) => (y) { y = Squeeze(x) }"), *({"x": normal(*s)} for s in ((2, 3), (1, 3), (1, 1))))
    data = model("(float[2,3] x, int64[1] axes) => (y) { y = ReduceSum <keepdims=0> (x, axes) }")
    check(data, *({"x": normal(2, 3), "axes": np.array([axis])} for axis in (0, 1, 0)))


def test_branches_with_different_sizes_and_nested_captures():
    text = """(float[n] x, bool flag) => (float[m] y) { doubled = Add(x, x)
        y = If(flag) <
            then_branch = a () => (float[k] out) { out = Concat <axis=0> (x, doubled) },
            else_branch = b () => (float[k] out) { out = If(flag) <
                then_branch = c () => (float[k] r) { r = Identity(x) },
                else_branch = d () => (float[k] r) { r = Neg(doubled) }> }> }"""
    check_both_ways(model(text), *({"x": normal(n), "flag": np.array(flag)} for n in (2, 5) for flag in (True, False)))


def test_a_squeeze_that_depends_on_a_size():
    text = """(float[n,3] x) => (y) { shape = Shape(x) n = Gather(shape, zero) single = Equal(n, one)
        y = If(single) <then_branch = a () => (r) { r = Squeeze(x, first) },
            else_branch = b () => (r) { r = Abs(x) }> }"""
    data = model(text, **CONSTANTS)
    assert "If" not in kinds(data)
    check(data, {"x": normal(1, 3)}, {"x": normal(4, 3)})


def test_a_branch_for_other_shapes_fails_only_if_taken():
    text = """(float[6] x, bool flag) => (y) {
        y = If(flag) <then_branch = a () => (r) { r = Abs(x) }, else_branch = b () => (r) { r = Reshape(x, five) }> }"""
    loaded = load(model(text, five=[5]))
    np.testing.assert_array_equal(loaded(normal(6), True), np.abs(normal(6)))
    with pytest.raises(StropError, match="element counts"):
        loaded(normal(6), False)


def test_a_loop_that_grows_stacks_and_stops_itself():
    text = """(float[n] x, int64 most) => (float[m] grown, float[t] totals) { go = Constant <value = bool {1}> ()
        grown, totals = Loop(most, go, x) <body = step (int64 i, bool on, float[k] so_far)
            => (bool again, float[j] longer, float total) {
            longer = Concat <axis=0> (so_far, x)
            total = ReduceL1 <keepdims=0> (longer)
            again = Less(total, limit) }> }"""
    calls = [{"x": normal(n), "most": np.array(most)} for n, most in ((2, 3), (5, 50), (3, 0))]
    check_both_ways(model(text, limit=f32(20)), *calls)


def test_a_loop_without_stacked_outputs():
    text = """(float[n] x) => (float[n] y) {
        y = Loop(count, , x) <body = step (int64 i, bool on, float[n] v) => (bool again, float[n] next) {
            again = Identity(on) scaled = Mul(v, half) next = Add(scaled, x) }> }"""
    data = model(text, count=4, half=f32(0.5))
    assert "While" in kinds(data)
    check_both_ways(data, *vectors(1, 4))


def test_a_scan_along_other_axes_and_backwards():
    text = """(float[2] start, float[2,t] x) => (float[2] last, float[2,t] all) {
        last, all = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
            scan_input_directions=[1],
            body = step (float[2] total, float[2] row) => (float[2] next, float[2] shown)
            { next = Add(total, row) shown = Neg(next) }> }"""
    data = model(text)
    assert strop.read(data).outputs["all"].shape == strop.read(data).inputs["x"].shape
    check_both_ways(data, *({"start": normal(2), "x": normal(2, t)} for t in (1, 6)))


def test_sequences_inside_a_model():
    text = """(float[n,2] x) => (y) { rows = SplitToSequence <keepdims=0> (x) count = SequenceLength(rows)
            none = SequenceEmpty()
        squares = Loop(count, , none) <body = step (int64 i, bool on, seq(float) done)
            => (bool again, seq(float) more) {
            again = Identity(on) row = SequenceAt(rows, i) square = Mul(row, row) more = SequenceInsert(done, square) }>
        fewer = SequenceErase(squares, zero) y = ConcatFromSequence <axis=1, new_axis=1> (fewer) }"""
    check(model(text, **CONSTANTS), {"x": normal(3, 2)}, {"x": normal(5, 2)})


def test_functions_with_attributes_defaults_and_absent_inputs():
    functions = """
        <domain: "local", opset_import: ["": 21]> Leaky <slope: float = 0.5> (x, low) => (y) {
            leaked = LeakyRelu <alpha: float = @slope> (x) y = Clip(leaked, low) }
        <domain: "local", opset_import: ["": 21, "local": 1]> Twice <outer> (x, low) => (y) {
            once = local.Leaky <slope: float = @outer> (x, low) y = local.Leaky(once) }"""
    text = "(float[n] x) => (float[n] y) { y = local.Twice <outer=0.1> (x, low) }"
    check(model(text, functions=functions, low=f32(-0.05)), *vectors(9))


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("name", "sizes_from_data", "shapes"),
    [
        ("minilm_l6_fp32", 0, [[(1, 1)] * 3, [(3, 512)] * 3]),
        ("ppocr_v4_det", 0, [[(1, 3, 32, 32)], [(2, 3, 640, 96)]]),
        ("magika", 0, [[(1, 2048)], [(9, 2048)]]),
        ("silero_vad", 0, [[(1, 576), (2, 1, 128), ()], [(4, 288), (2, 4, 128), ()]]),
        ("piper_ljspeech_medium", 1, [[(1, 5), (1,), (3,)], [(2, 300), (2,), (3,)]]),
    ],
)
def test_one_graph_serves_all_shapes_of_a_real_model(zoo, name, sizes_from_data, shapes):
    graph = strop.read(zoo(f"{name}.onnx"))
    assert not graph.is_deferred
    assert sum(node.op.name == "BindSizes" for node in graph.walk()) == sizes_from_data
    for call in shapes:
        bindings = {}
        bind_shapes(graph.inputs.values(), map(np.empty, call), bindings)
        check_conditions(graph.conditions, bindings)
