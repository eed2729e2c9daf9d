"""What compiling takes and gives. Neither needs the compiler, so a cached model loads without it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from strop.backends.cpu.native.system import default_threads
from strop.backends.protocol import Backend, Executable, Options, Step
from strop.graph import Array, Bindings, Expr, InputError, TensorType
from strop.graph.conditions import Checklist
from strop.graph.dims import LARGEST_SYMBOL, substitute
from strop.graph.memory import Footprint
from strop.runtime.portions import Portions

if TYPE_CHECKING:
    from strop.runtime.pipeline import Watcher

PRECISIONS = ("float32", "float16", "bfloat16")
Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Settings:
    """The checked options of `strop.compile`. `threads` stays None where it is left to the machine."""

    backends: Sequence[str | Backend] = ("cpu", "reference")
    threads: int | None = None
    target: str | None = None
    precision: str = "float32"
    device: str | int | None = None
    debug: Watcher | None = None

    def __post_init__(self) -> None:
        backends = (self.backends,) if isinstance(self.backends, str) else tuple(self.backends or ())
        object.__setattr__(self, "backends", backends)
        if not backends:
            raise InputError("backends must name at least one backend, such as 'cpu' or 'reference'")
        if self.threads is not None and not (isinstance(self.threads, Integral) and self.threads >= 1):
            raise InputError(f"threads must be a whole number from 1 up, or None, got {self.threads!r}")
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, got {self.precision!r}")

    @property
    def is_portable(self) -> bool:
        """Whether what these settings compile to is plain data, and depends on nothing but Strop and the CPU."""
        return self.debug is None and all(backend in ("cpu", "reference") for backend in self.backends)

    @property
    def options(self) -> Options:
        return Options(int(self.threads or default_threads()), self.target, self.precision, self.device)


@dataclass
class Compiled:
    """A graph's interface, and what runs it. A deferred graph has no executable: every call specializes it."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    initial_states: list[Array]
    conditions: Checklist
    metadata: dict[str, Any]
    specialize_on: tuple[str, ...]
    executable: Executable | None
    steps: list[Step]
    threads: int
    footprint: Footprint
    """Empty where the executable is all native code, which checks its own needs more exactly."""
    portions: Portions | None = None

    def bind(self, shapes: Shapes) -> Bindings:
        """The symbols' values for inputs of these shapes, which have the right ranks and fixed sizes."""
        bindings: Bindings = {}
        for tensor, shape in zip(self.inputs.values(), shapes, strict=True):
            for dim, size in zip(tensor.shape, shape, strict=True):
                if isinstance(dim, Expr) and dim.name:
                    if size > LARGEST_SYMBOL:
                        raise InputError(f"the size {dim} is {size:,}; the limit is {LARGEST_SYMBOL:,}")
                    bindings.setdefault(dim.name, size)
        return bindings

    def objection(self, shapes: Shapes, bindings: Bindings) -> str | None:
        """Which of the graph's assumptions about sizes these shapes break, if any."""
        for (name, tensor), shape in zip(self.inputs.items(), shapes, strict=True):
            for dim, size in zip(tensor.shape, shape, strict=True):
                if (expected := substitute(dim, bindings)) != size:
                    return f"input {name!r} has {size} for the size {dim}, which is {expected} elsewhere"
        return self.conditions.failure(bindings)
