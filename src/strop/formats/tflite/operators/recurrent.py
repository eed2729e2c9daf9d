"""LSTM, RNN and SVDF. Their states are variable tensors, which a call reads and then overwrites."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.formats.tflite.call import ACTIVATION_RANGES, NO_ACTIVATION, TANH, Call, converts
from strop.formats.tflite.operators.dynamic_range import applies, rounded, signed_weights
from strop.formats.tflite.tensors import encoding_of
from strop.graph import FLOAT32, Encoding, ModelError, Quantization, TensorType, UnsupportedError, Value
from strop.ops import Builder
from strop.ops.recurrent import Activation, Lstm, Recurrent, Rnn, recurrent, stack_gates

_SIGMOID = 6
_BASIC_KERNEL = 1
_GATE_SCALE = 2.0**-12  # Integer gates are 16 bits wide, with three before the point.
_GATE_LIMIT = 8.0
_NORM_BIAS_SHIFT = 2.0**-10
_INTEGER_INTERMEDIATES = 5


def _activation(call: Call) -> Activation:
    code = call.options.fused_activation_function
    if code in ACTIVATION_RANGES:
        return Activation("clip", tuple(map(float, ACTIVATION_RANGES[code])))
    names = {NO_ACTIVATION: "identity", TANH: "tanh", _SIGMOID: "sigmoid"}
    if code not in names:
        raise UnsupportedError(f"the activation number {code} is not supported in a recurrent layer")
    return Activation(names[code])


def _dynamic(call: Call, x: Value, weights: Value) -> Any:
    if not applies(x, weights):
        return None
    return "asymmetric" if call.options.asymmetric_quantize_inputs else "symmetric"


def _state(call: Call, index: int, x: Value, width: Any) -> Value:
    """A state input as [batch, width]. A variable tensor takes the batch of `x`, where that is known."""
    batch = x.shape[1 if x.rank == 3 and call.options.time_major else 0]
    key, tensor = call.operator.inputs[index], call.tensor(index)
    if tensor.is_variable and key not in call.scope.tensors and isinstance(batch, int):
        call.scope.state(key, TensorType((batch, width), encoding_of(tensor)))
    return call.g.reshape(call[index], (-1, width))


def _weights(call: Call, indices: Sequence[int]) -> list[Value]:
    is_hybrid = call[0].dtype.kind == "f"
    found = [call[index] for index in indices if call.has(index)]
    return [signed_weights(call.g, w) if is_hybrid else w for w in found]


def _in_units(g: Builder, bias: Value, *factors: Value | Encoding | float) -> Value:
    """An integer bias counts in the product of these scales, whatever the file declares for it."""
    if bias.dtype.kind != "i":
        return bias
    scales = [factor if isinstance(factor, float) else _scale(factor) for factor in factors]
    return g.reinterpret(bias, Encoding(bias.dtype, Quantization(scales[0] * scales[1], 0, 0)))


def _scale(tensor: Value | Encoding) -> Any:
    if tensor.quantization is None:
        raise ModelError(f"an integer bias needs quantized inputs and weights, got {tensor}")
    return tensor.quantization.scale


def _run(
    call: Call, op: Recurrent, x: Value, weights: Sequence[Value], states: dict[int, Value], **extras: Any
) -> Value:
    """One direction of a layer, from its input weights, recurrent weights and bias."""
    time_major = bool(call.options.time_major)
    input_weights, recurrent_weights, bias = weights
    output, *last = recurrent(
        call.g, op, x, input_weights, recurrent_weights, bias, list(states.values()), time_major=time_major, **extras
    )
    for index, value in zip(states, last, strict=True):
        call.scope.update(call.operator.inputs[index], value)
    return output


def _with_auxiliary(g: Builder, x: Value, weights: Value, extra: Value | None, parts: list[Value]) -> list[Value]:
    """A second input with weights of its own is the same as a wider first one."""
    if extra is None or not parts:
        return [x, weights]
    return [g.concat([x, extra], -1), g.concat([weights, stack_gates(g, parts)], 1, out=FLOAT32)]


def _lstm(
    call: Call,
    x: Value,
    first: int,
    states: tuple[int, int],
    *,
    norms: Sequence[int] = (),
    auxiliary: Sequence[int] = (),
    reverse: bool = False,
) -> Value:
    """The 17 inputs from `first` are input weights, recurrent weights, peepholes, biases and the projection."""
    g, options = call.g, call.options
    order = "ifco" if call.has(first) else "fco"

    def per_gate(offset: int) -> list[Value]:
        return _weights(call, range(first + offset + 4 - len(order), first + offset + 4))

    inputs, recalls, biases, norm_weights = per_gate(0), per_gate(4), per_gate(11), _weights(call, norms)
    if not len(inputs) == len(recalls) == len(biases) == len(order):
        raise ModelError(f"each of the gates {order!r} needs input weights, recurrent weights and a bias")
    if options.diagonal_recurrent_tensors:
        recalls = [_diagonal_matrix(g, vector) for vector in recalls]
    peepholes = _weights(call, range(first + 8 + (order == "fco"), first + 11))
    projection, projection_bias = next(iter(_weights(call, [first + 15])), None), call.optional(first + 16)

    integer: dict[str, Any] = _integer_lstm(call, order, bool(norm_weights)) if x.quantization else {}
    units = zip(norm_weights or inputs, biases, strict=True)
    biases = [_in_units(g, bias, w, _NORM_BIAS_SHIFT if norm_weights else x) for w, bias in units]
    if projection and projection_bias and integer:
        projection_bias = _in_units(g, projection_bias, projection, integer["unprojected"])
    activation = Activation("tanh") if integer else _activation(call)
    op = Lstm(
        order=order,
        activation=activation,
        output_activation=activation,
        reverse=reverse,
        cell_clip=float(options.cell_clip),
        projection_clip=float(options.proj_clip),
        dynamic=_dynamic(call, x, inputs[0]),
        **integer,
    )
    widths = recalls[0].shape[1], recalls[0].shape[0]
    initial = {index: _state(call, index, x, width) for index, width in zip(states, widths, strict=True)}
    x, input_weights = _with_auxiliary(g, x, stack_gates(g, inputs), call.optional(39), _weights(call, auxiliary))
    return _run(
        call,
        op,
        x,
        (input_weights, stack_gates(g, recalls), stack_gates(g, biases)),
        initial,
        peephole=stack_gates(g, peepholes) if peepholes else None,
        norm_weights=stack_gates(g, norm_weights) if norm_weights else None,
        projection=projection,
        projection_bias=projection_bias if projection else None,
    )


def _diagonal_matrix(g: Builder, vector: Value) -> Value:
    return g.mul(g.convert(vector, FLOAT32), np.eye(int(vector.shape[0])))


def _integer_lstm(call: Call, order: str, is_normalized: bool) -> dict[str, Any]:
    """The attributes of the form with 8-bit data and weights, and 16-bit gates."""
    intermediates = [call.scope.subgraph.tensors[key] for key in call.operator.intermediates]
    if len(intermediates) != _INTEGER_INTERMEDIATES:
        raise UnsupportedError(
            f"a quantized LSTM needs 16-bit gates, described by {_INTEGER_INTERMEDIATES} intermediate tensors; "
            f"this one has {len(intermediates)}"
        )
    gates = intermediates[4 - len(order) : 4]
    scales = [float(gate.scales[0]) if is_normalized else _GATE_SCALE for gate in gates]
    hidden = Encoding(call[0].dtype, Quantization(intermediates[4].scales, intermediates[4].zero_points))
    return {"gate_clip": _GATE_LIMIT, "gate_scales": tuple(scales), "unprojected": hidden}


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(call: Call) -> Value | list[Value]:
    if call.options.kernel_type == _BASIC_KERNEL:
        return _basic_lstm(call)
    if len(call.operator.inputs) not in (20, 24):
        raise UnsupportedError(f"an LSTM takes 20 or 24 inputs, got {len(call.operator.inputs)}")
    return _lstm(call, call[0], 1, (18, 19), norms=range(20, 24))


def _basic_lstm(call: Call) -> list[Value]:
    """One matrix serves all gates, and the input joined with the last output."""
    g, (x, hidden, weights, bias, cell) = call.g, call.inputs
    joined = g.concat([x, hidden], -1)
    wide = encoding_of(call.declared(3))
    gates = g.matmul(joined, g.transpose(weights, (1, 0)), _in_units(g, bias, joined, weights), out=wide)
    admit, candidate, keep, emit = g.split(gates, -1, [cell.shape[-1]] * 4)
    admitted = g.mul(g.elementwise("sigmoid", admit), g.elementwise("tanh", candidate))
    cell = g.add(admitted, g.mul(g.elementwise("sigmoid", keep), cell), out=cell.encoding)
    hidden = g.mul(g.elementwise("sigmoid", emit), g.elementwise("tanh", cell), out=hidden.encoding)
    call.scope.update(call.operator.inputs[1], hidden)
    call.scope.update(call.operator.inputs[4], cell)
    return [hidden, cell, joined, gates]


def _both_directions(call: Call, forward: Value, backward: Value) -> list[Value]:
    return [call.g.concat([forward, backward], -1)] if call.options.merge_outputs else [forward, backward]


def _backward_input(call: Call, auxiliary: int, auxiliary_weights: int) -> Value:
    """An auxiliary input without weights is the backward direction's own input."""
    return call[auxiliary] if call.has(auxiliary) and not call.has(auxiliary_weights) else call[0]


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(call: Call) -> list[Value]:
    forward = _lstm(call, call[0], 1, (35, 36), auxiliary=range(40, 44))
    backward = _lstm(call, _backward_input(call, 39, 41), 18, (37, 38), auxiliary=range(44, 48), reverse=True)
    return _both_directions(call, forward, backward)


def _rnn(call: Call, x: Value, first: int, *, auxiliary: Sequence[int] = (), reverse: bool = False) -> Value:
    """The four inputs from `first` are input weights, recurrent weights, bias and state."""
    input_weights, recalls = _weights(call, (first, first + 1))
    op = Rnn(activation=_activation(call), reverse=reverse, dynamic=_dynamic(call, x, input_weights))
    state = {first + 3: _state(call, first + 3, x, recalls.shape[0])}
    x, input_weights = _with_auxiliary(call.g, x, input_weights, call.optional(9), _weights(call, auxiliary))
    return _run(call, op, x, (input_weights, recalls, call[first + 2]), state)


@converts("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(call: Call) -> Value:
    return _rnn(call, call[0], 1)


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(call: Call) -> list[Value]:
    forward = _rnn(call, call[0], 1, auxiliary=[10])
    backward = _rnn(call, _backward_input(call, 9, 10), 5, auxiliary=[11], reverse=True)
    return _both_directions(call, forward, backward)


@converts("SVDF")
def svdf(call: Call) -> Value:
    """Each filter keeps its last few responses to the input, and weighs them over time."""
    g, x, rank = call.g, call[0], call.options.rank
    features, history = _weights(call, (1, 2))
    filters, memory = history.shape
    if rank < 1 or filters % rank != 0:
        raise ModelError(f"{filters} filters cannot be grouped by a rank of {rank}")
    past = g.reshape(_state(call, 4, x, filters * memory), (-1, filters, memory))
    if dynamic := _dynamic(call, x, features):
        x, features = rounded(g, x, 1, symmetric=dynamic == "symmetric"), g.convert(features, FLOAT32)
    newest = g.matmul(x, g.transpose(features, (1, 0)), out=past.encoding)
    past = g.concat([g.narrow(past, 2, 1, memory - 1), g.unsqueeze(newest, 2)], 2)
    call.scope.update(call.operator.inputs[4], past)
    weighted = g.reshape(g.mul(past, history), (past.shape[0], filters // rank, rank * memory))
    total = g.reduce("sum", weighted, 2)
    if bias := call.optional(3):
        total = g.add(total, _in_units(g, bias, past, history))
    # LiteRT's integer kernel requires RELU, and then does not apply it.
    return g.convert(total, call.out) if call.out.quantization else call.activate(total)
