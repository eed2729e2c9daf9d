"""The verifier: kernels trust a graph only because it has passed here."""

from collections.abc import Sequence

import numpy as np

from strop.graph.conditions import same
from strop.graph.dims import Expr, symbols_of
from strop.graph.errors import ModelError
from strop.graph.graph import Graph, Node, Value
from strop.graph.limits import MAX_NESTING, MAX_PARTS, MAX_RANK, MAX_TABLE_BYTES, MAX_TENSOR_BYTES, MAX_TENSOR_ELEMENTS
from strop.graph.op import Op
from strop.graph.types import TensorType


def check_type(tensor: TensorType) -> None:
    """Refuse a type that is malformed or past a limit."""
    if tensor.rank > MAX_RANK:
        raise ModelError(f"a tensor has {tensor.rank} dimensions; the limit is {MAX_RANK}")
    nbytes = tensor.dtype.itemsize
    for dim in tensor.shape:
        if not isinstance(dim, Expr):
            if dim < 0:
                raise ModelError(f"{tensor} has a negative size")
            nbytes *= max(dim, 1)
    if nbytes > MAX_TENSOR_BYTES:
        raise ModelError(f"{tensor} takes {nbytes:,} bytes; the limit is {MAX_TENSOR_BYTES:,}")
    if (elements := nbytes // tensor.dtype.itemsize) > MAX_TENSOR_ELEMENTS:
        raise ModelError(f"{tensor} has {elements:,} elements; the limit is {MAX_TENSOR_ELEMENTS:,}")
    if (quantization := tensor.quantization) is None:
        return
    axis, (low, high) = quantization.axis, tensor.encoding.code_range
    zeros = [quantization.zero_point] if axis is None else quantization.zero_point.tolist()
    if min(zeros) < low or max(zeros) > high:
        raise ModelError(f"the zero point {quantization.zero_point} does not fit {tensor.dtype}")
    if axis is not None and not (0 <= axis < tensor.rank and tensor.shape[axis] == len(zeros)):
        raise ModelError(f"{len(zeros)} scales do not fit axis {axis} of {tensor}")


def check_table(tensor: TensorType) -> None:
    """Refuse a large constant that a reader would have to work out from a few numbers in the file."""
    check_type(tensor)
    if (nbytes := int(tensor.nbytes)) > MAX_TABLE_BYTES:
        raise ModelError(f"its table of {tensor} takes {nbytes:,} bytes; the limit is {MAX_TABLE_BYTES:,}")


def check_parts(count: int) -> int:
    """The number of tensors that one layer gives or works through, if it is within the limit."""
    if count > MAX_PARTS:
        raise ModelError(f"{count:,} parts in one layer are past the limit of {MAX_PARTS:,}")
    return count


def infer_types(op: Op, inputs: Sequence[Value]) -> tuple[TensorType, ...]:
    """Run an operator's type rule, on decoded types unless it only moves data."""
    types = [
        value.type if op.moves_data or value.encoding.decoded == value.dtype else TensorType(value.shape, np.float32)
        for value in inputs
    ]
    inferred = op.infer(*types)
    return inferred if isinstance(inferred, tuple) else (inferred,)


def _check_node(node: Node) -> None:
    inferred = infer_types(node.op, node.inputs)
    if len(inferred) != len(node.outputs):
        raise ModelError(f"it has {len(inferred)} outputs, not {len(node.outputs)}")
    for output, expected in zip(node.outputs, inferred, strict=True):
        check_type(output.type)
        re_encoded = not node.op.moves_data and output.encoding.is_real and expected.encoding.is_real
        if output.rank != expected.rank or not (re_encoded or output.encoding == expected.encoding):
            raise ModelError(f"it gives {expected}, not {output.type}")
        for declared, dim in zip(output.shape, expected.shape, strict=True):
            same(declared, dim, "its declared and computed sizes")
        if output.producer is not node:
            raise ModelError(f"its output {output!r} has another producer")


def verify(graph: Graph, *, depth: int = 0) -> None:
    """Raise `ModelError` unless every value is defined once, before its use, with the type that its operator gives."""
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs are nested deeper than the limit of {MAX_NESTING}")
    defined = set(graph.sources)
    for value in graph.sources:
        check_type(value.type)

    def check_use(value: Value) -> None:
        if value.constant is not None:
            check_type(value.type)
            if (value.constant.shape, value.constant.dtype) != (value.shape, value.dtype):
                raise ModelError(f"the constant {value!r} holds {value.constant.dtype}{list(value.constant.shape)}")
        elif value not in defined:
            raise ModelError(f"{value!r} is used before anything computes it")

    for node in graph.nodes:
        try:
            for value in node.inputs:
                check_use(value)
            if not defined.isdisjoint(node.outputs):
                raise ModelError("its output is computed twice")
            for subgraph in node.op.subgraphs:
                verify(subgraph, depth=depth + 1)
            _check_node(node)
        except ModelError as error:
            raise ModelError(f"{node!r}: {error}") from None
        defined.update(node.outputs)
    for value in graph.results:
        check_use(value)
    for state in graph.states:
        if state.next.type != state.current.type or symbols_of(state.current.shape):
            raise ModelError(f"the state {state.current!r} must keep one fixed type, but becomes {state.next.type}")
        if (state.initial.shape, state.initial.dtype) != (state.current.shape, state.current.dtype):
            raise ModelError(f"the state {state.current!r} starts as {state.initial.dtype}{list(state.initial.shape)}")
