"""Turning a graph into a table of steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.emit import module_text
from strop.backends.cpu.kernels import map as map_kernels
from strop.backends.cpu.kernels.checks import check_sizes
from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.backends.cpu.kernels.stacking import stack_rows, start_stacks
from strop.backends.cpu.lower.chains import chain_steps
from strop.backends.cpu.lower.families import RULES, family_of
from strop.backends.cpu.lower.placement import Placement
from strop.backends.cpu.lower.repeats import Repeats
from strop.backends.cpu.lower.signs import match_signs
from strop.backends.cpu.program import Address, Call, Jump, KernelSink, Program
from strop.graph import Dim, Graph, Node, TensorType, Value
from strop.graph.dims import product
from strop.ops.bitcast import Bitcast
from strop.ops.control import If, While
from strop.ops.elementwise import Reinterpret
from strop.ops.loops import StackingLoop
from strop.ops.movement import Concat, Reshape, Slice
from strop.passes.driver import Rewriter
from strop.plan.fusion import Group, fuse
from strop.plan.legalize import legalize


@dataclass
class _Jump:
    unless: Value | None = None
    step: int = -1


def _view_offset(node: Node) -> Dim | None:
    """Where a node's output lies in its input, if it is one unbroken part of it."""
    if isinstance(node.op, Reshape | Reinterpret | Bitcast):
        return 0
    if not isinstance(node.op, Slice) or set(node.op.steps) - {1}:
        return None
    whole, part = node.inputs[0].shape, node.op.shape
    cut = next((axis for axis, size in enumerate(part) if size != 1), len(part))
    if part[cut + 1 :] != whole[cut + 1 :]:
        return None
    elements: Dim = 0
    for axis, start in enumerate(node.op.starts):
        elements = elements + start * product(whole[axis + 1 :])
    return elements * node.output.dtype.itemsize


def _takes_tail(node: Node) -> bool:
    family = family_of(node)
    return family is not None and family.takes_tail and _view_offset(node) is None and not _is_stacking(node)


def _is_stacking(node: Node) -> bool:
    """Whether a node is a concatenation whose inputs lie whole, one after the other, in its output."""
    return isinstance(node.op, Concat) and product(node.output.shape[: node.op.axis]) == 1


def _is_alias(group: Group) -> bool:
    return all(_view_offset(node) is not None for node in group.nodes)


def _exposed(graph: Graph, groups: Sequence[Group]) -> set[Value]:
    """The tensors that may lie in a caller's array, past whose end nothing may be read."""
    exposed = {*graph.sources, *graph.results}
    sharing = [{*g.inputs, g.output} for g in groups if _is_alias(g) or _is_stacking(g.nodes[0])]
    while touching := [values for values in sharing if values & exposed and not values <= exposed]:
        exposed.update(*touching)
    return exposed


class _Lowering:
    def __init__(self, machine: Machine, sink: KernelSink | None) -> None:
        self.machine, self.sink = machine, sink
        self.functions: list[str] = []
        self._numbers: dict[str, int] = {}
        self._repeats = Repeats()
        self.placement = Placement()
        self.steps: list[tuple[Kernel, tuple[str, ...]] | _Jump] = []
        self.loops: list[tuple[int, int]] = []

    def number(self, k: Kernel) -> int:
        """Kernels with equal code share a number and a function."""
        if (body := k.body()) not in self._numbers:
            self._numbers[body] = len(self.functions)
            head = (
                f"define i32 @kernel_{len(self.functions)}(ptr %operands, i64 %begin, i64 %end, ptr %scratch) nounwind"
            )
            attributes = f'"min-legal-vector-width"="{8 * self.machine.target.vector_bytes}"'
            self.functions.append(f"{head} {attributes} {{\n{body}\nret i32 0\n}}")
            if self.sink:
                self.sink(self.functions[-1], k.declarations)
        return self._numbers[body]

    def add_graph(self, graph: Graph) -> None:
        legalize(graph)
        match_signs(graph, self.machine.target)
        Rewriter(graph).run(*RULES, sweeps=1)
        groups = fuse(graph, _takes_tail)
        # A reshape after a transposition may be read together with that.
        aliases = [group for group in groups if _is_alias(group) and not isinstance(group.nodes[0].op, Reshape)]
        chained = chain_steps(groups, graph.results, aliases, _exposed(graph, groups), self.machine, self.number)
        for group in groups:
            if group in chained:
                self.steps += chained[group]
            else:
                self._add_group(group)

    def _add_group(self, group: Group) -> None:
        node = group.nodes[0]
        if _is_alias(group):
            self.placement.put_inside(group.output, node.inputs[0], _view_offset(node) or 0)
        elif isinstance(node.op, If):
            self._add_branch(node, node.op)
        elif isinstance(node.op, While | StackingLoop):
            self._add_loop(node, node.op)
        elif _is_stacking(node):
            offset: Dim = 0
            for part in node.inputs:
                self.deliver(part, node.output, offset, node.layers)
                offset = offset + part.type.nbytes
        elif any(output.type.size != 0 for output in group.outputs):
            family = family_of(node)
            assert family is not None
            for kernel in self._repeats.kernels(group, lambda: family.generate(group, self.machine)):
                self.number(kernel)
                self.steps.append((kernel, group.layers))
                if kernel.loop:
                    start = len(self.steps) - kernel.loop[0]
                    self._jump(unless=kernel.loop[1]).step = start
                    self.loops.append((start, len(self.steps) - 1))

    def deliver(self, value: Value, holder: Value, offset: Dim = 0, layers: tuple[str, ...] = ()) -> None:
        """Get a tensor into another, by computing it there if possible."""
        if not self.placement.claim(value, holder, offset):
            place = Value(value.type)
            self.placement.put_inside(place, holder, offset)
            self.copy(value, place, layers)

    def copy(self, source: Value, target: Value, layers: tuple[str, ...] = ()) -> None:
        if source.type.size != 0:
            self.steps.append((map_kernels.copy(source, target, self.machine), layers))

    def copy_all(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        """Copy as if at once: a source may lie in any of the targets."""
        pairs = [
            (a, b) for a, b in zip(sources, targets, strict=True) if self.placement.root(a) != self.placement.root(b)
        ]
        overwritten = {self.placement.root(target)[0] for _, target in pairs}
        saved = {a: Value(a.type) for a, _ in pairs if self.placement.root(a)[0] in overwritten}
        for source, spare in saved.items():
            self.copy(source, spare)
        for source, target in pairs:
            self.copy(saved.get(source, source), target)

    def _add_subgraph(self, graph: Graph, operands: Sequence[Value]) -> list[Value]:
        graph = graph.copy()  # A subgraph may be used more than once.
        for inner, outer in zip(graph.inputs.values(), operands, strict=True):
            self.placement.put_inside(inner, outer)
        if graph.conditions:
            self.steps.append((check_sizes(graph.conditions, self.machine), ()))
        self.add_graph(graph)
        return list(graph.outputs.values())

    def _jump(self, unless: Value | None = None) -> _Jump:
        self.steps.append(jump := _Jump(unless))
        return jump

    def _add_branch(self, node: Node, op: If) -> None:
        to_second = self._jump(unless=node.inputs[0])
        self.copy_all(self._add_subgraph(op.first, node.inputs[1:]), node.outputs)
        to_end = self._jump()
        to_second.step = len(self.steps)
        self.copy_all(self._add_subgraph(op.second, node.inputs[1:]), node.outputs)
        to_end.step = len(self.steps)

    def _add_loop(self, node: Node, op: While | StackingLoop) -> None:
        count = len(node.outputs) - len(op.stacks if isinstance(op, StackingLoop) else ())
        carried, stacks, height = node.outputs[:count], node.outputs[count:], Value(TensorType((), np.int64))
        operands = [*carried, *node.inputs[count:]]
        self.copy_all(node.inputs[:count], carried)
        if stacks:
            self.steps.append((start_stacks(height, stacks, self.machine), ()))
        start = len(self.steps)
        (go_on,) = self._add_subgraph(op.first, operands)
        to_end = self._jump(unless=go_on)
        results = self._add_subgraph(op.second, operands)
        if stacks:
            self.steps.append((stack_rows(height, results[count:], stacks, self.machine), node.layers))
        self.copy_all(results[:count], carried)
        self._jump().step = start
        to_end.step = len(self.steps)
        self.loops.append((start, len(self.steps) - 1))

    def program(self, graph: Graph) -> Program:
        placement = self.placement
        declarations: set[str] = set()
        steps: list[Call | Jump] = []
        scratch: dict[Dim, None] = {0: None}
        for at, step in enumerate(self.steps):
            if isinstance(step, _Jump):
                steps.append(Jump(step.step, placement.address(step.unless, at) if step.unless else None))
                continue
            k, layers = step
            declarations |= k.declarations
            scratch[k.scratch_bytes] = None
            moved: Dim = 0
            for operand in k.operands:
                moved = moved + (operand.type.nbytes if isinstance(operand, Value) else 0)
            operands = tuple(placement.address(x, at) if isinstance(x, Value) else x for x in k.operands)
            number = self.number(k)
            errors = tuple(k.errors)
            steps.append(
                Call(number, k.items, operands, k.cycles, k.name, layers, errors, k.multiply_adds, moved, k.is_integer)
            )
        return Program(
            target=self.machine.target,
            module=module_text(self.functions, declarations),
            kernel_count=len(self.functions),
            steps=steps,
            weights=placement.weights,
            weights_bytes=placement.weights_bytes,
            arena=placement.arena(self.loops),
            scratch_bytes=tuple(scratch),
            sources=[value.type for value in graph.sources],
            outputs=[value.type for value in graph.outputs.values()],
        )


def lower(graph: Graph, machine: Machine, sink: KernelSink | None = None) -> Program:
    """The program for a verified graph, none of whose nodes is declined."""
    lowering, graph = _Lowering(machine, sink), graph.copy()
    for index, source in enumerate(graph.sources):
        lowering.placement.fix(source, Address("source", index))
    lowering.add_graph(graph)
    for index, output in enumerate(graph.outputs.values()):
        lowering.placement.fix(array := Value(output.type), Address("output", index))
        lowering.deliver(output, array)
    lowering.copy_all([state.next for state in graph.states], [state.current for state in graph.states])
    return lowering.program(graph)
