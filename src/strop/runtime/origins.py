"""Where a model came from, kept so that it can be compiled again: for special inputs, or on another machine."""

from __future__ import annotations

import gc
import hashlib
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from strop.backends import cache
from strop.graph import Array, Expr, Graph, ModelError
from strop.runtime.compiled import Compiled, Settings

if TYPE_CHECKING:
    from strop.formats.source import ReadOptions, SourceLike

_BYTES_WORTH_COLLECTING = 2**23

NamedShapes = Mapping[str, tuple[int | str, ...]]
"""A string is a size that stays open."""


class Origin(Protocol):
    def graph(self, shapes: NamedShapes, values: Mapping[str, Array]) -> Graph:
        """The graph that `compile` compiles."""
        ...

    def compile(self, settings: Settings, shapes: NamedShapes, values: Mapping[str, Array]) -> Compiled:
        """The model for these inputs' shapes and contents; with none, the general one."""
        ...


def _compile(graph: Graph, settings: Settings) -> Compiled:
    from strop.runtime.compiler import compile_graph  # A model from the cache never needs the compiler.

    try:
        return compile_graph(graph, settings)
    except MemoryError:
        raise ModelError("compiling the model needs more memory than there is") from None


class GraphOrigin:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph.copy()  # The caller may go on editing its own.

    def compile(self, settings: Settings, shapes: NamedShapes, values: Mapping[str, Array]) -> Compiled:
        return _compile(self.graph(shapes, values), settings)

    def graph(self, shapes: NamedShapes, values: Mapping[str, Array]) -> Graph:
        graph = self._graph
        if shapes and graph.specialize is not None:
            graph = graph.specialize(dict(shapes), dict(values))
        elif shapes:
            pairs = (pair for name, x in graph.inputs.items() for pair in zip(x.shape, shapes[name], strict=True))
            fixed = ((dim, size) for dim, size in pairs if not isinstance(size, str))
            graph = graph.copy({dim.name: size for dim, size in fixed if isinstance(dim, Expr) and dim.name})
        return graph


class FileOrigin:
    """A model's file or bytes. The file is held open, not in memory, so it may be removed or replaced meanwhile."""

    def __init__(self, source: SourceLike, options: ReadOptions, use_cache: bool) -> None:
        from strop.formats.source import Source, is_hub_address, locate

        self.options = options
        self.use_cache = use_cache
        self._companions: dict[str, str | None] | None = None
        self._descriptor: int | None = None
        path = None if isinstance(source, bytes | bytearray | memoryview | Source) else locate(source)
        if path is None or not (os.path.isfile(path) and os.access(path, os.R_OK)):
            self._source = Source.open(source)  # This also takes a pipe, and says what is wrong with a path.
            self._digest = hashlib.sha256(self._source.data).hexdigest()
            return
        self._source = Source(b"", path, source if isinstance(source, str) and is_hub_address(source) else None)
        with path.open("rb") as file:
            self._digest = self._hash(file)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def _hash(self, file: BufferedReader) -> str:
        return cache.file_digest(file) if self.use_cache else hashlib.file_digest(file, "sha256").hexdigest()

    def _companion_digests(self, paths: Iterable[str]) -> dict[str, str | None]:
        digests: dict[str, str | None] = dict.fromkeys(paths)
        for path in filter(os.path.isfile, digests):
            with open(path, "rb") as file:
                digests[path] = self._hash(file)
        return digests

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_source": replace(self._source, data=self._data()), "_descriptor": None}

    def _data(self) -> bytes:
        if self._descriptor is None:
            return self._source.data
        # Positioned reads, since threads and forked children share the descriptor's offset.
        chunk, size = 2**30, os.fstat(self._descriptor).st_size
        return b"".join([os.pread(self._descriptor, min(chunk, size - at), at) for at in range(0, size, chunk)])

    def compile(self, settings: Settings, shapes: NamedShapes, values: Mapping[str, Array]) -> Compiled:
        from strop.formats.source import caffe_neighbours

        options = self._options(shapes, values)
        if not (self.use_cache and settings.is_portable):
            return self._compile_afresh(options, settings)[0]
        contents = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in values.items()}
        described = self._digest, replace(options, values={}), contents, settings.backends, settings.options
        # Which other files a model reads depends on where it is, so only one that stands alone is found anywhere.
        path = self._source.path
        anywhere, here = cache.key_of(*described), cache.key_of(*described, path, path and caffe_neighbours(path))
        if entry := cache.fetch(anywhere) or cache.fetch(here):
            companions, compiled = entry
            if companions == (self._companions or self._companion_digests(companions)):
                self._companions = companions
                return compiled
        compiled, may_be_kept = self._compile_afresh(options, settings)
        if may_be_kept:
            stands_alone = not self._companions and compiled.metadata["format"] != "caffe"
            cache.store(anywhere if stands_alone else here, (self._companions, compiled))
        return compiled

    def _compile_afresh(self, options: ReadOptions, settings: Settings) -> tuple[Compiled, bool]:
        """Also tells whether the result may be kept: what a custom operator gives is up to whoever registers it."""
        from strop.ops.custom import Custom

        graph = self._read(options)
        compiled, nodes = _compile(graph, settings), list(graph.walk())
        may_be_kept = not any(isinstance(node.op, Custom) for node in nodes)
        weights = sum(value.constant.nbytes for node in nodes for value in node.inputs if value.constant is not None)
        del graph, nodes
        if weights > _BYTES_WORTH_COLLECTING:
            gc.collect()  # Graphs have cycles, and a process that only serves calls might never free their weights.
        return compiled, may_be_kept

    def _options(self, shapes: NamedShapes, values: Mapping[str, Array]) -> ReadOptions:
        return replace(self.options, shapes={**self.options.shapes, **shapes}, values=values)

    def graph(self, shapes: NamedShapes, values: Mapping[str, Array]) -> Graph:
        return self._read(self._options(shapes, values))

    def _read(self, options: ReadOptions) -> Graph:
        from strop.formats import read_source

        started, source = time.time_ns(), replace(self._source, data=self._data(), files=[])
        is_same = hashlib.sha256(source.data).hexdigest() == self._digest
        graph = read_source(source, options) if is_same else None
        files = graph.metadata["files"] if graph else ()
        companions = self._companion_digests(files)
        known = self._companions or {}
        changed = [path for path in files if known.get(path, companions[path]) != companions[path]]
        changed += [path for path in files if started < Path(path).stat().st_ctime_ns < time.time_ns()]
        if graph is None or changed:
            raise ModelError(f"{changed[0] if changed else source} has changed since it was opened; load it again")
        self._companions = known | companions
        return graph
