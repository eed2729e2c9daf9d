"""Seeded damage to a model file: to its bytes, or to its fields in a way that leaves it well formed."""

import copy
import random
import re
import struct
from typing import Any, NamedTuple

import numpy as np

INTEGERS = (
    *(0, 0, 0, 1, 1, 2, 3, 4, 5, 17, 64, 127, 128, 255, 256, 1000, 65_536, 10**6, 2**28, 2**30, 2**31 - 1, 2**31 - 1),
    *(2**31, 2**32 - 1, 2**32, 2**40, 2**62, 2**63 - 1, -1, -1, -2, -3, -5, -129, -(10**6), -(2**31), -(2**63)),
)
FLOATS = (0.0, -0.0, -1.0, 0.5, 1e-45, 1e-38, 1e-20, 1e-9, 1e4, 1e9, 1e20, 3e38, -3e38, np.inf, -np.inf, np.nan)
_FORMS = ("<i", "<i", "<q", "<f")
_SMALL_CONSTANT = re.compile(r"\.(data|raw_data|tensor_content|customOptions)$")
_SETTING = re.compile(
    r"Options2?\.|\.quantization\.(scale|zero)|\.descriptor\.|info\.(scale|offset)|_param\.|\.data\.\d+$"
    r"|\.attr\w*\.\d+\.(value\.)?(list\.)?(i|f|ints|floats)\b"
)


class Slot(NamedTuple):
    """One place in a decoded file. A string `key` is an attribute, unless the holder is a dict."""

    holder: Any
    key: Any
    path: str

    @property
    def is_attribute(self):
        return isinstance(self.key, str) and not isinstance(self.holder, dict)

    def get(self):
        return getattr(self.holder, self.key) if self.is_attribute else self.holder[self.key]

    def set(self, value):
        if self.is_attribute:
            setattr(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


def _is_list(item):
    return isinstance(item, list) or type(item).__name__.startswith("Repeated")


def _keys(item):
    if hasattr(item, "ListFields"):
        is_open = item.DESCRIPTOR.name.endswith("Parameter")  # Most of Caffe's settings are left at their defaults.
        unset = [field for field in item.DESCRIPTOR.fields if is_open and not field.message_type]
        return dict.fromkeys(field.name for field in [*(field for field, _ in item.ListFields()), *unset])
    if _is_list(item):
        return range(min(len(item), 40))
    return item if isinstance(item, dict) else getattr(item, "__dict__", ())


def _slots(item, path=""):
    for key in _keys(item):
        slot = Slot(item, key, f"{path}.{key}")
        if isinstance(value := slot.get(), tuple) or (isinstance(value, np.ndarray) and value.size < 40):
            is_stored = slot.key == "data" or slot.key == "customOptions"
            if not (is_stored and isinstance(value, np.ndarray)):
                slot.set(value := list(value) if isinstance(value, tuple) else value.tolist())
        if value is not None:
            yield slot
            yield from _slots(value, slot.path)


def _overwritten(rng, data):
    """The bytes with one aligned word made extreme."""
    form = rng.choice(_FORMS)
    word = struct.pack(form, rng.choice(FLOATS if form == "<f" else INTEGERS))
    at = rng.randrange(len(data) // len(word)) * len(word)
    return data[:at] + word + data[at + len(word) :]


def _change(rng, slot, slots):
    """Damage one place, and say how."""
    value = slot.get()
    if _is_list(value):
        at = rng.randrange(len(value))
        match action := rng.choice(("drop", "repeat", "clear", "swap")):
            case "drop":
                del value[at]
            case "repeat":
                value.extend([copy.deepcopy(value[at])] * rng.choice((1, 1, 20)))
            case "clear":
                del value[:]
            case "swap":
                value.reverse()
        return f"{slot.path}: {action} {at}"
    if isinstance(value, bool):
        new = not value
    elif isinstance(value, int):
        new = rng.choice((*INTEGERS, *[value + 1, value - 1, -value, 2 * value] * 3))
        if _is_size(slot) and rng.random() < 0.7:  # A size that changes everywhere at once still fits the others.
            new = rng.choice((new, 0, 0, 1, 1, value + 1, 130))
            for other in slots:
                if isinstance(other.get(), int) and other.get() == value and _is_size(other):
                    other.set(new)
            return f"every size {value} = {new}"
    elif isinstance(value, float):
        new = rng.choice(FLOATS)
    elif isinstance(value, np.ndarray):
        new = np.frombuffer(_overwritten(rng, value.tobytes()), value.dtype)
    elif isinstance(value, bytes) and not (value.isascii() and value.decode().isprintable()):
        new = _overwritten(rng, value)
    else:  # Another name of the same file rewires it, often into a cycle.
        new = rng.choice([value[:0], *(x.get() for x in slots if type(x.get()) is type(value))])
    slot.set(new)
    return f"{slot.path} = {str(new)[:80]}"


def _is_size(slot):
    return any(word in slot.path.lower() for word in ("shape", "dim"))


def _weight(slot):
    value = slot.get()
    if isinstance(value, int | float):
        return 0.1 if ".blobs." in slot.path else 1
    return 0.4 * (_is_list(value) or isinstance(value, str | bytes | np.ndarray))


def _is_setting(slot):
    """Whether this is a number that steers a layer: an attribute, a scale, a zero point or a small constant."""
    value = slot.get()
    if isinstance(value, bytes | np.ndarray):
        return _SMALL_CONSTANT.search(slot.path) and 4 <= len(value) <= 64
    return isinstance(value, int | float) and _SETTING.search(slot.path)


def _tflite(data):
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    def encode(model):
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    return ModelT.InitFromPackedBuf(data), encode


def _armnn(data):
    from strop.formats.armnn import file, tables

    # The records that the writer would encode, with each union expanded.
    records = file.decode_network(data)
    layers = [
        {"tag": file._TAGS[record.kind], "layer": [f"{record.kind}Layer", file._encode_layer(index, record)]}
        for index, record in enumerate(records)
    ]
    root = tables.Decoder(data).root("SerializedGraph") | {"layers": layers, "versions": {"bindingIdsScheme": 1}}
    return copy.deepcopy(root), lambda root: tables.encode("SerializedGraph", root)


def _decoded(kind, data):
    """The file as a tree that can be edited, and what encodes that again."""
    if kind in ("tflite", "armnn"):
        return {"tflite": _tflite, "armnn": _armnn}[kind](data)
    if kind == "onnx":
        from onnx import ModelProto as Message
    elif kind == "caffe":
        from strop.formats.caffe.schema import Net as Message
    else:
        from strop.formats.tensorflow.schema import GraphDef as Message
    return Message.FromString(data), Message.SerializeToString


def _damage_fields(rng, kind, data, only_settings):
    tree, encode = _decoded(kind, data)
    slots = list(_slots(tree))
    places = list(filter(_is_setting, slots)) if only_settings else slots
    if len(places) < rng.randrange(1, 5):  # Models with more settings get more of the attention.
        return data, "nothing"
    chosen = rng.choices(places, list(map(_weight, places)), k=rng.choice((1, 1, 1, 2, 3)))
    changes = [_change(rng, slot, slots) for slot in chosen]
    if kind in ("caffe", "tensorflow") and rng.random() < 0.1:
        return str(tree).encode(), f"{'; '.join(changes)}; as text"
    return encode(tree), "; ".join(changes)


def _damage_bytes(rng, data):
    match rng.choice(("cut", "word", "flips", "flips")):
        case "cut":
            length = rng.randrange(len(data))
            return data[:length], f"cut at {length}"
        case "word":
            return _overwritten(rng, data), "an extreme word"
    damaged, places = bytearray(data), [rng.randrange(len(data)) for _ in range(rng.choice((1, 1, 2, 8)))]
    for place in places:
        damaged[place] ^= rng.choice((1 << rng.randrange(8), rng.randrange(1, 256)))
    return bytes(damaged), f"flips at {places}"


def corrupt(kind, originals, seed):
    """One of the originals with its data damaged, and its name extended to say how."""
    rng = random.Random(f"{kind} {seed}")
    manner = rng.choices(("bytes", "fields", "settings"), (3, 6, 11))[0]
    for _ in range(1000):
        original = rng.choice(originals)
        try:
            if manner == "bytes":
                data, how = _damage_bytes(rng, original.data)
            else:
                data, how = _damage_fields(rng, kind, original.data, only_settings=manner == "settings")
        except Exception:  # The value does not fit its field, which each encoder says in its own way.
            continue
        if data != original.data:
            return original._replace(name=f"{original.name}: {how}", data=data)
    raise AssertionError(f"no {kind} model can be corrupted")
