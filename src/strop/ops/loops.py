"""Control flow beyond `If` and `While`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.graph import Array, Bindings, Op, RunError, Shape, TensorType
from strop.ops.control import Control, Runner, While


@dataclass(frozen=True)
class StackingLoop(Control):
    """A `While` whose body has further outputs. Each is stacked over the iterations, to its shape in `stacks`."""

    stacks: tuple[Shape, ...] = ()

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        outputs = list(self.second.outputs.items())
        carried = len(outputs) - len(self.stacks)
        loop = While(self.first, replace(self.second, outputs=dict(outputs[:carried])), self.varying)
        rows = zip(outputs[carried:], self.stacks, strict=True)
        return *loop.infer(*operands), *(row.type.with_shape(shape) for (_, row), shape in rows)

    def drive(self, runners: Sequence[Runner], arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        count = len(self.second.outputs) - len(self.stacks)
        carried, fixed = list(arrays[:count]), arrays[count:]
        stacks: list[list[Array]] = [[] for _ in self.stacks]
        while runners[0]([*carried, *fixed], bindings)[0].item():
            results = runners[1]([*carried, *fixed], bindings)
            carried = results[:count]
            for stack, row in zip(stacks, results[count:], strict=True):
                if stack and row.shape != stack[0].shape:
                    raise RunError(f"the rows that it stacks must keep one shape, got {stack[0].shape} and {row.shape}")
                stack.append(row)
        rows = list(self.second.outputs.values())[count:]
        for stack, shape, output in zip(stacks, self.stacks, rows, strict=True):
            empty = [size if isinstance(size, int) else 0 for size in shape]
            carried.append(np.stack(stack) if stack else np.zeros(empty, output.dtype))
        return carried


@dataclass(frozen=True)
class Fail(Op):
    """Stands for a branch that does not fit the model's shapes, and so is an error only if it is taken."""

    message: str
    outputs: tuple[TensorType, ...]
    moves_data = True
    is_pure = False

    def infer(self) -> tuple[TensorType, ...]:
        return self.outputs

    def reference(self) -> Array:
        raise RunError(self.message)
