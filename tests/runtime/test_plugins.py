"""The example backend, as an object and as an installed package."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import strop
from strop.backends.protocol import Options
from strop.graph import RunError
from tests.runtime.fakes import Picky
from tests.runtime.models import accumulator, run_script

EXAMPLE = Path(__file__).parents[2] / "examples" / "backend"


def perceptron():
    rng, g = np.random.default_rng(0), strop.Builder()
    x = g.input("x", ["n", 8])
    for name in ("hidden", "scores"):
        with g.layer(name):
            x = g.relu(g.matmul(x, g.constant(rng.standard_normal((8, 8), np.float32))))
    with g.layer("softmax"):
        return g.build(g.softmax(x))


def test_the_example_claims_a_subgraph_as_one_step():
    example = runpy.run_path(EXAMPLE / "strop_example_backend.py")["ExampleBackend"](Options())
    model, x = strop.compile(perceptron(), backends=[example, "cpu"]), np.linspace(-1, 1, 24).reshape(3, 8)
    np.testing.assert_allclose(model(x), strop.compile(perceptron(), backends=["reference"])(x), atol=1e-6)
    assert [(step.backend, step.layers, step.declined) for step in model.explain()] == [
        ("example", ("hidden", "scores"), ""),
        ("cpu", ("softmax",), "example: the device has no Softmax"),
    ]
    stateful = strop.compile(accumulator(), backends=[example])
    assert [stateful([1, 2, 3]).tolist() for _ in range(2)] == [[1, 2, 3], [2, 4, 6]]


def test_native_code_never_gets_a_plug_ins_wrong_array():
    class Short(Picky):
        def compile(self, graph):
            executable = super().compile(graph)
            executable.run = lambda sources, bindings: [np.zeros(1, np.float32)]
            return executable

    g = strop.Builder()
    graph = g.build(g.softmax(g.elementwise("sin", g.input("x", [1000]))))
    with pytest.raises(RunError, match=r"needs float32\[1000\], got float32\[1\]"):
        strop.compile(graph, backends=[Short("short", "sin"), "cpu"])(np.zeros(1000))


@pytest.mark.slow
def test_an_installed_backend_is_found_by_name(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, EXAMPLE]
    subprocess.run(install, check=True)
    script = """
        import pickle
        from tests.runtime.test_plugins import perceptron
        sys.path.append(sys.argv[1])
        model = pickle.loads(pickle.dumps(strop.compile(perceptron(), backends=["example", "reference"])))
        print(*[step.backend for step in model.explain()], model(np.ones((1, 8))).sum().round(3))
    """
    assert run_script(script, tmp_path) == "example reference 1.0"
