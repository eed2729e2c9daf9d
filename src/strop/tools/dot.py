"""A graph in Graphviz's dot language."""

from collections.abc import Iterator

from strop.graph import Graph, Node, Value

LONGEST_LINE = 60


def operator_name(node: Node) -> str:
    """What a node does: its operator, or the function that a general operator applies."""
    function = getattr(node.op, "function", None)
    says_more = isinstance(function, str) and function not in node.op.name.lower()
    return f"{node.op.name}({function})" if says_more else node.op.name


def _label(*lines: str) -> str:
    """A quoted label in which a model's names stay text. The end of a long name says the most."""
    shortened = (line if len(line) <= LONGEST_LINE else f"...{line[-LONGEST_LINE:]}" for line in lines if line)
    visible = ("".join(char if char.isprintable() else "?" for char in line) for line in shortened)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in visible)
    return 'label="' + "\\n".join(escaped) + '"'


def _statements(graph: Graph, prefix: str) -> Iterator[str]:
    origins: dict[Value, str] = {}

    def edges(values: list[Value], to: str) -> Iterator[str]:
        return (f"{origins[value]} -> {to} [{_label(str(value.type))}]" for value in values if value in origins)

    for index, (name, value) in enumerate(graph.inputs.items()):
        origins[value] = f"{prefix}input{index}"
        yield f"{origins[value]} [shape=ellipse, {_label(name)}]"
    for index, state in enumerate(graph.states):
        origins[state.current] = f"{prefix}state{index}"
        yield f"{origins[state.current]} [shape=cylinder, {_label(state.current.name or 'state')}]"
    for index, node in enumerate(graph.nodes):
        name = f"{prefix}node{index}"
        weights = [str(value.type) for value in node.inputs if value.constant is not None]
        yield f"{name} [{_label(operator_name(node), *node.layers, *weights)}]"
        yield from edges(node.inputs, name)
        origins.update(dict.fromkeys(node.outputs, name))
        for number, subgraph in enumerate(node.op.subgraphs):
            yield f"subgraph cluster_{name}_{number} {{"
            yield _label(f"{node!r}, part {number + 1}")
            yield from _statements(subgraph, f"{name}_{number}_")
            yield "}"
    for index, (name, value) in enumerate(graph.outputs.items()):
        yield f"{prefix}output{index} [shape=ellipse, {_label(name)}]"
        yield from edges([value], f"{prefix}output{index}")
    for state in graph.states:
        yield from edges([state.next], origins[state.current])


def to_dot(graph: Graph) -> str:
    """Operators are boxes that list their layers and weights; edges carry the tensors' types."""
    style = ["node [shape=box, fontname=sans]", "edge [fontname=sans, fontsize=10]"]
    return "\n  ".join(["digraph model {", *style, *_statements(graph, "")]) + "\n}\n"
