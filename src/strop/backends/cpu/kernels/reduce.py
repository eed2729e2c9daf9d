"""Reductions and arg-max along any axes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.emit.values import DType
from strop.backends.cpu.kernels.codes import to_real, zero_point
from strop.backends.cpu.kernels.epilogue import Epilogue
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_per_axis
from strop.backends.cpu.kernels.lines import Lines, LineSweep, split_axes
from strop.graph import FLOAT32, Encoding, Node, TensorType, Value
from strop.graph.dims import product, typical
from strop.ops.functions import FUNCTIONS
from strop.ops.reduction import ArgReduce, Reduce, extreme
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, rule
from strop.plan.fusion import Group
from strop.plan.tails import columns_axis

_PARTS = 8
"""A few long lines are folded in this many pieces, whatever the number of threads, and those are then combined."""
_MOST_LINES_TO_CUT = 512
_LEAST_STEPS_TO_CUT = 1024
_LEAST_ELEMENTS_TO_CUT = 40_000


@dataclass(frozen=True)
class ReduceOfFunction(Reduce):
    """Reduces a unary function of its float32 input."""

    term: str = "identity"


@rule(Match(Reduce, Match(("square", "abs", "exp"), "x", name="term")))
def _reduce_without_storing(g: Rewriter, node: Any, term: Any, x: Value) -> Value | None:
    """Norms take one pass. A function that can join the layer before it stays there."""
    if type(node.op) is not Reduce or node.op.function not in ("sum", "mean") or (x.producer and g.is_sole(x)):
        return None
    if any(value.encoding != FLOAT32 for value in (x, term.output, node.output)):
        return None
    return g.apply(ReduceOfFunction(node.op.function, node.op.axes, term.op.function), x)


def _comparable(lines: Lines, stored: Var) -> Var:
    """Codes are ordered like the numbers that they stand for."""
    return lines.real(stored) if lines.encoding.is_half else stored


def _comparable_dtype(encoding: Encoding) -> DType:
    return encoding.decoded if encoding.is_half else encoding.dtype


def _fold(lines: Lines, function: str, dtype: DType, term: Callable[[Var], Var]) -> list[Var]:
    k = lines.k
    if function in ("max", "min"):
        combine, identity = getattr(k.math, f"{function}imum"), extreme(dtype, lowest=function == "max")
    else:
        combine, identity = (operator.mul, 1) if function == "prod" else (operator.add, 0)
    return lines.fold(lambda stored, _: term(stored), combine, k.full(identity, dtype))


def _find(lines: Lines, op: ArgReduce) -> list[Var]:
    k, missing = lines.k, -1 if op.last else np.iinfo(np.int32).max

    def position(stored: Var, at: Index, best: Var) -> Var:
        x = _comparable(lines, stored)
        return k.select((x == best) | (x != x) if x.is_float else x == best, lines.positions(at, x), missing)

    best = _fold(lines, op.function, _comparable_dtype(lines.encoding), partial(_comparable, lines))
    found = lines.fold(position, k.max if op.last else k.min, k.full(missing, np.int32), best)
    return [index.to(np.int64) for index in found]


class _Reduction:
    """Folds lines into totals of `dtype`, and turns those into results."""

    def __init__(self, node: Node, op: Reduce) -> None:
        self.function, self.given, self.wanted = op.function, node.inputs[0].encoding, node.output.encoding
        self.term = op.term if isinstance(op, ReduceOfFunction) else "identity"
        self.length = product(node.inputs[0].shape[axis] for axis in op.axes)
        self.is_exact = op.function in ("sum", "mean") and bool(self.given.quantization and self.wanted.quantization)
        if self.is_exact:
            fits = isinstance(self.length, int) and self.length * 256**self.given.dtype.itemsize < 2**31
            self.dtype: DType = np.dtype(np.int32 if fits else np.int64)
        elif op.function in ("max", "min"):
            self.dtype = _comparable_dtype(self.given)
        elif op.function == "mean" and not self.given.is_real:
            self.dtype = np.dtype(f"{self.given.dtype.kind}8")
        else:
            self.dtype = self.given.decoded

    def totals(self, lines: Lines, are_totals: bool = False) -> list[list[Var]]:
        """Of the input, or of totals that are themselves stored in lines."""
        term = partial(FUNCTIONS["identity" if are_totals else self.term].formula, lines.k.math)
        keeps_codes = self.is_exact or self.function in ("max", "min")
        decode = partial(_comparable, lines) if keeps_codes else lines.real
        return [_fold(lines, self.function, self.dtype, lambda stored: term(decode(stored)).to(self.dtype))]

    def result(self, k: Kernel, total: Var) -> Var:
        """As the epilogue takes it; in steps of the output if the reduction `is_exact`."""
        length = k.index(k.size(self.length))
        if self.is_exact:
            assert self.given.quantization and self.wanted.quantization
            ratio = self.given.quantization.scale / self.wanted.quantization.scale
            count = k.size(self.length) if self.function == "mean" else 1
            factor = (ratio / count.to(np.float64)).to(np.float32) if isinstance(count, Var) else ratio / max(count, 1)
            with k.late_numbers():
                return (total - (length * zero_point(self.given)).to(self.dtype)).to(np.float32) * factor
        if self.function == "mean":
            return k.math.divide(total, length.to(self.dtype).splat(total.lanes)).to(self.given.decoded)
        is_codes = self.function in ("max", "min") and self.given.quantization is not None
        return to_real(k, total, self.given) if is_codes and self.wanted != self.given else total


def _is_worth_cutting(node: Node, op: Reduce) -> bool:
    x, folded = node.inputs[0], split_axes(node.inputs[0], op.axes)[1]
    steps = typical(product(size for size, _ in folded)) // (8 if folded[-1][1] == 1 else 1)
    is_long = steps >= _LEAST_STEPS_TO_CUT and typical(folded[0][0]) >= 8 * _PARTS
    are_few = typical(node.output.type.size, 1) <= _MOST_LINES_TO_CUT
    return is_long and are_few and typical(x.type.size) >= _LEAST_ELEMENTS_TO_CUT


def _reduce(group: Group, node: Node, op: Reduce, machine: Machine) -> list[Kernel]:
    reduction, (x,), axes, steps = _Reduction(node, op), node.inputs, op.axes, []
    if _is_worth_cutting(node, op):
        first = LineSweep(machine, "reduce", x, axes, 0, 1, _PARTS)
        x, axes = Value(TensorType((_PARTS, *node.output.shape), reduction.dtype)), (0,)
        for (totals,), places in first.results(reduction.totals):
            for total, place in zip(totals, places, strict=True):
                (first.k.output(x) + first.flat_index(place)).store(total, place.count)
        steps.append(first.k)
    sweep = LineSweep(machine, "reduce", x, axes, columns_axis(group) + len(steps), 1)
    epilogue = Epilogue(sweep.k, group, sweep.columns_axis - len(steps))
    for (totals,), places in sweep.results(partial(reduction.totals, are_totals=bool(steps))):
        epilogue.store([reduction.result(sweep.k, total) for total in totals], places, in_steps=reduction.is_exact)
    return [*steps, sweep.k]


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None
    op = group.head.op
    if isinstance(op, Reduce):
        return _reduce(group, group.head, op, machine)
    assert isinstance(op, ArgReduce)
    sweep = LineSweep(machine, op.name.lower(), group.head.inputs[0], (op.axis,), columns_axis(group), 3)
    epilogue = Epilogue(sweep.k, group, sweep.columns_axis)
    for (results,), places in sweep.results(lambda lines: [_find(lines, op)]):
        epilogue.store(results, places)
    return [sweep.k]


FAMILY = Family((Reduce, ArgReduce), _generate, declines_per_axis, rules=(_reduce_without_storing,))
