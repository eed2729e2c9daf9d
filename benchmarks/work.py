"""Count a model's multiply-adds from the shapes its home engine reports, so that Strop does not grade itself."""

import json
import os
import tempfile
from collections.abc import Sequence
from math import prod
from pathlib import Path

from benchmarks.engines import Feeds

Shapes = Sequence[Sequence[int]]


def multiply_adds(path: Path, feeds: Feeds) -> int:
    """Those of one call's convolutions, matrix products and recurrent cells, done the direct way."""
    return _count_tflite(path) if path.suffix == ".tflite" else _count_onnx(path, feeds)


def _tflite_layer(op: str, inputs: Shapes, output: Sequence[int]) -> int:
    match op:
        case "CONV_2D" | "FULLY_CONNECTED":
            return prod(output) * prod(inputs[1][1:])
        case "DEPTHWISE_CONV_2D":
            return prod(output) * prod(inputs[1][1:3])
        case "TRANSPOSE_CONV":
            return prod(inputs[2]) * prod(inputs[1][:3])
        case "Convolution2DTransposeBias":
            return prod(inputs[0]) * prod(inputs[1][:3])
        case "BATCH_MATMUL":
            return prod(output) * inputs[0][-1]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            return prod(inputs[0][:-1]) * sum(prod(weights) for weights in inputs[1:9])
    return 0


def _count_tflite(path: Path) -> int:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path))
    shapes = {detail["index"]: detail["shape"].tolist() for detail in interpreter.get_tensor_details()}
    return sum(
        _tflite_layer(op["op_name"], [shapes.get(index, [0]) for index in op["inputs"]], shapes[op["outputs"][0]])
        for op in interpreter._get_ops_details()
        if len(op["outputs"])
    )


def _onnx_layer(op: str, inputs: Shapes, outputs: Shapes) -> int:
    match op:
        case "Conv" | "ConvInteger":
            return prod(outputs[0]) * prod(inputs[1][1:])
        case "ConvTranspose":
            return prod(inputs[0]) * prod(inputs[1][1:])
        case "MatMul" | "MatMulInteger":
            return prod(outputs[0]) * inputs[0][-1]
        case "Gemm":
            return prod(inputs[0]) * outputs[0][-1]
        case "LSTM" | "GRU" | "RNN":
            return prod(inputs[0][:-1]) * (prod(inputs[1]) + prod(inputs[2]))
    return 0


def _count_onnx(path: Path, feeds: Feeds) -> int:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    # A profile of the unoptimized graph has every shape, those that depend on data and on branches too.
    with tempfile.TemporaryDirectory() as scratch:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 3
        settings.enable_profiling = True
        settings.profile_file_prefix = str(Path(scratch) / "profile")
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        session.run(None, dict(feeds))
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    total = 0
    for layer in (event["args"] for event in events if "input_type_shape" in event.get("args", {})):
        inputs, outputs = (
            [shape for typed in layer[side] for shape in typed.values()]
            for side in ("input_type_shape", "output_type_shape")
        )
        total += _onnx_layer(layer["op_name"], inputs, outputs)
    return total
