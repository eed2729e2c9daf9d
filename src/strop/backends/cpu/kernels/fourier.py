"""Fourier transforms by Stockham's mixed-radix passes. Each lane holds a different signal, so nothing is shuffled."""

from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32
from strop.backends.cpu.kernels.shuffles import columns_of, rows_of
from strop.backends.cpu.kernels.sweep import row_kernel
from strop.backends.cpu.targets import Target
from strop.graph import Node
from strop.graph.dims import ceil_div, product
from strop.ops.signal import Fft
from strop.plan.fusion import Group

_LARGEST_RADIX = 1024
"""A prime factor costs its size per point. Past this, NumPy's algorithm for primes is faster."""
_LONGEST = 2**16
"""Each thread holds two copies of a vector's worth of signals."""


@dataclass(frozen=True)
class _Complex:
    real: Var
    imaginary: Var

    def __add__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: "_Complex") -> "_Complex":
        fma = self.real.k.fma
        real = fma(self.real, other.real, -(self.imaginary * other.imaginary))
        return _Complex(real, fma(self.real, other.imaginary, self.imaginary * other.real))

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imaginary)

    def times_i(self, sign: int) -> "_Complex":
        return _Complex(-self.imaginary, self.real) if sign > 0 else _Complex(self.imaginary, -self.real)


def _radices(length: int) -> list[int]:
    found = []
    for radix in (4, *range(2, _LARGEST_RADIX + 1)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else [*found, length]


class _Transformer:
    def __init__(self, node: Node, op: Fft, machine: Machine) -> None:
        self.op, (self.x,), self.output = op, node.inputs, node.output
        self.length, self.lanes, self.sign = int(op.length), machine.target.lanes(), 1 if op.inverse else -1
        # A real signal is read as half as many complex points, whose transform is then untangled.
        self.is_halved = self.x.shape[-1] == 1 and not op.inverse and self.length % 2 == 0
        self.points = self.length // 2 if self.is_halved else self.length
        self.signals = product(self.x.shape[:-2])
        cycles = self.points * (10 + sum(_radices(self.points)))
        self.k, self.groups = row_kernel(machine, "fft", ceil_div(self.signals, self.lanes), cycles)
        roots = np.exp(self.sign * 2j * np.pi * np.arange(self.length) / self.length)
        self.roots = self.k.weights(roots.astype(np.complex64).view(np.float32))
        self.buffers = [self.k.scratch(np.float32, 2 * self.length * self.lanes) for _ in range(2)]

    def _load(self, point: Index) -> _Complex:
        source = self.buffers[0] + point * (2 * self.lanes)
        return _Complex(source.load(self.lanes), (source + self.lanes).load(self.lanes))

    def _store(self, point: Index, value: _Complex, buffer: int = 1) -> None:
        target = self.buffers[buffer] + point * (2 * self.lanes)
        target.store(value.real)
        (target + self.lanes).store(value.imaginary)

    def _root(self, power: Index) -> _Complex:
        return _Complex(*((self.roots + power * 2 + part).load().splat(self.lanes) for part in (0, 1)))

    def generate(self) -> Kernel:
        k, last = self.k, self.k.size(self.signals - 1)
        for group in self.groups:
            # Spare lanes repeat the last signal.
            self._read([k.min(group * self.lanes + lane, last) for lane in range(self.lanes)])
            stride = 1
            for radix in _radices(self.points):
                self._pass(radix, stride)
                self.buffers.reverse()
                stride *= radix
            if self.is_halved:
                self._untangle()
            self._write(group * self.lanes, last)
        return k

    def _read(self, signals: list[Index]) -> None:
        k, given, is_real = self.k, int(self.op.bins) if self.op.inverse else self.length, self.x.shape[-1] == 1
        size = given * int(self.x.shape[-1])
        for at, column in columns_of(k, [k.input(self.x) + signal * size for signal in signals], size, self.x.encoding):
            if is_real and not self.is_halved:
                self._store(at, _Complex(column, k.math.full(column, 0)), 0)
            else:
                (self.buffers[0] + at * self.lanes).store(column)
        for point in k.range(given, self.length):
            self._store(point, self._load(self.length - point).conjugate(), 0)

    def _pass(self, radix: int, stride: int) -> None:
        k, apart, scale = self.k, self.points // radix, self.length // self.points
        for run in k.range(apart // stride):
            first, target, power = run * stride, run * (stride * radix), run * (stride * scale)
            if radix not in (2, 4):
                self._prime_butterflies(radix, stride, first, target, power)
                continue
            twiddles = [self._root(power * arm) for arm in range(1, radix)] if apart > stride else None
            for at in k.range(stride):
                arms = self._butterfly([self._load(first + at + arm * apart) for arm in range(radix)])
                for arm, value in enumerate(arms):
                    self._store(target + at + arm * stride, value * twiddles[arm - 1] if arm and twiddles else value)

    def _butterfly(self, x: list[_Complex]) -> list[_Complex]:
        if len(x) == 2:
            return [x[0] + x[1], x[0] - x[1]]
        even, odd, turned = x[0] + x[2], x[1] + x[3], (x[1] - x[3]).times_i(self.sign)
        return [even + odd, x[0] - x[2] + turned, even - odd, x[0] - x[2] - turned]

    def _prime_butterflies(self, radix: int, stride: int, first: Index, target: Index, power: Index) -> None:
        k, apart = self.k, self.points // radix
        for arm in k.range(radix):
            twiddle, turn = self._root(power * arm), k.index(arm * (self.length // radix))
            for at in k.range(stride):
                start = self._load(first + at)
                carry = [start.real, start.imaginary, turn]
                for term in k.range(1, radix, carry=carry):
                    total = _Complex(*carry[:2]) + self._load(first + at + term * apart) * self._root(carry[2])
                    turned = carry[2] + turn
                    carry[:] = total.real, total.imaginary, k.select(turned < self.length, turned, turned - self.length)
                self._store(target + at + arm * stride, _Complex(*carry[:2]) * twiddle)

    def _untangle(self) -> None:
        """The spectrum of a real signal, from that of its even elements plus i times its odd ones."""
        k, half = self.k, self.points
        for point in map(k.index, k.range(half + 1)):
            own = self._load(k.select(point == half, 0, point))
            mirrored = self._load(k.select(point == 0, 0, half - point)).conjugate()
            twice = own + mirrored + (own - mirrored).times_i(-1) * self._root(point)
            self._store(point, _Complex(twice.real * 0.5, twice.imaginary * 0.5))
        self.buffers.reverse()
        for upper in k.range(half + 1, int(self.op.bins)):
            self._store(upper, self._load(self.length - upper).conjugate(), 0)

    def _write(self, first: Index, last: Index) -> None:
        k, (points, parts) = self.k, map(int, self.output.shape[-2:])
        epilogue = Epilogue.plain(k, self.output, self.output.rank - 2)
        if parts == 1:
            for point in k.range(points):
                (self.buffers[0] + point * self.lanes).store(self._load(point).real)
        for column, count, rows in rows_of(k, self.buffers[0], points * parts, self.lanes):
            results = [vector * (1 / self.length) if self.op.inverse else vector for _, vector in rows]
            epilogue.store(results, [Place(k.min(first + row, last), column, count) for row, _ in rows])


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    assert isinstance(node.op, Fft)
    return [_Transformer(node, node.op, machine).generate()]


def _declines(node: Node, target: Target) -> str | None:
    assert isinstance(node.op, Fft)
    length = node.op.length
    if not isinstance(length, int) or length > _LONGEST or max(_radices(length), default=1) > _LARGEST_RADIX:
        return f"its length must be fixed, at most {_LONGEST:,}, and have no prime factor above {_LARGEST_RADIX:,}"
    return declines_but_float32(node, target)


FAMILY = Family((Fft,), _generate, _declines, takes_tail=False)
