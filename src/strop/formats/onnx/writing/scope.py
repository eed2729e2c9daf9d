"""Which tensors of the file hold a graph's values.

A value may exist in several forms: as stored or as real numbers, and with its axes in any order. Forms
are made when they are first needed, so a transposition is written only where the layout really changes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from strop.formats.onnx.writing.emitter import Emitter, Names, Term, type_code
from strop.graph import Encoding, Graph, Node, Quantization, Shape, UnsupportedError, Value

Order: TypeAlias = tuple[int, ...]
"""The value's axis at each axis of a form."""
Spelling = TypeVar("Spelling", bound=Callable[..., Any])

SPELLINGS: dict[type, Callable[..., Any]] = {}


def spells(*kinds: type) -> Callable[[Spelling], Spelling]:
    """Register `function(scope, node, op, *inputs)`, which returns its outputs in plain order or `put`s them."""

    def register(function: Spelling) -> Spelling:
        SPELLINGS.update(dict.fromkeys(kinds, function))
        return function

    return register


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


def describe(name: str, dtype: np.dtype[Any], shape: Shape | None) -> ValueInfoProto:
    sizes = None if shape is None else [size if isinstance(size, int) else _symbol_name(size) for size in shape]
    return helper.make_tensor_value_info(name, type_code(dtype), sizes)


def _symbol_name(size: Any) -> str | None:
    return None if "#" in (size.name or "#") else size.name


class Scope(Emitter):
    """Writes one graph. `refused` collects the whole file's layers that cannot be written, by reason."""

    def __init__(self, file: Names, outer: Scope | None = None) -> None:
        super().__init__(file, outer)
        self.outer = outer
        self.refused: dict[str, list[str]] = outer.refused if outer else {}
        self._forms: dict[Value, dict[tuple[Order, bool], Term]] = {}
        self._codes: dict[tuple[str, Encoding], Term] = {}

    def order_of(self, *values: Value) -> Order:
        """The order in which the first computed value of the highest rank was made."""
        rank = max(value.rank for value in values)
        made = (self._forms[value] for value in values if value.rank == rank and value.constant is None)
        return next((next(iter(forms))[0] for forms in made), plain(rank))

    def put(self, value: Value, term: Term, order: Order | None = None, *, real: bool = True) -> None:
        """Record a result, given as real numbers or as stored. Half-precision results are rounded only if needed so."""
        order = plain(value.rank) if order is None else order
        if real and is_paired(value):
            self._forms[value] = {(order, True): self._rounded(term, value.encoding, order)}
        elif real and value.quantization:
            self._forms[value] = {(order, False): self._quantized(term, value.encoding, order)}
        else:
            self._forms[value] = {(order, real and value.encoding.is_half): term}

    def relabel(self, value: Value, source: Value, permutation: Order) -> None:
        """Record that `value` is `source` transposed."""
        forms = self._forms[source].items()
        self._forms[value] = {(tuple(map(permutation.index, order)), real): term for (order, real), term in forms}

    def get(self, value: Value, order: Order | None = None, *, real: bool = True) -> Term:
        """A form of a value. If `order` has more axes than the value, that gets leading ones."""
        order = plain(value.rank) if order is None or not value.rank else order
        order = plain(value.rank) if order == plain(len(order)) else order
        real = real and value.encoding.decoded != value.dtype
        forms = self._forms.setdefault(value, {})
        if (order, real) not in forms:
            forms[order, real] = self._make(value, order, real)
        return forms[order, real]

    def _make(self, value: Value, order: Order, real: bool) -> Term:
        encoding, forms, added = value.encoding, self._forms[value], len(order) - value.rank
        if value.constant is not None:
            array = value.constant[(None,) * added].transpose(order) if order else value.constant
            if real and value.quantization and value.dtype not in (np.int8, np.uint8, np.int16, np.uint16, np.int32):
                return self.constant(encoding.decode(value.constant)[(None,) * added].transpose(order))
            if real and _written(encoding) != encoding:
                array, encoding = array.view(np.uint8) ^ 128, _written(encoding)
            stored = self.file.constant(np.asarray(array), value.name)
            return self._decoded(stored, encoding, order, added) if real else stored
        if (order, False) in forms:
            decoded = self._decoded(forms[order, False], encoding, order, added)
            return decoded if _written(encoding) == encoding else self._rounded(decoded, encoding, order)
        made, made_real = next(iter(forms))
        if not real and (made_real or is_paired(value)):
            decoded = self.get(value, order)
            return self._quantized(decoded, encoding, order) if value.quantization else self.cast(decoded, value.dtype)
        if added:
            moved = self.op("Transpose", self.op("Unsqueeze", self.get(value, real=real), plain(added)), perm=order)
        else:
            moved = self.op("Transpose", self.get(value, made, real=real), perm=[made.index(axis) for axis in order])
        # In QDQ form even a move stands between a DequantizeLinear and a QuantizeLinear.
        return self._rounded(moved, encoding, order) if is_paired(value) and not added else moved

    def _rounded(self, real: Term, encoding: Encoding, order: Order) -> Term:
        codes = self._quantized(real, _written(encoding), order)
        rounded = self._decoded(codes, _written(encoding), order, 0)
        self._codes[rounded.name, _written(encoding)] = codes
        return rounded

    def _operands(self, encoding: Encoding, order: Order, added: int = 0) -> tuple[Term, Term, int | None]:
        quantization = encoding.quantization
        assert quantization is not None
        axis = None if quantization.axis is None else order.index(quantization.axis + added)
        return (
            self.constant(quantization.scale, np.float32),
            self.constant(quantization.zero_point, encoding.dtype),
            axis,
        )

    def _decoded(self, stored: Term, encoding: Encoding, order: Order, added: int) -> Term:
        if encoding.quantization is None:
            return self.cast(stored, encoding.decoded)
        scale, zero_point, axis = self._operands(encoding, order, added)
        return self.op("DequantizeLinear", stored, scale, zero_point, dtype=np.float32, axis=axis)

    def _quantized(self, real: Term, encoding: Encoding, order: Order) -> Term:
        if (real.name, encoding) in self._codes:
            return self._codes[real.name, encoding]
        scale, zero_point, axis = self._operands(encoding, order)
        if encoding.dtype.itemsize <= 2:
            return self.op("QuantizeLinear", real, scale, zero_point, dtype=encoding.dtype, axis=axis)
        if axis is not None:
            raise UnsupportedError(f"QuantizeLinear cannot give {encoding}")
        return self.cast(self.rint(real / scale), encoding.dtype) + zero_point

    def run(self, graph: Graph, inputs: Sequence[Term]) -> list[Term]:
        """Write a graph's nodes here, and give its outputs as stored."""
        for value, term in zip(graph.inputs.values(), inputs, strict=True):
            self.put(value, term, real=False)
            self.bind(value.shape, term)
        for node in graph.nodes:
            self.label = node.layers[0] if node.layers else ""
            try:
                self._write(node)
            except UnsupportedError as error:
                self.refused.setdefault(str(error), []).extend(node.layers or [node.op.name])
                self.file.current = self
                for output in node.outputs:
                    self.put(output, Term(self.file, "", output.dtype), real=False)
            for output in node.outputs if node.op.defines else ():
                fresh = tuple(size if size in node.op.defines else 0 for size in output.shape)
                self.bind(fresh, self.get(output, real=False))
        return [self.get(value, real=False) for value in graph.outputs.values()]

    def _write(self, node: Node) -> None:
        spelling = next((SPELLINGS[kind] for kind in type(node.op).__mro__ if kind in SPELLINGS), None)
        if spelling is None:
            raise UnsupportedError(f"ONNX has no operator like {node.op.name}")
        results = spelling(self, node, node.op, *node.inputs)
        for output, term in zip(node.outputs, [results] if isinstance(results, Term) else results or (), strict=False):
            self.put(output, term, real=term.dtype != output.dtype)

    def formal(self, dtype: np.dtype[Any]) -> Term:
        """An input of this subgraph."""
        return Term(self.file, self.file.fresh("input"), dtype)

    def close(self, inputs: Sequence[tuple[Term, Shape | None]], outputs: Sequence[Term]) -> GraphProto:
        """This subgraph, after which nodes go to the outer graph again."""
        assert self.outer is not None
        results = [self.op("Identity", term) for term in outputs]  # An output must be computed inside.
        self.file.current = self.outer
        return helper.make_graph(
            self.nodes,
            self.file.fresh("subgraph"),
            [describe(term.name, term.dtype, shape) for term, shape in inputs],
            [describe(term.name, term.dtype, None) for term in results],
        )


def is_paired(value: Value) -> bool:
    """Whether a value's codes survive being dequantized and quantized again."""
    return value.quantization is not None and value.dtype.itemsize <= 2


def _written(encoding: Encoding) -> Encoding:
    """Inner int8 tensors are written as uint8.

    On x86, ONNX Runtime runs many int8 layers in floats, and without VNNI it saturates sums over int8 weights.
    """
    old = encoding.quantization
    if old is None or encoding.dtype != np.int8:
        return encoding
    return Encoding(np.uint8, Quantization(old.scale, old.zero_point + 128, old.axis))
