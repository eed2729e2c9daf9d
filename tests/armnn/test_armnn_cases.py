"""Files that Arm NN 20.08 wrote, against the answers that it gave."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import strop

pytestmark = pytest.mark.zoo

_INDEX = Path(os.environ.get("STROP_ZOO", "")) / "armnn-layers" / "cases.json"
CASES = json.loads(_INDEX.read_text())["cases"] if _INDEX.exists() else {"absent": {}}
TRUSTED = [name for name, case in CASES.items() if "suspect" not in case]
# Arm NN lets a suppressed box suppress another here, so its answer lacks the fifth detection.
MISSES_A_BOX = "detectionpostprocess_fast_f32"
BACKENDS = ["reference", "cpu"]


def assert_matches(actual, expected):
    """Floats within 1e-4, float16 within its rounding, quantized codes within one step, the rest exactly."""
    assert actual.shape == expected.shape
    if actual.dtype == bool:
        np.testing.assert_array_equal(actual, expected != 0)
        return
    assert actual.dtype == expected.dtype
    if expected.dtype.kind == "f":
        tolerance = 1e-3 if expected.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)
    else:
        assert np.abs(actual.astype(int) - expected).max() <= (expected.dtype.itemsize <= 2)


def check_case(graph, folder, name, backend):
    model, stored = strop.compile(graph, backends=[backend]), np.load(folder / f"{name}.npz")
    results = model.run({spec.name: stored[f"in{index}"] for index, spec in enumerate(model.inputs)})
    if name == MISSES_A_BOX:
        *columns, count = results.values()
        for index, column in enumerate(columns):
            assert_matches(column[:, :4], stored[f"out{index}"][:, :4])
        assert (count[0], columns[2][0, 4]) == (5, stored["in1"][0, 1, 2])
        return
    for index, spec in enumerate(model.outputs):
        if index or not name.startswith("lstm"):  # Scratch memory.
            assert_matches(results[spec.name], stored[f"out{index}"])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", TRUSTED)
def test_layer_matches_arm_nn(zoo, name, backend):
    folder = zoo("armnn-layers")
    check_case(strop.read(folder / f"{name}.armnn"), folder, name, backend)


@pytest.mark.parametrize("name", TRUSTED)
def test_layer_survives_writing(zoo, name, tmp_path):
    folder = zoo("armnn-layers")
    graph = strop.read(folder / f"{name}.armnn")
    strop.save(graph, tmp_path / "copy.armnn")
    copy = strop.read(tmp_path / "copy.armnn")
    assert copy.metadata["binding_ids"] == graph.metadata["binding_ids"]
    check_case(copy, folder, name, "reference")


def test_files_without_trusted_answers_load(zoo):
    folder = zoo("armnn-layers")
    suspect = [folder / f"{name}.armnn" for name in CASES if name not in TRUSTED]
    for path in [*suspect, *(folder / "load-only").glob("*.armnn")]:
        assert strop.read(path).outputs


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["pyarmnn_mock_model", "ssd_mobilenet_v3_small"])
def test_model_matches_arm_nn(zoo, name, backend):
    model, stored = strop.load(zoo(f"{name}.armnn"), backends=[backend]), np.load(zoo(f"expected/{name}.npz"))
    (source,), (result,) = model.inputs, model.outputs
    actual, expected = model(stored[f"in:{source.name}"]), stored[f"out:{result.name}"]
    tolerance = 1 if result.quantization else 1e-4 * np.abs(expected).max()
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance)
