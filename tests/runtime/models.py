"""Small models and a way to run a script in a fresh process, for the runtime's tests."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import strop
from strop.ops.control import While


def affine(shape=("n", 64), dtype=np.float32, quantization=None):
    """y = 2x + 1."""
    g = strop.Builder()
    x = g.input("x", shape, dtype, quantization)
    return g.build({"y": g.add(g.mul(x, 2), 1)})


def layered(size=256):
    """Several steps, each large enough to be shared among threads. It gives `layered_answer`."""
    g = strop.Builder()
    x = g.input("x", [size, size])
    y = g.add(g.transpose(g.add(g.transpose(x, (1, 0)), x), (1, 0)), g.reduce("max", x, 1, keepdims=True))
    return g.build({"y": y})


def layered_answer(x):
    return (x.T + x).T + x.max(1, keepdims=True)


def accumulator():
    g = strop.Builder()
    total = g.state(g.constant(np.zeros(3, np.float32)))
    total.next = g.add(total.current, g.input("x", [3]))
    return g.build({"y": total.next})


def countdown():
    """Loops as many times as its input says, and gives 0."""
    condition, body, g = strop.Builder(), strop.Builder(), strop.Builder()
    test = condition.build(condition.elementwise("greater", condition.input("n", [], np.int64), 0))
    step = body.build(body.sub(body.input("n", [], np.int64), 1))
    return g.build(g.apply_all(While(test, step), [g.input("n", [], np.int64)]))


def write_onnx(path, weights, *, external=False):
    """y = x + weights, for any batch."""
    import onnx
    from onnx import helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", weights.size]) for name in "xy")
    stored = numpy_helper.from_array(weights.astype(np.float32), "w")
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "sum", [x], [y], [stored])
    Path(path).with_name("weights.bin").unlink(missing_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return path


_PREAMBLE = """
import os, signal, sys, threading, time
import numpy as np
import strop

def resident_megabytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
"""


def run_script(script, *arguments):
    """What a script prints. It must end by itself, with status 0."""
    command = [sys.executable, "-c", _PREAMBLE + textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
