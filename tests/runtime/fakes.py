"""A backend for tests: the reference one under another name, which takes only some operators."""

from dataclasses import replace

from strop.backends.reference import ReferenceExecutable
from strop.ops.elementwise import Elementwise


class Picky:
    def __init__(self, name, *accepted):
        self.name, self.accepted, self.graphs = name, accepted, []

    def declines(self, node):
        kind = node.op.function if isinstance(node.op, Elementwise) else node.op.name
        kind = "mul" if kind == "square" else kind  # What the optimizer makes of x * x.
        return None if kind in self.accepted else f"no {kind} here"

    def compile(self, graph):
        assert not any(map(self.declines, graph.nodes))
        self.graphs.append(graph)
        executable = ReferenceExecutable(graph)
        executable.steps = [replace(step, backend=self.name) for step in executable.steps]
        return executable
