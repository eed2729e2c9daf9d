"""`strop.export`: a model as an object file, a C header and an example program, for any target from any host."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.backends.cpu.backend import CpuBackend
from strop.backends.cpu.lower import lower
from strop.backends.cpu.native.process import MAX_THREADS
from strop.backends.cpu.native.standalone import compile_standalone
from strop.backends.cpu.targets import Target, choose_target
from strop.backends.cpu.targets.host import host_architecture
from strop.formats import read, replace_file
from strop.formats.source import SourceLike
from strop.graph import Graph, InputError, UnsupportedError
from strop.runtime.assignment import by_reason
from strop.runtime.compiled import Settings
from strop.runtime.compiler import prepare
from strop.tools import c_sources

_ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_STAMP = "/* Written by strop export, which replaces this file unless it has been edited ({:08x}). */\n"


@dataclass(frozen=True)
class Exported:
    """What `export` wrote. `kept` are files that it would have replaced, had they not been edited."""

    name: str
    target: str
    triple: str
    files: list[Path]
    kept: list[Path]
    code_bytes: int
    weights_bytes: int
    arena_bytes: int
    state_bytes: int


def export(
    model: Graph | SourceLike,
    directory: str | os.PathLike[str],
    *,
    target: str | None = None,
    triple: str | None = None,
    name: str | None = None,
    threads: int = 1,
    precision: str = "float32",
    **reading: Any,
) -> Exported:
    """Write NAME.o, NAME.h and main.c. The model's shapes must be fixed, by its file or by `shapes`.

    `target` is by default this machine's best, and `triple` Linux. `name` begins every C name, and is
    by default the file's. `threads` is the most that a call may use. Other options are those of `read`.
    """
    if unknown := sorted(
        reading.keys() - (() if isinstance(model, Graph) else {"shapes", "inputs", "outputs", "signature"})
    ):
        raise InputError(f"export has no option {unknown} for a {'Graph' if isinstance(model, Graph) else 'file'}")
    name = _c_name(name, model)
    settings = Settings(threads=threads or 1, target=target or choose_target(None).name, precision=precision)
    backend = CpuBackend(settings.options, for_host=False)
    machine = backend.machine
    if machine.threads > MAX_THREADS:
        raise InputError(f"threads can be at most {MAX_THREADS}, got {threads}")
    triple = _checked_triple(triple, machine.target)
    graph = model if isinstance(model, Graph) else read(model, **reading)
    graph = _exportable(graph, reading.get("shapes") or (), backend, precision)
    states = [state.initial for state in graph.states]
    library = compile_standalone(lower(graph, machine), states, name=name, triple=triple, threads=machine.threads)

    folder = Path(directory).expanduser()
    header, example, object_file = folder / f"{name}.h", folder / "main.c", folder / f"{name}.o"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        kept = [path for path in (header, example) if not _is_replaceable(path)]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be written: {error.strerror}") from None
    if header in kept:
        raise InputError(f"{header} is not as export wrote it; remove it, or choose another folder or name")
    inputs, outputs = ({key: value.type for key, value in values.items()} for values in (graph.inputs, graph.outputs))
    libraries = " -pthread" * (machine.threads > 1)
    files = {
        object_file: library.data,
        header: _stamped(c_sources.header(name, machine.target.name, library, inputs, outputs)),
        example: _stamped(c_sources.example(name, len(inputs), len(outputs), libraries)),
    }
    written = [path for path in files if path not in kept]
    for path in written:
        replace_file(path, files[path])
    sizes = len(library.data) - library.weights_bytes, library.weights_bytes, library.arena_bytes, library.state_bytes
    return Exported(name, machine.target.name, triple, written, kept, *sizes)


def _c_name(name: str | None, model: Graph | SourceLike) -> str:
    if name is None:
        stem = Path(model).stem if isinstance(model, str | os.PathLike) else ""
        name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
        return name if name[:1].isalpha() and name != "main" else f"model_{name}".rstrip("_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name == "main":
        raise InputError(f"the name must be a C identifier other than 'main', such as 'my_model', got {name!r}")
    return name


def _checked_triple(triple: str | None, target: Target) -> str:
    triple = triple or f"{target.architecture or host_architecture()}-unknown-linux-gnu"
    known = re.fullmatch(
        r"(\w+)(-\w+)?-(linux|freebsd|none|darwin|macosx?|ios)[\d.]*(-(gnu|musl|android\d*|elf))?", triple
    )
    architecture = _ARCHITECTURES.get(known[1]) if known else None
    if known is None or architecture is None or target.architecture not in ("", architecture):
        wanted = target.architecture or "aarch64"
        raise InputError(
            f"the triple {triple!r} does not suit the target {target.name!r}; examples that do are "
            f"{wanted}-linux-gnu, {wanted}-linux-android, {wanted}-apple-macosx and {wanted}-none-elf"
        )
    return triple if known[2] else triple.replace("-", "-unknown-", 1)


def _exportable(graph: Graph, given: Collection[str], backend: CpuBackend, precision: str) -> Graph:
    # A TFLite file that leaves a size open also says which one to use until told otherwise.
    defaults = graph.metadata.get("default_shapes", {})
    if graph.specialize and graph.inputs.keys() <= defaults.keys():
        is_fixed = {name: value.type.is_static and not graph.is_deferred for name, value in graph.inputs.items()}
        graph = graph.specialize(
            {name: defaults[name] for name in graph.inputs if not is_fixed[name] and name not in given}, {}
        )
    if graph.is_deferred:
        raise UnsupportedError(
            f"the model cannot be exported: {graph.metadata.get('deferred', 'a call decides its layers')}"
        )
    if open_inputs := [f"{name!r} {value.type}" for name, value in graph.inputs.items() if not value.type.is_static]:
        raise InputError(f"export needs fixed shapes: give `shapes` (--shape NAME=1,2,3) for {', '.join(open_inputs)}")
    graph = prepare(graph, [backend], precision)
    if lines := by_reason((node, reason) for node in graph.walk() if (reason := backend.declines(node))):
        raise UnsupportedError(
            f"these layers cannot be exported; cut them off with `outputs` (--output-tensor):{lines}"
        )
    return graph


def _stamped(text: str) -> bytes:
    return (_STAMP.format(zlib.crc32(text.encode())) + text).encode()


def _is_replaceable(path: Path) -> bool:
    if not path.exists():
        return True
    data = path.read_bytes()
    return data == _stamped(data.partition(b"\n")[2].decode(errors="replace"))
