"""Train the example model, a small convolutional digit classifier, and write it with a sample picture.

Run `python scripts/train_digits.py`; it needs scikit-learn for the data: "Optical Recognition of Handwritten Digits"
by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998), licensed CC BY 4.0.
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper
from PIL import Image
from sklearn.datasets import load_digits

EXAMPLES = Path(__file__).parent.parent / "src" / "strop" / "examples"
CREDIT = (
    'Trained on "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak '
    "(UCI Machine Learning Repository, 1998; CC BY 4.0)."
)
SIDE, CLASSES, HELD_OUT = 8, 10, 360
# Channels in, channels out and stride of each 3x3 convolution.
CONVOLUTIONS = [(1, 16, 1), (16, 32, 2)]
FEATURES = 32 * 4 * 4
STEPS, BATCH, LEARNING_RATE = 4000, 64, 0.004


def patches(x: np.ndarray, stride: int) -> np.ndarray:
    """Each 3x3 neighbourhood of channels-last pictures, as [item, row, column, channel * 9]."""
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::stride, ::stride]
    return windows.reshape(*windows.shape[:3], -1)


def unpatch(gradient: np.ndarray, stride: int) -> np.ndarray:
    """The gradient of `patches`: each neighbourhood is added back to where it was taken from."""
    windows = gradient.reshape(*gradient.shape[:3], -1, 3, 3)
    side = windows.shape[1] * stride
    padded = np.zeros((len(windows), side + 2, side + 2, windows.shape[3]), np.float32)
    for row, column in np.ndindex(3, 3):
        padded[:, row : row + side : stride, column : column + side : stride] += windows[..., row, column]
    return padded[:, 1:-1, 1:-1]


def forward(
    parameters: list[np.ndarray], pictures: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Class probabilities, each layer's input as a matrix operand, and each convolution's output."""
    x, operands, activations = pictures[..., None], [], []
    for layer, (_, _, stride) in enumerate(CONVOLUTIONS):
        operands.append(patches(x, stride))
        x = np.maximum(operands[-1] @ parameters[2 * layer] + parameters[2 * layer + 1], 0)
        activations.append(x)
    operands.append(x.reshape(len(x), -1))
    logits = operands[-1] @ parameters[-2] + parameters[-1]
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True), operands, activations


def gradients(parameters: list[np.ndarray], pictures: np.ndarray, digits: np.ndarray) -> list[np.ndarray]:
    """Of the mean cross-entropy, for each weight and bias."""
    probabilities, operands, activations = forward(parameters, pictures)
    delta = (probabilities - np.eye(CLASSES, dtype=np.float32)[digits]) / len(digits)
    found: list[np.ndarray] = []
    for layer in reversed(range(len(operands))):
        rows = delta.reshape(-1, delta.shape[-1])
        found[:0] = [operands[layer].reshape(len(rows), -1).T @ rows, rows.sum(axis=0)]
        if layer:
            delta = delta @ parameters[2 * layer].T
            if layer < len(CONVOLUTIONS):
                delta = unpatch(delta, CONVOLUTIONS[layer][2])
            delta = delta.reshape(activations[layer - 1].shape) * (activations[layer - 1] > 0)
    return found


def vary(pictures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shift, fade and invert at random, so that the model reads dark ink on paper as well as light on dark."""
    row, column = rng.choice([0, 1, 1, 1, 2], size=2)
    shifted = np.pad(pictures, [(0, 0), (1, 1), (1, 1)])[:, row : row + SIDE, column : column + SIDE]
    faded = shifted * rng.uniform(0.5, 1, (len(pictures), 1, 1))
    return np.where(rng.random((len(pictures), 1, 1)) < 0.5, faded, 1 - faded).astype(np.float32)


def train(pictures: np.ndarray, digits: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Adam, with a rate that falls to zero."""
    parameters = []
    for inputs, outputs in [*((9 * before, after) for before, after, _ in CONVOLUTIONS), (FEATURES, CLASSES)]:
        weights = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)).astype(np.float32)
        parameters += [weights, np.zeros(outputs, np.float32)]
    means, squares = ([np.zeros_like(parameter) for parameter in parameters] for _ in range(2))
    for step in range(1, STEPS + 1):
        chosen = rng.choice(len(digits), BATCH)
        found = gradients(parameters, vary(pictures[chosen], rng), digits[chosen])
        rate = LEARNING_RATE * (1 - step / STEPS) * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        for parameter, gradient, mean, square in zip(parameters, found, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            parameter -= rate * mean / (np.sqrt(square) + 1e-8)
    return parameters


def to_onnx(parameters: list[np.ndarray]) -> onnx.ModelProto:
    """The same network, channels-first."""
    nodes, constants, x = [], {}, "picture"
    for layer, (before, after, stride) in enumerate(CONVOLUTIONS):
        conv, relu = f"conv{layer + 1}", f"relu{layer + 1}"
        constants[f"{conv}.weight"] = parameters[2 * layer].T.reshape(after, before, 3, 3)
        constants[f"{conv}.bias"] = parameters[2 * layer + 1]
        operands = [x, f"{conv}.weight", f"{conv}.bias"]
        nodes.append(helper.make_node("Conv", operands, [conv], conv, strides=[stride] * 2, pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [conv], [relu], relu))
        x = relu
    by_pixel = parameters[-2].reshape(-1, CONVOLUTIONS[-1][1], CLASSES)
    constants |= {"dense.weight": by_pixel.swapaxes(0, 1).reshape(FEATURES, CLASSES), "dense.bias": parameters[-1]}
    nodes += [
        helper.make_node("Flatten", [x], ["features"], "flatten"),
        helper.make_node("Gemm", ["features", "dense.weight", "dense.bias"], ["logits"], "dense"),
        helper.make_node("Softmax", ["logits"], ["probabilities"], "softmax"),
    ]
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("picture", onnx.TensorProto.FLOAT, ["batch", 1, SIDE, SIDE])],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", CLASSES])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8, doc_string=CREDIT)
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    rng = np.random.default_rng(0)
    data = load_digits()
    pictures, digits = (data.images / 16).astype(np.float32), data.target
    # The data is in the writers' order, so the held-out end is mostly by people whom the model has not seen.
    parameters = train(pictures[:-HELD_OUT], digits[:-HELD_OUT], rng)
    pictures, digits = pictures[-HELD_OUT:], digits[-HELD_OUT:]
    right = forward(parameters, pictures)[0].argmax(axis=1) == digits
    print(f"{right.sum()} of {HELD_OUT} held-out digits right")
    onnx.save(to_onnx(parameters), EXAMPLES / "digits.onnx")
    seven = np.rint(255 * (1 - pictures[digits == 7][0])).astype(np.uint8)
    Image.fromarray(seven).resize((96, 96), Image.Resampling.BICUBIC).save(EXAMPLES / "digits.png")


if __name__ == "__main__":
    main()
