"""A call's results as files."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from strop.graph import InputError


def _storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files know no bfloat16 or float8, all of which float32 holds exactly."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def npz_bytes(arrays: Mapping[str, np.ndarray], comment: bytes = b"") -> bytes:
    """An .npz file. Unlike `np.savez`, it takes any names, and equal arrays give equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _storable(array), allow_pickle=False)
    return buffer.getvalue()


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Save arrays by name as .npz, or the only one as .npy."""
    if path.suffix == ".npz":
        path.write_bytes(npz_bytes(arrays))
    elif path.suffix == ".npy" and len(arrays) == 1:
        np.save(path, _storable(*arrays.values()))
    else:
        raise InputError(f"cannot save {list(arrays)} as {path}: name an .npz file, or an .npy for a single output")
