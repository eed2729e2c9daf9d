"""A group's tail: applying its pointwise nodes to a result in registers, and storing what comes out."""

from dataclasses import dataclass
from math import prod

import numpy as np

from strop.backends.gpu.kernels.codes import round_steps, to_stored, to_working, zero_point
from strop.backends.gpu.kernels.kernel import Kernel
from strop.backends.gpu.language import INT, Var, offset_of
from strop.graph import FLOAT32, Encoding, Node, Value
from strop.graph.dims import static
from strop.ops.elementwise import Pointwise, Reinterpret
from strop.plan.fusion import Group
from strop.plan.tails import Table, broadcast_runs, tail_steps


@dataclass(frozen=True)
class _Rounded:
    """A tensor's elements in both forms. The compiler drops whichever nothing reads."""

    stored: Var
    working: Var
    encoding: Encoding


class Epilogue:
    """Stores a kernel's results through the group's tail, keeping every rounding that separate layers would make.

    The output is seen as a matrix whose columns are its axes from `axis` on, by default the last one.
    A vector lies along a row.
    """

    def __init__(self, k: Kernel, group: Group, axis: int | None = None) -> None:
        self.k, self.group = k, group
        self.shape = static(group.output.shape)
        self.axis = max(len(self.shape) - 1, 0) if axis is None else axis
        self.rows, self.columns = prod(self.shape[: self.axis]), prod(self.shape[self.axis :])
        self._steps = tail_steps(group)

    def store_real(self, result: Var, row: str, column: str) -> None:
        """The head's result as real numbers, or plain integers."""
        quantization = self.head.quantization
        self.store_working(result / quantization.scale if quantization else result, row, column)

    def store_working(self, result: Var, row: str, column: str) -> None:
        """The same, but in unrounded steps if it is quantized."""
        self._finish({self.head: self._round(result, self.head.encoding)}, row, column, result.lanes)

    def store_codes(self, stored: Var, row: str, column: str) -> None:
        """The head's result as memory would hold it."""
        self._finish({self.head: _from_stored(stored, self.head.encoding)}, row, column, stored.lanes)

    def store_tail(self, row: str, column: str, lanes: int) -> None:
        """For a group without a head."""
        self._finish({}, row, column, lanes)

    @property
    def head(self) -> Value:
        assert self.group.head is not None
        return self.group.head.output

    def _finish(self, known: dict[Value, _Rounded], row: str, column: str, lanes: int) -> None:
        for value in self.group.side_inputs:
            known[value] = self._load(value, row, column, lanes)
        for node, table in self._steps.items():
            known[node.output] = self._look_up(node, table, known) if table else self._apply(node, known)
        target = self.k.tensor(self.group.output) + offset_of([row, column], [self.columns, 1])
        target.store(known[self.group.output].stored.splat(lanes))

    def _load(self, value: Value, row: str, column: str, lanes: int) -> _Rounded:
        if value.constant is not None and value.type.is_per_axis:
            pointer, encoding = self.k.constant(value.encoding.decode(value.constant)), FLOAT32
        else:
            pointer, encoding = self.k.tensor(value), value.encoding
        varies = any(varies for _, varies in broadcast_runs(value, self.shape, self.axis, len(self.shape)))
        runs = broadcast_runs(value, self.shape, 0, self.axis)
        stride = self.columns if varies else 1
        for (length, moves), at in zip(runs[::-1], self.k.unravel(row, static(n for n, _ in runs))[::-1], strict=True):
            if moves:
                pointer, stride = pointer + offset_of([at], [stride]), stride * int(length)
        return _from_stored((pointer + column).load(lanes) if varies else pointer.load(), encoding)

    def _look_up(self, node: Node, table: Table, known: dict[Value, _Rounded]) -> _Rounded:
        """A table gives the reference's bits however the device approximates a function."""
        k, output, operand = self.k, node.output.encoding, known[table.source]
        lowest, highest = operand.encoding.code_range
        low, high = int(table.entries[0]), int(table.entries[-1])
        is_clamp = np.array_equal(table.entries, np.clip(np.arange(lowest, highest + 1), low, high))
        if is_clamp and operand.encoding == output:
            steps = k.math.minimum(k.math.maximum(operand.working, low - zero_point(output)), high - zero_point(output))
            return _Rounded(to_stored(k, steps, output), steps, output)
        return _from_stored(k.constant(table.entries).pick(operand.stored.to(INT) - lowest), output)

    def _apply(self, node: Node, known: dict[Value, _Rounded]) -> _Rounded:
        k, output = self.k, node.output.encoding
        operands = [known[value] for value in node.inputs]
        if isinstance(node.op, Reinterpret):
            return _from_stored(operands[0].stored, output)
        assert isinstance(node.op, Pointwise)
        result = node.op.apply(k.math, [x.working for x in operands], [x.encoding for x in operands], output)
        return self._round(result, output)

    def _round(self, result: Var, encoding: Encoding) -> _Rounded:
        working = round_steps(self.k, result, encoding) if encoding.quantization else result
        stored = to_stored(self.k, working, encoding)
        return _from_stored(stored, encoding) if encoding.is_half else _Rounded(stored, working, encoding)


def _from_stored(stored: Var, encoding: Encoding) -> _Rounded:
    return _Rounded(stored, to_working(stored, encoding), encoding)
