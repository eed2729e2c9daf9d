"""A builder that replaces each operator by Arm NN's layers as it is added."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strop.formats.armnn.network import data_type_of, is_scaled_integer
from strop.graph import Encoding, Node, Op, TensorType, UnsupportedError, Value
from strop.ops import Builder

Rule = Callable[["Speller", Node, Any], Value | Sequence[Value]]
_RULES: dict[type[Op], Rule] = {}


def spells(*operators: type[Op]) -> Callable[[Rule], Rule]:
    """Register `rule(g, node, op)`, which gives the node's outputs from layers or from simpler operators."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


@dataclass(frozen=True, eq=False)
class ArmLayer(Op):
    """A layer to be written. `label` is a name that it must keep."""

    kind: str
    descriptor: dict[str, Any]
    constants: dict[str, Value]
    outputs: tuple[TensorType, ...]
    label: str = ""
    moves_data = True
    is_pure = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.outputs


class Speller(Builder):
    def apply_all(self, op: Op, inputs: Sequence[Value], out: Sequence[Encoding | None] = ()) -> list[Value]:
        before = len(self.nodes)
        outputs = super().apply_all(op, inputs, out)
        if isinstance(op, ArmLayer) or len(self.nodes) == before:  # A layer, or folded into constants.
            return outputs
        node = self.nodes.pop()
        rule = next((_RULES[kind] for kind in type(op).__mro__ if kind in _RULES), None)
        if rule is None or op.defines:
            raise UnsupportedError(f"Arm NN has no {op.name}")
        if not all(value.type.is_static for value in (*inputs, *outputs)):
            raise UnsupportedError("Arm NN has no shapes that depend on data")
        results = rule(self, node, op)
        return [results] if isinstance(results, Value) else list(results)

    def emit_all(self, layer: ArmLayer, inputs: Sequence[Value]) -> list[Value]:
        flowing = [*(value.encoding for value in inputs), *(tensor.encoding for tensor in layer.outputs)]
        for encoding in [*flowing, *(value.encoding for value in layer.constants.values())]:
            data_type_of(encoding)
        if any(map(is_scaled_integer, flowing)) and layer.kind not in ("Convolution3d", "Dequantize", "Reshape"):
            raise UnsupportedError("Arm NN computes on no quantized integers wider than 16 bits")
        return self.apply_all(layer, inputs)

    def emit(
        self,
        kind: str,
        inputs: Sequence[Value],
        output: TensorType,
        constants: Mapping[str, Value] | None = None,
        **descriptor: Any,
    ) -> Value:
        """Add a layer with one output."""
        return self.emit_all(ArmLayer(kind, descriptor, dict(constants or {}), (output,)), inputs)[0]

    def real(self, x: Value) -> Value:
        return self.convert(x, x.encoding.decoded)

    def in_reals(self, node: Node) -> Value:
        """The node on decoded tensors, between conversions."""
        return self.convert(self.apply(node.op, *map(self.real, node.inputs)), node.output.encoding)

    def of_rank(self, x: Value, rank: int) -> Value:
        """Older releases broadcast only between tensors of one rank."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)


def mixes_types(node: Node) -> bool:
    """Whether a node has real tensors of several kinds, where Arm NN's layers need one."""
    encodings = [value.encoding for value in (*node.inputs, *node.outputs) if value.encoding.is_real]
    return len({"quantized" if encoding.quantization else encoding.dtype for encoding in encodings}) > 1


def made_by(value: Value, kind: str) -> Value | None:
    """The input of the layer of this kind that gives `value`, if one does."""
    node = value.producer
    return node.inputs[0] if node and isinstance(node.op, ArmLayer) and node.op.kind == kind else None
