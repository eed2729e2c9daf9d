"""What a reader is given: a model's bytes, and the user's choices about how to read them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from strop.graph import Array, InputError, ModelError

SourceLike: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | Source"

HUB_PREFIX = "hf://"


class MissingFile(ModelError):
    """There is no such file, here or on the hub."""


@dataclass(frozen=True)
class ReadOptions:
    """`shapes` fixes inputs' shapes, and `values` their contents. `inputs` and `outputs` cut the graph."""

    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    signature: str | None = None
    values: Mapping[str, Array] = field(default_factory=dict)


@dataclass
class Source:
    """A model's bytes, with the file that they came from, if any, and its `hf://` address, if it has one.

    `files` collects the other files that reading it needed.
    """

    data: bytes = field(repr=False)
    path: Path | None = None
    address: str | None = None
    files: list[Path] = field(default_factory=list)

    @classmethod
    def open(cls, source: SourceLike) -> "Source":
        if isinstance(source, Source):
            return Source(source.data, source.path, source.address)
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(bytes(source))
        path = locate(source)
        return cls(read_file(path), path, source if isinstance(source, str) and is_hub_address(source) else None)

    def __str__(self) -> str:
        return self.address or str(self.path or "the model")

    def beside(self, name: str) -> Path:
        """The path of another file that the model needs, which is recorded in `files`.

        `name` may come from the model itself, so it must stay inside the model's folder.
        """
        if self.path is None:
            raise ModelError(f"the model needs the file {name!r}, so give its path rather than its bytes")
        if "\0" in name or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"the file {name!r} is outside the model's folder")
        if self.address:
            path = locate(f"{self.address.rpartition('/')[0]}/{name}")
        else:
            path = self.path.parent / name
            # A model that is itself a link, as in a download cache, keeps its other files beside its target.
            if not any(path.resolve().is_relative_to(home) for home in self._folders(self.path)):
                raise ModelError(f"the file {name!r} is a link to outside the model's folder")
        if not path.is_file():
            raise MissingFile(f"the model needs the file {name!r}, which is missing from {self.path.parent}")
        if path not in self.files:
            self.files.append(path)
        return path

    @staticmethod
    def _folders(path: Path) -> tuple[Path, Path]:
        return path.parent.resolve(), path.resolve().parent


def caffe_neighbours(path: Path | None) -> list[str]:
    """The names beside a Caffe model among which its other file is sought. If they change, so may the model."""
    endings = (".caffemodel", ".prototxt", ".prototxt.txt")
    if path is None or not os.access(path.parent, os.R_OK):
        return []
    return sorted(name for name in os.listdir(path.parent) if name.endswith(endings))


def is_hub_address(source: str) -> bool:
    return source.startswith(HUB_PREFIX)


def locate(source: "str | os.PathLike[str]") -> Path:
    """The absolute path of a model's file, after downloading it if it is an `hf://` address."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is given as a path or as bytes, got {type(source).__name__}")
    if isinstance(source, str) and is_hub_address(source):
        return _download(source)
    return Path(os.path.expanduser(source)).absolute()


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise MissingFile(
            f"{path}: no such file; give a model file's path, its bytes, or hf://owner/repo/file"
        ) from None
    except IsADirectoryError:
        raise ModelError(f"{path} is a folder; name the model's file") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None


def _download(address: str) -> Path:
    parts = address.removeprefix(HUB_PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"a Hugging Face address is hf://owner/repo/file or hf://owner/repo@revision/file: {address}")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise InputError(f"{address} needs huggingface_hub: pip install 'strop[hub]'") from None
    owner, repository, file = parts
    repository, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", file, revision=revision or None))
    except Exception as error:  # The hub's errors and those of its HTTP client share no base class.
        kind = MissingFile if isinstance(error, EntryNotFoundError) else ModelError
        raise kind(f"{address} cannot be downloaded: {error}") from None
