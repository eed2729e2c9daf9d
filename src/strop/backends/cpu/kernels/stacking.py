"""The steps with which a loop stacks a row of results in each iteration."""

from collections.abc import Sequence

import numpy as np

from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.backends.cpu.kernels.sweep import copy_elements
from strop.graph import Value


def start_stacks(height: Value, stacks: Sequence[Value], machine: Machine) -> Kernel:
    k = Kernel(machine, "start stacks")
    k.output(height).store(k.full(0))
    for stack in stacks:
        k.output(stack)  # From here on, its memory is not shared with that of the loop's tensors.
    return k


def stack_rows(height: Value, rows: Sequence[Value], stacks: Sequence[Value], machine: Machine) -> Kernel:
    k = Kernel(machine, "stack rows", cycles=sum(row.type.nbytes for row in rows) // 16)
    at = k.input(height).load()
    for row, stack in zip(rows, stacks, strict=True):
        k.fail_if(at >= k.size(stack.shape[0]), f"it goes on past {stack.shape[0]} iterations")
        size = k.size(row.type.nbytes)
        copy_elements(k, k.input(row).view(np.uint8), k.output(stack).view(np.uint8) + at * size, size)
    k.output(height).store(at + 1)
    return k
