"""PyArmNN's API, apart from what its layers compute."""

import json
from copy import copy

import numpy as np
import pytest

import strop
import strop.pyarmnn as ann
from strop.examples import EXAMPLES
from tests.armnn.networks import info, network_of, run

X = np.array([[-1.5, 2.5]], np.float32)
INFO = info(ann, X.shape)
DIGITS = EXAMPLES["digits"].model


def floor_network():
    return network_of(ann, "Floor", [], [X], [INFO])


def loaded(network, *options):
    runtime = ann.IRuntime(ann.CreationOptions())
    optimized, _ = ann.Optimize(network, [ann.BackendId("CpuAcc")], runtime.GetDeviceSpec(), *options)
    return runtime, runtime.LoadNetwork(optimized)[0]


def tensors():
    return ann.make_input_tensors([(0, INFO)], [X.copy()]), ann.make_output_tensors([(0, INFO)])


def check_parser(network, source, result, path, **options):
    array = np.random.default_rng(0).random(tuple(source[1].GetShape()), np.float32)
    (runtime, number), outputs = loaded(network), ann.make_output_tensors([result])
    runtime.EnqueueWorkload(number, ann.make_input_tensors([source], [array]), outputs)
    np.testing.assert_allclose(
        ann.workload_tensors_to_ndarray(outputs)[0], strop.load(path, **options)(array), atol=1e-5
    )


def test_onnx_parser_and_deserializer(tmp_path):
    graph, parser = strop.read(DIGITS), ann.IOnnxParser()
    (source,), (result,) = graph.inputs, graph.outputs
    network = parser.CreateNetworkFromBinaryFile(str(DIGITS))
    bindings = parser.GetNetworkInputBindingInfo(source), parser.GetNetworkOutputBindingInfo(result)
    check_parser(network, *bindings, DIGITS)

    strop.save(strop.read(DIGITS, shapes={source: tuple(bindings[0][1].GetShape())}), path := tmp_path / "digits.armnn")
    network = (parser := ann.IDeserializer()).CreateNetworkFromBinary(str(path))
    path.unlink()
    assert (parser.GetNetworkInputBindingInfo(0, source), parser.GetNetworkOutputBindingInfo(0, result)) == bindings
    check_parser(network, *bindings, DIGITS)


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("parser", "file", "source", "shape", "result"),
    [
        (ann.ITfParser, "simple_mnist.pb", "Placeholder", (1, 784), "Softmax"),
        (ann.ITfParser, "kws_ds_cnn_s.pb", "Mfcc", (1, 49, 10), "labels_softmax"),
        (ann.ICaffeParser, "lenet_mnist.caffemodel", "data", (2, 1, 28, 28), "prob"),
    ],
)
def test_parsers_that_take_shapes(zoo, parser, file, source, shape, result):
    network = (parser := parser()).CreateNetworkFromBinaryFile(
        str(zoo(file)), {source: ann.TensorShape(shape)}, [result]
    )
    bindings = parser.GetNetworkInputBindingInfo(source), parser.GetNetworkOutputBindingInfo(result)
    check_parser(network, *bindings, zoo(file), shapes={source: shape}, inputs=[source], outputs=[result])


def test_profiler():
    runtime, number = loaded(floor_network())
    profiler, (inputs, outputs) = runtime.GetProfiler(number), tensors()
    runtime.EnqueueWorkload(number, inputs, outputs)
    assert json.loads(profiler.as_json()) == {"ArmNN": {"inference_measurements_#1": {"type": "Event"}}}
    profiler.EnableProfiling(True)
    for _ in range(2):
        inputs, outputs = tensors()
        runtime.EnqueueWorkload(number, inputs, outputs)
    assert outputs[0][1].get_memory_area().tolist() == [-2, 2]
    root = json.loads(profiler.as_json())["ArmNN"]["inference_measurements_#1"]
    assert list(root)[-3:] == ["PrepareInputs_#2", "PrepareOutputs_#3", "Execute_#4"]
    assert len(root["Execute_#4"]["Wall clock time (Start)_#4"]["raw"]) == 2
    whole, workloads = ann.get_profiling_data(profiler)
    assert (whole["time_unit"], len(whole["execution_time"])) == ("us", 2)
    assert [(data["backend"], len(data["execution_time"])) for data in workloads.values()] == [("CpuAcc", 2)]
    assert "Event Stats - Name" in profiler.event_log()


def test_debug_and_dot(capsys, tmp_path):
    runtime, number = loaded(floor_network(), ann.OptimizerOptions(False, True))
    runtime.EnqueueWorkload(number, *tensors())
    printed = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (printed["layerName"], printed["data"], printed["min"]) == ("layer", [[-2, 2]], -2)
    ann.Optimize(floor_network(), ["CpuRef"])[0].SerializeToDot(str(tmp_path / "graph.dot"))
    assert (tmp_path / "graph.dot").read_text().startswith("digraph Optimized {")


def test_tensors_share_memory_and_infos_are_copied():
    tensor = ann.Tensor(original := ann.TensorInfo(INFO))
    original.GetShape()[1] = 7
    assert str(tensor.GetShape()) == "TensorShape{Shape(1, 2), NumDimensions: 2, NumElements: 2}"
    assert copy(tensor).get_memory_area() is ann.ConstTensor(tensor).get_memory_area() is tensor.get_memory_area()
    strided = np.array([[-1.5, 0], [2.5, 0]], np.float32)[:, 0]
    runtime, number = loaded(floor_network())
    runtime.EnqueueWorkload(number, [(0, ann.ConstTensor(INFO, strided))], [(0, tensor)])
    assert tensor.get_memory_area().tolist() == [-2, 2]
    assert not strided.flags.writeable


def unconnected():
    network = floor_network()
    network.AddAdditionLayer("loose")
    return run(ann, network, [X], [INFO])


def enqueue(inputs=None, outputs=None):
    (runtime, number), given = loaded(floor_network()), tensors()
    runtime.EnqueueWorkload(number, given[0] if inputs is None else inputs, given[1] if outputs is None else outputs)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: ann.ConstTensor(INFO, X.astype(float)), TypeError, "float32"),
        (lambda: ann.ConstTensor(INFO, X[:, :1]), ValueError, "requires 8 bytes, 4 provided"),
        (lambda: ann.make_input_tensors([(0, INFO)], []), ValueError, "does not match"),
        (lambda: ann.INetwork().AddSoftmaxLayer(ann.PadDescriptor()), TypeError, "SoftmaxDescriptor"),
        (lambda: setattr(ann.PadDescriptor(), "m_Padlist", []), AttributeError, "m_Padlist"),
        (lambda: ann.Optimize(floor_network(), []), RuntimeError, "no backends"),
        (lambda: ann.Optimize(floor_network(), ["EthosNAcc"]), RuntimeError, "None of the preferred.*EthosNAcc"),
        (lambda: loaded(network_of(ann, "Floor", [], [X], [info(ann, (3,))])), RuntimeError, "'layer'.*declares"),
        (lambda: loaded(network_of(ann, "Floor", [], [X], [info(ann, (2,), "B", 0)])), RuntimeError, "scale"),
        (unconnected, RuntimeError, "'loose' is not connected"),
        (lambda: enqueue(outputs=[]), RuntimeError, "No tensor supplied for output 0"),
        (lambda: enqueue(inputs=[(4, ann.Tensor(INFO))]), RuntimeError, "No input layer .* id 4"),
        (lambda: enqueue(outputs=[(0, ann.Tensor(info(ann, (3,))))]), RuntimeError, r"float32\[1, 2\]"),
        (lambda: ann.ITfLiteParser().CreateNetworkFromBinaryFile(DIGITS), RuntimeError, "ONNX's format"),
        (lambda: ann.ITfLiteParser().CreateNetworkFromBinaryFile("absent.tflite"), RuntimeError, "no such file"),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()
