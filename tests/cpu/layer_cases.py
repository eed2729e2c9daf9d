"""Seeded graphs of convolutions, products and pools, at sizes around the edges of tiles and vectors."""

import numpy as np

from strop.graph import Encoding, Quantization
from strop.ops import Builder
from tests.support import random_array

CHANNELS = (1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 70)
KINDS = ("float32", "float32", "int8", "uint8", "int16", "float16", "float64")


class Case:
    """Draws one graph. Its input sizes may be symbolic; `arrays` holds inputs that fit."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.g, self.arrays = Builder(), []
        self.kind = self.pick(*KINDS)
        self.is_quantized = "int" in self.kind
        self.is_dynamic = self.pick(False, False, True)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def encoding(self):
        """Real values of about -4 to 4 fill it."""
        if not self.is_quantized:
            return Encoding(self.kind)
        if self.kind == "int16":
            return Encoding(np.int16, Quantization(self.rng.uniform(1, 2) / 8192))
        zero = int(self.rng.integers(-128, 128)) + 128 * (self.kind == "uint8")
        return Encoding(self.kind, Quantization(self.rng.uniform(1, 2) / 32, zero))

    def input(self, shape, symbolic=0):
        encoding, name = self.encoding(), f"x{len(self.arrays)}"
        self.arrays.append(random_array(self.rng, shape, encoding.dtype))
        dims = [f"d{axis}" if self.is_dynamic and axis < symbolic else size for axis, size in enumerate(shape)]
        return self.g.input(name, dims, encoding.dtype, encoding.quantization)

    def weights(self, x, shape, axis=0):
        """Weights and a bias that keep results about as large as `x`."""
        spread, channels = (np.prod(shape) / shape[axis]) ** -0.5, shape[axis]
        if not self.is_quantized:
            arrays = self.rng.standard_normal(shape) * spread, self.rng.standard_normal(channels)
            return [self.g.constant(array.astype(self.kind)) for array in arrays]
        if self.kind == "uint8":
            dtype, quantization = np.uint8, Quantization(spread / 100, self.pick(128, 100, 151, 3))
        else:
            dtype, quantization = np.int8, Quantization(self.rng.uniform(1, 2, channels) * spread / 150, 0, axis)
        unit = Quantization(x.quantization.scale * np.asarray(quantization.scale), 0, 0)
        codes, bias = random_array(self.rng, shape, dtype), self.rng.integers(-3000, 3000, channels)
        if deviation := self.pick(0, 12, 30):  # Trained weights are mostly small, which some kernels exploit.
            small = np.rint(self.rng.standard_normal(shape) * deviation) + np.max(quantization.zero_point)
            codes = np.where(self.rng.random(shape) < 0.002, codes, np.clip(small, *Encoding(dtype).code_range)).astype(
                dtype
            )
        bias[0] = self.pick(bias[0], bias[0], bias[0], 2**31 - 1)
        return [self.g.constant(codes, quantization=quantization), self.g.constant(bias, np.int32, unit)]

    def window(self, x, largest=5):
        """A window and its options that fit any input size."""
        rank = x.rank - 2
        window = [self.pick(*(size for size in (1, 2, 3, 3, 3, 5, 11) if size <= largest)) for _ in range(rank)]
        window = self.pick(window, [window[0]] * rank)
        strides, dilations = ([self.pick(1, 1, 1, 1, 2, 3)] * rank for _ in range(2))
        spans = [(taps - 1) * gap for taps, gap in zip(window, dilations, strict=True)]
        padding = self.pick("same", [(span // 2 + self.pick(0, 1), span - span // 2) for span in spans])
        if all(isinstance(size, int) and size > span for size, span in zip(x.shape[1:], spans, strict=False)):
            padding = self.pick(padding, padding, "valid")
        return window, {"strides": strides, "dilations": dilations, "padding": padding}

    def conv(self, x, groups=1, channels=None):
        window, options = self.window(x, 3 if x.rank > 4 else 5 if x.shape[-1] > groups else 11)
        shape = (channels or groups * self.pick(*CHANNELS[: 16 // groups]), *window, x.shape[-1] // groups)
        return self.g.conv(x, *self.weights(x, shape), groups=groups, out=self.encoding(), **options)

    def dense3x3(self, x):
        shape = (self.pick(32, 40, 64, 67), *[self.pick(3, 3, 5) if x.rank == 3 else 3] * (x.rank - 2), x.shape[-1])
        options = {"padding": "same", "dilations": self.pick(1, 1, 2)}
        return self.g.conv(x, *self.weights(x, shape), out=self.encoding(), **options)

    def pointwise(self, x):
        shape = (self.pick(*CHANNELS), *[1] * (x.rank - 2), x.shape[-1])
        return self.g.conv(x, *self.weights(x, shape), out=self.encoding())

    def depthwise(self, x):
        return self.conv(x, x.shape[-1], x.shape[-1] * self.pick(1, 1, 1, 1, 2))

    def grouped(self, x):
        return self.conv(x, max(groups for groups in (1, 2, 3, 4) if x.shape[-1] % groups == 0))

    def transposed(self, x):
        window, options = self.window(x, 3)
        options["padding"] = [(self.pick(0, (taps - 1) // 2, -1), self.pick(0, (taps - 1) // 2, -1)) for taps in window]
        groups = self.pick(1, 1, x.shape[-1])
        shape = (groups if groups > 1 else self.pick(1, 3, 8, 20), *window, x.shape[-1] // groups)
        return self.g.conv(x, *self.weights(x, shape), groups=groups, transposed=True, out=self.encoding(), **options)

    def pool(self, x):
        window, options = self.window(x, 3 if x.rank > 4 else 5)
        options["padding"] = [((taps - 1) // 2, taps // 2) for taps in window]
        options["dilations"] = 1
        function = "max" if x.rank > 4 and self.is_quantized else self.pick("max", "average")
        counted = self.pick(None, tuple(options["padding"])) if function == "average" else None
        return self.g.pool(function, x, window, counted=counted, out=self.pick(x.encoding, self.encoding()), **options)

    def tail(self, x, earlier=None):
        g = self.g
        match self.pick("none", "clip", "clip", "swish", "gate", "scale", "residual"):
            case "clip":
                return g.clip(x, 0, 3)
            case "swish":
                return g.elementwise("hard_swish", x, out=self.encoding())
            case "gate":
                return g.mul(x, g.elementwise("abs", x, out=self.encoding()), out=self.encoding())
            case "scale":
                return g.mul(x, self.input((x.shape[-1],)), out=self.encoding())
            case "residual" if earlier is not None and earlier.shape == x.shape:
                return g.add(x, earlier, out=self.encoding())
        return x

    def image(self, channels=CHANNELS, sizes=(1, 2, 5, 7, 12, 13, 20), ranks=(1, 2, 2, 2, 2)):
        rank = self.pick(*ranks)
        space = [self.pick(*sizes) * (5 if rank == 1 else 1) for _ in range(rank)]
        return self.input((self.pick(1, 1, 2), *space, self.pick(*channels)), symbolic=self.pick(1, rank + 1))


def _single(layer, **sizes):
    return lambda case: case.tail(getattr(case, layer)(x := case.image(**sizes)), x)


def _chain(case):
    x = first = case.image(sizes=(7, 14, 23, 60))
    x = case.pick(x, case.tail(x))
    for _ in range(case.pick(2, 3, 4)):
        layer = case.pick(case.pointwise, case.pointwise, case.depthwise, case.depthwise, case.conv, case.pool)
        x = case.tail(layer(x), first)
    return x


def _branches(case):
    x, encoding = case.image(), case.encoding()
    case.encoding = lambda: encoding
    window = (x.shape[-1], *[3] * (x.rank - 2), 1)
    depthwise = case.g.conv(x, *case.weights(x, window), groups=x.shape[-1], padding="same", out=encoding)
    return case.g.concat([case.tail(case.pointwise(x)), depthwise, case.pointwise(case.pointwise(x))], -1)


def _volume(case):
    x = case.image(channels=(1, 4, 6), sizes=(3, 6), ranks=(3,))
    return case.pick(case.conv, case.grouped, case.depthwise, case.pool, case.transposed)(x)


def _product(case):
    x = case.input((case.pick(1, 1, 2, 7, 13, 200), case.pick(*CHANNELS, 300)), symbolic=1)
    weights = case.weights(x, (x.shape[-1], case.pick(*CHANNELS, 100)), axis=1)
    return case.tail(case.g.matmul(x, *weights, out=case.encoding()), x)


def _batched_product(case):
    rows, length, columns = case.pick(1, 5, 13, 200), case.pick(*CHANNELS), case.pick(*CHANNELS)
    x = case.input((case.pick(1, 3), 2, rows, length), symbolic=case.pick(3, 4))
    case.arrays.append(random_array(case.rng, (2, length, columns), x.dtype))
    shape = (x.shape[1], x.shape[-1], "columns" if case.is_dynamic else columns)
    w = case.g.input("w", shape, x.dtype, case.encoding().quantization)
    return case.g.matmul(x, w, out=case.encoding())


def _long_product(case):
    """Two run-time operands, either of which may come transposed, with several chunks or panels."""
    rows, length, columns = case.pick(
        (1, 43, 600), (3, 70, 330), (9, 1101, 70), (20, 9001, 1), (200, 300, 5), (7, 2100, 11)
    )
    first, second = case.pick((0, 1, 2), (1, 0, 2)), case.pick((0, 1, 2), (1, 0, 2), (0, 2, 1), (1, 2, 0))
    operands = []
    for name, sizes, order in (("x", (2, rows, length), first), ("w", (2, length, columns), second)):
        labels = ("n", "rows", "length") if name == "x" else ("n", "length", "columns")
        dims = [
            label if case.is_dynamic and label != "length" else size for label, size in zip(labels, sizes, strict=True)
        ]
        encoding, stored = case.encoding(), np.argsort(order)
        case.arrays.append(random_array(case.rng, [sizes[axis] for axis in stored], encoding.dtype))
        given = case.g.input(name, [dims[axis] for axis in stored], encoding.dtype, encoding.quantization)
        operands.append(case.g.transpose(given, order))
    return case.g.matmul(*operands, out=Encoding(np.float32) if case.is_quantized else None)


def _run_time_weights(case):
    x = case.image(channels=(2, 4, 6), sizes=(3, 6))
    groups = case.pick(1, 2)
    w = case.input((4, *[case.pick(1, 2, 3)] * (x.rank - 2), x.shape[-1] // groups))
    bias = [] if case.is_quantized else [case.input((4,))]
    options = {"strides": case.pick(1, 2), "padding": [(1, 1)] * (x.rank - 2), "groups": groups}
    is_transposed = case.pick(False, True) and not case.is_dynamic
    return case.g.conv(x, w, *bias, transposed=is_transposed, out=case.encoding(), **options)


def _plain_integers(case):
    g, dtype, length = case.g, case.pick(np.uint8, np.int8), case.pick(*CHANNELS)
    case.arrays.append(random_array(case.rng, (case.pick(1, 9), length), dtype))
    x = g.input("x", case.arrays[0].shape, dtype)
    return g.matmul(x, g.constant(random_array(case.rng, (length, case.pick(*CHANNELS)), case.pick(np.uint8, np.int8))))


FAMILIES = {
    **{layer: _single(layer) for layer in ("conv", "pointwise", "depthwise", "grouped", "transposed", "pool")},
    "long product": _long_product,
    "winograd": _single("dense3x3", channels=(32, 35, 64), sizes=(8, 13, 22)),
    "chain": _chain,
    "branches": _branches,
    "volume": _volume,
    "product": _product,
    "batched_product": _batched_product,
    "run_time_weights": _run_time_weights,
    "plain_integers": _plain_integers,
}


def draw(family, seed):
    """A graph, and arrays for its inputs."""
    case = Case([seed, *family.encode()])
    return case.g.build(FAMILIES[family](case)), case.arrays
