"""Normalizations, as compositions of core operators. Channels are last unless an axis is given."""

from __future__ import annotations

from collections.abc import Sequence

from strop.graph import Dim, Encoding, ModelError, Value
from strop.graph.conditions import same
from strop.ops.builder import Axes, Builder, Operand, positive_axes, positive_axis

_LARGEST_WINDOW = 4096


def along(g: Builder, vector: Value, x: Value, axis: int) -> Value:
    """A vector with one element per index of `axis`, shaped to broadcast against `x`."""
    return g.reshape(vector, (-1,) + (1,) * (x.rank - 1 - positive_axis(axis, x.rank)))


def affine(g: Builder, x: Value, scale: Operand | None, bias: Operand | None, out: Encoding | None = None) -> Value:
    """`x * scale + bias`, where either may be absent."""
    if bias is not None:
        return g.add(x if scale is None else g.mul(x, scale), bias, out=out)
    if scale is not None:
        return g.mul(x, scale, out=out)
    return g.convert(x, out or x.encoding)


def _real(g: Builder, x: Value) -> Value:
    """`x` in the precision that it computes in, so that the steps of a composition are not rounded to half."""
    return g.convert(x, x.encoding.decoded)


def _stored(x: Value, out: Encoding | None) -> Encoding | None:
    return out or (x.encoding if x.encoding.is_half else None)


def batch_norm(
    g: Builder,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    axis: int = -1,
    out: Encoding | None = None,
) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with one of each per index of `axis`.

    Constant statistics fold into one multiplication and one addition.
    """

    def spread(vector: Value) -> Value:
        return along(g, g.convert(vector, x.encoding.decoded), x, axis)

    factor = g.div(1 if scale is None else spread(scale), g.elementwise("sqrt", g.add(spread(variance), epsilon)))
    offset = g.sub(0 if bias is None else spread(bias), g.mul(spread(mean), factor))
    return affine(g, _real(g, x), factor, offset, _stored(x, out))


def layer_norm(
    g: Builder,
    x: Value,
    scale: Operand | None = None,
    bias: Operand | None = None,
    *,
    axes: Axes = -1,
    epsilon: float = 1e-5,
    centre: bool = True,
    out: Encoding | None = None,
) -> Value:
    """Standardize over `axes`, then scale and shift with broadcasting. Without `centre`, RMS normalization."""
    standard = g.normalize(x, axes, epsilon=epsilon, centre=centre, out=Encoding(x.encoding.decoded))
    return affine(g, standard, scale, bias, _stored(x, out))


def instance_norm(
    g: Builder,
    x: Value,
    scale: Operand | None = None,
    bias: Operand | None = None,
    *,
    epsilon: float = 1e-5,
    out: Encoding | None = None,
) -> Value:
    """Standardize each channel of each sample. `scale` and `bias` are numbers, or have one element per channel."""
    return layer_norm(g, x, scale, bias, axes=range(1, x.rank - 1), epsilon=epsilon, out=out)


def group_norm(
    g: Builder,
    x: Value,
    groups: int,
    scale: Operand | None = None,
    bias: Operand | None = None,
    *,
    epsilon: float = 1e-5,
    out: Encoding | None = None,
) -> Value:
    """Standardize each sample in `groups` runs of channels. `scale` and `bias` have one element per channel."""
    if groups < 1 or x.rank < 2:
        raise ModelError(f"{x.type} cannot be normalized in {groups} groups")
    same(x.shape[-1] % groups, 0, f"the remainder of {x.shape[-1]} channels in {groups} groups")
    grouped = g.reshape(_real(g, x), (x.shape[0], -1, groups, x.shape[-1] // groups))
    standard = g.reshape(g.normalize(grouped, (1, 3), epsilon=epsilon), x.shape)
    return affine(g, standard, scale, bias, _stored(x, out))


def l2_norm(g: Builder, x: Value, axes: Axes = -1, *, epsilon: float = 1e-12, out: Encoding | None = None) -> Value:
    """`x / sqrt(max(sum(x * x), epsilon))` over `axes`."""
    total = g.reduce("sum", g.elementwise("square", _real(g, x)), axes, keepdims=True)
    return g.div(x, g.elementwise("sqrt", g.clip(total, epsilon)), out=_stored(x, out))


def local_response_norm(
    g: Builder,
    x: Value,
    before: int,
    after: int,
    *,
    alpha: float,
    beta: float,
    bias: float = 1.0,
    axes: Axes = -1,
    out: Encoding | None = None,
) -> Value:
    """`x / (bias + alpha * S) ** beta`. `alpha` is not divided by the window's size.

    `S` sums the squares from `before` elements back to `after` elements ahead along each of `axes`.
    """
    total = g.elementwise("square", _real(g, x))
    for axis in positive_axes(axes, x.rank):
        total = _window_sum(g, total, axis, before, after)
    return g.mul(x, _inverse_power(g, affine(g, total, alpha, bias), beta), out=_stored(x, out))


def _window_sum(g: Builder, x: Value, axis: int, before: int, after: int) -> Value:
    """A sum of shifted copies, which fuses into one loop with what follows."""
    size = x.shape[axis]
    if isinstance(size, int):  # A window sees nothing more once it spans the whole axis.
        before, after = min(before, size), min(after, size)
    if not 0 <= before + after < _LARGEST_WINDOW:
        raise ModelError(f"a window must have 1 to {_LARGEST_WINDOW} elements, got {before + after + 1}")
    pads: Sequence[tuple[Dim, Dim]] = [(before, after) if at == axis else (0, 0) for at in range(x.rank)]
    padded = g.pad(x, pads)
    total = g.narrow(padded, axis, 0, size)
    for shift in range(1, before + after + 1):
        total = g.add(total, g.narrow(padded, axis, shift, size))
    return total


def _inverse_power(g: Builder, x: Value, exponent: float) -> Value:
    """`x ** -exponent`. Nearly every model uses 0.5 or 0.75, where square roots are much cheaper than `pow`."""
    if exponent not in (0.5, 0.75):
        return g.elementwise("pow", x, -exponent)
    root = g.elementwise("rsqrt", x)
    return root if exponent == 0.5 else g.mul(root, g.elementwise("sqrt", root))
