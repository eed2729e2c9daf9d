"""Seeded graphs for every kernel family but products and pools, at sizes around the edges of vectors and work items."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from strop.graph import Encoding, Quantization, symbol
from strop.graph.dims import evaluate
from strop.ops import Builder
from strop.ops.attention import attention
from strop.ops.blocks import BlockProduct
from strop.ops.detection import SuppressBoxes, suppress_boxes
from strop.ops.indexing import (
    CountNonZero,
    Cumulative,
    FindNonZero,
    GatherElements,
    GatherND,
    ScatterElements,
    ScatterND,
    TopK,
)
from strop.ops.random import Random
from strop.ops.recurrent import RELU, TANH, Activation, Gru, Lstm, Rnn
from strop.ops.resize import COORDINATES, ROUNDINGS, Resize, resize
from strop.ops.sampling import RoiAlign, RoiPool
from strop.ops.signal import fft
from strop.ops.unusual import Determinant
from tests.support import random_array

SIZES = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 65, 130, 1000, 4099, 9000)
REAL = ("float32", "float32", "float32", "float16", "bfloat16", "q-int8", "q-uint8", "q-int16")
PLAIN = ("float64", "int8", "uint8", "int16", "int32", "uint32", "int64")
_LARGEST = 40_000


class Case:
    """Draws one graph. `arrays` fit its inputs, and `steps` is how far a quantized result may be off."""

    def __init__(self, seed, choices=SIZES):
        self.choices = choices
        self.rng = np.random.default_rng(seed)
        self.g, self.arrays, self.steps, self.tolerance = Builder(), [], 0, 1e-5
        self.is_dynamic = self.pick(False, False, True)
        self.kind, self._dims = "float32", {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, rank, largest=_LARGEST):
        while np.prod(shape := [self.pick(*self.choices) for _ in range(rank)]) > largest:
            pass
        return shape

    def dim(self, size):
        """Equal sizes are one symbol, or all constant."""
        is_symbol = self.is_dynamic and size != 1 and self.pick(True, True, False)
        return self._dims.setdefault(size, symbol(f"d{size}", min(size, 1)) if is_symbol else size)

    def encoding(self, kind=None):
        """Real values of about -4 to 4 fill a quantized one."""
        kind = kind or self.kind
        if not kind.startswith("q-"):
            return Encoding(ml_dtypes.bfloat16 if kind == "bfloat16" else kind)
        if kind == "q-int16":
            return Encoding(np.int16, Quantization(self.rng.uniform(1, 2) / 8192))
        zero = int(self.rng.integers(-100, 100)) + 128 * (kind == "q-uint8")
        return Encoding(kind[2:], Quantization(self.rng.uniform(1, 2) / 32, zero))

    def given(self, array, encoding=None, fixed=0):
        """An input that holds the array. Its last `fixed` sizes are constants."""
        encoding = encoding or Encoding(array.dtype)
        dims = [size if axis >= array.ndim - fixed else self.dim(size) for axis, size in enumerate(array.shape)]
        self.arrays.append(array)
        return self.g.input(f"x{len(self.arrays)}", dims, encoding.dtype, encoding.quantization)

    def input(self, shape, encoding=None, fixed=0):
        encoding = encoding or self.encoding()
        return self.given(random_array(self.rng, shape, encoding.dtype), encoding, fixed)

    def tensor(self, kinds=(*REAL, *PLAIN), ranks=(1, 2, 2, 3, 3, 4)):
        self.kind = self.pick(*kinds)
        return self.input(self.shape(self.pick(*ranks)))

    def sizes(self, x):
        """A value's sizes in this case's call."""
        return [evaluate(dim, {f"d{size}": size for size in self._dims}) for dim in x.shape]

    def beside(self, x):
        """An input that broadcasts against `x`."""
        sizes = [
            self.pick(1, size) if self.dim(size) == dim else 1 for size, dim in zip(self.sizes(x), x.shape, strict=True)
        ]
        encoding = self.encoding() if x.quantization else x.encoding
        return self.input(sizes[self.rng.integers(x.rank + 1) :], encoding)

    def out(self, x):
        return self.encoding() if x.quantization else None

    def tail(self, x):
        for _ in range(self.pick(0, 1, 1, 2) * (x.dtype != bool)):
            function = self.pick("add", "mul", "maximum", "sub", "abs")
            operands = [x] if function == "abs" else [x, self.beside(x)]
            x = self.g.elementwise(function, *operands, out=self.out(x))
            self.steps *= 8
        return x

    def axes(self, x):
        return [axis for axis in range(x.rank) if self.pick(True, False)] or [x.rank - 1]

    def indices(self, shape, size, fixed=0):
        return self.given(self.rng.integers(-size, size, shape).astype(self.pick(np.int32, np.int64)), fixed=fixed)


def _chain(case):
    x = case.tensor(ranks=(0, 1, 2, 2, 3, 3, 4))
    x = case.tail(case.g.add(x, case.beside(x), out=case.out(x)))
    match case.pick("none", "none", "where", "cast", "convert"):
        case "where":
            return case.g.where(case.g.elementwise("less", x, case.beside(x)), x, case.beside(x), out=case.out(x))
        case "cast":
            return case.g.cast(x, case.pick(*PLAIN, "float32", "bool"))
        case "convert" if x.encoding.is_real:
            return case.g.convert(x, case.encoding(case.pick(*REAL))) if x.dtype != np.float64 else x
    return x


def _transpose(case):
    x = case.tensor((*REAL, *PLAIN, "bool"), ranks=(2, 3, 3, 4, 5))
    return case.tail(case.g.transpose(x, case.rng.permutation(x.rank).tolist()))


def _slice(case):
    x = case.tensor((*REAL, *PLAIN, "bool"))
    choices = [(1, None, 1), (None, -1, 1), (None, None, 2), (None, None, -1), (1, None, 3), (2, 6, 1), (None, None, 7)]
    return case.tail(case.g.slice(x, {axis: case.pick(*choices) for axis in case.axes(x)}))


def _broadcast(case):
    case.kind, shape = case.pick(*REAL, *PLAIN, "bool"), case.shape(case.pick(2, 3, 4))
    like = case.input(shape)
    return case.tail(case.g.broadcast(case.beside(like), like.shape))


def _concat(case):
    first = case.tensor((*REAL, *PLAIN, "bool"))
    axis, shape = case.rng.integers(first.rank), case.sizes(first)
    others = ([*shape[:axis], case.pick(*SIZES[:16]), *shape[axis + 1 :]] for _ in range(case.pick(1, 2)))
    return case.g.concat([first, *(case.input(other, first.encoding) for other in others)], axis)


def _pad(case):
    x = case.tensor()
    pads = [case.pick((0, 0), (0, 0), (1, 1), (0, 3), (2, 0), (5, 9)) for _ in x.shape]
    return case.g.pad(x, pads, case.pick("constant", "constant", "edge", "reflect", "symmetric", "wrap"), 2)


def _sources(case):
    x, g = case.tensor(("float32",)), case.g
    counted = g.add(g.iota(x.shape[-1], case.pick(np.int32, np.int64, np.float32)), 1)
    noise = g.apply(Random(case.pick("uniform", "normal"), x.shape, seed=int(case.rng.integers(99))))
    return [counted, g.mul(g.sizes(x.shape), 3), case.tail(noise)]


def _reduce(case):
    x = case.tensor((*REAL, *PLAIN, "bool"))
    if case.pick(False, False, True):
        x = case.input(case.pick((50_001,), (2, 4096, 8), (700, 3, 21), (3, 20_000)))
    function = case.pick("max", "min", *(() if x.dtype == bool else ("sum", "mean", "mean", "prod")))
    if function == "prod" and x.encoding.is_real:
        x = case.g.add(case.g.mul(case.g.cast(x, np.float32), 0.01), 1)
    case.tolerance = 1e-4
    return case.tail(case.g.reduce(function, x, case.axes(x), keepdims=True, out=case.pick(x.encoding, case.out(x))))


def _arg_reduce(case):
    x = case.tensor()
    if x.dtype == np.float32:
        case.arrays[0] = np.where(case.rng.random(case.sizes(x)) < 0.01, np.float32("nan"), case.arrays[0].round())
    found = case.g.arg_reduce(case.pick("max", "min"), x, case.axes(x)[-1], last=case.pick(False, True), keepdims=True)
    return case.tail(found)


def _softmax(case):
    x, case.steps = case.tensor(REAL), 1
    options = {"beta": case.pick(1.0, 1.0, 0.3), "log": case.pick(False, False, True), "out": case.out(x)}
    return case.tail(case.g.softmax(x, case.pick(-1, case.axes(x)[0]), **options))


def _normalize(case):
    x, case.steps, case.tolerance = case.tensor(REAL), 1, 1e-4
    axes = case.pick(-1, case.axes(x))
    return case.tail(case.g.normalize(x, axes, epsilon=1e-2, centre=case.pick(True, True, False), out=case.out(x)))


def _resize(case):
    mode, rank = case.pick("nearest", "linear", "linear", "cubic"), case.pick(1, 2, 2, 2, 3)
    case.kind, case.steps = case.pick(*REAL, *(PLAIN if mode == "nearest" else ())), int(mode != "nearest")
    space = [case.pick(1, 2, 5, 9, 14) for _ in range(rank)]
    x = case.input((case.pick(1, 2), *space, case.pick(*SIZES[:19])))
    size = tuple(case.pick(2 * old, 3 * old - 1, old // 3 + 1, 7, 1) for old in x.shape[1:-1])
    coordinates = case.pick(*(name for name in COORDINATES if "crop" not in name or case.kind == "float32"))
    options = {"exclude_outside": case.pick(False, True), "antialias": case.pick(False, not case.is_dynamic)}
    op = Resize(size, mode, coordinates, case.pick(*ROUNDINGS), region=((-0.2, 0.9),) * rank, outside=7, **options)
    return case.tail(resize(case.g, x, op, out=case.pick(None, case.out(x))))


def _gather(case):
    x, g = case.tensor((*REAL, *PLAIN, "bool")), case.g
    shape, axis = case.sizes(x), int(case.rng.integers(x.rank))
    form = case.pick("take", "take", "elements", "slices")
    if form == "take":
        return g.gather(
            x, case.indices(case.shape(case.pick(0, 1, 2), 4 * _LARGEST // max(np.prod(shape), 1)), shape[axis]), axis
        )
    if form == "elements":
        places = case.indices([*shape[:axis], case.pick(1, 3, 9), *shape[axis + 1 :]], shape[axis])
        return g.apply(GatherElements(axis), x, places)
    depth = case.rng.integers(1, x.rank - axis + 1)
    return g.apply(GatherND(axis), x, case.indices([*shape[:axis], 5, depth], min(shape[axis : axis + depth]), 1))


def _scatter(case):
    combine = case.pick("replace", "add", "mul", "max", "min")
    x = case.tensor(("float32", *PLAIN, *(REAL if combine == "replace" else ())))
    shape, axis = case.sizes(x), int(case.rng.integers(x.rank))
    if case.pick(True, False):
        places = case.indices([*shape[:axis], 3, *shape[axis + 1 :]], shape[axis])
        op, updates = ScatterElements(combine, axis), case.sizes(places)
    else:
        places = case.indices([5, axis + 1], min(shape[: axis + 1]), 1)
        op, updates = ScatterND(combine), [5, *shape[axis + 1 :]]
    return case.g.apply(op, x, places, case.input(updates, x.encoding), out=x.encoding)


def _cumulative(case):
    x = case.tensor()
    function = "sum" if x.encoding.is_real else case.pick("sum", "prod")
    op = Cumulative(function, case.axes(x)[0], case.pick(False, True), case.pick(False, True))
    return case.g.apply(op, x, out=case.out(x))


def _top_k(case):
    x = case.tensor((*REAL, *PLAIN, "uint64"), (1, 1, 2, 2, 3))
    if x.dtype in (np.float32, np.float64):
        case.arrays[0] = np.where(case.rng.random(case.sizes(x)) < 0.05, np.float32("nan"), case.arrays[0].round(1))
    axis = case.axes(x)[-1]
    count = case.pick(1, x.shape[axis], (x.shape[axis] + 2) // 3, (x.shape[axis] + 19) // 20)
    return case.g.apply_all(TopK(axis, count, case.pick(True, False)), [x], [case.pick(x.encoding, None)])


def _nonzero(case):
    x = case.tensor(("float32", "bool", *PLAIN))
    case.arrays[0] = case.arrays[0] * (case.rng.random(case.sizes(x)) < case.pick(0.01, 0.5, 1))
    count = int(np.count_nonzero(case.arrays[0]))
    return [case.g.apply(CountNonZero(), x), case.g.apply(FindNonZero(count), x)]


def _regions(case):
    case.kind, count = case.pick(*REAL), case.pick(1, 2, 7)
    batch, height, width = case.pick(1, 2), case.pick(1, 5, 12), case.pick(1, 4, 17)
    x = case.input([batch, height, width, case.pick(1, 3, 16, 37, 150)])
    corners = case.given(case.rng.uniform(-3, 15, (count, 4)).astype(np.float32), fixed=1)
    size, case.steps = (case.pick(1, 2, 3), case.pick(1, 4)), 1
    aligning = RoiAlign(size, case.pick("avg", "max"), case.pick(0, 0, 1, 2), case.pick(False, True))
    return case.g.apply(
        case.pick(aligning, aligning, RoiPool(size)), x, corners, case.indices([count], batch), out=case.out(x)
    )


def _determinant(case):
    case.kind, size = case.pick("float32", "float16", "float64"), case.pick(1, 2, 3, 7, 12)
    x = case.input([*case.shape(case.pick(0, 1), 100), size, size])
    case.arrays[0] *= case.rng.random(case.arrays[0].shape) < case.pick(0.5, 1)  # So that pivots may be zero.
    return case.g.apply(Determinant(), x)


def _attention(case):
    case.kind, case.steps = case.pick(*REAL), 1
    batch, shared, depth = case.pick(1, 2), case.pick(1, 2), case.pick(1, 4, 7, 32, 35)
    heads, queries, keys = shared * case.pick(1, 3), case.pick(1, 2, 5, 16, 17, 40), case.pick(1, 6, 13, 33, 300)
    shapes = (queries, heads, depth), (keys, shared, depth), (keys, shared, case.pick(depth, 9, 64))
    q, k, v = (case.input((batch, *shape), fixed=2) for shape in shapes)
    if case.pick(False, False, True):
        k, v = (case.input((batch, shared, keys, x.shape[3]), fixed=1) for x in (k, v))
        k, v = (case.g.transpose(x, (0, 2, 1, 3)) for x in (k, v))
    elif case.pick(False, True):
        merged = case.input((batch, keys := queries, heads + 2 * shared, depth), fixed=2)
        q, k, v = case.g.split(merged, 2, (heads, shared, shared))
        if case.pick(False, True):
            rows = case.g.reshape(merged, (*merged.shape[:2], (heads + 2 * shared) * depth))
            parts = case.g.split(rows, 2, (heads * depth, shared * depth, shared * depth))
            q, k, v = (case.g.reshape(part, x.shape) for part, x in zip(parts, (q, k, v), strict=True))
    mask = None
    if case.pick(True, True, False):
        shape = [case.pick(1, size) for size in (batch, queries, keys)]
        ahead = np.arange(shape[2]) - np.arange(shape[1])[:, None]
        seen = case.given((case.rng.random(shape) < case.pick(0.7, 1)) & (ahead <= case.pick(0, 20, keys)))
        mask = case.g.unsqueeze(seen, 1) if case.pick(True, False) else case.input(shape[1:], Encoding(np.float32))
    options = {"softcap": case.pick(0.0, 0.0, 2.0), "zero_masked_rows": case.pick(False, True)}
    case.tolerance = 1e-4
    return attention(case.g, q, k, v, mask, **options)


def _block_product(case):
    case.kind = "float32"
    g, rng, op = case.g, case.rng, BlockProduct(case.pick(2, 4, 4, 8), rounds_data=case.pick(False, True))
    grid, block = (case.pick(1, 16, 64, 75), case.pick(1, 3)), case.pick(16, 32, 128)
    x = case.input((case.pick(1, 2, 7, 100), grid[1] * block), fixed=1)
    codes = g.constant(rng.integers(0, 256, (*grid, block * op.bits // 8), np.uint8))
    zeros = case.pick(np.full(grid, 2.0 ** (op.bits - 1)), rng.uniform(0, 2**op.bits, grid))
    case.tolerance = 1e-4
    return g.apply(op, x, codes, *(g.constant(real, np.float32) for real in (rng.standard_normal(grid), zeros)))


def _recurrent(case):
    g, rng, is_quantized = case.g, case.rng, case.pick(False, False, True)
    units, batch, duration = case.pick(1, 5, 8, 20, 33, 64), case.pick(1, 1, 2, 5, 9), case.pick(1, 3, 7)
    shared = {"reverse": case.pick(False, True), "gate_clip": case.pick(0.0, 2.0)}
    shared["dynamic"] = None if is_quantized else case.pick(None, None, None, "symmetric", "asymmetric")
    order = case.pick("ifco", "iofc", "fco", "io-c")
    op = case.pick(
        Rnn(activation=case.pick(TANH, RELU, Activation("softsign")), **shared),
        Gru(linear_before_reset=case.pick(False, True), **shared),
        *[Lstm(order=order, cell_clip=case.pick(0.0, 0.8), projection_clip=0.9, **shared)] * 2,
    )
    optional = [name for name in op.shapes(batch, units, units) if name not in op.operands and case.pick(True, False)]
    optional = [name for name in optional if name != "projection_bias" or "projection" in optional]
    outputs = case.pick(3, 17) if "projection" in optional else units
    shapes = op.shapes(batch, units, outputs)

    def constant(shape):
        if len(shape) == 2 and (is_quantized or op.dynamic):
            scales = rng.uniform(1, 2, shape[0]) / 128 / shape[1] ** 0.5
            return g.constant(random_array(rng, shape, np.int8), None, Quantization(scales, case.pick(0, 9), 0))
        return g.constant(random_array(rng, shape, np.float32) / (shape[-1] ** 0.5 if len(shape) == 2 else 1))

    extras = {name: constant(shapes[name]) for name in optional if name != "lengths"}
    if "lengths" in optional:
        extras["lengths"] = case.given(rng.integers(0, duration + 1, batch).astype(np.int32))
    kinds = ("q-int8", "q-int16") if is_quantized else ("float32", "float32")
    states = [case.input(shapes[name], case.encoding(kind), 1) for name, kind in zip(op.states, kinds, strict=False)]
    gates = case.input((duration, batch, op.gate_count * units), fixed=1)
    # A rounding that falls the other way changes every later step a little.
    case.steps, case.tolerance = 2, 2e-2 if op.dynamic else 1e-4
    op = replace(op, extras=tuple(extras))
    encodings = [states[0].encoding, *(state.encoding for state in states)]
    return g.apply_all(op, [gates, constant(shapes["weights"]), *states, *extras.values()], encodings)


def _fourier(case):
    case.kind = case.pick("float32", "float32", "float16")
    length = case.pick(1, 2, 3, 4, 6, 8, 10, 15, 16, 37, 64, 400, 512)
    inverse, onesided = case.pick(False, True), case.pick(False, True)
    points = length // 2 + 1 if inverse and onesided else length
    x = case.input((*case.shape(case.pick(0, 1, 2), 40), points, case.pick(1, 2)), fixed=2)
    return fft(case.g, x, -2, length, inverse=inverse, onesided=onesided)


def _suppress(case):
    batch, count = case.pick(1, 2), case.pick(1, 7, 8, 9, 150, 1100)
    boxes = case.given(case.rng.random((batch, count, 4), np.float32), fixed=1)
    scores = case.given(case.rng.random((batch, case.pick(1, 3), count), np.float32).round(1))
    op = SuppressBoxes(case.pick(1, 5, 200), case.pick(False, True), case.pick(False, True))
    return suppress_boxes(case.g, op, boxes, scores, case.pick(0.0, 0.3, 1.0), case.pick(0.0, 0.5), case.pick(0.0, 0.5))


FAMILIES = {
    family.__name__[1:]: family
    for family in (
        *(_chain, _transpose, _slice, _broadcast, _concat, _pad, _sources, _reduce, _arg_reduce, _softmax, _normalize),
        *(_resize, _gather, _scatter, _cumulative, _top_k, _nonzero, _regions, _determinant),
        *(_attention, _block_product, _recurrent, _fourier, _suppress),
    )
}


def draw(family, seed, sizes=SIZES):
    """A graph, arrays for its inputs, and the options with which the harness is to check it."""
    case = Case([seed, *family.encode()], sizes)
    graph = case.g.build(FAMILIES[family](case))
    return graph, case.arrays, {"steps": case.steps, "tolerance": case.tolerance}
