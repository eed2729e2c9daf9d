"""Control flow beyond `If` and `While`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.graph import Array, Bindings, Op, RunError, Shape, TensorType
from strop.graph.limits import MAX_TENSOR_BYTES
from strop.graph.memory import memory_limit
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
        stacks = [bytearray() for _ in self.stacks]
        row_shapes: list[tuple[int, ...]] = []
        # The loop may be endless, and a stack may be copied as it grows.
        iterations, limit = 0, min(MAX_TENSOR_BYTES, memory_limit() // 2)
        while runners[0]([*carried, *fixed], bindings)[0].item():
            results = runners[1]([*carried, *fixed], bindings)
            carried, rows = results[:count], results[count:]
            row_shapes, iterations = row_shapes or [row.shape for row in rows], iterations + 1
            if iterations * sum(row.nbytes for row in rows) > limit:
                raise RunError(f"after {iterations:,} iterations, what it stacks is past the limit of {limit:,} bytes")
            for stack, row, shape in zip(stacks, rows, row_shapes, strict=True):
                if row.shape != shape:
                    raise RunError(f"the rows that it stacks must keep one shape, got {shape} and {row.shape}")
                stack += row.tobytes()
        for at, output in enumerate(list(self.second.outputs.values())[count:]):
            empty = [size if isinstance(size, int) else 0 for size in self.stacks[at]]
            whole = np.frombuffer(stacks[at], output.dtype)
            carried.append(whole.reshape(iterations, *row_shapes[at]) if iterations else np.zeros(empty, output.dtype))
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
