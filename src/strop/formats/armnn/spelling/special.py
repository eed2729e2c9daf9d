"""Fused, recurrent and custom operators."""

from collections.abc import Mapping

from strop.formats.armnn.layers.lstm import RoundingLstm
from strop.formats.armnn.layers.special import DETECTION_FIELDS
from strop.formats.armnn.spelling.formulas import Primitives, Traced
from strop.formats.armnn.spelling.speller import ArmLayer, Speller, spells
from strop.graph import FLOAT32, Node, UnsupportedError, Value
from strop.ops.composite import Composite
from strop.ops.custom import Custom
from strop.ops.detection import DetectionPostProcess
from strop.ops.rearrange import stack, unstack
from strop.ops.recurrent import Recurrent

_LONGEST_SEQUENCE = 4096


@spells(Composite)
def _composite(g: Speller, node: Node, op: Composite) -> list[Value]:
    return op.expand_node(g, node, node.inputs)


@spells(Custom)
def _custom(g: Speller, node: Node, op: Custom) -> list[Value]:
    if op.attributes:
        raise UnsupportedError(f"a StandIn cannot hold the attributes of {op.kind}")
    counts = {"NumInputs": len(node.inputs), "NumOutputs": len(node.outputs)}
    return g.emit_all(ArmLayer("StandIn", counts, {}, tuple(out.type for out in node.outputs), op.kind), node.inputs)


@spells(DetectionPostProcess)
def _detection(g: Speller, node: Node, op: DetectionPostProcess) -> list[Value]:
    (boxes, scores, anchors), settings = node.inputs, op.settings
    if anchors.constant is None:
        raise UnsupportedError("the anchors of a detector must be constant")
    descriptor = {field: getattr(settings, name) for name, field in DETECTION_FIELDS.items()}
    descriptor |= dict(zip(("ScaleY", "ScaleX", "ScaleH", "ScaleW"), settings.scales, strict=True))
    background = [(0, 0), (0, 0), (settings.classes + 1 - scores.shape[2], 0)]
    types = tuple(out.type.with_encoding(FLOAT32) for out in node.outputs)
    layer = ArmLayer("DetectionPostProcess", descriptor, {"Anchors": anchors}, types)
    results = g.emit_all(layer, [g.narrow(boxes, 2, 0, 4), g.pad(scores, background)])
    return [g.convert(result, out.encoding) for result, out in zip(results, node.outputs, strict=True)]


@spells(RoundingLstm)
def _rounding_lstm(g: Speller, node: Node, op: RoundingLstm) -> list[Value]:
    # Passes may have folded conversions into the node, and the layer takes its steps from these types.
    names, encodings = zip(*op.encodings, strict=True)
    operands = list(map(g.convert, node.inputs, encodings))
    cell, output = (
        out.type.with_encoding(encoding) for out, encoding in zip(node.outputs, encodings[-2:], strict=True)
    )
    constants = dict(zip(names[3:-2], operands[3:], strict=True))
    results = g.emit_all(ArmLayer("QLstm", dict(op.descriptor), constants, (output, cell, output)), operands[:3])
    return [g.convert(result, out.encoding) for result, out in zip(results[1:], node.outputs, strict=True)]


class _Rows(Primitives):
    """What recurrent cells need beyond elementwise primitives. A row is [batch, units]."""

    def __init__(self, g: Speller, operands: Mapping[str, Value], units: int) -> None:
        super().__init__(g)
        self.operands, self.units = operands, units
        self._parts: dict[tuple[str, int], Traced] = {}

    def row(self, name: str, part: int = 0) -> Traced:
        if (name, part) not in self._parts:
            whole = self.operands[name]
            rows = whole if name.startswith("projection") else self.g.narrow(whole, 0, part * self.units, self.units)
            self._parts[name, part] = Traced(self, self.g.transpose(rows, range(rows.rank)[::-1]))
        return self._parts[name, part]

    def products(self, row: Traced, matrix: str, parts: range) -> list[Traced]:
        return [Traced(self, self.g.matmul(row.value, self.row(matrix, part).value)) for part in parts]

    def _reduced(self, function: str, row: Traced) -> Traced:
        return Traced(self, self.g.reduce(function, row.value, -1, keepdims=True))

    def least(self, row: Traced) -> Traced:
        return self._reduced("min", row)

    def greatest(self, row: Traced) -> Traced:
        return self._reduced("max", row)

    def average(self, row: Traced) -> Traced:
        return self._reduced("mean", row)


@spells(Recurrent)
def _recurrent(g: Speller, node: Node, op: Recurrent) -> list[Value]:
    """Unrolled, which serves every kind of cell."""
    given = dict(zip(op.operands, map(g.real, node.inputs), strict=True))
    times, _, width = map(int, given["gates"].shape)
    if not 0 < times <= _LONGEST_SEQUENCE:
        raise UnsupportedError(f"a sequence must have 1 to {_LONGEST_SEQUENCE} steps to be unrolled, got {times}")
    m = _Rows(g, given, width // op.gate_count)
    states = [Traced(m, given[name]) for name in op.states]
    encodings = [output.encoding for output in node.outputs[1:]]
    sequence: dict[int, Value] = {}
    for time, gates in list(enumerate(unstack(g, given["gates"], 0)))[:: -1 if op.reverse else 1]:
        parts = [Traced(m, part) for part in g.split(gates, 1, [m.units] * op.gate_count)]
        following = op.step(m, parts, states, encodings)
        sequence[time] = following[0].value
        if "lengths" in given:
            goes_on = Traced(m, g.unsqueeze(given["lengths"], 1)) > time
            sequence[time] = m.where(goes_on, following[0], 0).value
            following = [m.where(goes_on, new, old) for new, old in zip(following, states, strict=True)]
        states = following
    results = [stack(g, [sequence[time] for time in range(times)], 0), *(state.value for state in states)]
    return [g.convert(result, out.encoding) for result, out in zip(results, node.outputs, strict=True)]
