"""Real models with every layer on the device, against the cpu backend."""

import numpy as np
import pytest

import strop
from benchmarks.zoo import MODELS
from tests.gpu.support import backend_for
from tests.support import relative_rms
from tests.zoo.layerwise import TRACERS

pytestmark = [pytest.mark.zoo, pytest.mark.usefixtures("device")]

OWN = (
    *("mobilenet_v1_0.25_224_fp32", "mobilenet_v2_1.0_224_uint8", "mobilenet_v2_1.0_224_int8"),
    *("resnet18_fp32", "resnet50_fp32", "resnet50_qdq", "deeplabv3_257_fp32", "minilm_l6_fp32"),
)
MALI = ("mobilenet_v1_0.25_224_uint8", "mlperf_resnet8_float", "mlperf_resnet8_int8")


@pytest.mark.parametrize(("name", "record"), [*((name, "own") for name in OWN), *((name, "mali") for name in MALI)])
def test_model_agrees_with_the_cpu_backend(zoo, name, record):
    entry = MODELS[name]
    path, feeds = zoo(entry.file), entry.feeds()
    actual = strop.load(path, backends=[backend_for(record)]).run(feeds)
    for output, expected in strop.load(path).run(feeds).items():
        if entry.kind == "quantized":
            np.testing.assert_array_equal(actual[output], expected)
        else:
            assert relative_rms(actual[output], expected) <= 1e-4


def test_dynamically_quantized_layers_agree_given_the_same_input(zoo):
    """As a whole this model drifts on every backend, since one rounding moves the scales of all later layers."""
    entry = MODELS["minilm_l6_dynint8"]
    path = zoo(entry.file)
    trace = TRACERS["onnx"](path, entry.feeds())
    cuts = [(inputs, outputs) for inputs, outputs in trace.cuts() if set(outputs) & trace.dynamic][:6]
    assert cuts
    for inputs, outputs in cuts:
        feeds = {name: trace.tensors[name] for name in inputs}
        graph = strop.read(path, inputs=inputs, outputs=outputs, shapes={name: x.shape for name, x in feeds.items()})
        actual, expected = (strop.compile(graph, backends=name).run(feeds) for name in ("gpu", "reference"))
        for name in outputs:
            assert relative_rms(actual[name], expected[name]) <= 1e-4, name
