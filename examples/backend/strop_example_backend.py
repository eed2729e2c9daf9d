"""A backend for an imaginary accelerator that has memory of its own and knows four float32 operations.

Install this folder with pip, and then ask for it: `strop.load(path, backends=("example", "cpu", "reference"))`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from strop.backends.protocol import Options, Step
from strop.graph import FLOAT32, Array, Bindings, Graph, Node, Value
from strop.ops.contraction import MatMul
from strop.ops.elementwise import Elementwise


@dataclass(frozen=True)
class DeviceBuffer:
    """Stands for memory that the host cannot address. Data gets in and out only by copying."""

    _data: Array

    @staticmethod
    def upload(array: Array) -> "DeviceBuffer":
        return DeviceBuffer(array.copy())

    def download(self) -> Array:
        return np.array(self._data, order="C")

    @staticmethod
    def launch(kernel: Callable[..., Array], operands: Sequence["DeviceBuffer"]) -> "DeviceBuffer":
        return DeviceBuffer(kernel(*(operand._data for operand in operands)))


def _kernel(node: Node) -> Callable[..., Array] | None:
    match node.op:
        case Elementwise(function="add"):
            return np.add
        case Elementwise(function="mul"):
            return np.multiply
        case Elementwise(function="clip", parameters=(low, high)):
            return lambda x: np.clip(x, low, high)
        case MatMul():
            return lambda x, weights, bias=0: x @ weights + bias
    return None


class ExampleExecutable:
    """A run of layers as one step. Weights are uploaded once, and tensors between its layers stay on the device."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.commands = [(kernel, node) for node in graph.nodes if (kernel := _kernel(node))]
        values = [*graph.results, *(value for node in graph.nodes for value in node.inputs)]
        self.weights = {value: DeviceBuffer.upload(value.constant) for value in values if value.constant is not None}
        layers = tuple(dict.fromkeys(layer for node in graph.nodes for layer in node.layers))
        self.steps = [Step(layers, ExampleBackend.name, f"{len(self.commands)} commands")]

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        # A table for each call, since several threads may be here at once.
        buffers: dict[Value, DeviceBuffer] = dict(self.weights)
        buffers.update(zip(self.graph.sources, map(DeviceBuffer.upload, sources), strict=True))
        for kernel, node in self.commands:
            buffers[node.output] = DeviceBuffer.launch(kernel, [buffers[value] for value in node.inputs])
        for state, array in zip(self.graph.states, sources[len(self.graph.inputs) :], strict=True):
            array[...] = buffers[state.next].download()
        return [buffers[value].download() for value in self.graph.outputs.values()]


class ExampleBackend:
    name = "example"

    def __init__(self, options: Options) -> None:
        """A real backend would open `options.device` here."""

    def declines(self, node: Node) -> str | None:
        if _kernel(node) is None:
            return f"the device has no {node.op.name}"
        if any(value.encoding != FLOAT32 for value in node.inputs + node.outputs):
            return "the device computes only in float32"
        return None

    def compile(self, graph: Graph) -> ExampleExecutable:
        return ExampleExecutable(graph)
