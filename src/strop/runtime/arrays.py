"""Turning arrays as users have them into the ones that a model takes."""

from typing import Any

import numpy as np

from strop.graph import Array, Expr, InputError, Shape, TensorType


def _as_array(name: str, given: Any) -> Array:
    try:
        is_foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray | np.generic)
        array = np.from_dlpack(given) if is_foreign else np.asarray(given)
    except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as error:
        raise InputError(f"input {name!r} cannot be read as an array from {type(given).__name__}: {error}") from None
    if array.dtype.kind in "OSU":
        hint = "; Model.run takes inputs by name" if isinstance(given, dict) else ""
        raise InputError(f"input {name!r} takes an array of numbers, got {type(given).__name__}{hint}")
    return array


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or "float" in dtype.name


def _advice(tensor: TensorType) -> str:
    if (quantization := tensor.quantization) is None or tensor.is_per_axis:
        return f"convert it with x.astype(np.{tensor.dtype}) if that is what you mean"
    low, high = tensor.encoding.code_range
    codes = f"np.rint(x / {quantization.scale:.9g}) + {quantization.zero_point}"
    cast = f".astype(np.{tensor.dtype})"
    return f"if these are codes use x{cast}, or quantize real values with np.clip({codes}, {low}, {high}){cast}"


def _converted(name: str, array: Array, tensor: TensorType, is_typed: bool) -> Array:
    """The array in the input's dtype, where that keeps its meaning. Python's own numbers have no type to keep."""
    given, wanted = array.dtype.newbyteorder("="), tensor.dtype
    if given == wanted or (array.size == 0 and not is_typed):
        return array.astype(wanted, order="C", copy=False)
    if _is_float(wanted) and (_is_float(given) or (given.kind in "iu" and not is_typed)):
        with np.errstate(over="ignore"):
            return array.astype(wanted, order="C")
    # Integers of another type may be real values, or codes for another zero point.
    if wanted.kind in "iub" and given.kind in "iub" and not (tensor.quantization and is_typed):
        converted = array.astype(wanted, order="C")
        if np.array_equal(converted, array):
            return converted
        raise InputError(f"input {name!r} takes {wanted}, which cannot hold values from {array.min()} to {array.max()}")
    raise InputError(f"input {name!r} takes {tensor.encoding}, got {given}; {_advice(tensor)}")


def to_input(name: str, given: Any, tensor: TensorType) -> Array:
    """A contiguous, aligned array of the input's dtype. It is the caller's own array where that already is one."""
    array = given
    if type(given) is not np.ndarray or given.dtype != tensor.dtype:
        is_typed = hasattr(given, "dtype") or not isinstance(given, list | tuple | int | float | range)
        array = _converted(name, _as_array(name, given), tensor, is_typed)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _fits(shape: tuple[int, ...], tensor: TensorType) -> bool:
    return len(shape) == tensor.rank and all(
        isinstance(dim, Expr) or dim == size for dim, size in zip(tensor.shape, shape, strict=True)
    )


def _hint(shape: tuple[int, ...], tensor: TensorType) -> str:
    for resized, code, reason in [
        (shape, "x", ""),
        ((1, *shape), "x[None]", "the batch axis is missing"),
        (shape[1:] if shape[:1] == (1,) else shape, "x[0]", "it has a batch axis too many"),
    ]:
        if _fits(resized, tensor):
            return f"; {reason}: try {code}"
        if len(resized) >= 3:
            for moved, axes, layout in [
                ((resized[0], *resized[2:], resized[1]), "1, -1", "last"),
                ((resized[0], resized[-1], *resized[1:-1]), "-1, 1", "first"),
            ]:
                if _fits(moved, tensor):
                    reasons = " and ".join(filter(None, [reason, f"the model takes channels {layout}"]))
                    return f"; {reasons}: try np.moveaxis({code}, {axes})"
    if shape and _fits((1, *shape[1:]), tensor):
        return "; the model takes one item at a time"
    return ""


def check_shape(name: str, shape: tuple[int, ...], tensor: TensorType) -> None:
    if not _fits(shape, tensor):
        raise InputError(f"input {name!r} takes shape {list(tensor.shape)}, got {list(shape)}{_hint(shape, tensor)}")


def check_buffer(name: str, buffer: Any, dtype: np.dtype[Any], shape: Shape) -> None:
    """Refuse a buffer that cannot take this output."""
    wanted = f"{dtype}{list(shape)}"
    if not isinstance(buffer, np.ndarray) or not buffer.flags.writeable:
        received = "a read-only array" if isinstance(buffer, np.ndarray) else type(buffer).__name__
        raise InputError(f"out[{name!r}] must be a writable NumPy array of {wanted}, got {received}")
    if (buffer.dtype, buffer.shape) != (dtype, shape):
        raise InputError(f"out[{name!r}] must be {wanted}, got {buffer.dtype}{list(buffer.shape)}")
