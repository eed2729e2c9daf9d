"""`strop.profile` and `strop profile`: counts against hand arithmetic, and the forms of the report."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

import strop
from strop.backends.cpu import peak
from strop.graph import InputError
from strop.ops.control import If, While
from strop.ops.custom import custom
from tests.cli.support import strop_command, strop_json
from tests.tools.towers import HOSTILE_NAMES, dense, tower


def step_of(report, layer):
    (step,) = [step for step in report.steps if layer in step.layers]
    return step


def test_counts_follow_the_sizes_of_the_call():
    g = strop.Builder()
    x = g.input("x", ("rows", 32))
    report = strop.profile(g.build(dense(g, x, "product", 48)), np.ones((7, 32), np.float32), calls=3, threads=1)
    step = step_of(report, "product")
    assert (report.calls, report.shapes, report.threads) == (3, {"x": (7, 32)}, 1)
    assert step.multiply_adds == 7 * 32 * 48
    assert step.bytes_moved >= 4 * (7 * 32 + 32 * 48 + 7 * 48)
    assert 0 < step.fastest_seconds <= step.seconds
    assert step.share_of_peak == pytest.approx(step.multiply_adds / step.seconds / report.peaks.float_multiply_adds)
    assert sum(step.share_of_time for step in report.steps) == pytest.approx(1)
    assert [(x.name, x.kind, x.results, x.reads) for x in report.layers] == [
        ("x", "input", ["float32[7, 32]"], []),
        ("product", "layer", ["float32[7, 48]"], [0]),
        ("output", "output", ["float32[7, 48]"], [1]),
    ]


@pytest.fixture(scope="module")
def residual_model():
    return strop.compile(tower([f"block {index}" for index in range(6)], rows="rows"))


@given(rows=st.integers(1, 300))
def test_the_arena_map_holds_every_tensor_apart(residual_model, rows):
    report = strop.profile(residual_model, {"x": np.ones((rows, 16), np.float32)}, calls=1)
    (memory,) = report.memory
    assert len(memory.blocks) >= 5 and {block.size for block in memory.blocks} == {rows * 16 * 4}
    assert all(block.offset + block.size <= memory.arena_bytes for block in memory.blocks)
    for a, b in itertools.combinations(memory.blocks, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
    for step in report.steps:
        assert step.arena_bytes == sum(x.size for x in memory.blocks if x.first <= step.index <= x.last)


def test_steps_of_several_backends_keep_their_places():
    strop.register_op("ProfiledSort", lambda x: np.sort(x))
    g = strop.Builder()
    x = g.softmax(dense(g, g.input("x", (4, 16)), "before"))
    with g.layer("sort"):
        (x,) = custom(g, "ProfiledSort", [x])
    report = strop.profile(g.build(g.softmax(dense(g, x, "after"))), calls=2)
    middle = step_of(report, "sort")
    assert (middle.backend, middle.share_of_peak, middle.arena_bytes) == ("reference", None, 0) and middle.declined
    early, late = report.memory
    assert max(block.last for block in early.blocks) < middle.index < min(block.first for block in late.blocks)
    assert all(step.layers for step in report.steps)


def test_a_branch_not_taken_and_a_loop_claim_no_share_of_peak():
    def part(name):
        g = strop.Builder()
        return g.build(dense(g, g.input("x", (4, 16)), name))

    condition, body = strop.Builder(), strop.Builder()
    count, _ = condition.input("count", (), np.int32), condition.input("x", (4, 16))
    more = condition.build(condition.elementwise("less", count, 5))
    count, x = body.input("count", (), np.int32), body.input("x", (4, 16))
    again = body.build([body.add(count, 1), dense(body, x, "repeated")])
    g = strop.Builder()
    x = g.apply(If(part("taken"), part("skipped")), g.input("choice", (), bool), g.input("x", (4, 16)))
    _, x = g.apply_all(While(more, again), [g.constant(0, np.int32), x])
    report = strop.profile(g.build(x), calls=2)
    taken, skipped, repeated = (step_of(report, name) for name in ("taken", "skipped", "repeated"))
    assert taken.multiply_adds == 4 * 16 * 16 and taken.share_of_peak > 0
    assert (skipped.seconds, skipped.share_of_peak) == (0, None)
    assert repeated.seconds > 0 and repeated.share_of_peak is None
    assert {layer.name for layer in report.layers if layer.depth} >= {"taken", "skipped", "repeated"}


def test_a_model_that_is_compiled_for_each_call_shows_its_layers():
    node = helper.make_node("ReduceSum", ["x", "axes"], ["y"], name="sum")
    kinds = {"x": (TensorProto.FLOAT, [2, 3]), "axes": (TensorProto.INT64, [1]), "y": (TensorProto.FLOAT, None)}
    *inputs, output = (helper.make_tensor_value_info(name, *kind) for name, kind in kinds.items())
    file = helper.make_model(helper.make_graph([node], "graph", inputs, [output])).SerializeToString()
    report = strop.profile(file, {"x": np.ones((2, 3), np.float32), "axes": [1]}, calls=1)
    assert [layer.results for layer in report.layers if layer.name == "sum"] == [["float32[2, 1]"]]
    assert step_of(report, "sum").seconds > 0


def test_an_input_of_unknown_rank_gets_no_stand_in():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "graph", [x], [y])
    with pytest.raises(InputError, match="'x' is not in the file"):
        strop.profile(helper.make_model(graph).SerializeToString())


def test_profiling_leaves_the_state_alone():
    g = strop.Builder()
    total = g.state(g.constant([0.0]), "total")
    total.next = g.add(total.current, g.input("x", (1,)))
    model = strop.compile(g.build(total.next))
    model([2.0])
    strop.profile(model, [1.0], calls=5)
    assert model([3.0]) == 5


def test_the_trace_lays_the_steps_end_to_end(residual_model, tmp_path):
    report = strop.profile(residual_model, calls=2)
    report.save(tmp_path / "model.trace.json")
    call, *slices = [
        x for x in json.loads((tmp_path / "model.trace.json").read_text())["traceEvents"] if x["ph"] == "X"
    ]
    assert [event["name"] for event in slices] == [", ".join(step.layers) for step in report.steps]
    assert [event["ts"] for event in slices[1:]] == pytest.approx([x["ts"] + x["dur"] for x in slices[:-1]])
    assert call["dur"] == pytest.approx(1e6 * report.step_seconds, abs=0.01)
    report.save(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text())["steps"][0]["seconds"] == report.steps[0].seconds


def test_names_cannot_steer_the_terminal():
    text = str(strop.profile(tower(HOSTILE_NAMES), calls=1))
    assert "\\x1b[2J" in text and all(line.isprintable() for line in text.split("\n"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calls": 0}, "calls must"),
        ({"calls": 10**9}, "10,000"),
        ({"seconds": float("nan")}, "seconds must"),
        ({"threads": 1}, "compiled already"),
        ({"feeds": {"y": 1}}, "'x'"),
    ],
)
def test_wrong_arguments_are_named(residual_model, options, words):
    with pytest.raises(InputError, match=words):
        strop.profile(residual_model, **options)


def test_the_command_in_every_form(tmp_path):
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    report = strop_json("profile", "example:digits", "--calls", 2, "--html", page, "--trace", trace)
    names = {layer["name"] for layer in report["layers"]}
    assert report["calls"] == 2 and {name for step in report["steps"] for name in step["layers"]} <= names
    assert page.read_text().startswith("<!doctype html>") and json.loads(trace.read_text())["traceEvents"]
    code, out, _ = strop_command("profile", "example:digits", "--calls", 2, "--top", 1)
    assert code == 0 and len(out.split("\n\n")[0].splitlines()) == 2
    code, _, err = strop_command("profile", "example:digits", "--calls", 1, "--html", tmp_path / "absent/page.html")
    assert code == 1 and "cannot be written" in err


def test_the_peak_loops_compile_and_run():
    rates = peak.measure("generic", seconds=0.001)
    assert rates.keys() == {"float", "quantized"} and min(rates.values()) > 0
