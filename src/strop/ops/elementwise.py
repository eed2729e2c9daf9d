"""Operators that compute each output element from the input elements at the same place."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.graph import Array, Bindings, Dim, Encoding, ModelError, Node, Op, TensorType, Undecided, dims
from strop.graph.conditions import broadcast
from strop.ops.functions import FUNCTIONS
from strop.ops.numpy_math import NUMPY

_KINDS = {"real": "fc", "number": "fciu", "bits": "biu", "any": "fciub"}


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    low, high = dims.bounds(a)
    if low < 0 <= high and b > 0:  # As in a convolution's (length - window) / stride.
        return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "identity": lambda a: a,
    "neg": operator.neg,
    "abs": lambda a: dims.maximum(a, -a),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncated_quotient,
    "floor_div": operator.floordiv,
    "floor_mod": operator.mod,
    "remainder": lambda a, b: a - b * _truncated_quotient(a, b),
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "equal": lambda a, b: a >= b and a <= b,
    "not_equal": lambda a, b: a < b or a > b,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "where": lambda condition, a, b: a if condition else b,
}


class Pointwise(Op):
    """An operator that fuses into chains and epilogues, because `apply` works with any backend's primitives."""

    def apply(self, m: Any, operands: Sequence[Any], inputs: Sequence[Encoding], output: Encoding) -> Any:
        """The result before it is rounded for storage.

        A quantized operand or result is a float32 count of steps from its zero point. Quantization is per tensor.
        """
        raise NotImplementedError

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        def working(value: Any) -> Encoding:
            return Encoding(np.float32) if value.type.is_per_axis else value.encoding

        operands = [
            value.encoding.centred(array).astype(np.float32)
            if working(value).quantization
            else value.encoding.decode(array)
            for value, array in zip(node.inputs, arrays, strict=True)
        ]
        output = node.output
        result = np.asarray(self.apply(NUMPY, operands, list(map(working, node.inputs)), working(output)))
        return [output.encoding.round(result) if working(output).quantization else output.encoding.encode(result)]


def rescale(numerator: float, denominator: float = 1.0) -> float:
    """A quantization multiplier: formed in float64 and rounded once to float32."""
    return float(np.float32(numerator / denominator))


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """A function from `FUNCTIONS`, with broadcasting. `identity` changes only the encoding."""

    function: str
    parameters: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return self.function.title().replace("_", "")

    def infer(self, *inputs: TensorType) -> TensorType:
        if (function := FUNCTIONS.get(self.function)) is None:
            raise ModelError(f"unknown function {self.function!r}; known are {', '.join(sorted(FUNCTIONS))}")
        if len(inputs) != function.arity:
            raise ModelError(f"it takes {function.arity} inputs, got {len(inputs)}")
        if self.function == "where" and inputs[0].dtype != np.bool_:
            raise ModelError(f"the condition must be bool, got {inputs[0].dtype}")
        dtypes = {tensor.dtype for tensor in inputs[self.function == "where" :]}
        dtype = inputs[-1].dtype
        if len(dtypes) > 1 or dtype.kind not in _KINDS[function.domain]:
            raise ModelError(f"it needs {function.domain} inputs of one dtype, got {', '.join(map(str, inputs))}")
        return TensorType(broadcast(*(tensor.shape for tensor in inputs)), np.bool_ if function.is_predicate else dtype)

    def reference(self, *inputs: Array) -> Array:
        return FUNCTIONS[self.function].formula(NUMPY, *inputs, *self.parameters)

    def apply(self, m: Any, operands: Sequence[Any], inputs: Sequence[Encoding], output: Encoding) -> Any:
        scales = [encoding.quantization.scale if encoding.quantization else None for encoding in inputs]
        scale = output.quantization.scale if output.quantization else None
        if scale and all(scales):
            # These never leave steps, so that every backend rounds alike.
            first, last = inputs[0].quantization, inputs[-1].quantization
            assert first and last
            if self.function in ("add", "sub"):
                sign = 1 if self.function == "add" else -1
                return operands[0] * rescale(first.scale, scale) + operands[1] * rescale(sign * last.scale, scale)
            if self.function == "mul":
                return operands[0] * operands[1] * rescale(first.scale * last.scale, scale)
            if self.function == "identity":
                return operands[0] if first.scale == scale else operands[0] * rescale(first.scale, scale)
        reals = [operand * step if step else operand for operand, step in zip(operands, scales, strict=True)]
        result = FUNCTIONS[self.function].formula(m, *reals, *self.parameters)
        return result / scale if scale else result

    def symbolic(self, *inputs: Array) -> Array:
        if self.function not in _SYMBOLIC:
            raise Undecided(f"{self.name} has no symbolic form")
        return np.asarray(np.frompyfunc(_SYMBOLIC[self.function], len(inputs), 1)(*inputs), object)


@dataclass(frozen=True)
class Cast(Pointwise):
    """The same numbers in another dtype. Floats become integers by truncation, saturating, with NaN as 0."""

    dtype: np.dtype[Any]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def reference(self, x: Array) -> Array:
        return NUMPY.cast(x, self.dtype)

    def apply(self, m: Any, operands: Sequence[Any], inputs: Sequence[Encoding], output: Encoding) -> Any:
        source, target = inputs[0].quantization, output.quantization
        result = m.cast(operands[0] * source.scale if source else operands[0], Encoding(self.dtype).decoded)
        return result / target.scale if target else result

    def symbolic(self, *inputs: Array) -> Array:
        if self.dtype not in (np.int32, np.int64):
            raise Undecided(f"sizes cannot be held in {self.dtype}")
        return inputs[0]


@dataclass(frozen=True)
class Reinterpret(Op):
    """The same codes under another quantization, or under none."""

    encoding: Encoding
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype != self.encoding.dtype:
            raise ModelError(f"{x} cannot be read as {self.encoding}")
        return x.with_encoding(self.encoding)

    def reference(self, x: Array) -> Array:
        return x
