"""Where each tensor lies: in the weights, in a caller's array, in the arena, or inside another tensor."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from strop.backends.cpu.program import ALIGNMENT, Address, Packed
from strop.graph import Dim, Value
from strop.plan.memory import ArenaPlan, Buffer, plan_arena


class Placement:
    def __init__(self) -> None:
        self.weights: list[tuple[int, Packed]] = []
        self.weights_bytes = 0
        self._inside: dict[Value, tuple[Value, Dim]] = {}
        self._homes: dict[Value, Address] = {}
        self._buffers: list[Buffer] = []

    def root(self, value: Value) -> tuple[Value, Dim]:
        """The outermost tensor that holds this one, and the offset in it."""
        offset: Dim = 0
        while value in self._inside:
            value, step = self._inside[value]
            offset = offset + step
        return value, offset

    def put_inside(self, value: Value, holder: Value, offset: Dim = 0) -> None:
        self._inside[value] = holder, offset

    def claim(self, value: Value, holder: Value, offset: Dim = 0) -> bool:
        """Have a tensor be computed straight into another. False if its place is settled already."""
        root, _ = self.root(value)
        if root in self._homes or root.constant is not None or root.type.nbytes != value.type.nbytes:
            return False
        if root is self.root(holder)[0]:
            return False
        self.put_inside(root, holder, offset)
        return True

    def fix(self, value: Value, address: Address) -> None:
        self._homes[value] = address

    def address(self, value: Value, step: int) -> Address:
        """The tensor's address, which is then kept alive at this step."""
        root, offset = self.root(value)
        if root not in self._homes:
            if isinstance(root, Packed) or root.constant is not None:
                packed = (
                    root if isinstance(root, Packed) else Packed(root.type, make=partial(np.asarray, root.constant))
                )
                self._homes[root] = Address("weights", 0, self.weights_bytes)
                self.weights.append((self.weights_bytes, packed))
                self.weights_bytes += -(-int(root.type.nbytes) // ALIGNMENT) * ALIGNMENT
            else:
                self._homes[root] = Address("arena", len(self._buffers))
                self._buffers.append(Buffer(root.type.nbytes, step, step, root.dtype.itemsize))
        home = self._homes[root]
        if home.base == "arena":
            buffer = self._buffers[home.index]
            self._buffers[home.index] = replace(buffer, last=max(buffer.last, step))
        return Address(home.base, home.index, home.offset + offset)

    def arena(self, loops: Iterable[tuple[int, int]]) -> ArenaPlan:
        """What a loop (first step, last step) reads from before it stays alive to its end."""
        buffers = self._buffers
        for start, end in sorted(loops, key=lambda loop: loop[1]):
            buffers = [replace(b, last=end) if b.first < start <= b.last < end else b for b in buffers]
        return plan_arena(buffers, ALIGNMENT)
