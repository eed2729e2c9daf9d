"""Deciding which tensors are never stored, because chains can read them from the tensors behind them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from enum import Enum, auto

from strop.backends.cpu.kernels.bands.layers import is_banded
from strop.backends.cpu.kernels.bands.stage import geometry_of
from strop.backends.cpu.kernels.bands.views import digits_of, is_picking
from strop.backends.cpu.kernels.shuffles import is_near
from strop.graph import Node, Undecided, Value
from strop.graph.dims import is_static
from strop.ops.elementwise import Reinterpret
from strop.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from strop.ops.resize import Resize
from strop.plan.fusion import Group

# Each part of a concatenation is a loop of its own, with all the pointwise nodes that follow.
_MOST_PARTS = 8
_MOVES = Concat | Slice | Resize | Transpose | Reshape


class _Use(Enum):
    """How a tensor is read."""

    STORED = auto()
    SIDE = auto()
    """By a stage's epilogue."""
    ROWS = auto()
    """As a stage's input."""
    IMAGE = auto()
    """As a stage's input of two spatial axes."""
    PART = auto()
    """As an image that another view is cut, joined or enlarged from."""
    RESHAPED = auto()
    """As the transposition behind a view."""
    TRANSPOSED = auto()
    """As the input of that."""


def _is_uniform(group: Group) -> bool:
    """Whether the tail treats all elements alike, wherever they lie."""
    others = [value for value in group.side_inputs if value.constant is None or value.type.size != 1]
    if group.head:
        return not others
    return len(others) == 1 and others[0].constant is None and others[0].shape == group.output.shape


def _is_channel_range(node: Node) -> bool:
    """Whether a node only drops channels, or adds constant ones at the end."""
    op, x = node.op, node.inputs[0]
    if x.shape[:-1] != node.output.shape[:-1] or not is_static((*x.shape[-1:], *node.output.shape[-1:])):
        return False
    if isinstance(op, Pad):
        return op.mode == "constant" and op.pads[-1][0] == 0
    return isinstance(op, Slice) and set(op.steps) == {1} and is_static(op.starts[-1:])


def _keeps_pixels(node: Node) -> bool:
    """Whether each pixel of a node's result is made of unbroken runs of its inputs' channels."""
    op = node.op
    if any(value.rank != 4 or not is_static(value.shape[3:]) or value.type.is_per_axis for value in node.inputs):
        return False
    if isinstance(op, Slice):
        is_all_images = op.shape[0] == node.inputs[0].shape[0] and op.steps[0] == 1
        return is_all_images and op.steps[3] == 1 and is_static(op.starts[3:])
    if isinstance(op, Resize):
        return is_picking(node)
    if isinstance(op, Pad):
        return op.mode != "constant" and op.pads[0] == op.pads[3] == (0, 0)
    return isinstance(op, Concat) and op.axis == 3


def may_gather(group: Group) -> bool:
    """Whether a group whose result is stored can read views, as a feed with no stage after it."""
    node = group.head
    if node is None or not isinstance(node.op, Concat) or len(node.inputs) > 2 * _MOST_PARTS:
        return False
    return _keeps_pixels(node) and node.output.type.size != 0


def _is_readable(transposed: Node | None, image: Value, use: _Use) -> bool:
    """Whether a transposition leaves channels together, or makes a whole input of a few planes."""
    if transposed is None or not isinstance(transposed.op, Transpose) or image.rank != 4:
        return False
    try:
        digits = digits_of(transposed, image)
    except Undecided:
        return False
    if not digits or len(digits[3]) > 1:
        return False
    is_planar = use is _Use.IMAGE and is_near(image.shape[3]) and [stride for _, stride in digits[2]] == [1]
    return is_planar or all(stride == 1 for _, stride in digits[3])


class _Planner:
    def __init__(self, groups: Sequence[Group], results: Sequence[Value], exposed: Collection[Value]) -> None:
        self.producers = {group.outputs[0]: group for group in groups if len(group.outputs) == 1}
        self.exposed = exposed
        self.uses: defaultdict[Value, list[_Use]] = defaultdict(list, {value: [_Use.STORED] for value in results})
        self.readings = Counter([*results, *(value for group in groups for value in group.inputs)])

    def as_view(self, group: Group) -> _Use | None:
        """How a group would read its input if it were a view; None if it cannot be one."""
        node, uses = group.head, self.uses[group.output]
        if not uses or _Use.STORED in uses or group.output.type.size == 0:
            return None
        is_free = node is not None and not group.tail and isinstance(node.op, Slice | Pad)
        if len(uses) > 1 and not is_free:
            return None
        if _Use.SIDE in uses:
            if not (node and is_free and _is_channel_range(node)):
                return None
            if isinstance(node.op, Pad):  # Its last vector is read whole.
                return _Use.STORED if set(uses) == {_Use.SIDE} and node.inputs[0] not in self.exposed else None
        if uses[0] not in (_Use.ROWS, _Use.IMAGE) and not _is_uniform(group):
            return None
        if node is None:
            if all(isinstance(each.op, Reinterpret) for each in group.tail):
                return None
            return {_Use.IMAGE: _Use.IMAGE, _Use.PART: _Use.PART, _Use.RESHAPED: None}.get(uses[0], _Use.STORED)
        if uses == [_Use.RESHAPED]:
            return _Use.TRANSPOSED
        if set(uses) == {_Use.SIDE}:
            return _Use.STORED
        if not set(uses) <= {_Use.IMAGE, _Use.PART, _Use.SIDE}:
            return None
        if len(node.inputs) > _MOST_PARTS:
            return None
        if isinstance(node.op, Reshape):
            moved = self.producers.get(node.inputs[0])
            is_view = moved and _is_uniform(moved) and _is_readable(moved.head, node.output, uses[0])
            return _Use.RESHAPED if is_view and self.readings[node.inputs[0]] == 1 else None
        if isinstance(node.op, Transpose):
            return _Use.TRANSPOSED if _is_readable(node, node.output, uses[0]) else None
        if isinstance(node.op, Resize) and not is_picking(node):  # Sizes that vary take steps of their own.
            return _Use.STORED if is_static((*node.inputs[0].shape[1:], *node.op.size)) else None
        return None if not _keeps_pixels(node) else _Use.STORED if _Use.SIDE in uses else _Use.PART

    def note_view(self, group: Group, use: _Use) -> None:
        if group.head:  # The tail may read one of these again, at other places.
            passed, stored = group.head.inputs, group.side_inputs
        else:  # One input can be a view in turn.
            whole = [x for x in group.side_inputs if x.shape == group.output.shape and x in self.producers]
            passed = [x for x in whole if (head := self.producers[x].head) and isinstance(head.op, _MOVES)][:1]
            stored = [x for x in group.side_inputs if x not in passed]
        for values, how in ((passed, use), (stored, _Use.STORED)):
            for value in values:
                self.uses[value].append(how)

    def note_stored(self, group: Group) -> None:
        for value in group.inputs:
            self.uses[value].append(_Use.STORED)

    def note_step(self, group: Group) -> None:
        node = group.head
        if may_gather(group):
            self.note_view(group, _Use.PART)
            return
        if node is None or not is_banded(node) or group.output.type.size == 0:
            self.note_stored(group)
            return
        geometry, x = geometry_of(node), node.inputs[0]
        is_image = not geometry.is_matrix and x.shape[1:-1] == (geometry.y.size, geometry.x.size)
        self.uses[x].append(_Use.IMAGE if is_image else _Use.ROWS)
        for value in group.side_inputs:
            self.uses[value].append(_Use.SIDE if value.shape == group.output.shape else _Use.STORED)


def plan_views(
    groups: Sequence[Group], results: Sequence[Value], settled: Collection[Group], exposed: Collection[Value]
) -> dict[Value, Group]:
    """The groups that need no step, by their results. Those that are `settled` cost nothing as they are."""
    planner, views = _Planner(groups, results, exposed), {}
    for group in reversed(groups):
        if group in settled:
            planner.note_stored(group)
        elif len(group.outputs) == 1 and (use := planner.as_view(group)):
            views[group.output] = group
            planner.note_view(group, use)
        else:
            planner.note_step(group)
    return views
