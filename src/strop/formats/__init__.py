"""Model files to graphs and back. Only the reader or writer that a file needs is imported."""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from strop.formats.detect import TITLES, detect
from strop.formats.source import ReadOptions, Source, SourceLike
from strop.graph import Array, Graph, InputError, ModelError, StropError, UnsupportedError
from strop.graph.verify import verify

__all__ = ["ReadOptions", "Source", "read", "read_options", "read_source", "replace_file", "save"]

_WRITTEN = ("onnx", "armnn")


def read(
    source: SourceLike,
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    inputs: str | Iterable[str] | None = None,
    outputs: str | Iterable[str] | None = None,
    signature: str | None = None,
) -> Graph:
    """Read a TFLite, ONNX, TensorFlow, Caffe or Arm NN model from a path, an `hf://owner/repo/file` address or bytes.

    `shapes` fixes input shapes by name, where a string is a size left open. `inputs` and `outputs`
    cut the graph at any named tensors. `signature` picks one of a TFLite model's entry points.
    """
    options = read_options(shapes, inputs, outputs, signature)
    return read_source(Source.open(source), options)


def read_options(
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    inputs: str | Iterable[str] | None = None,
    outputs: str | Iterable[str] | None = None,
    signature: str | None = None,
) -> ReadOptions:
    """The options of `read`, checked."""
    return ReadOptions(_checked_shapes(shapes), _names(inputs), _names(outputs), signature)


def read_source(source: Source, options: ReadOptions) -> Graph:
    """A verified graph. Its metadata holds the `format`, and the other `files` that it was read from."""
    kind = detect(source.data, str(source))
    if options.signature is not None and kind != "tflite":
        raise InputError(f"only TFLite models have signatures, and {source} is in {TITLES[kind]}'s format")
    reader = import_module(f"strop.formats.{kind}")
    try:
        graph: Graph = reader.read(source, options)
        if not graph.is_deferred:
            verify(graph)
    except (StropError, ImportError):
        raise
    except MemoryError:
        raise ModelError(f"{source} needs more memory than there is") from None
    except Exception as error:  # Parsers trust offsets and counts, and fail in many ways when those are wrong.
        raise ModelError(f"{source} is a damaged or cut-off {TITLES[kind]} model: {error!r}") from error
    if not graph.outputs:
        raise ModelError(f"{source} has no outputs")
    graph.metadata["format"] = kind
    graph.metadata["files"] = list(dict.fromkeys(map(str, [*graph.metadata.get("files", ()), *source.files])))
    # Only a graph that may have to be read again keeps the file's bytes alive.
    if graph.is_deferred or graph.conditions or not all(value.type.is_static for value in graph.inputs.values()):
        graph.specialize = partial(_specialize, source, options)
    return graph


def _specialize(
    source: Source, options: ReadOptions, shapes: Mapping[str, Sequence[int | str]], values: Mapping[str, Array]
) -> Graph:
    options = replace(options, shapes={**options.shapes, **shapes}, values={**options.values, **values})
    return read_source(Source.open(source), options)


def _names(names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    chosen = None if names is None else (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in chosen or ()):
        raise InputError(f"`inputs` and `outputs` are names of tensors, got {chosen}")
    return chosen or None


def _checked_shapes(shapes: Mapping[str, Sequence[int | str]] | None) -> dict[str, tuple[int | str, ...]]:
    def is_size(size: object) -> bool:
        return size is None or isinstance(size, str) or (hasattr(size, "__index__") and size.__index__() >= -1)

    if not isinstance(shapes or {}, Mapping):
        raise InputError(f"`shapes` is a dict such as {{'input': (1, 224, 224, 3)}}, got {shapes!r}")
    for name, shape in (shapes or {}).items():
        if isinstance(shape, str) or not isinstance(shape, Iterable) or not all(map(is_size, shape)):
            raise InputError(f"the shape of {name!r} must be a sequence of sizes or names of sizes, got {shape!r}")
    return {name: tuple(shape) for name, shape in (shapes or {}).items()}


def save(graph: Graph, path: "str | os.PathLike[str]") -> None:
    """Write a graph as `.onnx` or `.armnn`, by the path's suffix. A file is replaced only by a complete one."""
    if not isinstance(graph, Graph):
        raise InputError(f"`save` takes a Graph, as `strop.read` gives, got {type(graph).__name__}")
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _WRITTEN:
        raise InputError(f"{path}: the name must end in {' or '.join(f'.{suffix}' for suffix in _WRITTEN)}")
    if graph.is_deferred:
        raise UnsupportedError(f"the graph cannot be saved: {graph.metadata.get('deferred', 'it depends on a call')}")
    verify(graph)
    replace_file(path, import_module(f"strop.formats.{kind}.writer").write(graph))


def replace_file(path: "str | os.PathLike[str]", data: bytes) -> None:
    """Write a file in one step, so that a failure or a crash leaves the old one as it was."""
    target = Path(path).expanduser().resolve()
    draft = target.parent / f".strop-{secrets.token_hex(8)}"
    try:
        try:
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode & 0o777)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from None
