"""A TFLite flatbuffer as plain records. Weights stay views of the file's bytes."""

import functools
import inspect
import re
import struct
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags
from flatbuffers.table import Table

from strop.graph import Array, ModelError
from strop.graph.limits import MAX_LAYERS, MAX_NESTING


def _names(enumeration: Any) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


# The additions are newer than the schema that the `tflite` package was generated from.
OPERATOR_NAMES = _names(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
TYPE_NAMES = _names(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_OPTION_TABLES = _names(tflite.BuiltinOptions), _names(tflite.BuiltinOptions2)
_TABLE_COST = 64  # In elements of a vector.
_SCHEMES = {0: "affine", 1: "custom", 2: "blockwise", 3: "multi-axis"}
_EXTERNAL_BUFFER_FIELD = 10
_QUANT_SPEC_FIELD = 5
_CASE_OPTIONS = 23


@contextmanager
def damage_reported(what: str) -> Iterator[None]:
    """Turns what the flatbuffer readers raise on offsets that lead nowhere into a `ModelError`."""
    try:
        yield
    except (struct.error, AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"{what} is damaged or cut off: {error}") from None


def field_offset(table: Table, index: int) -> int:
    """Where a table keeps its field of this number; 0 if it is absent."""
    return table.Offset(4 + 2 * index)


def _integer_field(table: Table, index: int) -> int:
    offset = field_offset(table, index)
    return struct.unpack_from("<i", table.Bytes, table.Pos + offset)[0] if offset else 0


def _array(vector: Array | int) -> Array:
    """The generated readers give 0 for a vector that is absent."""
    return np.zeros(0, np.uint8) if isinstance(vector, int) else vector


def _integers(vector: Array | int) -> tuple[int, ...]:
    return tuple(_array(vector).tolist())


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _each(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, field + "Length")()))


class Options:
    """An operator's options by their names in the schema. As in LiteRT, one that the file leaves out is 0."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)

    def __getattr__(self, name: str) -> Any:
        return 0


@functools.cache
def _accessors(table: str) -> dict[str, Any]:
    """The function that reads each field of a generated table."""
    # A vector has an accessor that takes an index, and others with these endings.
    return {
        re.sub(r"(?<=.)([A-Z])", r"_\1", name.removesuffix("AsNumpy")).lower(): method
        for name, method in vars(getattr(tflite, table)).items()
        if inspect.isfunction(method) and method.__code__.co_argcount == 1 and not name.endswith(("IsNone", "Length"))
    }


def _options(operator: Any) -> Options:
    kinds = operator.BuiltinOptionsType(), operator.BuiltinOptions2Type()
    table = operator.BuiltinOptions() if kinds[0] else operator.BuiltinOptions2()
    name = _OPTION_TABLES[0].get(kinds[0]) if kinds[0] else _OPTION_TABLES[1].get(kinds[1])
    if table is not None and kinds[1] == _CASE_OPTIONS:
        branches = table.GetVectorAsNumpy(Int32Flags, field_offset(table, 0)) if field_offset(table, 0) else 0
        return Options({"branches": _integers(branches)})
    if table is None or name is None or name == "NONE":
        return Options({})
    reader = getattr(tflite, name)()
    reader.Init(table.Bytes, table.Pos)
    fields = {field: read(reader) for field, read in _accessors(name).items()}
    if name == "FullyConnectedOptions":
        fields["quant_spec"] = bool(field_offset(table, _QUANT_SPEC_FIELD))
    return Options({field: item.tolist() if isinstance(item, np.ndarray) else item for field, item in fields.items()})


@dataclass(frozen=True)
class Blocks:
    """Blockwise quantization: the tensors that hold scales and zero points, and the length of a block."""

    scales: int
    zero_points: int
    size: int


@dataclass(frozen=True)
class Level:
    """One level of a sparse tensor: dense, or compressed into `segments` of `indices`."""

    dense_size: int
    segments: Array | None
    indices: Array | None


@dataclass(frozen=True)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    """`signature` is `shape` with -1 for each size that may vary. `data` is empty unless the tensor is a constant."""

    name: str
    shape: tuple[int, ...]
    signature: tuple[int, ...]
    type_name: str
    data: Array
    is_variable: bool
    is_external: bool
    sparsity: Sparsity | None
    scheme: str = "affine"
    scales: Any = ()
    zero_points: Any = ()
    quantized_dimension: int = 0
    blocks: Blocks | None = None


@dataclass(frozen=True, eq=False)
class Operator:
    """`kind` is the name of a built-in operator or of a custom one. An input of -1 is absent."""

    kind: str
    is_custom: bool
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Options
    custom_options: bytes

    @property
    def subgraphs(self) -> list[int]:
        """The subgraphs that it runs."""
        named = [index for name, index in vars(self.options).items() if name.endswith("subgraph_index")]
        return [*named, *(self.options.branches or ())]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: list[Tensor]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: list[Operator]

    def tensor_names(self) -> list[str]:
        """A distinct name for each tensor. Inputs and outputs have the first claim on one that is repeated."""
        owners: dict[str, int] = {}
        for index in (*self.inputs, *self.outputs, *range(len(self.tensors))):
            owners.setdefault(self.tensors[index].name, index)
        return [
            tensor.name if tensor.name and owners[tensor.name] == index else f"{tensor.name or 'tensor'}#{index}"
            for index, tensor in enumerate(self.tensors)
        ]


@dataclass(frozen=True)
class Signature:
    """An entry point: a subgraph, with names of its own for the tensors at its borders."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


def _index_vector(kind: int, table: Table | None) -> Array | None:
    if table is None:
        return None
    reader = (None, tflite.Int32Vector, tflite.Uint16Vector, tflite.Uint8Vector)[kind]()  # type: ignore[misc]
    reader.Init(table.Bytes, table.Pos)
    return _array(reader.ValuesAsNumpy()).astype(np.int64)


def _sparsity(sparsity: Any, spend: Callable[..., None]) -> Sparsity | None:
    if sparsity is None:
        return None
    spend(sparsity.TraversalOrderLength(), sparsity.BlockMapLength())
    levels = []
    for level in _each(sparsity, "DimMetadata"):
        segments = _index_vector(level.ArraySegmentsType(), level.ArraySegments()) if level.Format() else None
        indices = _index_vector(level.ArrayIndicesType(), level.ArrayIndices()) if level.Format() else None
        spend(*(vector.size for vector in (segments, indices) if vector is not None))
        levels.append(Level(level.DenseSize(), segments, indices))
    return Sparsity(_integers(sparsity.TraversalOrderAsNumpy()), _integers(sparsity.BlockMapAsNumpy()), tuple(levels))


def _quantization(parameters: Any) -> dict[str, Any]:
    if parameters is None:
        return {}
    scheme = _SCHEMES.get(parameters.DetailsType(), "an unknown kind of")
    if scheme == "blockwise":
        return {"scheme": scheme, "blocks": Blocks(*(_integer_field(parameters.Details(), at) for at in range(3)))}
    return {
        "scheme": scheme,
        "scales": _array(parameters.ScaleAsNumpy()),
        "zero_points": _array(parameters.ZeroPointAsNumpy()),
        "quantized_dimension": parameters.QuantizedDimension(),
    }


def _check_indices(indices: tuple[int, ...], count: int, least: int = 0) -> tuple[int, ...]:
    if indices and not least <= min(indices) <= max(indices) < count:
        raise IndexError(f"tensors {list(indices)} are not all among its {count}")
    return indices


class ModelFile:
    """The subgraphs, signatures and metadata buffers of one file."""

    def __init__(self, data: Any) -> None:
        self.data = data
        # Offsets can name the same bytes over and over, so the work is held to the file's size.
        self._budget = _TABLE_COST * len(data) // 4
        with damage_reported("the TFLite file"):
            model = tflite.Model.GetRootAs(data)
            self._buffers = [self._buffer(buffer) for buffer in _each(model, "Buffers")]
            self._codes = list(map(self._code, _each(model, "OperatorCodes")))
            self.subgraphs = list(map(self._subgraph, _each(model, "Subgraphs")))
            self.signatures = dict(map(self._signature, _each(model, "SignatureDefs")))
            self.metadata = {self._name(item.Name()): self._buffers[item.Buffer()] for item in _each(model, "Metadata")}

    def _spend(self, *lengths: int) -> None:
        """Count one table, and the elements that were copied out of it."""
        self._budget -= _TABLE_COST + sum(lengths)
        if self._budget < 0:
            raise ModelError("the TFLite file is damaged: its tables hold more than its size allows")

    def _name(self, raw: bytes | None) -> str:
        self._spend(len(raw or b""))
        return _text(raw)

    def subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < len(self.subgraphs):
            raise ModelError(f"there is no subgraph {index} among the file's {len(self.subgraphs)}")
        return self.subgraphs[index]

    def reachable(self, *indices: int, skip: str = "") -> list[Subgraph]:
        """These subgraphs and all that they may run, other than through the operator `skip`."""
        found: dict[int, Subgraph] = {}
        pending = list(indices)
        while pending:
            if (index := pending.pop()) not in found:
                found[index] = self.subgraph(index)
                pending += [inner for op in found[index].operators if op.kind != skip for inner in op.subgraphs]
        return list(found.values())

    def check_expansion(self, index: int) -> None:
        """Refuse a subgraph that would pass a limit once each subgraph that it runs is written out in its place."""
        sizes: dict[int, int] = {}

        def size(index: int, depth: int) -> int:
            if depth > MAX_NESTING:
                raise ModelError(f"subgraphs are nested deeper than the limit of {MAX_NESTING}")
            if index not in sizes:
                # A loop's body is read again when its sizes turn out to vary.
                sizes[index] = sum(
                    1 + (2 if op.kind == "WHILE" else 1) * sum(size(inner, depth + 1) for inner in op.subgraphs)
                    for op in self.subgraph(index).operators
                )
            return sizes[index]

        if (total := size(index, 0)) > MAX_LAYERS:
            raise ModelError(f"the model's subgraphs expand to {total:,} layers; the limit is {MAX_LAYERS:,}")

    def changes_variables(self, *indices: int) -> bool:
        """Whether a call of one of these subgraphs may assign to a variable, its first value aside."""
        subgraphs = self.reachable(*indices, skip="CALL_ONCE")
        return any(operator.kind == "ASSIGN_VARIABLE" for subgraph in subgraphs for operator in subgraph.operators)

    def uses_variables(self, *indices: int) -> bool:
        operators = (operator for subgraph in self.reachable(*indices) for operator in subgraph.operators)
        return any(operator.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE") for operator in operators)

    def assigns(self, operator: Operator) -> bool:
        return operator.kind == "ASSIGN_VARIABLE" or self.changes_variables(*operator.subgraphs)

    def _buffer(self, buffer: Any) -> Array:
        offset = buffer.Offset()  # Large models keep their weights after the flatbuffer.
        return np.frombuffer(self.data, np.uint8, buffer.Size(), offset) if offset > 1 else _array(buffer.DataAsNumpy())

    def _code(self, code: Any) -> tuple[str, bool]:
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        if number == tflite.BuiltinOperator.CUSTOM:
            return self._name(code.CustomCode()), True
        return OPERATOR_NAMES.get(number, f"built-in operator {number}"), False

    def _subgraph(self, subgraph: Any) -> Subgraph:
        self._spend(subgraph.InputsLength(), subgraph.OutputsLength())
        tensors = list(map(self._tensor, _each(subgraph, "Tensors")))
        return Subgraph(
            tensors,
            _check_indices(_integers(subgraph.InputsAsNumpy()), len(tensors)),
            _check_indices(_integers(subgraph.OutputsAsNumpy()), len(tensors)),
            [self._operator(operator, len(tensors)) for operator in _each(subgraph, "Operators")],
        )

    def _tensor(self, tensor: Any) -> Tensor:
        shape, signature = _integers(tensor.ShapeAsNumpy()), _integers(tensor.ShapeSignatureAsNumpy())
        buffer = tensor.Buffer()
        name = tensor.Name()
        self._spend(len(shape), len(signature), len(name or b""))
        return Tensor(
            _text(name),
            shape,
            signature if len(signature) == len(shape) else shape,
            TYPE_NAMES.get(tensor.Type(), f"number {tensor.Type()}"),
            self._buffers[buffer] if buffer else _array(0),
            bool(tensor.IsVariable()),
            bool(_integer_field(tensor._tab, _EXTERNAL_BUFFER_FIELD)),
            _sparsity(tensor.Sparsity(), self._spend),
            **_quantization(tensor.Quantization()),
        )

    def _operator(self, operator: Any, tensor_count: int) -> Operator:
        kind, is_custom = self._codes[operator.OpcodeIndex()]
        custom = _array(operator.CustomOptionsAsNumpy())
        if is_custom and (offset := operator.LargeCustomOptionsOffset()) > 1:
            custom = np.frombuffer(self.data, np.uint8, operator.LargeCustomOptionsSize(), offset)
        parsed = Operator(
            kind,
            is_custom,
            _check_indices(_integers(operator.InputsAsNumpy()), tensor_count, least=-1),
            _check_indices(_integers(operator.OutputsAsNumpy()), tensor_count),
            _check_indices(_integers(operator.IntermediatesAsNumpy()), tensor_count),
            _options(operator),
            custom.tobytes(),
        )
        lists = (value for value in vars(parsed.options).values() if isinstance(value, Sized))
        self._spend(custom.size, *map(len, (parsed.inputs, parsed.outputs, parsed.intermediates, *lists)))
        return parsed

    def _signature(self, signature: Any) -> tuple[str, Signature]:
        inputs, outputs = (
            {self._name(entry.Name()): entry.TensorIndex() for entry in _each(signature, side)}
            for side in ("Inputs", "Outputs")
        )
        index = signature.SubgraphIndex()
        _check_indices((*inputs.values(), *outputs.values()), len(self.subgraphs[index].tensors))
        return self._name(signature.SignatureKey()), Signature(index, inputs, outputs)
