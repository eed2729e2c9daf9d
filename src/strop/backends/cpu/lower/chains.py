"""Joining neighbouring layers into chains that run band by band."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate

from strop.backends.cpu.kernels.bands.chain import Destination, chain_kernel
from strop.backends.cpu.kernels.bands.feed import Feed, copy_of
from strop.backends.cpu.kernels.bands.layers import is_banded, reads_in_place, stage_of
from strop.backends.cpu.kernels.bands.schedule import Schedule, choose_schedule
from strop.backends.cpu.kernels.bands.stage import Stage
from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.graph import Value
from strop.ops.elementwise import Reinterpret
from strop.ops.movement import Concat
from strop.plan.fusion import Group

# Longer chains gain little more, and repeat less often, so that more code must be compiled.
_LONGEST_CHAIN = 3

Chain = tuple[list[Stage], Schedule]


def _can_follow(producer: Stage, consumer: Stage) -> bool:
    given, taken = producer.geometry, consumer.geometry
    is_same_image = (given.images, given.y.outputs, given.x.outputs) == (taken.images, taken.y.size, taken.x.size)
    return is_same_image and not producer.ends_chain


def _best_chains(stages: Sequence[Stage], prologue: Group | None, machine: Machine) -> list[Chain]:
    """The cheapest way to cut a line of stages, each of which is the only reader of the one before."""
    best: list[tuple[float, list[Chain]]] = [(0.0, [])]
    for end in range(1, len(stages) + 1):
        options = []
        for start in range(max(end - _LONGEST_CHAIN, 0), end):
            chain, first = list(stages[start:end]), stages[start]
            feed = prologue if start == 0 else None
            if feed or not reads_in_place(first):
                chain.insert(0, Feed(feed or copy_of(first.group.inputs[0]), first.geometry, machine.target))
            schedule = choose_schedule(chain, machine)
            options.append((best[start][0] + schedule.cycles, [*best[start][1], (chain, schedule)]))
        best.append(min(options, key=lambda option: option[0]))
    return best[-1][1]


def _concatenated_parts(group: Group, ends: set[Value]) -> dict[Value, Destination]:
    """Where each part lies in a concatenation of channels, if chains can write them all straight into it."""
    node = group.head
    if node is None or not isinstance(node.op, Concat) or node.op.axis != node.output.rank - 1:
        return {}
    if group.tail or not ends.issuperset(node.inputs):
        return {}
    starts = accumulate((int(part.shape[-1]) for part in node.inputs), initial=0)
    return {part: Destination(node.output, start) for part, start in zip(node.inputs, starts, strict=False)}


def chain_steps(
    groups: Sequence[Group], results: Sequence[Value], machine: Machine, announce: Callable[[Kernel], object]
) -> dict[Group, list[tuple[Kernel, tuple[str, ...]]]]:
    """The steps that stand for each banded group. A chain's step comes where its last group stood."""
    readings = Counter([*results, *(value for group in groups for value in group.inputs)])
    producers = {group.outputs[0]: group for group in groups if len(group.outputs) == 1}
    lines: dict[Group, tuple[Group | None, list[Stage]]] = {}
    for group in groups:
        if group.head is None or not is_banded(group.head) or group.output.type.size == 0:
            continue
        stage, source = stage_of(group, machine.target), group.inputs[0]
        producer = producers.get(source) if readings[source] == 1 else None
        if producer in lines and _can_follow(lines[producer][1][-1], stage):
            lines[group] = lines.pop(producer)
            lines[group][1].append(stage)
            continue
        computes = producer and not producer.head and not all(isinstance(n.op, Reinterpret) for n in producer.tail)
        lines[group] = producer if computes else None, [stage]
    steps: dict[Group, list[tuple[Kernel, tuple[str, ...]]]] = {}
    ends = {group.output for group in lines if readings[group.output] == 1}
    destinations: dict[Value, Destination] = {}
    for group in groups:
        if parts := _concatenated_parts(group, ends):
            destinations |= parts
            steps[group] = []
    for prologue, stages in lines.values():
        for chain, schedule in _best_chains(stages, prologue, machine):
            layers = tuple(dict.fromkeys(layer for stage in chain for layer in stage.group.layers))
            steps.update({stage.group: [] for stage in chain})
            result = chain[-1].group.output
            kernel = chain_kernel(chain, schedule, destinations.get(result, Destination(result)), machine)
            announce(kernel)
            steps[chain[-1].group] = [(kernel, layers)]
    return steps
