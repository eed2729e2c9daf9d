"""From a graph to a program: OpenCL C, constants, and launches whose operands lie in one arena."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import filterfalse

from strop.backends.gpu.families import VIEWS, family_of
from strop.backends.gpu.kernels.kernel import Kernel, Machine
from strop.backends.protocol import Step
from strop.graph import Array, Bindings, Dim, Graph, Node, TensorType, Value
from strop.graph.dims import product, symbols_of
from strop.ops.contraction import Contraction, MatMul
from strop.plan.fusion import Group, fuse
from strop.plan.legalize import legalize
from strop.plan.memory import Buffer, plan_arena

ALIGNMENT = 128  # The size of the widest vector.
_PREAMBLE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""

Place = int | Array
"""An offset in the arena, or a constant."""


@dataclass(frozen=True)
class Launch:
    """One run of the function `kernel_N`, which is part of the plan's step number `step`."""

    kernel: int
    operands: list[Place]
    work_items: int
    group: int
    is_team: bool
    """Whether the work-items of a group share memory, so that its size is fixed."""
    step: int


@dataclass(frozen=True)
class Program:
    """`checks` has the message of each flag; the flags are int32s at the start of the arena."""

    source: str
    launches: list[Launch]
    arena_bytes: int
    sources: list[int]
    results: list[tuple[Place, TensorType]]
    checks: list[str]


def _is_view(group: Group) -> bool:
    return all(isinstance(node.op, VIEWS) for node in group.nodes)


def _total_bytes(values: Sequence[Value]) -> Dim:
    return sum((value.type.nbytes for value in values), 0)


def _step(group: Group) -> Step:
    node = group.nodes[0]
    multiply_adds: Dim = 0
    if isinstance(node.op, Contraction):
        w = node.inputs[1]
        multiply_adds = node.output.type.size * (w.shape[-2] if isinstance(node.op, MatMul) else product(w.shape[1:]))
    name = " + ".join(dict.fromkeys(node.op.name for node in group.nodes))
    is_integer = isinstance(node.op, Contraction) and node.inputs[0].dtype.kind in "iu"
    return Step(group.layers, "gpu", name, "", multiply_adds, _total_bytes(group.inputs + group.outputs), is_integer)


class Plan:
    """A graph in fused groups. Its steps are the same for every shape: the upload, the groups and the download."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.copy()
        legalize(self.graph)
        self.groups = fuse(self.graph, lambda node: family_of(node) is not None)
        border = symbols_of(dim for value in self.graph.sources for dim in value.shape)
        self.symbols = sorted(border.union(*(node.symbols() for node in self.graph.nodes)))
        self.steps = [
            Step((), "gpu", "copy to device", bytes_moved=_total_bytes(self.graph.sources)),
            *(_step(group) for group in self.groups if not _is_view(group)),
            Step((), "gpu", "copy from device", bytes_moved=_total_bytes(self.graph.results)),
        ]

    def specialize(self, bindings: Bindings) -> tuple[Graph, list[Group]]:
        """The graph and its groups with concrete shapes."""
        graph = self.graph.copy(bindings)
        twin: dict[Node, Node] = dict(zip(self.graph.nodes, graph.nodes, strict=True))
        return graph, [Group(each.head and twin[each.head], [twin[node] for node in each.tail]) for each in self.groups]


def _offsets(uses: Iterable[tuple[int, Value]], start: int) -> tuple[dict[Value, int], int]:
    """Each tensor's offset in the arena, and the arena's end, from the steps that use it, in order."""
    lifetimes: dict[Value, Buffer] = {}
    for step, value in uses:
        lifetimes[value] = Buffer(value.type.nbytes, lifetimes[value].first if value in lifetimes else step, step)
    buffers = list(lifetimes.values())
    offsets, size = plan_arena(buffers, ALIGNMENT).place([int(buffer.size) for buffer in buffers])
    return {value: start + offset for value, offset in zip(lifetimes, offsets, strict=True)}, start + size


def lower(graph: Graph, groups: Sequence[Group], machine: Machine) -> Program:
    """The program for a specialized plan."""
    viewed: dict[Value, Value] = {}

    def holder(value: Value) -> Value:
        return viewed.get(value, value)

    for group in filter(_is_view, groups):
        viewed[group.output] = holder(group.nodes[0].inputs[0])

    kernels: list[tuple[int, Kernel]] = []
    checks: dict[Value, str] = {}
    for step, group in enumerate(filterfalse(_is_view, groups), 1):
        family = family_of(group.nodes[0])
        assert family is not None
        for k in family.generate(group, machine) if group.output.type.size != 0 else ():
            kernels.append((step, k))
            checks |= {flag: f"{group.nodes[0]!r}: {message}" for flag, message in k.checks.items()}

    used = [(0, graph.sources), *((step, k.operands) for step, k in kernels), (len(groups) + 1, graph.results)]
    uses = [(step, holder(value)) for step, values in used for value in values if value not in checks]
    flags_bytes = -(-4 * len(checks) // ALIGNMENT) * ALIGNMENT
    homes, end = _offsets([(step, value) for step, value in uses if value.constant is None], flags_bytes)
    homes |= {flag: 4 * index for index, flag in enumerate(checks)}

    def place(value: Value) -> Place:
        constant = holder(value).constant
        return homes[holder(value)] if constant is None else constant

    numbers: dict[str, int] = {}
    launches = []
    for step, k in kernels:
        number, operands = numbers.setdefault(k.text(), len(numbers)), list(map(place, k.operands))
        launches.append(Launch(number, operands, k.work_items, k.group, bool(k.declarations), step))
    return Program(
        source="\n".join([_PREAMBLE, *(f"kernel void kernel_{number}{text}\n" for text, number in numbers.items())]),
        launches=launches,
        arena_bytes=end + ALIGNMENT,  # A vector that is loaded and then ignored may start at an empty tensor there.
        sources=[homes[value] for value in graph.sources],
        results=[(place(value), value.type) for value in graph.results],
        checks=list(checks.values()),
    )
