"""A call's results as files."""

import functools
import io
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from strop.graph import InputError

Pieces = list[bytes | memoryview]

# ZIP's records, in their 64-bit form. `zipfile` takes longer to write them than a small model takes to run.
_MEMBER = struct.Struct("<5H3I2H")
_SIZES = struct.Struct("<2H2Q")
_LISTING = struct.Struct("<3H2I")
_SIZES_AND_OFFSET = struct.Struct("<2H3Q")
_END = struct.Struct("<4sQ2H2I4Q 4sIQI 4s4H2IH")
_VERSION, _UTF_8, _FIRST_DATE, _READ_WRITE = 45, 0x800, 0x21, 0o600 << 16
_UNIX_VERSION = struct.pack("<2B", _VERSION, 3)
_ELSEWHERE = 0xFFFFFFFF


def _storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files know no bfloat16 or float8, all of which float32 holds exactly."""
    return array if array.dtype.isbuiltin != 2 else array.astype(np.float32)


@functools.lru_cache(256)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": dtype.str, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def npz_pieces(arrays: Mapping[str, np.ndarray], comment: bytes = b"") -> Pieces:
    """An .npz file, in pieces that share the arrays' memory. It takes any names, and equal arrays give equal bytes."""
    pieces: Pieces = []
    directory, offset = b"", 0
    for name, array in arrays.items():
        array, title = _storable(array), f"{name}.npy".encode()
        header, data = _npy_header(array.dtype, array.shape), array.ravel().view(np.uint8).data
        size, checksum = len(header) + len(data), zlib.crc32(data, zlib.crc32(header))
        fields = _VERSION, _UTF_8, 0, 0, _FIRST_DATE, checksum, _ELSEWHERE, _ELSEWHERE, len(title)
        head = b"PK\3\4" + _MEMBER.pack(*fields, _SIZES.size) + title + _SIZES.pack(1, 16, size, size) + header
        pieces += head, data
        directory += b"PK\1\2" + _UNIX_VERSION + _MEMBER.pack(*fields, _SIZES_AND_OFFSET.size)
        directory += _LISTING.pack(0, 0, 0, _READ_WRITE, _ELSEWHERE) + title
        directory += _SIZES_AND_OFFSET.pack(1, 24, size, size, offset)
        offset += len(head) + len(data)
    count, short_count = len(arrays), min(len(arrays), 0xFFFF)
    end = _END.pack(
        *(b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, len(directory), offset),
        *(b"PK\6\7", 0, offset + len(directory), 1),
        *(b"PK\5\6", 0, 0, short_count, short_count, len(directory), min(offset, _ELSEWHERE), len(comment)),
    )
    return [*pieces, directory + end + comment]


def npz_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    return b"".join(npz_pieces(arrays))


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Save arrays by name as .npz, or the only one as .npy."""
    if path.suffix == ".npz":
        with path.open("wb") as file:
            file.writelines(npz_pieces(arrays))
    elif path.suffix == ".npy" and len(arrays) == 1:
        np.save(path, _storable(*arrays.values()))
    else:
        raise InputError(f"cannot save {list(arrays)} as {path}: name an .npz file, or an .npy for a single output")
