"""Sequences and optionals, which are taken apart while the model is read."""

from strop.formats.onnx.builder import Body, Nothing, OnnxBuilder, TensorList
from strop.formats.onnx.registry import check_plain, converts
from strop.graph import Dim, ModelError, Value
from strop.graph.conditions import same
from strop.graph.verify import check_parts
from strop.ops import rearrange


def _items(sequence: Value) -> list[Value]:
    if not isinstance(sequence, TensorList):
        raise ModelError(f"it needs a sequence, got {sequence.type}")
    return list(sequence.items)


def _position(g: OnnxBuilder, position: Value | None, count: int, last: int) -> int:
    (index,) = g.integers(position, "the position") or [last]
    if not -count <= index <= last or last < 0:
        raise ModelError(f"position {index} is outside a sequence of {count} tensors")
    return index


@converts("SequenceEmpty")
def sequence_empty(g: OnnxBuilder, *, dtype: int = 1) -> Value:
    return TensorList([])


@converts("SequenceConstruct")
def sequence_construct(g: OnnxBuilder, *items: Value) -> Value:
    return TensorList(items)


@converts("SequenceInsert", takes_any=True)
def sequence_insert(g: OnnxBuilder, sequence: Value, item: Value, position: Value | None = None) -> Value:
    check_plain(item)
    items = _items(sequence)
    items.insert(_position(g, position, len(items), len(items)), item)
    return TensorList(items)


@converts("SequenceErase", takes_any=True)
def sequence_erase(g: OnnxBuilder, sequence: Value, position: Value | None = None) -> Value:
    items = _items(sequence)
    del items[_position(g, position, len(items), len(items) - 1)]
    return TensorList(items)


@converts("SequenceAt", takes_any=True)
def sequence_at(g: OnnxBuilder, sequence: Value, position: Value) -> Value:
    items = _items(sequence)
    if position.constant is None and len({item.type for item in items}) == 1:
        return g.gather(rearrange.stack(g, items, 0), g.reshape(position, ()))
    return items[_position(g, position, len(items), len(items) - 1)]


@converts("SequenceLength", takes_any=True)
def sequence_length(g: OnnxBuilder, sequence: Value) -> Value:
    return g.sizes(len(_items(sequence)))


@converts("ConcatFromSequence", takes_any=True)
def concat_from_sequence(g: OnnxBuilder, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    return rearrange.stack(g, _items(sequence), axis) if new_axis else g.concat(_items(sequence), axis)


@converts("SplitToSequence")
def split_to_sequence(
    g: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    size = x.shape[axis]
    lengths: list[Dim]
    if split and split.rank:
        lengths = list(g.lengths(split))
        same(sum(lengths), size, f"the sum of the parts and the size of axis {axis}")
    else:
        (part,) = g.integers(split, "the length of the parts") or [1]
        whole, rest = divmod(int(size), part)
        check_parts(whole)
        lengths = [*[part] * whole, *filter(None, [rest])]
    return TensorList(item if split or keepdims else g.squeeze(item, axis) for item in g.split(x, axis, lengths))


@converts("SequenceMap", takes_any=True)
def sequence_map(g: OnnxBuilder, sequence: Value, *others: Value, body: Body) -> list[Value]:
    count = len(g.wanted)
    rows = [
        body(g, [item, *(other.items[at] if isinstance(other, TensorList) else other for other in others)])
        for at, item in enumerate(_items(sequence))
    ]
    return [TensorList(row[at] for row in rows) for at in range(count)]


@converts("Optional", takes_any=True)
def optional(g: OnnxBuilder, element: Value | None = None, *, type: object = None) -> Value:
    return element or Nothing()


@converts("OptionalHasElement", takes_any=True)
def optional_has_element(g: OnnxBuilder, optional: Value | None = None) -> Value:
    return g.constant(optional is not None and not isinstance(optional, Nothing))


@converts("OptionalGetElement", takes_any=True)
def optional_get_element(g: OnnxBuilder, optional: Value) -> Value:
    if isinstance(optional, Nothing):
        raise ModelError("the optional is empty")
    return optional
