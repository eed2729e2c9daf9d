"""The types and contents of a file's tensors: quantization, packed integers and sparse storage."""

import math
from typing import Any

import numpy as np

from strop.formats.tflite.file import Sparsity, Subgraph, Tensor, damage_reported
from strop.graph import FLOAT32, Array, Encoding, ModelError, Quantization, TensorType, UnsupportedError, Value
from strop.graph.verify import check_table, check_type

_PLAIN_TYPES = (
    *("BOOL", "FLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128"),
    *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
)
# Weights of these types are widened to bytes: their bits, and the type that then holds them.
_PACKED_TYPES = {"INT4": (4, np.int8), "UINT4": (4, np.uint8), "INT2": (2, np.int8)}
SMALLEST_SCALE = np.finfo(np.float32).tiny


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    if tensor.type_name in _PLAIN_TYPES:
        return np.dtype(tensor.type_name.lower())
    if tensor.type_name == "BFLOAT16":
        import ml_dtypes  # Slow to import, and rarely needed.

        return np.dtype(ml_dtypes.bfloat16)
    if tensor.type_name in _PACKED_TYPES and tensor.data.size:
        return np.dtype(_PACKED_TYPES[tensor.type_name][1])
    only = ", except for weights" if tensor.type_name in _PACKED_TYPES else ""
    raise UnsupportedError(f"the tensor {tensor.name!r} has the type {tensor.type_name}, which is not supported{only}")


def encoding_of(tensor: Tensor) -> Encoding:
    dtype = dtype_of(tensor)
    if tensor.scheme != "affine":
        raise UnsupportedError(f"the tensor {tensor.name!r} has {tensor.scheme} quantization, which is not supported")
    # Converters leave ranges on float tensors, and a scale of 0 on plain integers.
    if dtype.kind not in "iu" or not np.any(tensor.scales):
        return Encoding(dtype)
    scales = np.where(tensor.scales == 0, SMALLEST_SCALE, tensor.scales)  # A channel of zeros has no range.
    axis = tensor.quantized_dimension if len(tensor.shape) > 1 else 0
    try:
        return Encoding(
            dtype, Quantization(scales, tensor.zero_points[: scales.size] if len(tensor.zero_points) else 0, axis)
        )
    except ModelError as error:
        raise ModelError(f"the tensor {tensor.name!r}: {error}") from None


def is_constant(tensor: Tensor) -> bool:
    is_empty = 0 in tensor.shape or tensor.sparsity is not None
    return (bool(tensor.data.size) or tensor.is_external or is_empty) and not tensor.is_variable


def constant_of(tensor: Tensor, subgraph: Subgraph) -> Value:
    """A constant tensor as a value. Its bytes are copied only if they are packed, sparse or misaligned."""
    if tensor.is_external:
        raise UnsupportedError(f"the tensor {tensor.name!r} is kept in an external buffer, which is not supported")
    kind = TensorType(tensor.shape, FLOAT32 if tensor.blocks else encoding_of(tensor))
    check_type(kind)
    with damage_reported(f"the tensor {tensor.name!r}"):
        stored = _stored(tensor)
        return Value(kind, tensor.name, constant=_from_blocks(stored, tensor, subgraph) if tensor.blocks else stored)


def zeros_of(tensor: TensorType, name: str = "") -> Value:
    """A constant of real zeros."""
    check_type(tensor)
    shape = list(map(int, tensor.shape))
    zero = tensor.encoding.encode(np.zeros([1] * tensor.rank, np.float32))
    return Value(tensor, name, constant=np.broadcast_to(zero, shape))


def _stored(tensor: Tensor) -> Array:
    dtype = dtype_of(tensor)
    if tensor.type_name in _PACKED_TYPES:
        elements = _unpacked(tensor.data.view(dtype), _PACKED_TYPES[tensor.type_name][0])
    else:
        elements = np.require(np.frombuffer(tensor.data, dtype, tensor.data.size // dtype.itemsize), requirements="A")
    if tensor.sparsity:
        return _densified(elements, tensor.shape, tensor.sparsity)
    if elements.size < (count := math.prod(tensor.shape)):
        raise ValueError(f"it holds {elements.size} elements, not {count}")
    return elements[:count].reshape(tensor.shape)


def _unpacked(packed: Array, bits: int) -> Array:
    """Fields from the lowest bits up; shifting to the top and back extends their sign."""
    return np.stack([(packed << shift) >> (8 - bits) for shift in range(8 - bits, -1, -bits)], -1).ravel()


def _densified(elements: Array, shape: tuple[int, ...], sparsity: Sparsity) -> Array:
    """Walks all of each level at once. Levels past the tensor's rank run inside blocks."""
    coordinates: list[Array] = []
    count = 1
    for level in sparsity.levels:
        if level.segments is None or level.indices is None:
            if count * level.dense_size > math.prod(shape):
                raise ValueError("its sparse levels are larger than the tensor")
            check_table(TensorType((count * level.dense_size,), np.intp))
            lengths, found = np.full(count, level.dense_size), np.tile(np.arange(level.dense_size), count)
        else:
            lengths, found = np.diff(level.segments), level.indices
            if lengths.size != count or np.any(lengths < 0) or lengths.sum() != found.size:
                raise ValueError("its sparse segments do not fit their indices")
        coordinates = [*(np.repeat(outer, lengths) for outer in coordinates), found]
        count = found.size
    level_of = {axis: level for level, axis in enumerate(sparsity.traversal_order)}
    position = [coordinates[level_of[axis]] for axis in range(len(shape))]
    for block, axis in enumerate(sparsity.block_map, len(shape)):
        position[axis] = position[axis] * sparsity.levels[level_of[block]].dense_size + coordinates[level_of[block]]
    dense = np.zeros(shape, elements.dtype)
    dense[tuple(position)] = elements[:count]
    return dense


def _from_blocks(codes: Array, tensor: Tensor, subgraph: Subgraph) -> Array:
    """Real weights from codes that have a scale for each block of their last axis."""
    assert tensor.blocks
    blocks = codes.reshape(-1, tensor.blocks.size).astype(np.float32)
    if tensor.blocks.zero_points >= 0:
        blocks -= _stored(subgraph.tensors[tensor.blocks.zero_points]).reshape(-1, 1)
    blocks *= _stored(subgraph.tensors[tensor.blocks.scales]).reshape(-1, 1)
    return blocks.reshape(codes.shape)
