"""Files as model inputs: pictures, .npy, .npz, numbers as text, and raw bytes."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from strop.graph import InputError
from strop.tools import images
from strop.tools.images import ImageReader, Preprocessing
from strop.tools.labels import read_text
from strop.tools.tensors import Spec, describe, fits, random_feeds

TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
RAW_SUFFIXES = frozenset({".bin", ".raw"})
ARRAY_SUFFIXES = TEXT_SUFFIXES | RAW_SUFFIXES | {".npy", ".npz"}
# A folder of samples often holds its labels and notes too, so text files are read only when named.
SAMPLE_SUFFIXES = images.SUFFIXES | {".npy", ".npz"}
_SEPARATORS = re.compile(r"""[\s,;:|\[\]"']+""")
_COMMA_BETWEEN_DIGITS = re.compile(r"\d{1,9},\d{1,9}")


def sample_paths(source: str | PathLike[str]) -> list[str]:
    """The pictures, .npy and .npz files in and below a folder, sorted, without hidden ones; or the one file named."""
    source = Path(source)
    if source.is_file():
        return [str(source)]

    def fail(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename}: {error.strerror}") from error

    found, suffixes = [], tuple(SAMPLE_SUFFIXES)
    for folder, subfolders, files in os.walk(source, onerror=fail):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        inside = os.path.join(folder, "")
        found += [inside + name for name in files if not name.startswith(".") and name.lower().endswith(suffixes)]
    if not found:
        raise InputError(f"{source} holds no pictures, .npy or .npz files")
    return sorted(found, key=lambda path: path.split(os.sep))


def list_samples(source: str | PathLike[str]) -> list[Path]:
    return list(map(Path, sample_paths(source)))


def read_numbers(path: str | PathLike[str], dtype: DTypeLike) -> np.ndarray:
    """The numbers in a text file as a flat array, whatever spaces, commas, semicolons or brackets part them."""
    dtype = np.dtype(dtype)
    text = read_text(path)
    # Spreadsheets keep a comma inside a number by quoting the cell, or by parting cells with semicolons or tabs.
    spreadsheet = any(mark in text for mark in ';\t"')
    if spreadsheet and (unclear := _COMMA_BETWEEN_DIGITS.search(text)):
        raise InputError(
            f"{path}: {unclear[0]!r} could be one number or two; write decimals with a point, and no other marks"
        )
    words = [word for word in _SEPARATORS.split(text) if word]
    try:
        if dtype.kind not in "iub":
            return np.array(words, np.float64).astype(dtype)
        return np.array([_whole_number(word) for word in words], dtype)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} does not hold {dtype} values: {str(error)[:200]}") from error


def _whole_number(word: str) -> int:
    if word.lstrip("+-").isdigit():
        return int(word)
    if not float(word).is_integer():
        raise ValueError(f"{word} is not a whole number")
    return int(float(word))


@contextmanager
def _numpy_file(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as a {path.suffix} file: {reason}") from error


def _shaped(values: np.ndarray, spec: Spec, path: Path) -> np.ndarray:
    """Flat values in the input's shape. The last free axis takes up what is left; the others are 1."""
    free = [axis for axis, extent in enumerate(spec.shape) if not isinstance(extent, int)]
    shape = [extent if isinstance(extent, int) else 1 for extent in spec.shape]
    needed = prod(shape)
    if free and needed:
        shape[free[-1]] = values.size // needed
    if prod(shape) != values.size or (needed and not values.size):
        wanted = f"a multiple of {needed}" if free else needed
        raise InputError(f"{path} holds {values.size} values, but input {describe(spec)} takes {wanted}")
    return values.reshape(shape)


def _with_batch_axis(array: np.ndarray, spec: Spec) -> np.ndarray:
    """A file usually holds one item, saved without the batch axis."""
    return array[None] if fits((1, *array.shape), spec.shape) else array


class InputReader:
    """Reads files as feeds for a model's inputs: `InputReader(model.inputs, Preprocessing(), model.metadata)`."""

    def __init__(
        self,
        specs: Sequence[Spec],
        preprocessing: Preprocessing | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self.preprocessing = preprocessing
        self.metadata = metadata
        # By input name, for those that were given a picture.
        self.image_readers: dict[str, ImageReader] = {}

    def applied(self) -> dict[str, str]:
        """The preprocessing applied so far, in words, by input name."""
        return {name: str(reader) for name, reader in self.image_readers.items()}

    def stand_ins(self) -> dict[str, np.ndarray]:
        """Seeded feeds for when there are no files, in the sizes that the model suggests for its free axes."""
        reason = (self.metadata or {}).get("deferred")
        if reason and not any(spec.shape for spec in self.specs.values()):  # Not even their ranks are known.
            raise InputError(f"{reason} (--shape NAME=1,2,3), or give input files")
        suggested = (self.metadata or {}).get("default_shapes", {})
        shapes = {
            name: shape
            for name, shape in suggested.items()
            if name in self.specs and fits(shape, self.specs[name].shape)
        }
        return random_feeds(list(self.specs.values()), shapes)

    def array(self, path: str | PathLike[str], name: str) -> np.ndarray:
        """One input's value, from a file of any supported kind."""
        path, spec = Path(path), self.specs[name]
        suffix = path.suffix.lower()
        if suffix == ".npy":
            with _numpy_file(path) as file:
                return _with_batch_axis(np.lib.format.read_array(file, allow_pickle=False), spec)
        if suffix == ".npz":
            arrays = self._archive(path)
            if name not in arrays and len(arrays) != 1:
                raise InputError(f"{path} holds {list(arrays)}, but no array named {name!r}")
            return _with_batch_axis(arrays.get(name, next(iter(arrays.values()))), spec)
        if suffix in TEXT_SUFFIXES:
            return _shaped(read_numbers(path, spec.dtype), spec, path)
        if suffix in RAW_SUFFIXES:
            with _numpy_file(path) as file:
                return _shaped(np.frombuffer(file.read(), spec.dtype), spec, path)
        if name not in self.image_readers:
            self.image_readers[name] = ImageReader(spec, self.preprocessing, self.metadata)
        return self.image_readers[name].read(path)

    def _archive(self, path: Path) -> dict[str, np.ndarray]:
        with _numpy_file(path) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive}

    def _named_arrays(self, path: Path, open_names: Sequence[str]) -> dict[str, np.ndarray]:
        """An archive's arrays by input name. One array alone, or those saved without names, go by position."""
        arrays = self._archive(path)
        if not arrays.keys() & self.specs.keys():
            unnamed = len(arrays) == 1 or list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
            if not unnamed or len(arrays) > len(open_names):
                raise InputError(f"{path} holds {list(arrays)}, but the model's inputs are {list(self.specs)}")
            arrays = dict(zip(open_names, arrays.values(), strict=False))
        return {name: _with_batch_axis(arrays[name], spec) for name, spec in self.specs.items() if name in arrays}

    def read(self, *sources: str | PathLike[str]) -> dict[str, np.ndarray]:
        """Feeds for one call. Each source is `NAME=FILE`, an .npz with arrays by name, or the next input's file."""
        feeds: dict[str, np.ndarray] = {}
        named, positional = self.split(sources)
        for name, path in named.items():
            feeds[name] = self.array(path, name)
        for path in positional:
            open_names = [name for name in self.specs if name not in feeds]
            if not open_names:
                raise InputError(f"{path} is one file too many: the model's inputs are {list(self.specs)}")
            if path.suffix.lower() == ".npz":
                feeds = self._named_arrays(path, open_names) | feeds
            else:
                feeds[open_names[0]] = self.array(path, open_names[0])
        if missing := [describe(spec) for name, spec in self.specs.items() if name not in feeds]:
            raise InputError(
                f"no value for input {', '.join(missing)}: give one file per input, or an .npz with arrays by name"
            )
        return {name: feeds[name] for name in self.specs}

    def split(self, sources: Sequence[str | PathLike[str]]) -> tuple[dict[str, Path], list[Path]]:
        """The files given as `NAME=FILE`, by name, and the others."""
        named, positional = {}, []
        for source in sources:
            if not isinstance(source, str) or "=" not in source or os.path.exists(source):
                positional.append(Path(source))
                continue
            name, _, path = source.partition("=")
            if name not in self.specs:
                raise InputError(f"{source} is no file, and {name!r} is not among the inputs {list(self.specs)}")
            named[name] = Path(path)
        return named, positional
