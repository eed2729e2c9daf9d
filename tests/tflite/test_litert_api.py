"""One script under LiteRT and under `strop.litert`."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

import strop
from strop import litert as ours
from tests.support import random_array, relative_rms
from tests.tflite.files import File


def two_signatures():
    """A quantized layer with an open batch, and a second entry point."""
    f = File()
    x = f.input([1, 4], "int8", (0.05, 3), shapeSignature=[-1, 4])
    w = f.weights([3, 4], "int8", ([0.01, 0.02, 0.03], 0))
    hidden = f.op("FULLY_CONNECTED", [x, w, -1], f.tensor([1, 3], "int8", (0.2, -1)), "FullyConnected")
    f.signature("classify", {"x": x}, {"scores": f.op("DEQUANTIZE", [hidden], f.output(shape=[1, 3]))})
    f.begin()
    a, b = f.input([2]), f.input([2])
    f.signature("subtract", {"b": b, "a": a}, {"rest": f.op("SUB", [a, b], f.output(shape=[2]))})
    return bytes(f)


def script(module, path):
    interpreter, rng = module.Interpreter(model_path=path, num_threads=1), np.random.default_rng(0)
    yield interpreter.get_signature_list(), interpreter.get_tensor_details(), interpreter.num_subgraphs()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    for batch in (1, 5, 2, 1):
        interpreter.resize_tensor_input(source["index"], [batch, 4], strict=True)
        interpreter.allocate_tensors()
        yield interpreter.get_input_details(), interpreter.get_output_details()[0]["shape"]
        x = random_array(rng, (batch, 4), "int8")
        interpreter.set_tensor(source["index"], x)
        x[...] = 0
        interpreter.invoke()
        interpreter.get_tensor(result["index"])[...] = 0
        yield interpreter.get_tensor(result["index"]), interpreter.get_tensor(1)
        interpreter.tensor(source["index"])()[0] = 7
        interpreter.invoke()
        yield interpreter.tensor(result["index"])().copy()
    yield interpreter.get_signature_runner("classify")(x=random_array(rng, (3, 4), "int8"))
    subtract = interpreter.get_signature_runner("subtract")
    yield subtract.get_input_details(), subtract(a=np.float32([[5, 6, 7]]), b=np.float32([1, 2, 4]))


def test_one_script_gives_the_same_results(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(two_signatures())
    np.testing.assert_equal(list(script(ours, str(path))), list(script(litert, str(path))))


def allocated(module, **options):
    interpreter = module.Interpreter(model_content=two_signatures(), **options)
    interpreter.allocate_tensors()
    return interpreter


MISTAKES = {
    "no model": lambda module: module.Interpreter(),
    "missing file": lambda module: module.Interpreter("no such file.tflite"),
    "not a model": lambda module: module.Interpreter(model_content=b"<html>not found</html>"),
    "no threads": lambda module: allocated(module, num_threads=0),
    "not allocated": lambda module: module.Interpreter(model_content=two_signatures()).invoke(),
    "wrong dtype": lambda module: allocated(module).set_tensor(0, np.zeros((1, 4), "float32")),
    "wrong shape": lambda module: allocated(module).set_tensor(0, np.zeros(4, "int8")),
    "no such tensor": lambda module: allocated(module).get_tensor(99),
    "strict resize": lambda module: allocated(module).resize_tensor_input(0, [1, 8], strict=True),
    "no signature chosen": lambda module: allocated(module).get_signature_runner(),
    "wrong name": lambda module: allocated(module).get_signature_runner("classify")(y=np.zeros((1, 4), "int8")),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_raise_what_litert_raises(mistake):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        MISTAKES[mistake](litert)
    with pytest.raises(theirs.type) as caught:
        MISTAKES[mistake](ours)
    assert isinstance(caught.value, strop.StropError)


def test_intermediate_tensors_are_kept_only_on_request():
    interpreter = allocated(ours, experimental_preserve_all_tensors=True)
    interpreter.invoke()
    np.testing.assert_allclose((interpreter.get_tensor(2) + 1) * 0.2, interpreter.get_tensor(3), rtol=1e-6)
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        allocated(ours).get_tensor(2)


def test_delegate_options(tmp_path, capsys):
    options = {"backends": "NpuAcc, CpuRef", "logging-severity": "info", "number-of-threads": 1, "debug-data": True}
    options |= {"serialize-to-dot": tmp_path / "model.dot", "disable-tflite-runtime-fallback": "1"}
    delegate = ours.load_delegate(library="/usr/lib/libarmnnDelegate.so.29", options=options)
    assert (delegate.settings["backends"], delegate.settings["threads"]) == (["reference"], 1)
    allocated(ours, experimental_delegates=[delegate]).invoke()
    assert "t0_3" in capsys.readouterr().out
    assert (tmp_path / "model.dot").read_text().startswith("digraph")
    assert ours.load_delegate("libarmnnDelegate.so", {"reduce-fp32-to-fp16": "true"}).settings["precision"] == "float16"


@pytest.mark.parametrize(
    ("library", "options", "named"),
    [
        ("libedgetpu.so.1", {}, "libedgetpu"),
        ("libarmnnDelegate.so", {"backend": "CpuAcc"}, "'backend'"),
        ("libarmnnDelegate.so", {"backends": "NpuAcc"}, "NpuAcc"),
        ("libarmnnDelegate.so", {"number-of-threads": "-2"}, "number-of-threads"),
        ("libarmnnDelegate.so", {"debug-data": "yes please"}, "debug-data"),
        ("libarmnnDelegate.so", {"timeline-profiling": "true"}, "strop profile"),
    ],
)
def test_a_delegate_refuses_by_name(library, options, named):
    with pytest.raises(ValueError, match=named):
        ours.load_delegate(library, options)


def test_signatures_that_share_a_changing_variable_are_refused():
    f = File()
    for key in ("store", "recall"):
        x, handle = f.input([2]), f.op("VAR_HANDLE", [], f.tensor([], "RESOURCE"), "VarHandle", sharedName="kept")
        f.signature(key, {"x": x}, {"y": f.op("READ_VARIABLE", [handle], f.output(shape=[2]))})
        f.op("ASSIGN_VARIABLE", [handle, x], [])
        f.begin()
    interpreter, x = ours.Interpreter(model_content=bytes(f)), np.float32([1, 2])
    interpreter.get_signature_runner("store")(x=x)
    with pytest.raises(RuntimeError, match="share variables"):
        interpreter.get_signature_runner("recall")(x=x)


@pytest.mark.zoo
@pytest.mark.parametrize("name", ["mnist_lstm_fp32", "mlperf_resnet8_float", "microwakeword_okay_nabu_int8"])
def test_real_models_agree_call_after_call(zoo, name):
    def outputs(module):
        interpreter, rng = module.Interpreter(str(zoo(f"{name}.tflite"))), np.random.default_rng(0)
        interpreter.allocate_tensors()
        (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
        for _ in range(4):
            interpreter.set_tensor(source["index"], random_array(rng, source["shape"], source["dtype"]))
            interpreter.invoke()
            yield interpreter.get_tensor(result["index"])

    assert relative_rms(list(outputs(ours)), list(outputs(litert))) < 1e-4


@pytest.mark.zoo
def test_embedded_labels_and_normalization(zoo):
    metadata = strop.read(zoo("mobilenet_v2_1.0_224_uint8.tflite")).metadata
    assert (metadata["mean"], metadata["std"]) == ([127.5], [127.5])
    assert (len(metadata["labels"]), metadata["labels"][0]) == (1001, "background")
