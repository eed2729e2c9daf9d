"""Sums of products: convolution, transposed convolution and matrix product."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.graph import Array, Bindings, ModelError, Node, Op, Quantization, TensorType
from strop.graph.conditions import at_least, broadcast, same
from strop.ops.window import Windowed, reach


def _at_tap(w: Any, tap: tuple[int, ...]) -> Array:
    return w[:, *tap]


class Contraction(Op):
    """Takes data, weights and an optional bias with one element per output channel.

    Where data and weights are both quantized, sums are exact in integers and are scaled once. Where
    they are plain 8-bit or 16-bit integers, the result is the int32 sum itself.
    """

    def channel_axis(self, weights_rank: int) -> int:
        """The axis of the weights that runs over output channels."""
        return 0

    def result_type(self, shape: Sequence[object], x: TensorType, w: TensorType, bias: TensorType | None) -> TensorType:
        is_narrow = all(tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 2 for tensor in (x, w))
        result = TensorType(shape, np.int32 if is_narrow else x.dtype)
        if x.dtype.kind == "b" or (not is_narrow and x.dtype != w.dtype):
            raise ModelError(f"data and weights must be numbers of one kind, got {x} and {w}")
        if bias is not None:
            if bias.rank != 1 or bias.dtype != result.dtype:
                raise ModelError(f"the bias must be a vector of {result.dtype}, got {bias}")
            same(bias.shape[0], result.shape[-1], "the bias's length and the output channels")
        return result

    def is_integer(self, node: Node) -> bool:
        """Whether the node has the quantized integer form."""
        x, w = node.inputs[:2]
        if not (x.quantization and w.quantization) or x.type.is_per_axis or node.output.type.is_per_axis:
            return False
        is_narrow = max(x.dtype.itemsize, w.dtype.itemsize) <= 2
        return is_narrow and w.quantization.axis in (None, self.channel_axis(w.rank))

    def sum_scale(self, node: Node) -> Array:
        """The real value of one unit of the integer sum, in float64: one number, or one per output channel."""
        x, w = (value.quantization for value in node.inputs[:2])
        assert x and w
        return np.asarray(x.scale * np.asarray(w.scale, np.float64))

    def multiplier(self, node: Node) -> Array:
        """What turns the integer sum into the output's steps, or into real numbers if it is not quantized."""
        output: Quantization | None = node.output.quantization
        return np.asarray(self.sum_scale(node) / (output.scale if output else 1), np.float32)

    def integer_bias(self, node: Node, stored: Array) -> Array:
        """The bias in units of the sum."""
        encoding, unit = node.inputs[2].encoding, self.sum_scale(node)
        if encoding.quantization is None:
            units = np.rint(np.nan_to_num(stored.astype(np.float64) / unit))
        elif np.allclose(encoding.quantization.scale, unit, rtol=1e-5, atol=0):
            return encoding.centred(stored)
        else:
            units = np.rint(encoding.centred(stored) * np.asarray(encoding.quantization.scale, np.float64) / unit)
        return np.clip(units, -(2.0**62), 2.0**62).astype(np.int64)

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        output = node.output.encoding
        is_narrow = not output.is_real and node.inputs[0].dtype.itemsize <= 2
        if not (is_narrow or self.is_integer(node)):
            return super().compute(node, arrays, bindings)
        # float64 holds these sums exactly, and has fast matrix products.
        x, w = (node.inputs[index].encoding.centred(arrays[index]).astype(np.float64) for index in (0, 1))
        sums = np.asarray(self.reference(x, w)).astype(np.int64)
        if is_narrow:
            return [(sums + (arrays[2] if len(arrays) > 2 else 0)).astype(np.int32)]
        if len(arrays) > 2:
            sums += self.integer_bias(node, arrays[2])
        scaled = sums.astype(np.float32) * self.multiplier(node)
        return [output.round(scaled) if output.quantization else output.encode(scaled)]


@dataclass(frozen=True)
class GroupedContraction(Windowed, Contraction):
    """Weights are [output channels, *window, input channels / groups]; a depthwise layer has a group per channel."""

    groups: int = 1

    def check_channels(self, x: TensorType, w: TensorType) -> None:
        if w.rank != x.rank or x.rank < 3 or self.groups < 1:
            raise ModelError(f"weights {w} in {self.groups} groups do not fit {x}")
        same(x.shape[-1], w.shape[-1] * self.groups, "the channels of the input and of the weights")
        same(w.shape[0] % self.groups, 0, f"the remainder of {w.shape[0]} output channels in {self.groups} groups")

    def mix_channels(self, x: Array, w: Array) -> Array:
        """One window position: [..., input channels] by [output channels, input channels / groups]."""
        outputs, depth = w.shape
        if depth == 1:
            return np.repeat(x, outputs // self.groups, -1) * w[:, 0]
        pixels = x.reshape(int(np.prod(x.shape[:-1])), self.groups, depth).transpose(1, 0, 2)
        mixed = pixels @ w.reshape(self.groups, outputs // self.groups, depth).transpose(0, 2, 1)
        return mixed.transpose(1, 0, 2).reshape(*x.shape[:-1], outputs)


@dataclass(frozen=True)
class Conv(GroupedContraction):
    """Convolution of any rank. Padding counts as real zero."""

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        self.check_channels(x, w)
        return self.result_type((x.shape[0], *self.output_space(x, w.shape[1:-1]), w.shape[0]), x, w, bias)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        total = sum(self.mix_channels(seen, _at_tap(w, tap)) for tap, seen in self.taps(x, w.shape[1:-1], 0))
        return np.asarray(total if bias is None else total + bias)


@dataclass(frozen=True)
class ConvTranspose(GroupedContraction):
    """Input element `i` adds its window to the output at `i * stride`.

    `pads` are then cut from the result's ends; a negative one adds elements that hold only the bias.
    """

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        self.check_channels(x, w)
        self.check_window(x, w.shape[1:-1])
        along = zip(x.shape[1:-1], w.shape[1:-1], self.strides, self.dilations, self.pads, strict=True)
        space = [(size - 1) * step + reach(taps, gap) - a - b for size, taps, step, gap, (a, b) in along]
        for size in space:
            at_least(size, 0, "an output size")
        return self.result_type((x.shape[0], *space, w.shape[0]), x, w, bias)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        shape = self.infer(TensorType(x.shape), TensorType(w.shape)).shape
        total = np.zeros([int(size) for size in shape], x.dtype)
        for tap in itertools.product(*map(range, w.shape[1:-1])):
            sources, targets = [], []
            for axis, at in enumerate(tap):
                step, start = self.strides[axis], at * self.dilations[axis] - int(self.pads[axis][0])
                first = max(-(start // step), 0)
                last = max(min(-((start - total.shape[axis + 1]) // step), x.shape[axis + 1]), first)
                sources.append(slice(first, last))
                targets.append(slice(start + first * step, start + last * step, step))
            total[:, *targets] += self.mix_channels(x[:, *sources], _at_tap(w, tap))
        return total if bias is None else total + bias


@dataclass(frozen=True)
class MatMul(Contraction):
    """[..., M, K] by [..., K, N], with broadcasting over the leading axes."""

    def channel_axis(self, weights_rank: int) -> int:
        return weights_rank - 1

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        if x.rank < 2 or w.rank < 2:
            raise ModelError(f"it needs matrices, got {x} and {w}")
        same(x.shape[-1], w.shape[-2], f"the inner sizes of {x} and {w}")
        return self.result_type((*broadcast(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1]), x, w, bias)

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        return x @ w if bias is None else x @ w + bias
