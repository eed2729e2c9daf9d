"""Joining neighbouring layers into chains that run band by band."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

from strop.backends.cpu.kernels.bands.chain import Destination, chain_kernel
from strop.backends.cpu.kernels.bands.feed import Feed
from strop.backends.cpu.kernels.bands.layers import is_banded, reads_in_place, stage_of
from strop.backends.cpu.kernels.bands.schedule import Schedule, choose_schedule
from strop.backends.cpu.kernels.bands.stage import Axis, Geometry, Stage
from strop.backends.cpu.kernels.bands.views import Views, groups_behind
from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.backends.cpu.lower.views import may_gather, plan_views
from strop.graph import Value
from strop.ops.movement import Concat
from strop.plan.fusion import Group

# Longer chains gain little more, and repeat less often, so that more code must be compiled.
_LONGEST_CHAIN = 3

Chain = tuple[list[Stage], Schedule]


def _can_follow(producer: Stage, consumer: Stage) -> bool:
    given, taken = producer.geometry, consumer.geometry
    is_same_image = (given.images, given.y.outputs, given.x.outputs) == (taken.images, taken.y.size, taken.x.size)
    # A stage that runs down a single column writes its pixels side by side, with no room for padding between them.
    leaves_gaps = given.x.is_single and consumer.padded_width != 1
    return is_same_image and not (producer.ends_chain or leaves_gaps)


def _best_chains(stages: Sequence[Stage], views: Views, exposed: Collection[Value], machine: Machine) -> list[Chain]:
    """The cheapest way to cut a line of stages, each of which is the only reader of the one before."""
    best: list[tuple[float, list[Chain]]] = [(0.0, [])]
    for end in range(1, len(stages) + 1):
        options = []
        for start in range(max(end - _LONGEST_CHAIN, 0), end):
            chain, first = list(stages[start:end]), stages[start]
            if first.tensor in views or not reads_in_place(first, first.tensor in exposed):
                chain.insert(0, Feed(first.tensor, views, first.geometry, machine.target))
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


def _gathering_step(group: Group, views: Views, machine: Machine) -> tuple[Kernel, tuple[str, ...]]:
    """A concatenation of views is a feed with no stage after it."""
    result, (images, height, width, channels) = group.output, group.output.shape
    geometry = Geometry(images, Axis(height, height), Axis(width, width), int(channels), int(channels))
    views = {**views, result: group}
    feed = Feed(result, views, geometry, machine.target)
    feed.name = "concat"
    kernel = chain_kernel([feed], choose_schedule([feed], machine), Destination(result), machine)
    return kernel, tuple(dict.fromkeys(layer for each in groups_behind(result, views) for layer in each.layers))


def chain_steps(
    groups: Sequence[Group],
    results: Sequence[Value],
    aliases: Collection[Group],
    exposed: Collection[Value],
    machine: Machine,
    announce: Callable[[Kernel], object],
) -> dict[Group, list[tuple[Kernel, tuple[str, ...]]]]:
    """The steps that stand for each banded group and view. A chain's step comes where its last group stood.

    `aliases` copy nothing as they are, and `exposed` tensors may lie in a caller's array.
    """
    readings = Counter([*results, *(value for group in groups for value in group.inputs)])
    layers = {g.output: g for g in groups if g.head is not None and is_banded(g.head) and g.output.type.size != 0}
    steps: dict[Group, list[tuple[Kernel, tuple[str, ...]]]] = {}
    ends = {output for output in layers if readings[output] == 1}
    destinations: dict[Value, Destination] = {}
    for group in groups:
        if parts := _concatenated_parts(group, ends):
            destinations |= parts
            steps[group] = []
    views = plan_views(groups, results, {*aliases, *steps}, exposed)
    steps |= {group: [] for group in (*views.values(), *layers.values())}
    lines: dict[Value, list[Stage]] = {}
    for output, group in layers.items():
        group.channel_ranges = {value: views[value].nodes[0] for value in group.side_inputs if value in views}
        stage, source = stage_of(group, machine.target), group.inputs[0]
        follows = source in ends and _can_follow(lines[source][-1], stage)
        lines[output] = [*(lines.pop(source) if follows else ()), stage]
    for group in groups:
        if group not in steps and may_gather(group) and any(part in views for part in group.inputs):
            steps[group] = [_gathering_step(group, views, machine)]
            announce(steps[group][0][0])
    for stages in lines.values():
        for chain, schedule in _best_chains(stages, views, exposed, machine):
            own = [stage.group for stage in chain if not isinstance(stage, Feed)]
            done = [g for group in own for g in (*(g for x in group.inputs for g in groups_behind(x, views)), group)]
            result = own[-1].output
            kernel = chain_kernel(chain, schedule, destinations.get(result, Destination(result)), machine)
            announce(kernel)
            steps[own[-1]] = [(kernel, tuple(dict.fromkeys(layer for group in done for layer in group.layers)))]
    return steps
