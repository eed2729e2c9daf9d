"""Matrix products and Fourier transforms."""

import re
from collections import Counter

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.elementwise import fast_gelu, fused_activation, restored, widened
from strop.formats.onnx.registry import converts
from strop.graph import Dim, ModelError, Value
from strop.graph.conditions import broadcast, same
from strop.graph.dims import product
from strop.ops import signal
from strop.ops.unusual import Determinant


@converts("MatMul")
def matmul(g: OnnxBuilder, a: Value, b: Value) -> Value:
    y = g.matmul(a, b)
    return g.broadcast(g.constant(0, y.dtype), y.shape) if 0 in a.shape + b.shape else y


def flipped(g: OnnxBuilder, x: Value, flip: int) -> Value:
    return g.move_axis(x, -1, -2) if flip and x.rank > 1 else x


def _scaled(g: OnnxBuilder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return g.mul(x, factor) if x.encoding.is_real else g.cast(g.mul(g.cast(x, float), factor), x.dtype)


@converts("Gemm")
def gemm(
    g: OnnxBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = flipped(g, a, transA), flipped(g, b, transB)
    c = _scaled(g, c, beta) if c and beta else None
    if c and alpha == 1 and 0 not in a.shape + b.shape and c.shape in ((b.shape[-1],), (1, b.shape[-1])):
        return g.matmul(a, b, g.reshape(c, b.shape[-1:]))
    y = _scaled(g, matmul(g, a, b), alpha)
    return g.add(y, c) if c else y


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    g: OnnxBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float = 0.5,
) -> Value:
    usual = 0.01 if activation == "LeakyRelu" else 0.2
    parameters = [usual if activation_alpha is None else activation_alpha, activation_beta]
    return fused_activation(
        g, gemm(g, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), activation, parameters
    )


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    g: OnnxBuilder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = (g.move_axis(x, 0, -2) if batch else x for x, batch in ((a, transBatchA), (b, transBatchB)))
    return _scaled(g, g.matmul(flipped(g, a, transA), flipped(g, b, transB)), alpha)


@converts("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(g: OnnxBuilder, x: Value, w: Value, bias: Value | None = None) -> Value:
    return fast_gelu(g, g.matmul(x, w, bias))


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis. Those under an ellipsis are numbered from its end, so that they broadcast."""
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before + after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ModelError(f"the term {term!r} does not fit {rank} dimensions")
    return [*before, *(f".{at}" for at in range(hidden, 0, -1)), *after]


def _reduced(g: OnnxBuilder, x: Value, labels: list[str], needed: set[str]) -> tuple[Value, list[str]]:
    """An operand with the diagonals of its repeated labels taken, and summed over those not `needed`."""
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(x.rank) if axis not in pair]
        size = same(x.shape[pair[0]], x.shape[pair[1]], f"the sizes labelled {repeated[0]}")
        flat = g.reshape(g.transpose(x, others + pair), [*(x.shape[axis] for axis in others), size * size])
        x, labels = (
            g.gather(flat, g.mul(g.iota(size), g.sizes(size + 1)), -1),
            [labels[axis] for axis in others + pair[:1]],
        )
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return g.reduce("sum", x, summed) if summed else x, [label for label in labels if label in needed]


def _contract(
    g: OnnxBuilder, a: Value, left: list[str], b: Value, right: list[str], needed: set[str]
) -> tuple[Value, list[str]]:
    """The product of two operands as one batched matrix product."""
    (a, left), (b, right) = _reduced(g, a, left, needed | set(right)), _reduced(g, b, right, needed | set(left))
    batch, inner = ([label for label in left if label in right and (label in needed) == kept] for kept in (True, False))
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    sizes: dict[str, Dim] = {}
    for label, size in zip(left + right, a.shape + b.shape, strict=True):
        (sizes[label],) = broadcast((sizes.get(label, 1),), (size,))

    def matrices(x: Value, labels: list[str], first: list[str], second: list[str]) -> Value:
        x = g.transpose(x, [labels.index(label) for label in batch + first + second])
        leading = x.shape[: len(batch)]
        x = x if (full := (*leading, *(sizes[label] for label in first + second))) == x.shape else g.broadcast(x, full)
        return g.reshape(x, [*leading, *(product(sizes[label] for label in part) for part in (first, second))])

    y = g.cast(g.matmul(matrices(a, left, rows, inner), matrices(b, right, inner, columns)), a.dtype)
    return g.reshape(y, [sizes[label] for label in batch + rows + columns]), batch + rows + columns


@converts("Einsum")
def einsum(g: OnnxBuilder, *operands: Value, equation: str) -> Value:
    given, arrow, result = "".join(equation.split()).partition("->")
    terms = given.split(",")
    if len(terms) != len(operands) or not all(
        re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", t) for t in [*terms, result]
    ):
        raise ModelError(f"{equation!r} is not an equation for {len(operands)} operands")
    labelled = [_labels(term, x.rank) for term, x in zip(terms, operands, strict=True)]
    counts = Counter(label for labels in labelled for label in labels)
    if not arrow:
        result = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    hidden = sum(not label.isalpha() for label in counts) if "..." in result else 0
    wanted = _labels(result, len(result.replace("...", "")) + hidden)
    y, labels = widened(g, operands[0]), labelled[0]
    for at in range(1, len(operands)):
        y, labels = _contract(g, y, labels, operands[at], labelled[at], set(wanted).union(*labelled[at + 1 :]))
    y, labels = _reduced(g, y, labels, set(wanted))
    return restored(g, g.transpose(y, [labels.index(label) for label in wanted]), operands[0])


@converts("Det")
def det(g: OnnxBuilder, x: Value) -> Value:
    return g.apply(Determinant(), x)


@converts("DFT")
def dft(
    g: OnnxBuilder,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    (along,) = g.integers(axis, "the axis") or [1 if g.opset < 20 else -2]
    points = None if length is None else g.length(length)
    return signal.fft(g, x, along, points, inverse=bool(inverse), onesided=bool(onesided))


@converts("STFT")
def stft(
    g: OnnxBuilder,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    x = g.unsqueeze(x, 2) if x.rank == 2 else x
    size = window.shape[0] if window else g.length(length) if length else x.shape[1]
    frames = signal.frames(g, x, 1, size, g.length(step))
    return signal.fft(g, g.mul(frames, g.unsqueeze(window, 1)) if window else frames, onesided=bool(onesided))
