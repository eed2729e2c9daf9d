"""From a graph to a program: OpenCL C, constants, and launches whose operands lie in one arena."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
    node, multiply_adds = group.nodes[0], 0 * group.output.type.size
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
        self.symbols = sorted(set().union(*(node.symbols() for node in self.graph.nodes)) | self._border_symbols())
        self.steps = [
            Step((), "gpu", "copy to device", bytes_moved=_total_bytes(self.graph.sources)),
            *(_step(group) for group in self.groups if not _is_view(group)),
            Step((), "gpu", "copy from device", bytes_moved=_total_bytes(self.graph.results)),
        ]

    def _border_symbols(self) -> set[str]:
        return symbols_of(dim for value in self.graph.sources for dim in value.shape)

    def specialize(self, bindings: Bindings) -> tuple[Graph, list[Group]]:
        """The graph and its groups with concrete shapes."""
        graph = self.graph.copy(bindings)
        twin: dict[Node, Node] = dict(zip(self.graph.nodes, graph.nodes, strict=True))
        return graph, [Group(each.head and twin[each.head], [twin[node] for node in each.tail]) for each in self.groups]


def lower(graph: Graph, groups: Sequence[Group], machine: Machine) -> Program:
    holders: dict[Value, Value] = {}
    kernels: list[tuple[int, Kernel]] = []
    checks: dict[Value, str] = {}
    step = 0
    for group in groups:
        if _is_view(group):
            source = group.nodes[0].inputs[0]
            holders[group.output] = holders.get(source, source)
            continue
        step += 1
        family = family_of(group.nodes[0])
        assert family is not None
        for k in family.generate(group, machine) if group.output.type.size != 0 else ():
            kernels.append((step, k))
            checks |= {flag: f"{group.nodes[0]!r}: {message}" for flag, message in k.checks.items()}

    lifetimes: dict[Value, Buffer] = {}
    for at, values in [(0, graph.sources), *((at, k.operands) for at, k in kernels), (step + 1, graph.results)]:
        for value in (holders.get(value, value) for value in values):
            if value.constant is None and value not in checks:
                lifetimes[value] = Buffer(value.type.nbytes, lifetimes[value].first if value in lifetimes else at, at)
    buffers = list(lifetimes.values())
    offsets, size = plan_arena(buffers, ALIGNMENT).place([int(buffer.size) for buffer in buffers])
    flags_bytes = -(-4 * len(checks) // ALIGNMENT) * ALIGNMENT
    homes = {value: flags_bytes + offset for value, offset in zip(lifetimes, offsets, strict=True)}
    homes |= {flag: 4 * index for index, flag in enumerate(checks)}

    def place(value: Value) -> Place:
        value = holders.get(value, value)
        return homes[value] if value.constant is None else np.asarray(value.constant)

    numbers: dict[str, int] = {}
    launches = [
        Launch(
            numbers.setdefault(k.text(), len(numbers)),
            list(map(place, k.operands)),
            k.work_items,
            k.group,
            bool(k.declarations),
            at,
        )
        for at, k in kernels
    ]
    return Program(
        source="\n".join([_PREAMBLE, *(f"kernel void kernel_{number}{text}\n" for text, number in numbers.items())]),
        launches=launches,
        # A vector that is loaded and then ignored may start at an empty tensor, the last in the arena.
        arena_bytes=flags_bytes + size + ALIGNMENT,
        sources=[homes[value] for value in graph.sources],
        results=[(place(value), value.type) for value in graph.results],
        checks=list(checks.values()),
    )
