"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.quantized import dynamic_quantize_matmul
from strop.formats.onnx.registry import Floats, converts, one_of
from strop.graph import ModelError, Value
from strop.graph.conditions import same
from strop.ops import quantize, rearrange
from strop.ops.recurrent import RELU, Activation, Gru, Lstm, Recurrent, Rnn, recurrent

# Each activation's function, and the defaults of the alpha and beta that it takes.
ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Relu": ("clip", ()),
    "Affine": ("affine", (1.0, 0.0)),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "ThresholdedRelu": ("thresholded_relu", (1.0,)),
    "ScaledTanh": ("scaled_tanh", (1.0, 1.0)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "Elu": ("elu", (1.0,)),
    "Softsign": ("softsign", ()),
    "Softplus": ("softplus", ()),
}
_BY_LOWER_CASE = {name.lower(): entry for name, entry in ACTIVATIONS.items()}

Cell = Callable[[int, Iterator[Activation], Value | None], tuple[Recurrent, Value | None, dict[str, Value | None]]]
"""From a direction's number, the activations and its stacked biases, to its operator, bias and extra inputs."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The attributes that all recurrent layers have."""

    activation_alpha: Floats = ()
    activation_beta: Floats = ()
    activations: Sequence[str] = ()
    clip: float = 0.0
    direction: str = "forward"
    hidden_size: int = 0
    layout: int = 0

    def functions(self, usual: Sequence[str]) -> Iterator[Activation]:
        supplies = iter(self.activation_alpha), iter(self.activation_beta)
        for name in [*self.activations, *self.activations] or [*usual, *usual]:
            function, defaults = _BY_LOWER_CASE[one_of("activation", name.lower(), *_BY_LOWER_CASE)]
            parameters = tuple(next(supply, default) for supply, default in zip(supplies, defaults, strict=False))
            yield RELU if function == "clip" else Activation(function, parameters)


def _row(g: OnnxBuilder, x: Value, index: int) -> Value:
    return g.squeeze(g.narrow(x, 0, index, 1), 0)


def _dynamic_operands(
    g: OnnxBuilder, x: Value, w: Value, r: Value, *scales_and_zeros: Value
) -> tuple[Value, None, Value]:
    """The input's part of the gates as an integer product, with all times on one grid, and typed recurrent weights."""
    w_scale, w_zero, r_scale, r_zero = scales_and_zeros
    gates = dynamic_quantize_matmul(g, x, g.transpose(w, (1, 0)), w_scale, w_zero)
    if r.constant is not None and (encoding := quantize.constant_encoding(r.dtype, r_scale, r_zero)):
        return gates, None, g.reinterpret(r, encoding)
    return gates, None, quantize.dequantize(g, r, r_scale, r_zero, axis=0)


def _directions(
    g: OnnxBuilder,
    settings: Layout,
    usual: Sequence[str],
    cell: Cell,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None,
    lengths: Value | None,
    states: Sequence[Value | None],
    scales_and_zeros: Sequence[Value] = (),
) -> list[Value]:
    """With `scales_and_zeros`, `w` and `r` are integer codes."""
    direction = one_of("direction", settings.direction, "forward", "reverse", "bidirectional")
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    if (x.rank, w.rank, r.rank) != (3, 3, 3):
        raise ModelError(f"its input and weights must have 3 dimensions, got {x.type}, {w.type} and {r.type}")
    same(w.shape[0], len(reversals), "the numbers of directions and of weights")
    same(r.shape[2], settings.hidden_size or r.shape[2], "hidden_size and the width of the recurrent weights")
    if one_of("layout", settings.layout, 0, 1):
        x, states = g.move_axis(x, 0, 1), [state and g.move_axis(state, 0, 1) for state in states]
    activations, passes = settings.functions(usual), []
    for at, reverse in enumerate(reversals):
        op, bias, extras = cell(at, activations, biases and _row(g, biases, at))
        op = replace(op, reverse=reverse, gate_clip=settings.clip)
        initial = [state and _row(g, state, at) for state in states]
        given: dict[str, Any] = {"lengths": lengths, **extras}
        own = [_row(g, operand, at) for operand in (w, r, *scales_and_zeros)]
        source, input_weights, weights = _dynamic_operands(g, x, *own) if scales_and_zeros else (x, own[0], own[1])
        passes.append(recurrent(g, op, source, input_weights, weights, bias, initial, **given))
    sequence, *last = zip(*passes, strict=True)
    outputs = [rearrange.stack(g, sequence, 1), *(rearrange.stack(g, state, 0) for state in last)]
    return [g.move_axis(y, -2, 0) for y in outputs] if settings.layout else outputs


def _summed(g: OnnxBuilder, biases: Value | None) -> Value | None:
    return biases and g.add(*g.split(biases, 0, [biases.shape[0] // 2] * 2))


@converts("RNN")
def rnn(
    g: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    settings: Layout,
) -> list[Value]:
    def cell(at: int, activations: Iterator[Activation], biases: Value | None) -> Any:
        return Rnn(activation=next(activations)), _summed(g, biases), {}

    return _directions(g, settings, ["Tanh"], cell, x, w, r, bias, lengths, [hidden])


@converts("GRU")
def gru(
    g: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    settings: Layout,
    linear_before_reset: int = 0,
) -> list[Value]:
    def cell(at: int, activations: Iterator[Activation], biases: Value | None) -> Any:
        gates, candidate = next(activations), next(activations)
        op = Gru(gate_activation=gates, activation=candidate, linear_before_reset=bool(linear_before_reset))
        if biases is None or not linear_before_reset:
            return op, _summed(g, biases), {}
        units = r.shape[2]
        outside, inside = g.split(biases, 0, [5 * units, units])
        return op, _summed(g, g.pad(outside, [(0, units)])), {"candidate_bias": inside}

    return _directions(g, settings, ["Sigmoid", "Tanh"], cell, x, w, r, bias, lengths, [hidden])


def _lstm_cell(g: OnnxBuilder, peepholes: Value | None, input_forget: int, dynamic: Any = None) -> Cell:
    def cell(at: int, activations: Iterator[Activation], biases: Value | None) -> Any:
        gates, candidate, output = next(activations), next(activations), next(activations)
        order = "io-c" if input_forget else "iofc"
        op = Lstm(order=order, gate_activation=gates, activation=candidate, output_activation=output, dynamic=dynamic)
        return op, _summed(g, biases), {"peephole": peepholes and _row(g, peepholes, at)}

    return cell


@converts("LSTM")
def lstm(
    g: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    state: Value | None = None,
    peepholes: Value | None = None,
    *,
    settings: Layout,
    input_forget: int = 0,
) -> list[Value]:
    cell = _lstm_cell(g, peepholes, input_forget)
    return _directions(g, settings, ["Sigmoid", "Tanh", "Tanh"], cell, x, w, r, bias, lengths, [hidden, state])


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    g: OnnxBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    state: Value | None = None,
    peepholes: Value | None = None,
    *scales_and_zeros: Value,
    settings: Layout,
    input_forget: int = 0,
) -> list[Value]:
    if len(scales_and_zeros) != 4:
        raise ModelError("it needs a scale and a zero point for each of its two weights")
    w, r = g.move_axis(w, 1, 2), g.move_axis(r, 1, 2)
    cell = _lstm_cell(g, peepholes, input_forget, "asymmetric")
    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _directions(g, settings, usual, cell, x, w, r, bias, lengths, [hidden, state], scales_and_zeros)
