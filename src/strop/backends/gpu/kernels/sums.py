"""The arithmetic of a convolution or matrix product: in floats, or exactly in integers."""

from math import prod

import numpy as np

from strop.backends.gpu.kernels.codes import centred, to_working
from strop.backends.gpu.kernels.epilogue import Epilogue
from strop.backends.gpu.kernels.kernel import Kernel
from strop.backends.gpu.language import FLOAT, INT, LONG, Pointer, Var
from strop.graph import Array, Encoding, Node
from strop.graph.dims import static
from strop.ops.contraction import Contraction, MatMul


def _largest_step(encoding: Encoding) -> int:
    zeros = encoding.quantization.zero_point if encoding.quantization else 0
    return max(int(np.abs(limit - np.asarray(zeros)).max()) for limit in encoding.code_range)


class Sums:
    """Loads operands in the dtype of the sums, and turns finished sums into the head's result."""

    def __init__(self, k: Kernel, node: Node) -> None:
        assert isinstance(node.op, Contraction)
        self.k, self.node, self.op = k, node, node.op
        self.x, self.w = node.inputs[:2]
        self.is_integer = self.x.dtype.kind in "iu"
        self.is_scaled = self.op.is_integer(node)
        self.weights_encoding = self.w.encoding
        bias = node.inputs[2].constant if node.inputs[2:] else None
        self._units = self.op.integer_bias(node, bias) if self.is_scaled and bias is not None else None
        self.dtype = self._integer_dtype() if self.is_integer else self.x.encoding.decoded
        self._bias = None if self._units is None else k.constant(self._units.astype(self.dtype))
        multiplier = self.op.multiplier(node) if self.is_scaled else None
        self._multipliers = (
            None if multiplier is None else k.constant(np.resize(multiplier, int(node.output.shape[-1])))
        )

    def _integer_dtype(self) -> np.dtype[np.generic]:
        """int32 unless a sum could leave it. A plain int32 result wraps anyway."""
        if not self.is_scaled:
            return INT
        if self.node.inputs[2:] and self._units is None:
            return LONG
        length = int(self.w.shape[-2]) if isinstance(self.op, MatMul) else prod(static(self.w.shape[1:]))
        bias = 0 if self._units is None else int(np.abs(self._units).max(initial=0))
        return INT if length * _largest_step(self.x.encoding) * _largest_step(self.w.encoding) + bias < 2**31 else LONG

    def fixed_weights(self) -> Array:
        """Constant weights to be packed. Integers lose their zero points here, and `weights` follows that."""
        assert self.w.constant is not None
        if not self.is_integer:
            return self.w.constant
        steps = self.w.encoding.centred(self.w.constant)
        dtype = np.min_scalar_type(min(int(steps.min(initial=0)), -1 - int(steps.max(initial=0))))
        self.weights_encoding = Encoding(dtype)
        return steps.astype(dtype)

    def data(self, stored: Var) -> Var:
        return self._operand(stored, self.x.encoding)

    def weights(self, source: Pointer, lanes: int) -> Var:
        return self._operand(source.load(lanes), self.weights_encoding)

    def _operand(self, stored: Var, encoding: Encoding) -> Var:
        return (centred(stored, encoding) if self.is_integer else to_working(stored, encoding)).to(self.dtype)

    def initial(self, column: str, lanes: int) -> Var:
        """The bias, as a variable to add to."""
        if self._bias is not None:
            return (self._bias + column).load(lanes)
        if bias := self.node.inputs[2:]:
            return self._operand((self.k.tensor(bias[0]) + column).load(lanes), bias[0].encoding)
        return self.k.number(0, self.dtype, lanes)

    def accumulate(self, total: Var, x: Var, w: Var) -> None:
        if self.is_integer:
            total.assign(total + x * w)
        else:
            total.assign(self.k.call("fma", x, w, total))

    def store(self, epilogue: Epilogue, total: Var, row: str, column: str) -> None:
        if self._multipliers is None:
            epilogue.store_real(total, row, column)
        else:
            epilogue.store_working(total.to(FLOAT) * (self._multipliers + column).load(total.lanes), row, column)
