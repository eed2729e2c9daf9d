"""What a backend supplies."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from strop.graph import Array, Bindings, Dim, Graph, Node

Lock: TypeAlias = "threading.RLock"


@dataclass(frozen=True)
class Options:
    """What the user asked of `strop.compile`. Each backend is made from these."""

    threads: int = 1
    target: str | None = None
    precision: str = "float32"
    device: str | int | None = None


@dataclass(frozen=True)
class Step:
    """One unit of work, as `Model.explain` shows it. `declined` says why backends before this one did not take it."""

    layers: tuple[str, ...]
    backend: str
    kernel: str
    declined: str = ""
    multiply_adds: Dim = field(default=0, repr=False)
    bytes_moved: Dim = field(default=0, repr=False)
    is_integer: bool = field(default=False, repr=False)
    """Whether the multiply-adds are on integers. These three are for the profiler, and a backend may leave them."""


class Executable(Protocol):
    """A compiled run of nodes. It may be called from several threads at once."""

    steps: Sequence[Step]

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        """The graph's outputs, as new arrays, from contiguous host arrays for its inputs and then its states.

        States are updated in place. `bindings` has every symbol defined so far, and receives new ones.
        """
        ...


class Timed(Protocol):
    """An executable that can time its own steps. Without this, the profiler shares a run's time out evenly."""

    def time(self, sources: Sequence[Array], bindings: Bindings, seconds: Array) -> list[Array]:
        """`run`, adding the time of each of `steps` to `seconds`."""
        ...


def _decline(*arguments: Any) -> None:
    return None


class Shortcuts(NamedTuple):
    """Functions with the results of `Model.__call__` and `Model.run`.

    They return None unless the arrays are contiguous, of the right dtypes, and of shapes that were learnt.
    """

    in_order: Callable[..., Any] = _decline
    """Takes a tuple of the inputs."""
    by_name: Callable[..., Any] = _decline
    """Takes `feeds`."""
    into: Callable[..., Any] = _decline
    """Takes `feeds` and `out`. It also declines buffers that overlap other arrays."""


@runtime_checkable
class Direct(Protocol):
    """An executable that can take a whole call, with no Python between the caller and its code."""

    def shortcuts(self, inputs: Sequence[str], outputs: Sequence[str], states: list[Array], lock: Lock) -> Shortcuts:
        """For one stream, whose `states` they use and change only while they hold its lock."""
        ...

    def learn(self, sources: Sequence[Array], bindings: Bindings) -> None:
        """Let the shortcuts take sources of these shapes, which the runtime has checked."""
        ...


class Backend(Protocol):
    name: str

    def declines(self, node: Node) -> str | None:
        """Why this backend cannot run the node; None if it can."""
        ...

    def compile(self, graph: Graph) -> Executable:
        """Claim a run of accepted nodes as one piece. Where it keeps tensors between them is its own affair.

        Each output is made by one of the nodes, and no two are the same value.
        """
        ...
