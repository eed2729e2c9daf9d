"""`strop inspect`: what a model takes, gives and is made of, and how it would run."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from strop.cli.options import EngineOptions, JsonOption, ModelOptions
from strop.cli.output import print_json, print_table, say, size_text
from strop.graph import Graph, Node, Value
from strop.tools.dot import operator_name, to_dot
from strop.tools.tensors import shape_text

SHOWN_METADATA = 70


def command(
    source: ModelOptions,
    layers: Annotated[bool, Option("--layers", help="List every operator with its layer and type.")] = False,
    steps: Annotated[bool, Option("--steps", help="Compile, and list each step's backend and kernel.")] = False,
    optimized: Annotated[bool, Option("--optimized", help="Show the graph after Strop's rewrites.")] = False,
    dot: Annotated[Path | None, Option("--dot", metavar="FILE", help="Save the graph for Graphviz.")] = None,
    as_json: JsonOption = False,
    *,
    engine: EngineOptions,
) -> None:
    """Show a model's inputs, outputs, weights and operators."""
    graph = source.read()
    if optimized:
        from strop.passes import optimize

        graph = optimize(graph, precision=engine.precision)
    report = _summary(graph) | {"metadata": {key: value for key, value in source.metadata(graph).items() if value}}
    if layers:
        report["layers"] = [_layer(node) for node in graph.walk()]
    if steps:
        report["steps"] = list(source.load(engine).explain())
    if dot:
        dot.write_text(to_dot(graph), encoding="utf-8")
    if as_json:
        print_json(report)
    else:
        _print(report)


def _tensor(name: str, value: Value) -> dict[str, Any]:
    quantization = value.quantization and {
        key: getattr(value.quantization, key) for key in ("scale", "zero_point", "axis")
    }
    shape = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return {"name": name, "shape": shape, "dtype": value.dtype.name, "quantization": quantization}


def _layer(node: Node) -> dict[str, Any]:
    outputs = [_tensor(value.name, value) for value in node.outputs]
    return {"layers": node.layers, "operator": operator_name(node), "outputs": outputs}


def _summary(graph: Graph) -> dict[str, Any]:
    operands = {value for node in graph.walk() for value in node.inputs}
    weights = [value.constant for value in operands if value.constant is not None]
    return {
        "inputs": [_tensor(name, value) for name, value in graph.inputs.items()],
        "outputs": [_tensor(name, value) for name, value in graph.outputs.items()],
        "states": [_tensor(state.current.name, state.current) for state in graph.states],
        "weights": {"count": sum(array.size for array in weights), "bytes": sum(array.nbytes for array in weights)},
        "operators": dict(Counter(map(operator_name, graph.walk())).most_common()),
        "deferred": graph.is_deferred,
    }


def _type_text(tensor: dict[str, Any]) -> str:
    return f"{tensor['dtype']}{shape_text(tensor['shape'])}"


def _quantization_text(quantization: dict[str, Any] | None) -> str:
    if quantization is None:
        return ""
    if quantization["axis"] is not None:
        return f"a scale for each index of axis {quantization['axis']}"
    return f"scale {quantization['scale']:.6g}, zero point {quantization['zero_point']}"


def _print(report: dict[str, Any]) -> None:
    tensors = [(role, tensor) for role in ("input", "output", "state") for tensor in report[f"{role}s"]]
    print_table(None, [(role, t["name"], _type_text(t), _quantization_text(t["quantization"])) for role, t in tensors])
    say()
    if report["deferred"]:
        say("The layers depend on the inputs' shapes or values, and are read at the first call. Try --shape.")
    facts = [
        ("weights", f"{report['weights']['count']:,} ({size_text(report['weights']['bytes'])})"),
        ("operators", ", ".join(f"{count} {name}" for name, count in report["operators"].items())),
    ]
    for key, value in report["metadata"].items():
        text = str(value)
        facts.append((key, text if len(text) <= SHOWN_METADATA else f"{text[:SHOWN_METADATA]}..."))
    print_table(None, facts)
    if "layers" in report:
        say()
        rows = [
            (layer["operator"], ", ".join(map(_type_text, layer["outputs"])), ", ".join(layer["layers"]))
            for layer in report["layers"]
        ]
        print_table(["operator", "output", "layer"], rows)
    if "steps" in report:
        say()
        steps = [
            (step.backend, step.kernel, ", ".join(step.layers) + (f" ({step.declined})" if step.declined else ""))
            for step in report["steps"]
        ]
        print_table(["backend", "kernel", "layers (and why a faster backend declined)"], steps)
