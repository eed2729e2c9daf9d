import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from PIL import Image

from strop.cli import COMMANDS
from strop.examples import EXAMPLES
from tests.cli.support import strop_command, strop_json
from tests.support import require

DIGITS = EXAMPLES["digits"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_giving(outputs, input_name="x"):
    """A model that takes an 8x8 picture and, if that is not white, gives these arrays."""
    nodes = [helper.make_node("ReduceMin", [input_name], ["least"], input_name, keepdims=0)]
    nodes += [helper.make_node("Max", [f"{name}.value", "least"], [name]) for name in outputs]
    graph = helper.make_graph(
        nodes,
        "fixed",
        [helper.make_tensor_value_info(input_name, onnx.TensorProto.FLOAT, [1, 8, 8, 3])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, np.shape(v)) for name, v in outputs.items()],
        [numpy_helper.from_array(np.array(value, np.float32), f"{name}.value") for name, value in outputs.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "model.onnx")
    return "model.onnx"


def test_help_imports_nothing_heavy():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import strop.cli; strop.cli.main(['-h'])"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert set(COMMANDS) <= set(words) and not {"numpy", "rich", "llvmlite", "PIL"} & set(words)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    code, out, _ = strop_command(name, "--help")
    assert code == 0 and f"Usage: strop {name}" in out and "--json" in out


def test_the_example_reads_its_sample():
    code, out, err = strop_command("run", "example:digits")
    assert code == 0 and out.splitlines()[1].split()[::2] == ["7", "seven"]
    assert "resize to height 8, width 8; grey" in err


def test_run_agrees_with_onnx_runtime_and_saves():
    batch = np.random.default_rng(0).random((3, 1, 8, 8), np.float32)
    np.save("batch.npy", batch)
    (expected,) = onnxruntime.InferenceSession(DIGITS.model).run(None, {"picture": batch})
    report = strop_json("run", DIGITS.model, "batch.npy", "--top", 2, "-o", "out.npz")
    np.testing.assert_allclose(report["outputs"]["probabilities"]["values"], expected, atol=1e-5)
    np.testing.assert_allclose(np.load("out.npz")["probabilities"], expected, atol=1e-5)
    assert [[one["index"] for one in best] for best in report["classes"]] == np.argsort(-expected)[:, :2].tolist()


def test_run_stops_at_a_named_tensor():
    code, out, _ = strop_command("run", "example:digits", "--output-tensor", "relu1")
    assert code == 0 and "float32[1, 16, 8, 8]" in out


@pytest.mark.parametrize(
    "outputs",
    [
        {"b": [[[0.25, 0.5, 0.75, 1], [0, 0, 1, 1]]], "c": [[1, 0]], "s": [[0.75, 0.9]], "n": [1]},
        {"s": [[0.75, 0.1]], "b": [[[0.25, 0.5, 0.75, 1], [0, 0, 1, 1]]], "n": [2], "c": [[1, 0]]},
        {"rows": [[[[0, 1, 0.75, 0.5, 0.25, 1, 0.75], [0, 1, 0.1, 0, 0, 1, 1]]]]},
        {"scores": [[[0.25, 0.75], [0.4, 0.6]]], "boxes": [[[0.5, 0.25, 1, 0.75], [0.5, 0.25, 1, 0.7]]]},
    ],
    ids=["tensorflow 1", "tensorflow 2", "caffe", "unsuppressed"],
)
def test_detections_are_placed_and_drawn(outputs):
    Image.new("RGB", (400, 200)).save("scene.png")
    Path("labels.txt").write_text("nothing\ncat\n")
    report = strop_json("run", model_giving(outputs), "scene.png", "--labels", "labels.txt", "--draw", "drawn.png")
    assert report["detections"] == [{"index": 1, "label": "cat", "score": 0.75, "box": [200, 50, 400, 150]}]
    drawn = np.asarray(Image.open("drawn.png")).any(axis=2)
    assert drawn[100, 200] and drawn[150, 300] and not drawn[100, 300] and not drawn[:, :190].any()
    code, _, err = strop_command("run", "model.onnx", "scene.png", "--draw", "scene.png")
    assert code == 1 and "is the input picture" in err and not np.asarray(Image.open("scene.png")).any()


def test_undecoded_boxes_are_not_shown_as_detections():
    model = model_giving({"scores": [[[0.1, 0.9]]], "boxes": [[[0.5, 0.3, 0.1, 0.2]]]})
    assert "detections" not in strop_json("run", model)


def test_json_stays_valid_with_infinities():
    assert strop_json("run", model_giving({"y": [np.inf, 2]}))["outputs"]["y"]["values"] == [None, 2]


def test_bench_reports_ordered_times():
    report = strop_json("bench", "example:digits", "--calls", 20, "--seconds", 0, "--threads", 1)
    seconds = report["seconds"]
    assert (report["calls"], report["threads"]) == (20, 1)
    assert 0 < seconds["fastest"] <= seconds["median"] <= seconds["percentile_99"]


def test_inspect():
    report = strop_json("inspect", "example:digits", "--layers", "--steps")
    assert report["inputs"] == [
        {"name": "picture", "shape": ["batch", 1, 8, 8], "dtype": "float32", "quantization": None}
    ]
    assert report["operators"]["Conv"] == 2
    assert any("conv1" in step["layers"] for step in report["steps"])
    code, out, _ = strop_command("inspect", "example:digits", "--layers", "--steps", "--optimized")
    assert code == 0 and "float32[batch, 10]" in out and "conv2" in out


HOSTILE_NAME = 'a"]; evil [label="\\\x1b[31m<b>&'


def test_names_cannot_steer_the_terminal():
    code, out, _ = strop_command("inspect", model_giving({"y": [1]}, HOSTILE_NAME), "--layers")
    assert code == 0 and "\x1b" not in out and "evil" in out


@pytest.mark.slow
def test_graphviz_reads_the_dot_file_and_names_stay_text():
    require(shutil.which("dot"), "Graphviz is not installed")
    report = strop_json("inspect", model_giving({"y": [1]}, HOSTILE_NAME), "--dot", "graph.dot")
    plain = subprocess.run(["dot", "-Tplain", "graph.dot"], capture_output=True, text=True, check=True).stdout
    assert len(re.findall("^node ", plain, re.MULTILINE)) == sum(report["operators"].values()) + 2


@pytest.mark.parametrize("name", ["copy.onnx", "copy.armnn"])
def test_a_converted_model_gives_the_same_answer(name):
    assert strop_json("convert", "example:digits", name, "--shape", "picture=1,1,8,8")["bytes"] > 0
    (original,), (copy,) = (
        strop_json("run", model, DIGITS.sample)["outputs"].values() for model in (DIGITS.model, name)
    )
    np.testing.assert_allclose(copy["values"], original["values"], atol=1e-5)
    assert strop_command("convert", name, "-o", name)[0] == 1


def test_cache_shows_and_clears(monkeypatch, tmp_path):
    monkeypatch.setenv("STROP_CACHE", str(tmp_path / "cache"))
    strop_json("run", "example:digits", "--no-cache")
    assert strop_json("cache")["entries"] == 0
    strop_json("run", "example:digits")
    assert strop_json("cache")["entries"] == 1
    assert strop_json("cache", "clear")["entries"] == 0


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("run missing.tflite", 1, "missing.tflite"),
        ("run example:cats", 1, "there is digits"),
        ("run example:digits missing.png", 1, "missing.png"),
        ("run example:digits --labels missing.txt", 1, "missing.txt"),
        ("run example:digits --draw out.png", 1, "needs a detector"),
        ("run example:digits -o no/folder/out.npz", 1, "No such file"),
        ("run example:digits -o out.txt", 1, ".npz"),
        ("run example:digits --backends tpu", 1, "tpu"),
        ("convert example:digits out.pb", 1, ".onnx"),
        ("run example:digits --shape picture=1,one", 2, "--shape"),
        ("run example:digits --threads 0", 2, "--threads"),
        ("run", 2, "MODEL"),
        ("rnu", 2, "No such command"),
    ],
)
def test_errors_are_messages_with_exit_codes(arguments, code, message):
    result = strop_command(*shlex.split(arguments))
    assert result[:2] == (code, "") and message in result[2]
    assert "Traceback" not in result[2] and "fault in Strop" not in result[2]
