"""What lowering produces: kernels as IR, packed weights, and a table of steps with no address in it.

Kernel `n` is the function `i32 @kernel_n(ptr operands, i64 begin, i64 end, ptr scratch)`. `operands` is
an array of 64-bit addresses and sizes. A call does the work items from `begin` up to `end`, which are
never none; items are independent, and a result does not depend on how they are divided among calls.
`scratch` is the calling thread's own. It returns 0, or 1 + an index into its step's `errors`.

Weights, arena and scratch start at multiples of `ALIGNMENT`, and `SLACK` bytes past the end of each
must be readable. No kernel reads outside a caller's array, or writes outside its results.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from strop.backends.cpu.targets import Target
from strop.graph import Array, Dim, TensorType, Value
from strop.plan.memory import ArenaPlan

ALIGNMENT = 64
SLACK = 4096

KernelSink = Callable[[str, Iterable[str]], None]
"""Is given each distinct kernel's function, with its declarations, as soon as that is generated."""


@dataclass(frozen=True)
class Address:
    """`offset` bytes into the weights, into buffer `index` of the arena, or into one of the caller's arrays."""

    base: Literal["weights", "arena", "source", "output"]
    index: int = 0
    offset: Dim = 0


@dataclass(eq=False, repr=False, kw_only=True)
class Packed(Value):
    """A constant that is made only as it is copied into place, so that a model's weights never exist twice."""

    make: Callable[[], Array]
    """Its elements in C order, in any shape and any dtype that converts to its own."""


@dataclass(frozen=True)
class Call:
    """Run a kernel on its work items, if there are any."""

    kernel: int
    items: Dim
    operands: tuple[Address | Dim, ...]
    cycles: Dim
    """A rough cost of all items on one thread, which decides whether sharing them pays."""
    name: str
    layers: tuple[str, ...]
    errors: tuple[str, ...] = ()
    multiply_adds: Dim = 0
    bytes_moved: Dim = 0
    is_integer: bool = False


@dataclass(frozen=True)
class Jump:
    """Go on at another step (the table's length to finish), unless the byte at `unless` is not zero."""

    step: int
    unless: Address | None = None


@dataclass
class Program:
    """`sources` are the inputs and then the states; the last steps overwrite the states."""

    target: Target
    module: str
    kernel_count: int
    steps: list[Call | Jump]
    weights: list[tuple[int, Packed]]
    """Each with its offset."""
    weights_bytes: int
    arena: ArenaPlan
    scratch_bytes: tuple[Dim, ...]
    """Each thread needs the largest of these."""
    sources: list[TensorType]
    outputs: list[TensorType]
