"""A graph to an `.armnn` file, in the oldest layers that can express it."""

from collections import Counter
from collections.abc import Mapping
from itertools import count

from strop.formats.armnn.file import encode_network
from strop.formats.armnn.network import Info, Record, Slot, data_type_of
from strop.formats.armnn.spelling import ArmLayer, Speller
from strop.formats.base import listed
from strop.graph import Graph, UnsupportedError, Value
from strop.passes import optimize


def write(graph: Graph) -> bytes:
    if graph.states:
        raise UnsupportedError(f"Arm NN keeps no state between calls: {listed(s.current.name for s in graph.states)}")
    if free := [f"{name!r} is {value.type}" for name, value in graph.inputs.items() if not value.type.is_static]:
        raise UnsupportedError(f"Arm NN needs fixed shapes, but {', '.join(free)}; give them with `shapes` or --shape")
    # Passes turn what other formats spell at length, such as QDQ pairs and layout changes, into what Arm NN has.
    return encode_network(_records(_spelled(optimize(graph)), graph.metadata.get("binding_ids", {})))


def _spelled(graph: Graph) -> Graph:
    """The same graph made of nothing but Arm NN's layers. One error names every node that has no such form."""
    g = Speller()
    values = {value: g.input(name, value.type) for name, value in graph.inputs.items()}
    refused: dict[str, list[str]] = {}
    for name, value in graph.inputs.items():
        try:
            data_type_of(value.encoding)
        except UnsupportedError as error:
            refused.setdefault(str(error), []).append(name)
    for node in graph.nodes:
        try:
            with g.layer(*node.layers):
                inputs = [values.get(value, value) for value in node.inputs]
                results = g.apply_all(node.op, inputs, [output.encoding for output in node.outputs])
        except UnsupportedError as error:
            refused.setdefault(str(error), []).extend(node.layers or [node.op.name])
            results = [Value(output.type) for output in node.outputs]
        for output, result in zip(node.outputs, results, strict=True):
            values[output] = result
            if result.producer is not None:
                result.name = output.name or result.name
    if refused:
        reasons = "; ".join(f"{reason} (in {listed(dict.fromkeys(names))})" for reason, names in refused.items())
        raise UnsupportedError(f"the graph cannot be written as .armnn: {reasons}")
    return g.build({name: values.get(value, value) for name, value in graph.outputs.items()})


def _binding_ids(names: Mapping[str, Value], given: Mapping[str, int]) -> dict[str, int]:
    """Readers order inputs and outputs by id, so the model's own ids are kept only if they rise."""
    ids = [given[name] for name in names if name in given]
    return dict(zip(names, ids if len(ids) == len(names) and ids == sorted(set(ids)) else count(), strict=False))


def _records(graph: Graph, binding_ids: Mapping[str, Mapping[str, int]]) -> list[Record]:
    records: list[Record] = []
    slots: dict[Value, Slot] = {}
    uses = Counter(graph.inputs.keys())

    def add(record: Record, outputs: list[Value]) -> None:
        record.outputs = [Info(value.shape, value.encoding) for value in outputs]
        slots.update({value: Slot(len(records), index) for index, value in enumerate(outputs)})
        records.append(record)

    def unique(name: str) -> str:
        uses[name] += 1
        return name if uses[name] == 1 else f"{name}#{uses[name]}"

    def slot(value: Value) -> Slot:
        if value not in slots:
            add(Record("Constant", unique(value.name or "constant"), constants={"Input": value}), [value])
        return slots[value]

    for name, binding in _binding_ids(graph.inputs, binding_ids.get("inputs", {})).items():
        add(Record("Input", name, binding_id=binding), [graph.inputs[name]])
    for node in graph.nodes:
        op = node.op
        assert isinstance(op, ArmLayer)
        name = op.label or unique(node.outputs[0].name or "/".join([*node.layers[:1], op.kind]))
        add(Record(op.kind, name, list(map(slot, node.inputs)), [], op.descriptor, op.constants), node.outputs)
    for name, binding in _binding_ids(graph.outputs, binding_ids.get("outputs", {})).items():
        add(Record("Output", name, [slot(graph.outputs[name])], binding_id=binding), [])
    return records
