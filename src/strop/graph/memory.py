"""How much memory a graph's tensors need at once, and how much there is."""

import functools
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from strop.graph.dims import Dim, Expr, substitute
from strop.graph.errors import ModelError, StropError
from strop.graph.graph import Graph, Node, Value
from strop.graph.limits import MAX_TOTAL_BYTES

_MEMORY_FILES = ("memory.max", "memory.limit_in_bytes")


def file_words(path: Path) -> list[str]:
    """The words of one of the system's files, or none if it has no such file."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folder of each control group that holds this process, in version 2 or version 1."""
    for line in file_words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents))


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """Strop's own limit, or the memory of the machine or container if that is less."""
    files = (group / name for group in control_groups("memory", root) for name in _MEMORY_FILES)
    allowed = [int(word) for file in files for word in file_words(file) if word.isdigit()]
    return min([MAX_TOTAL_BYTES, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *allowed])


def check_total(nbytes: int, what: str, error: type[StropError] = ModelError) -> None:
    if nbytes > memory_limit():
        raise error(f"{what} would take {nbytes:,} bytes at once; the limit is {memory_limit():,}")


def weights_bytes(graph: Graph) -> int:
    """What the constants take once they are all written out. Views of the same elements count once."""
    values = [*graph.results, *(value for node in graph.walk() for value in node.inputs)]
    arrays = [*(x.constant for x in values if x.constant is not None), *(state.initial for state in graph.states)]
    return sum(nbytes for _, nbytes in {(array.__array_interface__["data"][0], array.nbytes) for array in arrays})


@dataclass(frozen=True)
class Footprint:
    """For each node in turn: the sizes of the tensors that appear, its subgraphs, and the sizes of those that die."""

    steps: tuple[tuple[tuple[Dim, ...], tuple["Footprint", ...], tuple[Dim, ...]], ...] = ()

    @classmethod
    def of(cls, graph: Graph) -> "Footprint":
        def sizes(values: Iterable[Value]) -> tuple[Dim, ...]:
            return tuple(value.type.nbytes for value in values if value.constant is None)

        last_use: dict[Value, Node | None] = {x: node for node in graph.nodes for x in node.outputs + node.inputs}
        last_use.update(dict.fromkeys(graph.results))
        steps = (
            (
                sizes(node.outputs),
                tuple(map(cls.of, node.op.subgraphs)),
                sizes(value for value in {*node.inputs, *node.outputs} if last_use[value] is node),
            )
            for node in graph.nodes
        )
        return cls(((sizes(graph.sources), (), ()), *steps))

    def peak(self, bindings: Mapping[str, int]) -> int:
        """The most that tensors take at once. Sizes that the bindings leave open count as nothing."""

        @functools.cache
        def known(size: Dim) -> int:
            return 0 if isinstance(bound := substitute(size, bindings), Expr) else max(bound, 0)

        peak = live = 0
        for appearing, subgraphs, dying in self.steps:
            live += sum(map(known, appearing))
            peak = max(peak, live + max((inner.peak(bindings) for inner in subgraphs), default=0))
            live -= sum(map(known, dying))
        return peak
