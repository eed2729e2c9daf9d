"""The standard ResNet graph as ONNX, built around weights in timm's naming, and its quantized copy."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image, ImageOps

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)
BATCH_NORM_EPSILON = 1e-5


class _Network:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, name: str, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value.astype(np.float32), name))
        return name

    def node(self, op: str, name: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def conv(self, x: str, name: str, norm: str, stride: int = 1) -> str:
        """A convolution with its batch normalization folded in, as exporters write it."""
        gain, shift, mean, variance = (
            self.weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
        kernel = self.weights[f"{name}.weight"]
        weight = self.constant(f"{name}.weight", kernel * scale[:, None, None, None])
        bias = self.constant(f"{name}.bias", shift - mean * scale)
        size = kernel.shape[-1]
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.node("Conv", name, x, weight, bias, **window)

    def block(self, x: str, name: str, stride: int) -> str:
        """A basic block of two convolutions or a bottleneck of three; the first 3x3 one takes the stride."""
        depth, strided = (3, 2) if f"{name}.conv3.weight" in self.weights else (2, 1)
        y = x
        for index in range(1, depth + 1):
            y = self.conv(y, f"{name}.conv{index}", f"{name}.bn{index}", stride if index == strided else 1)
            if index < depth:
                y = self.node("Relu", f"{name}.relu{index}", y)
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.node("Relu", f"{name}.relu", self.node("Add", f"{name}.add", y, x))


def build(weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """A ResNet of whatever depth the weights have, with a free batch size."""
    net = _Network(weights)
    x = net.node("Relu", "relu", net.conv("x", "conv1", "bn1", stride=2))
    x = net.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        blocks = (f"layer{stage}.{index}" for index in count())
        for index, name in enumerate(takewhile(lambda name: f"{name}.conv1.weight" in weights, blocks)):
            x = net.block(x, name, stride=2 if stage > 1 and index == 0 else 1)
    x = net.node("Flatten", "flatten", net.node("GlobalAveragePool", "pool", x))
    net.node("Gemm", "logits", x, *(net.constant(name, weights[name]) for name in ("fc.weight", "fc.bias")), transB=1)
    graph = helper.make_graph(
        net.nodes,
        "resnet",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", len(weights["fc.bias"])])],
        net.constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def prepare(photo: Path) -> np.ndarray:
    """A photo as a ResNet takes it."""
    with Image.open(photo) as picture:
        pixels = np.asarray(ImageOps.fit(picture.convert("RGB"), (224, 224)), np.float32)
    return np.ascontiguousarray(((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)[None])


def quantize(model: Path, photos: Sequence[Path]) -> bytes:
    """ONNX Runtime's QDQ copy of a ResNet: uint8 activations and per-channel int8 weights."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    samples = ({"x": prepare(photo)} for photo in photos)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(samples, None)

    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch) / "quantized.onnx"
        quantization.quantize_static(
            onnx.load(model),
            result,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return result.read_bytes()
