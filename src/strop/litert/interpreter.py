"""`Interpreter` and `SignatureRunner`, with the calls and conventions of LiteRT's."""

import enum
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from strop.formats import Source, replace_file
from strop.formats.detect import TITLES, detect
from strop.formats.tflite.file import ModelFile, Signature
from strop.graph import Array
from strop.litert.delegate import Delegate
from strop.litert.errors import ArgumentError, StateError, raised_as
from strop.litert.subgraph import Subgraph

Details = dict[str, Any]


class OpResolverType(enum.Enum):
    """`BUILTIN_REF` picks the reference backend. The others are all Strop's default."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Interpreter:
    """Runs a TFLite model. The options after `experimental_preserve_all_tensors` tune XNNPACK, and do nothing here."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        if bool(model_path) == bool(model_content):
            raise ArgumentError("give one of `model_path` and `model_content`")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads >= 1):
            raise ArgumentError(f"num_threads must be a whole number from 1 up, or None, got {num_threads!r}")
        if not isinstance(experimental_op_resolver_type, OpResolverType):
            raise ArgumentError(f"the resolver type must be an OpResolverType, got {experimental_op_resolver_type!r}")
        delegates = list(experimental_delegates or ())
        if not all(isinstance(delegate, Delegate) for delegate in delegates):
            raise ArgumentError(f"delegates must come from strop.litert.load_delegate, got {delegates}")
        with raised_as(ArgumentError):
            source = Source.open(model_path or model_content or b"")
            if (kind := detect(source.data, str(source))) != "tflite":
                raise ArgumentError(f"{source} is in {TITLES[kind]}'s format, not TFLite's; use strop.load")
            self._file = ModelFile(source.data)
            self._file.subgraph(0)

        self._settings: dict[str, Any] = {"threads": num_threads}
        if experimental_op_resolver_type is OpResolverType.BUILTIN_REF:
            self._settings["backends"] = ["reference"]
        self._settings |= delegates[0].settings if delegates else {}  # The first delegate takes every layer.
        self._main = Subgraph(self._file, 0, source.data, self._settings, experimental_preserve_all_tensors)
        self._subgraphs = {0: self._main}
        if delegates and delegates[0].dot_path:
            self._draw(delegates[0].dot_path)

    def _draw(self, path: str) -> None:
        from strop.passes import optimize
        from strop.tools.dot import to_dot

        with raised_as(StateError):
            graph = optimize(self._main.read(), self._settings.get("precision", "float32"))
            replace_file(path, to_dot(graph).encode())

    def _subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            if all(signature.subgraph != index for signature in self._file.signatures.values()):
                raise ArgumentError(f"subgraph {index} is neither the first nor that of a signature")
            self._subgraphs[index] = Subgraph(self._file, index, self._file.data, self._settings, False)
        return self._subgraphs[index]

    def _check_variables_are_private(self, index: int) -> None:
        """Each subgraph is a model with variables of its own, where LiteRT's share theirs."""
        used = {index, *(other for other, subgraph in self._subgraphs.items() if subgraph.results)}
        sharing = [other for other in used if self._file.uses_variables(other)]
        if len(sharing) > 1 and self._file.changes_variables(*sharing):
            raise StateError("signatures that share variables which one of them assigns are not supported")

    def allocate_tensors(self) -> None:
        """Compile for the current input shapes, or load that from the cache."""
        self._main.allocate()

    def invoke(self) -> None:
        if len(self._subgraphs) > 1 and not self._main.results:
            self._check_variables_are_private(0)
        self._main.invoke()

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy an array of exactly the input's shape and dtype."""
        self._main.set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy of an input, an output or a constant."""
        return self._subgraph(subgraph_index).view(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives a tensor without copying it. Writing to an input's array sets it."""
        return lambda: self._main.view(tensor_index)

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        """Call `allocate_tensors` afterwards. A `strict` resize changes only the sizes that the file leaves open."""
        self._main.resize(input_index, tuple(map(int, tensor_size)), strict=strict)

    def reset_all_variables(self) -> None:
        for subgraph in self._subgraphs.values():
            if subgraph.model:
                subgraph.model.reset()

    def get_input_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.layout.inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.layout.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        """Every tensor that has a NumPy dtype."""
        subgraph, found = self._subgraph(subgraph_index), []
        for index in range(len(subgraph.names)):
            with suppress(ArgumentError):
                found.append(subgraph.details(index))
        return found

    def num_subgraphs(self) -> int:
        return len(self._file.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in self._file.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        """The key may be left out if there is only one."""
        keys = list(self._file.signatures)
        key = keys[0] if signature_key is None and len(keys) == 1 else signature_key
        if key is None or key not in keys:
            raise ArgumentError(f"the signature must be one of {keys}, got {signature_key!r}")
        return SignatureRunner(self, self._file.signatures[key])


class SignatureRunner:
    """Call it with an array for each of the signature's inputs, by name. It resizes and allocates as needed."""

    def __init__(self, interpreter: Interpreter, signature: Signature) -> None:
        self._interpreter, self._index = interpreter, signature.subgraph
        self._subgraph = interpreter._subgraph(signature.subgraph)
        self._inputs, self._outputs = dict(sorted(signature.inputs.items())), dict(sorted(signature.outputs.items()))

    def __call__(self, **arrays: Any) -> dict[str, Array]:
        subgraph = self._subgraph
        if arrays.keys() != self._inputs.keys():
            raise ArgumentError(f"the signature takes {list(self._inputs)}, got {list(arrays)}")
        for name, index in self._inputs.items():
            subgraph.resize(index, np.shape(arrays[name]))
        if not subgraph.results:
            self._interpreter._check_variables_are_private(self._index)
            subgraph.allocate()
        for name, index in self._inputs.items():
            subgraph.set(index, arrays[name])
        subgraph.invoke()
        return {name: subgraph.view(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}
