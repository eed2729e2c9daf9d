"""`load` and `compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strop.backends.protocol import Backend
from strop.graph import Array, Expr, Graph, InputError
from strop.runtime.compiled import Settings
from strop.runtime.model import Model
from strop.runtime.pipeline import Watcher
from strop.runtime.variants import Specializer, Variants

_READ_OPTIONS = ("shapes", "inputs", "outputs", "signature")
_COMPILE_OPTIONS = tuple(Settings.__dataclass_fields__)


@dataclass
class _Substitution:
    """Specializes a graph that has no file to read again, by putting sizes in place of its symbols."""

    graph: Graph

    def __call__(self, shapes: Mapping[str, tuple[int, ...]], values: Mapping[str, Array]) -> Graph:
        pairs = (zip(value.shape, shapes[name], strict=True) for name, value in self.graph.inputs.items())
        return self.graph.copy(
            {dim.name: size for pair in pairs for dim, size in pair if isinstance(dim, Expr) and dim.name}
        )


def _specializer(graph: Graph) -> Specializer | None:
    if not graph.is_deferred and all(value.type.is_static for value in graph.inputs.values()):
        return None
    return graph.specialize or _Substitution(graph.copy())


def compile(
    graph: Graph,
    *,
    backends: Sequence[str | Backend] = ("cpu", "reference"),
    threads: int | None = None,
    target: str | None = None,
    precision: str = "float32",
    device: str | int | None = None,
    debug: Watcher | None = None,
) -> Model:
    """Optimize a graph and give each layer to the first of `backends` that supports it.

    `threads` caps a call; None fits affinity and the container's quota. `debug(name, array)` is called
    with every tensor as it is computed.
    """
    from strop.runtime.compiler import compile_graph

    if not isinstance(graph, Graph):
        raise InputError(f"compile takes a Graph, got {type(graph).__name__}; for a file, use strop.load")
    settings = Settings(backends, threads, target, precision, device, debug)
    return Model(Variants(compile_graph(graph, settings), settings, _specializer(graph)))


def load(source: str | os.PathLike[str] | bytes, *, cache: bool = True, **options: Any) -> Model:
    """`read`, then `compile`, with the options of both. The result is kept on disk unless `cache` is false."""
    from strop.formats import read

    if unknown := options.keys() - {*_READ_OPTIONS, *_COMPILE_OPTIONS}:
        raise InputError(f"load has no option {sorted(unknown)}; it has {', '.join(_READ_OPTIONS + _COMPILE_OPTIONS)}")
    reading = {name: options.pop(name) for name in _READ_OPTIONS if name in options}
    return compile(read(source, **reading), **options)
