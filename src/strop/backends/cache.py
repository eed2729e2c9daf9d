"""The disk cache of compiled models. Whatever goes wrong with it costs only time.

An entry is a header, a pickle of the plan and the machine code, and then the pickle's arrays, which
are memory-mapped so that processes share them. It is trusted only if it belongs to this user, nobody
else can write it, and its checksums hold.
"""

import contextlib
import functools
import hashlib
import mmap
import os
import pickle
import re
import struct
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from strop.backends.cpu.native import system
from strop.graph import InputError

DEFAULT_LIMIT = 4 * 2**30

_HEADER = struct.Struct("<32sQQ")  # A digest of the key and the index; the index's size; its number of arrays.
_ARRAY = struct.Struct("<QQQ")  # Offset, size, checksum.
_ALIGNMENT = 64
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(entry|stamp|[0-9a-f]{16}\.draft)")
_BLOCK = 4096
# Some file systems count time in steps this long, so a younger file could still change unnoticed.
_SETTLING_SECONDS = 2
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    if chosen := os.environ.get("STROP_CACHE"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("strop")


def limit() -> int:
    """The most bytes that the cache keeps."""
    megabytes = os.environ.get("STROP_CACHE_MB", "")
    if megabytes and not megabytes.isdecimal():
        raise InputError(f"STROP_CACHE_MB must be a whole number of megabytes, got {megabytes!r}")
    return int(megabytes) * 2**20 if megabytes else DEFAULT_LIMIT


@functools.cache
def _code_digest() -> str:
    digest = hashlib.sha256()
    for directory, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(directory, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def machine_identity() -> str:
    """Compiled code is used only where this is the same as where it was compiled."""
    return f"{system.cpu_identity()} {_code_digest()} {sys.implementation.cache_tag} {np.__version__}"


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii((machine_identity(), *parts)).encode()).hexdigest()


@contextlib.contextmanager
def _trusted(name: str) -> Iterator[BufferedReader]:
    with open(os.open(folder() / name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"{name} could have been written by another user")
        yield file


def _write(name: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Checksums make syncing needless: what a power cut leaves behind is a damaged entry like any other."""
    home = folder()
    draft = home / f"{name.partition('.')[0]}.{os.urandom(8).hex()}.draft"
    with contextlib.suppress(OSError):
        home.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines(pieces)
            draft.replace(home / name)
        finally:
            draft.unlink(missing_ok=True)


def store(key: str, contents: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    plan = pickle.dumps(contents, protocol=5, buffer_callback=buffers.append)
    offset = _HEADER.size + len(buffers) * _ARRAY.size + len(plan)
    rows = []
    pieces: list[bytes | memoryview] = []
    for data in (buffer.raw() for buffer in buffers):
        padding = -offset % _ALIGNMENT
        rows.append(_ARRAY.pack(offset + padding, len(data), zlib.crc32(data)))
        pieces += [bytes(padding), data]
        offset += padding + len(data)
    if offset <= limit():
        index = b"".join(rows) + plan
        _trim(limit() - offset)
        _write(f"{key}.entry", [_HEADER.pack(_seal(key, index, len(rows)), len(index), len(rows)), index, *pieces])


def _seal(key: str, index: bytes, arrays: int) -> bytes:
    return hashlib.sha256(f"{key} {arrays}".encode() + index).digest()


def fetch(key: str) -> Any:
    """What was stored under this key; None if it is missing or fails a check."""
    try:
        with _trusted(f"{key}.entry") as file:
            entry = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # The least recently used entries go first.
        seal, size, count = _HEADER.unpack_from(entry)
    except (OSError, ValueError, struct.error):
        return None
    index = bytes(entry[_HEADER.size :][:size])
    if seal != _seal(key, index, count):
        return None
    buffers = []
    for offset, size, checksum in _ARRAY.iter_unpack(index[: count * _ARRAY.size]):
        buffers.append(entry[offset : offset + size])
        if len(buffers[-1]) != size or zlib.crc32(buffers[-1]) != checksum:
            return None
    return pickle.loads(index[count * _ARRAY.size :], buffers=buffers)


def file_digest(file: BufferedReader) -> str:
    """The SHA-256 of a file. It is remembered until the file's size or times change."""

    def stamp_name() -> str:
        status = os.fstat(file.fileno())
        marks = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return f"{hashlib.sha256(ascii(marks).encode()).hexdigest()}.stamp"

    name = stamp_name()
    with contextlib.suppress(OSError), _trusted(name) as stamp:
        # The digest is written twice, so that damage shows.
        if len(twice := stamp.read()) == 64 and twice[:32] == bytes(byte ^ 0xFF for byte in twice[32:]):
            return twice[:32].hex()
    is_settled = time.time() - os.fstat(file.fileno()).st_ctime > _SETTLING_SECONDS
    digest = hashlib.file_digest(file, "sha256").digest()
    if is_settled and stamp_name() == name:
        _write(name, [digest, bytes(byte ^ 0xFF for byte in digest)])
    return digest.hex()


def _files() -> list[tuple[Path, os.stat_result]]:
    """The cache's own files, most recently used first. The folder may hold others, which are left alone."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            if _OUR_FILES.fullmatch(path.name):
                with contextlib.suppress(OSError):  # Another process may just have removed it.
                    found.append((path, path.stat()))
    return sorted(found, key=lambda pair: -pair[1].st_mtime_ns)


def _trim(room: int) -> None:
    for path, status in _files():
        room -= max(status.st_size, _BLOCK)
        if room < 0 or (path.suffix == ".draft" and time.time() - status.st_mtime > _ABANDONED_SECONDS):
            with contextlib.suppress(OSError):
                path.unlink()


@dataclass(frozen=True)
class Usage:
    folder: Path
    entries: int
    bytes: int
    limit: int


def usage() -> Usage:
    sizes = [status.st_size for path, status in _files() if path.suffix == ".entry"]
    return Usage(folder(), len(sizes), sum(sizes), limit())


def clear() -> None:
    """Remove every entry. Models that are loaded keep working."""
    for path, _ in _files():
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{path} cannot be removed: {error.strerror}") from None
