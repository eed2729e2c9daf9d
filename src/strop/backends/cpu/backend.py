"""`CpuBackend`: lower a graph to a program, and load that into this process."""

from functools import partial

from strop.backends.cpu import lower
from strop.backends.cpu.kernels.kernel import Machine
from strop.backends.cpu.native.build import build
from strop.backends.cpu.native.executable import CpuExecutable
from strop.backends.cpu.targets import choose_target
from strop.backends.protocol import Options
from strop.graph import Graph, Node


class CpuBackend:
    name = "cpu"

    def __init__(self, options: Options, *, for_host: bool = True) -> None:
        self.machine = Machine(choose_target(options.target, options.precision, for_host=for_host), options.threads)

    def declines(self, node: Node) -> str | None:
        return lower.declines(node, self.machine.target)

    def compile(self, graph: Graph) -> CpuExecutable:
        machine = self.machine
        return build(partial(lower.lower, graph, machine), machine.target, machine.threads, len(graph.states))
