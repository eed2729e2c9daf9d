"""Strop and its peers behind one call: arrays in by name, arrays out in the file's order."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

Feeds = Mapping[str, np.ndarray]
Call = Callable[[], Sequence[np.ndarray] | np.ndarray]
# A loaded model turns inputs into a call with nothing left to look up, so that only the engine is timed.
Binder = Callable[[Feeds], Call]


@dataclass(frozen=True)
class Options:
    """How to load a model. `shapes`, if given, tells the engine its input shapes in advance."""

    threads: int = 1
    target: str | None = None
    precision: str = "float32"
    shapes: Mapping[str, tuple[int, ...]] | None = None


def load_strop(path: Path, options: Options) -> Binder:
    import strop

    model = strop.load(
        path, threads=options.threads, target=options.target, precision=options.precision, shapes=options.shapes
    )
    return lambda feeds: partial(model, *(feeds[spec.name] for spec in model.inputs))


def load_litert(path: Path, options: Options) -> Binder:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path), num_threads=options.threads)
    interpreter.allocate_tensors()
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def call(inputs: list[tuple[int, np.ndarray]]) -> list[np.ndarray]:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    details = interpreter.get_input_details()
    return lambda feeds: partial(call, [(detail["index"], feeds[detail["name"]]) for detail in details])


def load_onnxruntime(path: Path, options: Options) -> Binder:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    settings.log_severity_level = 3
    source: Path | bytes = path
    if options.shapes:
        model = onnx.load(path)
        for declared in model.graph.input:
            dimensions = declared.type.tensor_type.shape.dim
            for dimension, extent in zip(dimensions, options.shapes.get(declared.name, ()), strict=False):
                dimension.dim_value = extent
        source = model.SerializeToString()
    session = onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
    return lambda feeds: partial(session.run, [output.name for output in session.get_outputs()], dict(feeds))


def load_openvino(path: Path, options: Options) -> Binder:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if options.shapes:
        model.reshape({name: openvino.PartialShape(list(shape)) for name, shape in options.shapes.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": options.threads,
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[options.precision],
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: lambda: request.infer(feeds, share_inputs=True).to_tuple()


@dataclass(frozen=True)
class Engine:
    """A contestant: its name in print, its package, the formats it reads and how to load one."""

    title: str
    package: str
    formats: tuple[str, ...]
    load: Callable[[Path, Options], Binder]


ENGINES = {
    "strop": Engine("Strop", "strop", ("tflite", "onnx"), load_strop),
    "litert": Engine("LiteRT", "ai-edge-litert", ("tflite",), load_litert),
    "onnxruntime": Engine("ONNX Runtime", "onnxruntime", ("onnx",), load_onnxruntime),
    "openvino": Engine("OpenVINO", "openvino", ("tflite", "onnx"), load_openvino),
}
# The engine whose answers define each format's meaning.
HOME = {"tflite": "litert", "onnx": "onnxruntime"}


def outputs_of(call: Call) -> list[np.ndarray]:
    """One call's results as a list, however many there are."""
    results = call()
    return [results] if isinstance(results, np.ndarray) else list(results)
