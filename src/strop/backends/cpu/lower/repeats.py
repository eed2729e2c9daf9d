"""Generating the kernels of a group once, however often a model repeats it with other tensors."""

import copy
from collections.abc import Callable, Hashable

from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.program import Packed
from strop.graph import Value
from strop.plan.fusion import Group

_LARGEST_COMPARED_CONSTANT = 64


def _identity(group: Group, values: list[Value]) -> Hashable:
    """Something that is equal for groups that must give the same code and the same weights."""
    tensors = tuple(
        (x.type, x.constant.tobytes() if x.constant.size <= _LARGEST_COMPARED_CONSTANT else x)
        if x.constant is not None
        else x.type
        for x in values
    )
    return tensors, tuple((node.op, tuple(map(values.index, node.inputs))) for node in group.nodes)


class Repeats:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[list[Value], list[Kernel]]] = {}

    def kernels(self, group: Group, generate: Callable[[], list[Kernel]]) -> list[Kernel]:
        if not all(node.op.is_pure and not node.op.defines for node in group.nodes):
            return generate()
        values = list(dict.fromkeys(value for node in group.nodes for value in (*node.inputs, *node.outputs)))
        if (key := _identity(group, values)) not in self._known:
            self._known[key] = values, generate()
            return self._known[key][1]
        earlier, kernels = self._known[key]
        renamed = dict(zip(earlier, values, strict=True))

        def own(value: Value) -> Value:
            """Weights that the generator made are shared, but not its temporaries."""
            is_fixed = value.constant is not None or isinstance(value, Packed)
            return renamed.setdefault(value, value if is_fixed else Value(value.type))

        copies = [copy.copy(k) for k in kernels]
        for k in copies:
            k.operands = [own(operand) if isinstance(operand, Value) else operand for operand in k.operands]
            k.loop = k.loop and (k.loop[0], own(k.loop[1]))
        return copies
