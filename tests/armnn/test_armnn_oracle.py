"""Against Debian's Arm NN 20.08: python3-pyarmnn, libarmnn-cpuref-backend22 and libarmnn-dev."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import strop
from strop.tools.inputs import InputReader
from strop.tools.tensors import to_real
from tests.armnn import pyarmnn_script, random_layers
from tests.support import relative_rms, require
from tests.tools.networks import classifier, pictures

pytestmark = pytest.mark.slow
CHEESEBURGER = 934
SYSTEM_PYTHON = "/usr/bin/python3"


def seen_by_pyarmnn(script, folder, *arguments):
    require(Path("/usr/lib/python3/dist-packages/pyarmnn").exists(), "python3-pyarmnn is not installed")
    command = [SYSTEM_PYTHON, script.__file__, "pyarmnn", folder / "seen.npz", *arguments]
    subprocess.run(command, check=True)
    return np.load(folder / "seen.npz")


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        assert (array.shape, array.dtype) == (expected[name].shape, expected[name].dtype)
        if array.dtype.kind == "f":
            np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-7)
        else:
            np.testing.assert_array_equal(array, expected[name])


def test_script_builds_the_same_network(tmp_path):
    assert_same(pyarmnn_script.built(strop.pyarmnn), seen_by_pyarmnn(pyarmnn_script, tmp_path))


@pytest.mark.zoo
def test_script_parses_the_same_model(tmp_path, zoo):
    path = str(zoo("mlperf_resnet8_float.tflite"))
    assert_same(pyarmnn_script.parsed(strop.pyarmnn, path), seen_by_pyarmnn(pyarmnn_script, tmp_path, path))


@pytest.mark.parametrize("backend", ["CpuRef", "CpuAcc"])
def test_random_layers(tmp_path, backend):
    expected = seen_by_pyarmnn(random_layers, tmp_path)
    for name, actual in random_layers.computed(strop.pyarmnn, backend).items():
        relative = {"float32": 1e-4, "float16": 1e-3}.get(actual.dtype.name, 0)
        np.testing.assert_allclose(actual.astype(float), expected[name], relative, relative / 10 or 1, err_msg=name)


@pytest.fixture(scope="module")
def run_armnn(tmp_path_factory):
    require(shutil.which("g++") and Path("/usr/include/armnn").exists(), "g++ or libarmnn-dev is not installed")
    folder = tmp_path_factory.mktemp("armnn")
    source = Path(__file__).with_name("run_armnn.cpp")
    subprocess.run(["g++", source, "-o", folder / "run", "-larmnnSerializer", "-larmnn"], check=True)

    def run(graph, array):
        (input_name,), ((output_name, output),) = graph.inputs, graph.outputs.items()
        strop.save(graph, folder / "model.armnn")
        array.tofile(folder / "in")
        subprocess.run(["./run", "model.armnn", input_name, "in", output_name, "out"], cwd=folder, check=True)
        return np.fromfile(folder / "out", output.dtype).reshape(output.shape)

    return run


@pytest.mark.zoo
@pytest.mark.parametrize(
    "name",
    ["mobilenet_v1_0.25_224_fp32.tflite", "mobilenet_v1_0.25_224_uint8.tflite", "mobilenet_v2_1.0_224_int8.tflite"],
)
def test_arm_nn_runs_a_written_mobilenet(run_armnn, zoo, name):
    graph = strop.read(zoo(name))
    model = strop.compile(graph)
    (image,) = InputReader(model.inputs).read(zoo("images/cheeseburger.jpg")).values()
    scores = to_real(run_armnn(graph, image), model.outputs[0])
    assert scores.argmax() == model(image).argmax() == CHEESEBURGER


@pytest.mark.parametrize("integer_io", [False, True])
@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_arm_nn_runs_a_quantized_copy(run_armnn, scheme, integer_io):
    options = {"scheme": scheme, "integer_io": integer_io, "round_all": True, "backends": ["reference"]}
    copy = strop.quantize(classifier(), pictures(8), **options).graph
    x, (output,) = pictures(8)[:1], copy.outputs.values()
    scores = output.encoding.decode(run_armnn(copy, copy.inputs["image"].encoding.encode(x)))
    assert relative_rms(scores, strop.compile(classifier(), backends=["reference"])(x)) < 0.02
