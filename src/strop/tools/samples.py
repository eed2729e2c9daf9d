"""Models and their sample inputs, in whatever form the tools' callers have them."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import strop
from strop.graph import Array, Graph, InputError, TensorType
from strop.runtime.arrays import check_shape, to_input
from strop.runtime.records import TensorInfo
from strop.tools.images import Preprocessing
from strop.tools.inputs import InputReader, list_samples
from strop.tools.outputs import npz_bytes
from strop.tools.tensors import Spec, fits, from_real, to_real

Feeds: TypeAlias = dict[str, Array]
ModelLike: TypeAlias = "Graph | str | PathLike[str] | bytes"
Progress: TypeAlias = Callable[[int, int], None]

_READ_OPTIONS = ("shapes", "inputs", "outputs", "signature")


def graph_of(model: ModelLike, options: Mapping[str, Any]) -> tuple[Graph, dict[str, Any]]:
    """The model's graph, and those of `strop.load`'s options that are left for `strop.compile`."""
    reading = {name: value for name, value in options.items() if name in _READ_OPTIONS and value is not None}
    rest = {name: value for name, value in options.items() if name not in (*_READ_OPTIONS, "cache")}
    if not isinstance(model, Graph):
        return strop.read(model, **reading), rest
    if reading:
        raise InputError(f"{sorted(reading)} apply to reading a file, and the model is a Graph already")
    return model, rest


def reader_for(graph: Graph, preprocessing: Preprocessing | None) -> InputReader:
    specs = [TensorInfo.of(name, value.type) for name, value in graph.inputs.items()]
    return InputReader(specs, preprocessing, graph.metadata)


def feeds_of(sample: Any, reader: InputReader) -> Feeds:
    """One call's inputs from a file or an array, a tuple of them in input order, or a dict of them by name."""
    names = list(reader.specs)
    parts = sample if isinstance(sample, tuple) or (isinstance(sample, list) and len(names) > 1) else [sample]
    if all(isinstance(part, str | PathLike) for part in parts):
        return reader.read(*parts)
    if not isinstance(sample, Mapping):
        if len(parts) != len(names):
            raise InputError(f"the model's inputs are {names}, but {len(parts)} array(s) were given")
        sample = dict(zip(names, parts, strict=True))
    if sample.keys() != set(names):
        raise InputError(f"the model's inputs are {names}, not {list(sample)}")
    return {
        name: reader.array(sample[name], name)
        if isinstance(sample[name], str | PathLike)
        else to_input(name, sample[name], TensorType((), spec.dtype, spec.quantization))
        for name, spec in reader.specs.items()
    }


def recoded(feeds: Feeds, own: Iterable[Spec], other: Iterable[Spec]) -> Feeds:
    """The same real numbers, for a model whose inputs are in the same order but may be stored another way."""

    def converted(array: Array, spec: Spec, to: Spec) -> Array:
        # ONNX takes a quantized input as bare codes.
        is_bare = spec.quantization is None or to.quantization is None
        if spec.dtype == to.dtype and (is_bare or spec.quantization == to.quantization):
            return array
        return from_real(to_real(array, spec), to)

    return {to.name: converted(feeds[spec.name], spec, to) for spec, to in zip(own, other, strict=True)}


def _is_batched(spec: Spec) -> bool:
    """Whether the first axis surely counts independent items. In a sequence model it may count steps."""
    first = spec.shape[0] if spec.shape else 0
    return not isinstance(first, int) and (len(spec.shape) == 4 or "batch" in first.lower())


def _calls(feeds: Feeds, specs: Mapping[str, Spec]) -> Iterator[Feeds]:
    """A stack of items as separate calls, and an item without its batch axis as a batch of one."""
    pairs = [(feeds[name], spec) for name, spec in specs.items()]
    lengths = {len(array) if array.ndim else 0 for array, _ in pairs}
    is_whole = all(fits(array.shape, spec.shape) and not _is_batched(spec) for array, spec in pairs)
    count = lengths.pop() if len(lengths) == 1 and not is_whole else 0
    if count and all(fits(array.shape[1:], spec.shape) for array, spec in pairs):
        yield from ({name: array[index] for name, array in feeds.items()} for index in range(count))
    elif count and all(fits((1, *array.shape[1:]), spec.shape) for array, spec in pairs):
        yield from ({name: array[index : index + 1] for name, array in feeds.items()} for index in range(count))
    else:
        yield {spec.name: array[None] if fits((1, *array.shape), spec.shape) else array for array, spec in pairs}


class Samples:
    """Calls' inputs that can be gone through again and again. Only one file is in memory at a time."""

    def __init__(self, items: Sequence[Any], reader: InputReader) -> None:
        if not len(items):
            raise InputError("there are no samples")
        self.items, self.reader = items, reader

    def named(self, progress: Progress | None = None) -> Iterator[tuple[str, Feeds]]:
        """Each call's inputs, with where they came from."""
        for index, item in enumerate(self.items):
            origin = str(item) if isinstance(item, str | PathLike) else f"sample {index}"
            try:
                for feeds in _calls(feeds_of(item, self.reader), self.reader.specs):
                    yield origin, {name: self._checked(name, array) for name, array in feeds.items()}
            except InputError as error:
                raise InputError(error if origin in str(error) else f"{origin}: {error}") from None
            if progress:
                progress(index + 1, len(self.items))

    def __iter__(self) -> Iterator[Feeds]:
        return (feeds for _, feeds in self.named())

    def _checked(self, name: str, array: Array) -> Array:
        spec = self.reader.specs[name]
        tensor = TensorType(spec.shape, spec.dtype, spec.quantization)
        if "deferred" not in (self.reader.metadata or {}):
            check_shape(name, array.shape, tensor)
        return to_input(name, array, tensor)


@contextmanager
def open_samples(source: Any, reader: InputReader) -> Iterator[Samples]:
    """Samples from a folder, a file, a stack of arrays, or any iterable of what `feeds_of` takes."""
    if isinstance(source, str | PathLike):
        yield Samples(list_samples(source), reader)
    elif isinstance(source, np.ndarray | Mapping):
        yield Samples([source], reader)
    elif isinstance(source, Sequence):
        yield Samples(source, reader)
    elif isinstance(source, Iterable):
        # A generator can be read only once, so what it gives waits on disk.
        with tempfile.TemporaryDirectory(prefix="strop-") as folder:
            files = []
            for index, item in enumerate(source):
                files.append(Path(folder, f"sample {index}.npz"))
                files[-1].write_bytes(npz_bytes(feeds_of(item, reader)))
            yield Samples(files, reader)
    else:
        raise InputError(f"samples are a folder, a file or an iterable of arrays, got {type(source).__name__}")
