"""The four kinds of LSTM layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from strop.formats.armnn.layers.call import Call, maps
from strop.graph import Encoding, ModelError, Quantization, TensorType, UnsupportedError, Value
from strop.ops import Builder
from strop.ops.composite import Composite
from strop.ops.control import While
from strop.ops.recurrent import RELU, SIGMOID, TANH, Activation, Lstm, recurrent, stack_gates

_ACTIVATIONS = {0: Activation("identity"), 1: RELU, 3: Activation("clip", (0.0, 6.0)), 4: TANH, 6: SIGMOID}
_GATE_STEP = 2.0**-12
_NORM_EPSILON = 1e-8


def _gates(cifg: bool) -> list[str]:
    return ["Input", "Forget", "Cell", "Output"][cifg:]


def _bias_name(gate: str) -> str:
    return "CellBias" if gate == "Cell" else f"{gate}GateBias"


def _used_constants(c: Call, d: SimpleNamespace) -> dict[str, Value]:
    """Those that the flags call for; files hold others too. Integer biases get the scales that they imply."""
    used: dict[str, Value] = {}
    for gate in _gates(d.CifgEnabled):
        names = [f"InputTo{gate}Weights", f"RecurrentTo{gate}Weights"]
        names += [f"CellTo{gate}Weights"] * (d.PeepholeEnabled and gate != "Cell")
        names += [f"{gate}LayerNormWeights"] * d.LayerNormEnabled
        used |= {name: c.constant(name) for name in names}
        bias, weights = c.constant(_bias_name(gate)), used[names[-1 if d.LayerNormEnabled else 0]].quantization
        if bias.dtype.kind == "i" and weights and c.x.quantization and (d.LayerNormEnabled or not bias.quantization):
            unit = weights.scale * (2.0**-10 if d.LayerNormEnabled else c.x.quantization.scale)
            bias = c.g.reinterpret(bias, Encoding(bias.dtype, Quantization(unit, 0, 0)))
        used[_bias_name(gate)] = bias
    if d.ProjectionEnabled:
        used["ProjectionWeights"] = c.constant("ProjectionWeights")
        if "ProjectionBias" in c.constants:
            bias = c.constant("ProjectionBias")
            used["ProjectionBias"] = bias if bias.encoding.is_real else c.g.cast(bias, np.float32)
    return used


def _run(c: Call, d: SimpleNamespace, hidden: Value, cell: Value) -> list[Value]:
    """The output at each time, the last output and the last cell state."""
    if d.ActivationFunc not in _ACTIVATIONS:
        raise UnsupportedError(f"its ActivationFunc must be one of {list(_ACTIVATIONS)}, got {d.ActivationFunc}")
    g, gates, constants = c.g, _gates(d.CifgEnabled), _used_constants(c, d)

    def stacked(pattern: str) -> Any:
        names = [_bias_name(gate) if pattern == "Bias" else pattern.format(gate) for gate in gates]
        parts = [constants[name] for name in names if name in constants]
        return stack_gates(g, parts) if parts else None

    op = Lstm(
        order="".join(gate[0] for gate in gates).lower(),
        activation=_ACTIVATIONS[d.ActivationFunc],
        output_activation=_ACTIVATIONS[d.ActivationFunc],
        cell_clip=d.ClippingThresCell,
        projection_clip=d.ClippingThresProj,
    )
    return recurrent(
        g,
        op,
        c.x,
        stacked("InputTo{}Weights"),
        stacked("RecurrentTo{}Weights"),
        stacked("Bias"),
        [hidden, cell],
        time_major=getattr(d, "TimeMajor", True),
        peephole=stacked("CellTo{}Weights"),
        norm_weights=stacked("{}LayerNormWeights"),
        projection=constants.get("ProjectionWeights"),
        projection_bias=constants.get("ProjectionBias"),
    )


@maps("Lstm", inputs=3)
def _lstm(c: Call) -> list[Value]:
    """The first output is scratch memory in Arm NN. Here it is zeros."""
    output, hidden, cell = _run(c, c.d, c.inputs[1], c.inputs[2])
    scratch = c.declared_shape or (cell.shape[0], cell.shape[1] * len(_gates(c.d.CifgEnabled)))
    return [c.g.broadcast(c.g.constant(0.0), scratch), hidden, cell, output]


@maps("UnidirectionalSequenceLstm", inputs=3)
def _sequence_lstm(c: Call) -> list[Value]:
    """Releases before 22.05 have only the last of the three outputs."""
    output, hidden, cell = _run(c, c.d, c.inputs[1], c.inputs[2])
    return [output] if len(c.outputs) == 1 else [hidden, cell, output]


@maps("QuantizedLstm", inputs=3)
def _quantized_lstm(c: Call) -> list[Value]:
    flags = dict.fromkeys(("CifgEnabled", "PeepholeEnabled", "ProjectionEnabled", "LayerNormEnabled"), False)
    d = SimpleNamespace(**flags, ActivationFunc=4, ClippingThresCell=0.0, ClippingThresProj=0.0)
    _, hidden, cell = _run(c, d, hidden=c.inputs[2], cell=c.inputs[1])
    return [cell, hidden]


@maps("QLstm", inputs=3)
def _qlstm(c: Call) -> list[Value]:
    operands = dict(zip(("x", "hidden", "cell"), c.inputs, strict=True)) | _used_constants(c, c.d)
    results = {"next_cell": c.outputs[1].encoding, "output": c.outputs[2].encoding}
    encodings = {name: value.encoding for name, value in operands.items()} | results
    for name, encoding in encodings.items():
        if name != "ProjectionBias" and (not encoding.quantization or encoding.quantization.axis is not None):
            raise ModelError(f"its {name} must be quantized with one scale, got {encoding}")
    op = RoundingLstm(tuple(vars(c.d).items()), tuple(encodings.items()))
    cell, output = c.g.apply_all(op, list(operands.values()), list(results.values()))
    return [output, cell, output]


@dataclass(frozen=True)
class RoundingLstm(Composite):
    """One step of Arm NN's QLstm, which rounds to 16 bits after every operation, even within a matrix product.

    That moves the cell state by many steps from what `Lstm` gives. `encodings` names the inputs and
    then the outputs: the cell state and the output.
    """

    descriptor: tuple[tuple[str, Any], ...]
    encodings: tuple[tuple[str, Encoding], ...]

    @property
    def name(self) -> str:
        return "QLstm"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        g = Builder()
        return tuple(value.type for value in self.expand(g, *(g.input(str(at), x) for at, x in enumerate(inputs))))

    def expand(self, g: Builder, *inputs: Value) -> tuple[Value, Value]:
        d, encodings = SimpleNamespace(**dict(self.descriptor)), dict(self.encodings)
        given = dict(zip(encodings, inputs, strict=False))
        steps = {name: encoding.quantization.scale for name, encoding in self.encodings if encoding.quantization}

        def snap(x: Value) -> Value:
            return _rounded(g, x, steps["next_cell"])

        def gate(name: str, function: str, cell: Value) -> Value:
            return snap(g.elementwise(function, _gate_sum(g, d, name, given, steps, cell)))

        forget = gate("Forget", "sigmoid", given["cell"])
        admit = snap(g.sub(1, forget)) if d.CifgEnabled else gate("Input", "sigmoid", given["cell"])
        cell = snap(g.add(snap(g.mul(forget, given["cell"])), g.mul(admit, gate("Cell", "tanh", given["cell"]))))
        if d.CellClip > 0:
            cell = snap(g.clip(cell, -d.CellClip, d.CellClip))
        output = g.mul(gate("Output", "sigmoid", cell), snap(g.elementwise("tanh", cell)))
        if d.HiddenStateScale:
            zero = d.HiddenStateZeroPoint
            output = _rounded(g, output, d.HiddenStateScale, (-128 - zero, 127 - zero))
        if d.ProjectionEnabled:
            start = _rounded(g, given.get("ProjectionBias", g.constant(0.0)), steps["output"])
            output = _rounded_products(g, start, output, given["ProjectionWeights"], steps["output"])
            if d.ProjectionClip > 0:
                output = g.clip(output, -d.ProjectionClip, d.ProjectionClip)
        return cell, output


def _gate_sum(
    g: Builder, d: SimpleNamespace, gate: str, given: Mapping[str, Value], steps: Mapping[str, float], cell: Value
) -> Value:
    step, bias = getattr(d, f"{gate}IntermediateScale") or _GATE_STEP, given[_bias_name(gate)]
    weights = g.concat([given[f"InputTo{gate}Weights"], given[f"RecurrentTo{gate}Weights"]], 1)
    total = _rounded_products(g, g.constant(0.0), g.concat([given["x"], given["hidden"]], 1), weights, step)
    if peephole := given.get(f"CellTo{gate}Weights"):
        total = _rounded(g, g.add(total, g.mul(peephole, cell)), step)
    if not d.LayerNormEnabled:
        return g.add(total, bias)
    step = steps["x"] * steps[f"{gate}LayerNormWeights"] * 1024
    standard = _rounded(g, g.normalize(total, epsilon=_NORM_EPSILON), step)
    return _rounded(g, g.add(_rounded(g, g.mul(standard, given[f"{gate}LayerNormWeights"]), step), bias), _GATE_STEP)


def _rounded(g: Builder, x: Value, step: Value | float, codes: Sequence[int] = (-32768, 32767)) -> Value:
    """The nearest multiple of `step` that a code can stand for, with ties away from zero."""
    return g.mul(g.clip(g.elementwise("round_away", g.div(x, step)), *codes), step)


def _rounded_products(g: Builder, start: Value, x: Value, weights: Value, step: float) -> Value:
    """`start + x @ weights.T`, rounded after each term.

    Ties are common there and are settled by the last bit, so each operation must be done as written:
    the loop takes its terms and its step as inputs, which keeps them from being fused or inverted.
    """
    terms = g.mul(g.unsqueeze(g.transpose(x, (1, 0)), 2), g.unsqueeze(g.transpose(weights, (1, 0)), 1))
    operands = [g.constant(0, np.int32), g.broadcast(start, terms.shape[1:]), terms, g.constant(step, np.float32)]
    test, body = Builder(), Builder()
    count, *_ = [test.input(str(at), value.type) for at, value in enumerate(operands)]
    index, total, all_terms, unit = [body.input(str(at), value.type) for at, value in enumerate(operands)]
    following = [body.add(index, 1), _rounded(body, body.add(total, body.gather(all_terms, index)), unit)]
    loop = While(test.build(test.elementwise("less", count, int(terms.shape[0]))), body.build(following))
    return g.apply_all(loop, operands)[1]
