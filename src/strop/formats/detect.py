"""Telling a model's format from its content, and naming the files that are mistaken for models."""

import re
import struct
from typing import Literal

from strop.formats.wire import fields, nested
from strop.graph import ModelError

Format = Literal["tflite", "onnx", "tensorflow", "caffe", "armnn"]

TITLES: dict[Format, str] = {
    "tflite": "TFLite",
    "onnx": "ONNX",
    "tensorflow": "TensorFlow",
    "caffe": "Caffe",
    "armnn": "Arm NN",
}

_HEAD = 4096
_ARCHIVE = "archive; unpack it and name the model inside"
_NOT_MODELS = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|body|\?xml|!--)": "an HTML or XML page; download the raw model file",
    rb"PK\x03\x04": f"a zip {_ARCHIVE} (a PyTorch or Keras file must be exported to ONNX or TFLite)",
    rb"\x1f\x8b\x08": f"a gzip {_ARCHIVE}",
    rb"BZh\d1AY": f"a bzip2 {_ARCHIVE}",
    rb"\xfd7zXZ": f"an xz {_ARCHIVE}",
    rb"\x28\xb5\x2f\xfd": f"a Zstandard {_ARCHIVE}",
    rb"7z\xbc\xaf": f"a 7z {_ARCHIVE}",
    rb"Rar!\x1a": f"a RAR {_ARCHIVE}",
    rb".{257}ustar[\0 ]": f"a tar {_ARCHIVE}",
    rb"\x89HDF": "an HDF5 file; export the Keras model to ONNX or TFLite",
    rb"\x80[\x02-\x05][\x8a\x95c}]": "a Python pickle; export the model to ONNX or TFLite",
    rb".{4}\0{4}\{\"": "a safetensors file, which holds weights but no graph",
    rb"GGUF": "a GGUF file, which holds weights but no graph",
    rb"\x93NUMPY": "a NumPy array, not a model",
    rb"\x89PNG|\xff\xd8\xff": "a picture, not a model",
}
_TEXT_FIELDS: dict[Format, str] = {
    "onnx": r"ir_version\s*:|opset_import\s*:?\s*\{|graph\s*:?\s*\{",
    "tensorflow": r"node\s*:?\s*[{<]",
    "caffe": r"layers?\s*:?\s*[{<]|input(_dim)?\s*:",
}


def check_not_mistaken(data: bytes, name: str) -> None:
    """Refuse, by what it is, a file that is often found where a model or its weights should be."""
    if not data:
        raise ModelError(f"{name} is empty")
    for signature, what in _NOT_MODELS.items():
        if re.match(signature, data[:_HEAD], re.DOTALL):
            raise ModelError(f"{name} is {what}")


def is_text(data: bytes) -> bool:
    """Whether a protobuf is in its text form. The binary form has control characters among its first tags."""
    return re.search(rb"[\0-\x08\x0e-\x1f]", data[:_HEAD]) is None


def detect(data: bytes, name: str = "the model") -> Format:
    """The format of a model's bytes. Raises `ModelError`, saying what they are instead."""
    if data[4:8] == b"TFL3":
        return "tflite"
    check_not_mistaken(data, name)
    if is_text(data):
        found = _text_format(data.decode("utf-8-sig", "replace"))
    else:
        found = "armnn" if _is_armnn(data) else _protobuf_format(data, name)
    if found is None:
        raise ModelError(f"{name} is in none of the formats {', '.join(TITLES.values())}: it starts with {data[:24]!r}")
    return found


def _text_format(text: str) -> Format | None:
    choices = "|".join(f"(?P<{name}>{pattern})" for name, pattern in _TEXT_FIELDS.items())
    for match in re.finditer(rf'#.*|"[^"\n]*"|\b(?:{choices})', text):
        if match.lastgroup:
            return next(name for name in _TEXT_FIELDS if match[name])
    return None


def _is_armnn(data: bytes) -> bool:
    """Arm NN writes no identifier, so look for a FlatBuffer whose root is a table of three or four fields."""
    if data[4:8] == b"ARMN":
        return True
    try:
        (root,) = struct.unpack_from("<I", data)
        vtable = root - struct.unpack_from("<i", data, root)[0]
        if not 4 <= root < 256 or vtable < 4:
            return False
        # Tables share their vtables, so the root's may lie far ahead, even past the end of a cut-off file.
        return vtable + 4 > len(data) or struct.unpack_from("<H", data, vtable)[0] in (6, 8, 10, 12)
    except struct.error:
        return False


def _protobuf_format(data: bytes, name: str) -> Format | None:
    tags: set[int] = set()
    end, starts_with_node = 0, False
    for tag, start, end in fields(data, 0, len(data)):
        if tag == nested(1) and tag not in tags:  # A TensorFlow node, with a name and an op, or a Caffe net's name.
            starts_with_node = [inner for inner, _, _ in fields(data, start, end)][:2] == [nested(1), nested(2)]
        tags.add(tag)
    found: Format | None = None
    if starts_with_node:
        found = "tensorflow"
    elif nested(7) in tags and nested(1) not in tags and tags & {1 << 3, nested(8)}:
        found = "onnx"
    elif nested(100) in tags or (nested(2) in tags and 1 << 3 not in tags):
        found = "caffe"
    elif tags == {1 << 3, nested(2)} and end == len(data) > _HEAD // 16:
        raise ModelError(f"{name} is a TensorFlow SavedModel; freeze it, or convert it to TFLite or ONNX")
    if found and end > len(data):
        raise ModelError(f"{name} is a cut-off {TITLES[found]} model: it has {len(data):,} of {end:,} bytes or more")
    return found
