"""The sliding window that convolution and pooling share. Tensors are [batch, *space, channels]."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.graph import Array, Dim, Expr, ModelError, Op, Shape, TensorType
from strop.graph.conditions import at_least
from strop.graph.dims import ceil_div, maximum, product
from strop.graph.limits import MAX_WINDOW
from strop.graph.verify import check_type

Pads = tuple[tuple[Dim, Dim], ...]


def reach(size: Any, dilation: int) -> Any:
    """How many input elements a dilated window spans."""
    return (size - 1) * dilation + 1


def check_window_size(size: Dim, what: str) -> None:
    if not isinstance(size, Expr) and abs(size) > MAX_WINDOW:
        raise ModelError(f"a {what} of {size:,} elements is past the limit of {MAX_WINDOW:,}")


def same_pads(
    space: Shape, window: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int], *, extra_first: bool = False
) -> Pads:
    """Padding that makes the output `ceil(size / stride)` long. An odd element goes last, unless `extra_first`."""
    if min([*strides, *dilations], default=1) < 1:
        raise ModelError(f"strides {list(strides)} and dilations {list(dilations)} must be positive")
    pads = []
    for size, taps, stride, dilation in zip(space, window, strides, dilations, strict=True):
        total = maximum((ceil_div(size, stride) - 1) * stride + reach(taps, dilation) - size, 0)
        half = total // 2
        pads.append((total - half, half) if extra_first else (half, total - half))
    return tuple(pads)


@dataclass(frozen=True)
class Windowed(Op):
    """Each attribute has one entry per spatial axis; `pads` are `(before, after)`."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    def check_window(self, x: TensorType, window: Shape) -> None:
        if not len(self.strides) == len(self.dilations) == len(self.pads) == len(window) == x.rank - 2 > 0:
            raise ModelError(f"a window of {list(window)} with strides {list(self.strides)} does not fit {x}")
        for size in (*self.strides, *self.dilations, *window):
            at_least(size, 1, "a stride, dilation or window size")
        settings = {
            "stride": self.strides,
            "dilation": self.dilations,
            "padding": list(itertools.chain(*self.pads)),
            "window": [product(window)],
        }
        for what, sizes in settings.items():
            for size in sizes:
                check_window_size(size, what)

    def output_space(self, x: TensorType, window: Shape) -> Shape:
        self.check_window(x, window)
        space = []
        for size, taps, stride, dilation, (before, after) in zip(
            x.shape[1:-1], window, self.strides, self.dilations, self.pads, strict=True
        ):
            at_least(before, 0, "padding")
            at_least(after, 0, "padding")
            at_least(size + before + after, reach(taps, dilation), f"a padded axis of {x}")
            space.append((size + before + after - reach(taps, dilation)) // stride + 1)
        padded = [size + before + after for size, (before, after) in zip(x.shape[1:-1], self.pads, strict=True)]
        check_type(x.with_shape((x.shape[0], *padded, x.shape[-1])))
        return tuple(space)

    def taps(self, x: Array, window: Sequence[int], fill: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each position in the window, with the element that every output sees there."""
        padded = np.pad(x, [(0, 0), *((int(a), int(b)) for a, b in self.pads), (0, 0)], constant_values=fill)
        for tap in itertools.product(*map(range, window)):
            along = zip(tap, window, self.strides, self.dilations, padded.shape[1:-1], strict=True)
            cuts = [slice(at * gap, size - (taps - 1 - at) * gap, step) for at, taps, step, gap, size in along]
            yield tap, padded[:, *cuts]
