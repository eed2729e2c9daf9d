"""`load` and `compile`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from strop.backends.cpu.native.system import FORK_GATE
from strop.backends.protocol import Backend
from strop.graph import Graph, InputError
from strop.runtime.compiled import Settings
from strop.runtime.model import Model
from strop.runtime.origins import FileOrigin, GraphOrigin
from strop.runtime.pipeline import Watcher
from strop.runtime.variants import Variants

_READ_OPTIONS = ("shapes", "inputs", "outputs", "signature")
_COMPILE_OPTIONS = tuple(Settings.__dataclass_fields__)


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
    if not isinstance(graph, Graph):
        raise InputError(f"compile takes a Graph, got {type(graph).__name__}; for a file, use strop.load")
    return Model(Variants(GraphOrigin(graph), Settings(backends, threads, target, precision, device, debug)))


def load(source: str | os.PathLike[str] | bytes, *, cache: bool = True, **options: Any) -> Model:
    """`read`, then `compile`, with the options of both. The result is kept on disk unless `cache` is false."""
    if unknown := options.keys() - {*_READ_OPTIONS, *_COMPILE_OPTIONS}:
        raise InputError(f"load has no option {sorted(unknown)}; it has {', '.join(_READ_OPTIONS + _COMPILE_OPTIONS)}")
    reading = {name: options.pop(name) for name in _READ_OPTIONS if name in options}
    settings = Settings(**options)
    with FORK_GATE:
        from strop.formats import read_options
    return Model(Variants(FileOrigin(source, read_options(**reading), cache), settings))
