"""Recurrent layers: RNN, GRU and LSTM, in one direction.

What the input adds to the gates does not depend on the state, so `recurrent` computes it for all
times as one ordinary matrix product. The operators hold only the part that must go step by step.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from strop.graph import Array, Bindings, Dim, Encoding, ModelError, Node, Op, Quantization, Shape, TensorType, Value
from strop.graph.conditions import same
from strop.ops.builder import Builder
from strop.ops.functions import FUNCTIONS, Formula
from strop.ops.numpy_math import NumpyMath

_ACTIVATIONS: dict[str, Formula] = {
    **{name: function.formula for name, function in FUNCTIONS.items() if function.arity == 1},
    "affine": lambda m, x, alpha, beta: x * alpha + beta,
    "scaled_tanh": lambda m, x, alpha, beta: m.tanh(x * beta) * alpha,
    "softsign": lambda m, x: x / (1 + m.abs(x)),
    "thresholded_relu": lambda m, x, alpha: m.where(x > alpha, x, m.full(x, 0)),
}
_NORM_EPSILON = 1e-8


@dataclass(frozen=True)
class Activation:
    """A unary function of `FUNCTIONS`, or `affine`, `scaled_tanh`, `softsign` or `thresholded_relu`."""

    function: str
    parameters: tuple[float, ...] = ()

    def __call__(self, m: Any, x: Any) -> Any:
        return _ACTIVATIONS[self.function](m, x, *self.parameters)


SIGMOID, TANH, RELU = Activation("sigmoid"), Activation("tanh"), Activation("clip", (0.0, math.inf))


def _within(m: Any, x: Any, limit: float) -> Any:
    return m.minimum(m.maximum(x, -limit), limit) if limit > 0 else x


def rounded(m: Any, x: Any, encoding: Encoding | None) -> Any:
    """The real numbers nearest to `x` that a quantized encoding can hold."""
    if encoding is None or (quantization := encoding.quantization) is None:
        return x
    low, high = (float(code - quantization.zero_point) for code in encoding.code_range)
    return m.minimum(m.maximum(m.rint(x * (1 / quantization.scale)), low), high) * quantization.scale


def _dynamic_steps(m: Any, x: Any, symmetric: bool) -> tuple[Any, Any]:
    """A row rounded to 8 bits over a range that holds all of it and zero: whole steps, and their size."""
    low, high = m.minimum(m.least(x), 0), m.maximum(m.greatest(x), 0)
    span = m.maximum(high, -low) / 127 if symmetric else (high - low) / 255
    step = m.where(span > 0, span, m.full(span, 1))
    codes = m.rint(x / step)
    return codes if symmetric else m.minimum(codes, m.rint(low / step) + 255), step


@dataclass(frozen=True, kw_only=True)
class Recurrent(Op):
    """Inputs: `gates` [time, batch, gates * units], `weights` [gates * units, outputs], the initial states
    [batch, ...], and then the optional inputs named in `extras`. Outputs: the first state at each time,
    [time, batch, outputs], and the last states.

    A quantized state is rounded at every step. From its entry in the optional `lengths` [batch] on, a
    sequence keeps its states and gives zeros. `gate_clip` bounds what goes into an activation; like
    every clip here, 0 turns it off. `dynamic` rounds each row to 8 bits before it meets a matrix, as
    dynamically quantized models do.
    """

    states: ClassVar[tuple[str, ...]] = ("hidden",)

    activation: Activation = TANH
    reverse: bool = False
    gate_clip: float = 0.0
    dynamic: Literal["symmetric", "asymmetric"] | None = None
    extras: tuple[str, ...] = ()

    @property
    def gate_count(self) -> int:
        raise NotImplementedError

    @property
    def operands(self) -> tuple[str, ...]:
        return "gates", "weights", *self.states, *self.extras

    def shapes(self, batch: Dim, units: Dim, outputs: Dim) -> dict[str, Shape]:
        """The shape of each possible input but `gates`."""
        return {"weights": (self.gate_count * units, outputs), "hidden": (batch, outputs), "lengths": (batch,)}

    def step(self, m: Any, gates: Sequence[Any], states: Sequence[Any], encodings: Sequence[Encoding]) -> list[Any]:
        """The next states, from rows of `m`: a backend's primitives, and those that `_NumpyRows` adds."""
        raise NotImplementedError

    def products(self, m: Any, row: Any, matrix: str, parts: range) -> list[Any]:
        if not self.dynamic:
            return m.products(row, matrix, parts)
        steps, size = _dynamic_steps(m, row, self.dynamic == "symmetric")
        return [product * size for product in m.products(steps, matrix, parts)]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        if len(inputs) != len(self.operands) or (inputs[0].rank, inputs[1].rank) != (3, 2):
            raise ModelError(f"it takes {', '.join(self.operands)}, got {', '.join(map(str, inputs))}")
        for activation in vars(self).values():
            if isinstance(activation, Activation) and activation.function not in _ACTIVATIONS:
                raise ModelError(f"unknown activation {activation.function!r}")
        (time, batch, width), dtype = inputs[0].shape, inputs[0].dtype
        units = width // self.gate_count
        same(width, units * self.gate_count, f"the width of {self.gate_count} gates")
        outputs = inputs[1].shape[1] if "projection" in self.extras else units
        shapes = self.shapes(batch, units, outputs)
        for name, tensor in zip(self.operands[1:], inputs[1:], strict=True):
            fits = tensor.dtype.kind in "iu" if name == "lengths" else tensor.dtype == dtype and dtype.kind == "f"
            if name not in shapes or tensor.rank != len(shapes[name]) or not fits:
                raise ModelError(f"with gates {inputs[0]} it cannot take {tensor} as {name}")
            for size, wanted in zip(tensor.shape, shapes[name], strict=True):
                same(size, wanted, f"the given and needed sizes of {name}")
        return TensorType((time, batch, outputs), dtype), *(TensorType(shapes[name], dtype) for name in self.states)

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        triples = zip(self.operands, node.inputs, arrays, strict=True)
        given = {name: value.encoding.decode(array) for name, value, array in triples}
        gates, states = given["gates"], [given[name] for name in self.states]
        m = _NumpyRows(given, gates.shape[-1] // self.gate_count)
        encodings = [output.encoding for output in node.outputs[1:]]
        lengths = given.get("lengths", np.full(gates.shape[1], len(gates)))[:, None]
        sequence = np.zeros((len(gates), *states[0].shape), gates.dtype)
        for time in range(len(gates))[:: -1 if self.reverse else 1]:
            following = self.step(m, np.split(gates[time], self.gate_count, -1), states, encodings)
            states = [np.where(time < lengths, new, old) for new, old in zip(following, states, strict=True)]
            sequence[time] = np.where(time < lengths, states[0], 0)
        return [output.encoding.encode(array) for output, array in zip(node.outputs, [sequence, *states], strict=True)]


class _NumpyRows(NumpyMath):
    """What cells need beyond elementwise primitives. Here a row is a [batch, units] array."""

    def __init__(self, operands: Mapping[str, Array], units: int) -> None:
        self.operands, self.units = operands, units

    def row(self, name: str, part: int = 0) -> Array:
        """One gate's part of an input; the projection's inputs have only one."""
        whole = self.operands[name]
        return whole if name.startswith("projection") else whole[part * self.units : (part + 1) * self.units]

    def products(self, row: Array, matrix: str, parts: range) -> list[Array]:
        return [row @ self.row(matrix, part).T for part in parts]

    def least(self, row: Array) -> Array:
        return row.min(-1, keepdims=True, initial=np.inf)

    def greatest(self, row: Array) -> Array:
        return row.max(-1, keepdims=True, initial=-np.inf)

    def average(self, row: Array) -> Array:
        return row.sum(-1, keepdims=True) / row.shape[-1]


@dataclass(frozen=True, kw_only=True)
class Rnn(Recurrent):
    """`hidden = activation(gates + weights @ hidden)`."""

    @property
    def gate_count(self) -> int:
        return 1

    def step(self, m: Any, gates: Sequence[Any], states: Sequence[Any], encodings: Sequence[Encoding]) -> list[Any]:
        total = gates[0] + self.products(m, states[0], "weights", range(1))[0]
        return [rounded(m, self.activation(m, _within(m, total, self.gate_clip)), encodings[0])]


@dataclass(frozen=True, kw_only=True)
class Gru(Recurrent):
    """Gates are update, reset and candidate. With `linear_before_reset`, the reset gate scales the candidate's
    product and the optional `candidate_bias` [units]; without, it scales the state that goes into that product.
    """

    gate_activation: Activation = SIGMOID
    linear_before_reset: bool = False

    @property
    def gate_count(self) -> int:
        return 3

    def shapes(self, batch: Dim, units: Dim, outputs: Dim) -> dict[str, Shape]:
        return super().shapes(batch, units, outputs) | {"candidate_bias": (units,)}

    def step(self, m: Any, gates: Sequence[Any], states: Sequence[Any], encodings: Sequence[Encoding]) -> list[Any]:
        (hidden,) = states
        products = self.products(m, hidden, "weights", range(3 if self.linear_before_reset else 2))
        update, reset = (self.gate_activation(m, _within(m, gates[at] + products[at], self.gate_clip)) for at in (0, 1))
        recalled = (
            products[2] if self.linear_before_reset else self.products(m, reset * hidden, "weights", range(2, 3))[0]
        )
        if "candidate_bias" in self.extras:
            recalled = recalled + m.row("candidate_bias")
        total = gates[2] + (reset * recalled if self.linear_before_reset else recalled)
        candidate = self.activation(m, _within(m, total, self.gate_clip))
        return [rounded(m, (1 - update) * candidate + update * hidden, encodings[0])]


@dataclass(frozen=True, kw_only=True)
class Lstm(Recurrent):
    """`order` spells the gates as they are stacked: input, forget, cell and output, with "-" for one to ignore.

    Where "i" or "f" is missing, it is one less the other. `activation` is the cell gate's, and
    `output_activation` the cell state's. Optional inputs:

    - `peephole`: stacked like the gates, without the cell gate. The output gate's sees the new cell state.
    - `norm_weights` and `norm_bias`, stacked like the gates: each gate is standardized, scaled and then biased.
    - `projection` [outputs, units] and `projection_bias` [outputs].

    Integer models keep each gate's sum in 16 bits, at its entry in `gate_scales`, and what goes into
    the projection in the encoding `unprojected`.
    """

    states = ("hidden", "cell")

    order: str = "ifco"
    gate_activation: Activation = SIGMOID
    output_activation: Activation = TANH
    cell_clip: float = 0.0
    projection_clip: float = 0.0
    gate_scales: tuple[float, ...] | None = None
    unprojected: Encoding | None = None

    @property
    def gate_count(self) -> int:
        return len(self.order)

    def shapes(self, batch: Dim, units: Dim, outputs: Dim) -> dict[str, Shape]:
        named = "".join(sorted(self.order.replace("-", "")))
        if named not in ("cfio", "cfo", "cio") or len(self.gate_scales or self.order) != len(self.order):
            raise ModelError(f"gates {self.order!r} with scales {self.gate_scales} do not make an LSTM")
        return super().shapes(batch, units, outputs) | {
            "cell": (batch, units),
            "peephole": ((self.gate_count - 1) * units,),
            "norm_weights": (self.gate_count * units,),
            "norm_bias": (self.gate_count * units,),
            "projection": (outputs, units),
            "projection_bias": (outputs,),
        }

    def _gate(self, m: Any, letter: str, gates: Sequence[Any], products: Sequence[Any], cell: Any) -> Any:
        at = self.order.index(letter)
        limit = 32768 * self.gate_scales[at] if self.gate_scales else 0
        total = _within(m, _within(m, gates[at], limit) + products[at], limit)
        if "peephole" in self.extras and letter != "c":
            total = _within(m, total + m.row("peephole", self.order.replace("c", "").index(letter)) * cell, limit)
        if "norm_weights" in self.extras:
            centred = total - m.average(total)
            total = centred / m.sqrt(m.average(centred * centred) + _NORM_EPSILON) * m.row("norm_weights", at)
        if "norm_bias" in self.extras:
            total = total + m.row("norm_bias", at)
        return (self.activation if letter == "c" else self.gate_activation)(m, _within(m, total, self.gate_clip))

    def step(self, m: Any, gates: Sequence[Any], states: Sequence[Any], encodings: Sequence[Encoding]) -> list[Any]:
        hidden, cell = states
        products = self.products(m, hidden, "weights", range(self.gate_count))
        opened = {letter: self._gate(m, letter, gates, products, cell) for letter in "ifc" if letter in self.order}
        admitted = opened["i"] if "i" in opened else 1 - opened["f"]
        kept = opened["f"] if "f" in opened else 1 - opened["i"]
        cell = rounded(m, _within(m, kept * cell + admitted * opened["c"], self.cell_clip), encodings[1])
        hidden = self._gate(m, "o", gates, products, cell) * self.output_activation(m, cell)
        hidden = rounded(m, hidden, self.unprojected)
        if "projection" in self.extras:
            (hidden,) = self.products(m, hidden, "projection", range(1))
            if "projection_bias" in self.extras:
                hidden = hidden + m.row("projection_bias")
            hidden = _within(m, hidden, self.projection_clip)
        return [rounded(m, hidden, encodings[0]), cell]


def stack_gates(g: Builder, parts: Sequence[Value]) -> Value:
    """Join per-gate weights or vectors along their first axis. Quantized constants keep their codes and scales."""
    scales, zero_points, codes = [], [], []
    for part in parts:
        quantization, alike = part.quantization, (part.dtype, part.shape) == (parts[0].dtype, parts[0].shape)
        if part.constant is None or not (part.rank and alike and quantization and quantization.axis in (None, 0)):
            return g.concat([_real(g, part) for part in parts], 0)
        scales.append(np.broadcast_to(quantization.scale, len(part.constant)))
        zero_points.append(np.broadcast_to(quantization.zero_point, len(part.constant)))
        codes.append(part.constant)
    return g.constant(np.concatenate(codes), None, Quantization(np.concatenate(scales), np.concatenate(zero_points), 0))


def _real(g: Builder, x: Value) -> Value:
    if x.constant is not None and x.quantization:
        return g.constant(x.encoding.decode(x.constant))
    return g.convert(x, x.encoding.decoded)


def _dynamically_rounded(g: Builder, x: Value, symmetric: bool) -> Value:
    """Each row of a tensor rounded as by `_dynamic_steps`, in nodes."""
    low = g.clip(g.reduce("min", x, -1, keepdims=True), high=0)
    high = g.relu(g.reduce("max", x, -1, keepdims=True))
    span = g.div(g.elementwise("maximum", high, g.mul(low, -1)), 127) if symmetric else g.div(g.sub(high, low), 255)
    step = g.where(g.elementwise("greater", span, 0), span, 1)
    codes = g.elementwise("rint", g.div(x, step))
    if not symmetric:
        codes = g.elementwise("minimum", codes, g.add(g.elementwise("rint", g.div(low, step)), 255))
    return g.mul(codes, step)


def recurrent(
    g: Builder,
    op: Recurrent,
    x: Value,
    input_weights: Value | None,
    weights: Value,
    bias: Value | None = None,
    states: Sequence[Value | None] = (),
    *,
    time_major: bool = True,
    out: Encoding | None = None,
    **extras: Value | None,
) -> list[Value]:
    """A whole layer: its output at each time, and then its last states.

    `x` is [time, batch, inputs], [batch, time, inputs] unless `time_major`, or [batch, inputs] for one step;
    the output is laid out likewise. Weights and `bias` are stacked by gate (see `stack_gates`), and may be
    quantized. Missing states start as zeros. Last states are encoded like the initial ones, and the output as
    `out` or else like the hidden state. `extras` are the operator's optional inputs. Under layer
    normalization, `bias` is added after it. Without `input_weights`, `x` has been multiplied by them already.
    """
    matrices = [matrix.type for matrix in (input_weights, weights) if matrix]
    if x.rank not in (2, 3) or any(matrix.rank != 2 for matrix in matrices):
        raise ModelError(f"a recurrent layer cannot take {x.type} with weights {' and '.join(map(str, matrices))}")
    sequence = g.unsqueeze(x, 0) if x.rank == 2 else x if time_major else g.transpose(x, (1, 0, 2))
    if extras.get("norm_weights"):
        extras["norm_bias"], bias = bias, None
    if op.dynamic and input_weights:
        sequence, input_weights = _dynamically_rounded(g, sequence, op.dynamic == "symmetric"), _real(g, input_weights)
    if input_weights:
        gates = g.matmul(sequence, g.transpose(input_weights, (1, 0)), bias, out=Encoding(x.encoding.decoded))
    else:
        gates = g.add(sequence, bias) if bias else sequence
    shapes = op.shapes(sequence.shape[1], weights.shape[0] // op.gate_count, weights.shape[1])
    zero = g.constant(0, x.dtype if x.encoding.is_half else gates.dtype)
    initial = [
        state or g.broadcast(zero, shapes[name]) for name, state in zip(op.states, [*states, None, None], strict=False)
    ]
    given = {name: value for name, value in extras.items() if value is not None}
    encodings = [out or initial[0].encoding, *(state.encoding for state in initial)]
    results = g.apply_all(replace(op, extras=tuple(given)), [gates, weights, *initial, *given.values()], encodings)
    output = (
        g.squeeze(results[0], 0) if x.rank == 2 else results[0] if time_major else g.transpose(results[0], (1, 0, 2))
    )
    return [output, *results[1:]]
