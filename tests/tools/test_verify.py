import numpy as np
import pytest

import strop
from strop.backends.protocol import Options
from strop.backends.reference import ReferenceBackend
from strop.graph import InputError
from strop.tools.closeness import Closeness
from tests.cli.support import strop_command, strop_json
from tests.tools.networks import classifier, pictures

QUICK = {"backends": ["reference"]}
LAYERS = ["stem", "depthwise", "project", "left", "right", "mix"]


class Faulty(ReferenceBackend):
    """Takes one layer, and spoils its result."""

    name = "faulty"

    def __init__(self, layer, spoil):
        super().__init__(Options())
        self.layer, self.spoil = layer, spoil

    def declines(self, node):
        return None if self.layer in node.layers else "it is not the one"

    def compile(self, graph):
        executable = super().compile(graph)
        run = executable.run
        executable.run = lambda *arguments: [self.spoil(result) for result in run(*arguments)]
        return executable


@pytest.fixture(scope="module")
def quantized():
    return strop.quantize(classifier(), pictures(16), **QUICK).graph


def culprits(result):
    return [layer.name for layer in result.layers if layer.differs]


@pytest.mark.parametrize(("layer", "factor"), [*((layer, 1.001) for layer in [*LAYERS, "head"]), ("left", np.nan)])
def test_a_fault_in_a_backend_is_named_and_no_other_layer_is(layer, factor):
    result = strop.verify(classifier("batch"), backends=[Faulty(layer, lambda y: y * factor), "reference"])
    assert not result and culprits(result) == [layer]
    assert result.first.name == result.worst()[0].name == layer


def test_a_quantized_layer_may_be_one_step_off_but_not_two(quantized):
    def off_by(steps, **options):
        backend = Faulty("project", lambda y: np.where(y > 0, y - steps, y))
        return strop.verify(quantized, pictures(1), backends=[backend, "reference"], **options)

    assert off_by(1)
    assert culprits(off_by(1, tolerance=0)) == ["project"]
    assert culprits(off_by(2)) == ["project"]


@pytest.mark.parametrize(("layer", "suffix"), list(zip(LAYERS, [".onnx", ".armnn"] * 3, strict=True)))
def test_a_fault_in_a_quantized_file_is_named(layer, suffix, tmp_path):
    copy = strop.quantize(classifier(fault=layer), pictures(8), tmp_path / f"copy{suffix}", ranges="min-max", **QUICK)
    result = strop.verify(classifier(), pictures(1), copy=copy.path, **QUICK)
    assert result.first.name == layer and not result


@pytest.mark.parametrize(("scheme", "suffix"), [("int8", ".onnx"), ("dynamic", ".onnx"), ("uint8", ".armnn")])
def test_a_sound_quantized_file_agrees_in_every_layer(scheme, suffix, tmp_path):
    path = tmp_path / f"copy{suffix}"
    strop.quantize(classifier(), pictures(8), path, scheme=scheme, integer_io=suffix == ".armnn", **QUICK)
    result = strop.verify(classifier(), pictures(1), copy=path, **QUICK)
    assert result and {layer.name for layer in result.layers} >= {*LAYERS, "head"}
    assert not strop.verify(classifier(), pictures(1), copy=path, tolerance=1e-4, **QUICK)


def test_a_converted_integer_model_is_held_to_the_strict_tolerance(tmp_path):
    graph = strop.quantize(classifier(), pictures(8), integer_io=True, round_all=True, **QUICK).graph
    strop.save(graph, tmp_path / "copy.onnx")
    result = strop.verify(graph, copy=tmp_path / "copy.onnx", **QUICK)
    assert result and result.tolerance == 1e-4 and result.outputs[0].error == 0


@pytest.mark.slow
def test_backends_agree(quantized):
    assert strop.verify(classifier())
    assert strop.verify(quantized, against={"target": "generic"})


def test_lower_precision_is_measured_and_allowed_for():
    result = strop.verify(classifier(), precision="bfloat16", **QUICK)
    assert result and result.worst()[0].operator in ("Conv", "MatMul")
    assert strop.verify(classifier(), precision="bfloat16", tolerance=1e-4, **QUICK).first.name == "stem"


def test_equal_infinities_and_nans_agree():
    values = np.array([np.nan, np.inf, 3, 4])
    assert Closeness().add(values, values).error == 0
    assert Closeness().add(values + [0, 0, 0, 1], values).error == pytest.approx(0.2)  # noqa: RUF005
    assert Closeness().add(values[::-1], values).error == np.inf


def test_refusals():
    with pytest.raises(InputError, match="takes shape"):
        strop.verify(classifier(), np.zeros((2, 2)))
    with pytest.raises(InputError, match="`against` takes"):
        strop.verify(classifier(), against={"backend": "cpu"})


def test_command(tmp_path):
    good, bad = tmp_path / "good.onnx", tmp_path / "bad.onnx"
    strop.save(classifier(), good)
    strop.save(classifier(fault="left"), bad)
    assert strop_json("verify", "example:digits")["agrees"]
    code, out, err = strop_command("verify", good, bad, "--backends", "reference")
    assert code == 1 and "the first layer that differs is 'left/Conv'" in err and "DIFFERS" in out


@pytest.mark.zoo
@pytest.mark.parametrize("name", ["mlperf_kws_dynrange.tflite", "mnist_lstm_fp32.tflite", "mlperf_kws_int8.tflite"])
def test_real_models_agree(name, zoo):
    assert strop.verify(zoo(name))
