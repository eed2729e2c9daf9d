"""One entry point of a model, with the tensors that a script sets and gets."""

from typing import Any

import numpy as np

import strop
from strop.formats.tflite.file import ModelFile, Tensor
from strop.formats.tflite.tensors import constant_of, dtype_of, is_constant
from strop.graph import Array, StropError
from strop.graph.dims import static
from strop.litert.errors import ArgumentError, StateError, raised_as
from strop.runtime import Model

Shapes = dict[str, tuple[int, ...]]


class Subgraph:
    """`feeds` holds the inputs, and `results` what the last call gave. `model` is None until they are allocated."""

    def __init__(self, file: ModelFile, index: int, source: Any, settings: dict[str, Any], keeps_all: bool) -> None:
        self.layout = file.subgraph(index)
        self.names = self.layout.tensor_names()
        self.feeds: dict[str, Array] = {}
        self.results: dict[str, Array] = {}
        self.model: Model | None = None
        self._source, self._settings = source, settings
        self._reading: dict[str, Any] = {}
        self._general: Model | None = None
        self._keeps_buffers = False  # Whether each call writes over the last one's results, as in LiteRT.
        if index:  # Only a signature leads to another subgraph, and it names the tensors at its borders.
            key, signature = next(item for item in file.signatures.items() if item[1].subgraph == index)
            self._reading["signature"] = key
            for name, tensor in (*signature.outputs.items(), *signature.inputs.items()):
                self.names[tensor] = name
        elif keeps_all:
            computed = (key for operator in self.layout.operators for key in operator.outputs)
            kept = [key for key in (*self.layout.outputs, *computed) if self.tensor(key).type_name != "RESOURCE"]
            self._reading["outputs"] = list(dict.fromkeys(self.names[key] for key in kept))
        self.input_names = {key: self.names[key] for key in self.layout.inputs}
        self._declared = {name: self.tensor(key).shape for key, name in self.input_names.items()}
        self.shapes: Shapes = dict(self._declared)

    def tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self.layout.tensors):
            raise ArgumentError(f"there is no tensor {index}; the model has {len(self.layout.tensors)}")
        return self.layout.tensors[index]

    def _fits_signature(self, index: int, shape: tuple[int, ...]) -> bool:
        signature = self.tensor(index).signature
        return len(shape) == len(signature) and all(b in (-1, a) for a, b in zip(shape, signature, strict=True))

    def resize(self, index: int, shape: tuple[int, ...], *, strict: bool = False) -> None:
        if index not in self.input_names:
            raise ArgumentError(f"tensor {index} is not among the inputs {list(self.input_names)}")
        if min(shape, default=0) < 0:
            raise ArgumentError(f"the sizes of a tensor cannot be negative, got {list(shape)}")
        if strict and not self._fits_signature(index, shape):
            raise StateError(
                f"a strict resize changes only the -1s of {list(self.tensor(index).signature)}, got {shape}"
            )
        if self.shapes[self.input_names[index]] != shape:
            self.shapes[self.input_names[index]] = shape
            self.model, self.results = None, {}

    def allocate(self) -> None:
        if self.model is not None:
            return
        with raised_as(StateError):
            self.model = self._load()
        is_fixed = all(isinstance(size, int) for info in self.model.outputs for size in info.shape)
        self._keeps_buffers = is_fixed and not self.model.metadata.get("deferred")
        for info in self.model.inputs:
            if info.name not in self.feeds or self.feeds[info.name].shape != self.shapes[info.name]:
                self.feeds[info.name] = np.zeros(self.shapes[info.name], info.dtype)

    def _load(self) -> Model:
        """The declared shapes get code of their own. All others that the file allows share one compilation."""
        allowed = all(self._fits_signature(key, self.shapes[name]) for key, name in self.input_names.items())
        if self.shapes == self._declared or not allowed:
            return strop.load(self._source, shapes=self.shapes, **self._reading, **self._settings)
        self._general = self._general or strop.load(self._source, **self._reading, **self._settings)
        self._general.reset()
        return self._general

    def read(self) -> strop.Graph:
        """The graph at the current shapes."""
        return strop.read(self._source, shapes=self.shapes, **self._reading)

    def set(self, index: int, value: Any) -> None:
        buffer = self.feeds.get(self.input_names.get(index, "")) if self.model else None
        if buffer is None:
            if index in self.input_names:
                raise ArgumentError(f"cannot set tensor {index} before allocate_tensors()")
            raise ArgumentError(f"cannot set tensor {index}: the inputs are {list(self.input_names)}")
        array = np.asarray(value)
        if array.shape != buffer.shape or array.dtype.type is not buffer.dtype.type:
            raise ArgumentError(
                f"cannot set tensor {index} ({self.tensor(index).name!r}): "
                f"it is {buffer.dtype}{list(buffer.shape)}, got {array.dtype}{list(array.shape)}"
            )
        buffer[...] = array

    def invoke(self) -> None:
        if self.model is None:
            raise StateError("call allocate_tensors() before invoke(), and again after a resize")
        try:
            self.results = self.model.run(self.feeds, out=self.results if self._keeps_buffers else None)
        except StropError as error:
            raise StateError(str(error)) from None

    def view(self, index: int) -> Array:
        """A tensor's current contents, not copied."""
        tensor, name = self.tensor(index), self.names[index]
        if self.model and index in self.input_names:
            return self.feeds[name]
        if name in self.results:
            return self.results[name]
        if is_constant(tensor) and (contents := constant_of(tensor, self.layout).constant) is not None:
            return contents
        if self.model is None:
            raise ArgumentError(f"cannot get tensor {index} before allocate_tensors()")
        if any(info.name == name for info in self.model.outputs):
            return np.zeros(self._shape(index), dtype_of(tensor))
        raise ArgumentError(f"tensor {index} ({name!r}) is not kept; pass experimental_preserve_all_tensors=True")

    def _shape(self, index: int) -> tuple[int, ...]:
        name = self.names[index]
        if index in self.input_names:
            return self.shapes[name]
        if name in self.results:
            return self.results[name].shape
        for info in self.model.outputs if self.model and not self.model.metadata.get("deferred") else ():
            if info.name == name and all(isinstance(size, int) for size in info.shape):
                return tuple(map(int, info.shape))
            if info.name == name and (output := self.read().outputs[name]).type.is_static:
                return static(output.shape)
        return self.tensor(index).shape

    def details(self, index: int) -> dict[str, Any]:
        tensor, shape = self.tensor(index), self._shape(index)
        scales, zero_points = np.array(tensor.scales, np.float32), np.array(tensor.zero_points, np.int32)
        is_single = scales.size == zero_points.size == 1
        with raised_as(ArgumentError):
            dtype = dtype_of(tensor).type
        return {
            "name": tensor.name,
            "index": index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(tensor.signature if -1 in tensor.signature else shape, np.int32),
            "dtype": dtype,
            "quantization": (scales.item(), zero_points.item()) if is_single else (0.0, 0),
            "quantization_parameters": {
                "scales": scales,
                "zero_points": zero_points,
                "quantized_dimension": tensor.quantized_dimension if scales.size else 0,
                "block_size": tensor.blocks.size if tensor.blocks else 0,
            },
            "sparsity_parameters": {},  # Sparse weights are made dense when they are read.
        }
