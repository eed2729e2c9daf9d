"""Reductions and arg-max along any axes."""

import operator

import numpy as np

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.kernels.codes import zero_point
from strop.backends.cpu.kernels.epilogue import Epilogue
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_per_axis
from strop.backends.cpu.kernels.lines import Lines, LineSweep
from strop.graph import Encoding
from strop.ops.reduction import ArgReduce, Reduce, extreme
from strop.plan.fusion import Group
from strop.plan.tails import columns_axis


def _comparable(lines: Lines, stored: Var) -> Var:
    """Codes are ordered like the numbers that they stand for."""
    if lines.encoding.is_half:
        return lines.real(stored)
    return stored


def _extreme(lines: Lines, function: str) -> list[Var]:
    k, is_max = lines.k, function == "max"
    dtype = np.dtype(np.float32) if lines.encoding.is_half else lines.encoding.dtype
    identity = k.full(extreme(dtype, lowest=is_max), dtype)
    combine = k.math.maximum if is_max else k.math.minimum
    return lines.fold(lambda stored, _: _comparable(lines, stored), combine, identity)


def _find(lines: Lines, op: ArgReduce) -> list[Var]:
    k, missing = lines.k, -1 if op.last else np.iinfo(np.int32).max

    def position(stored: Var, at: Index, best: Var) -> Var:
        x = _comparable(lines, stored)
        return k.select((x == best) | (x != x) if x.is_float else x == best, lines.positions(at, x), missing)

    found = lines.fold(position, k.max if op.last else k.min, k.full(missing, np.int32), _extreme(lines, op.function))
    return [index.to(np.int64) for index in found]


def _quantized_sum(lines: Lines, op: Reduce, output: Encoding) -> list[Var]:
    """Steps of the output from exact sums."""
    assert lines.encoding.quantization and output.quantization
    k, length = lines.k, lines.length
    fits = isinstance(length, int) and length * 256**lines.encoding.dtype.itemsize < 2**31
    dtype = np.int32 if fits else np.int64
    sums = lines.fold(lambda codes, _: codes.to(dtype), operator.add, k.full(0, dtype))
    zeros = k.index(length * zero_point(lines.encoding)).to(dtype)
    ratio, count = lines.encoding.quantization.scale / output.quantization.scale, length if op.function == "mean" else 1
    multiplier = (ratio / count.to(np.float64)).to(np.float32) if isinstance(count, Var) else ratio / max(count, 1)
    with k.late_numbers():
        return [(total - zeros).to(np.float32) * multiplier for total in sums]


def _reduce(lines: Lines, op: Reduce, output: Encoding) -> list[Var]:
    k, dtype = lines.k, lines.encoding.decoded
    if op.function in ("max", "min"):
        found = _extreme(lines, op.function)
        return [lines.real(x) for x in found] if lines.encoding.quantization and output != lines.encoding else found
    if op.function == "prod":
        return lines.fold(lambda stored, _: lines.real(stored), operator.mul, k.full(1, dtype))
    wide = dtype if dtype.kind == "f" or op.function == "sum" else np.dtype(f"{dtype.kind}8")
    sums = lines.fold(lambda stored, _: lines.real(stored).to(wide), operator.add, k.full(0, wide))
    if op.function == "sum":
        return sums
    return [k.math.divide(total, k.index(lines.length).to(wide).splat(total.lanes)).to(dtype) for total in sums]


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None
    op, (x,), output = group.head.op, group.head.inputs, group.head.output.encoding
    assert isinstance(op, Reduce | ArgReduce)
    is_exact = (
        isinstance(op, Reduce) and op.function in ("sum", "mean") and bool(x.quantization and output.quantization)
    )

    def compute(lines: Lines) -> list[list[Var]]:
        if isinstance(op, ArgReduce):
            return [_find(lines, op)]
        return [_quantized_sum(lines, op, output) if is_exact else _reduce(lines, op, output)]

    axes, cost = (op.axes, 1) if isinstance(op, Reduce) else ((op.axis,), 3)
    sweep = LineSweep(machine, "reduce", x, axes, columns_axis(group), cost)
    epilogue = Epilogue(sweep.k, group, sweep.columns_axis)
    for (results,), places in sweep.results(compute):
        epilogue.store(results, places, in_steps=is_exact)
    return [sweep.k]


FAMILY = Family((Reduce, ArgReduce), _generate, declines_per_axis)
