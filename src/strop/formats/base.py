"""What every reader does: cut the file's layers, declare inputs, and turn each layer into nodes.

A format's reader subclasses `Reader`, lists its file as `Layer`s and calls `read`.
"""

import difflib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from strop.formats.source import ReadOptions
from strop.graph import (
    Array,
    Encoding,
    Graph,
    InputError,
    ModelError,
    StropError,
    TensorType,
    Undecided,
    UnsupportedError,
    Value,
)
from strop.ops import Builder

Key = TypeVar("Key", bound=Hashable)
"""How a format refers to a tensor: by name, by index or by (layer, slot)."""

_NAMES_SHOWN = 5


@dataclass(eq=False)
class Layer(Generic[Key]):
    """One operator of a file. `inputs` lists all that it reads, and `raw` is the format's own record of it."""

    name: str
    kind: str
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    raw: Any = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


class NeedsContents(Undecided):
    """A layer takes a tensor as an attribute, and only a call can tell that tensor's contents."""

    def __init__(self, message: str, value: Value | None = None) -> None:
        super().__init__(message)
        self.value = value


def contents(value: Value, what: str) -> Array:
    """A tensor that must be known now. If it depends on inputs, the model is specialized on them."""
    if value.constant is None:
        raise NeedsContents(f"{what} must be known before the layer runs", value)
    return value.constant


def listed(names: Iterable[str]) -> str:
    """A few of the names, quoted."""
    quoted = list(map(repr, names))
    hidden = len(quoted) - _NAMES_SHOWN
    return ", ".join(quoted[:_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def refuse_unknown(layers: Iterable[tuple[str, str]]) -> None:
    """Raise one error for all these `(kind, name)` pairs, if there are any."""
    by_kind: defaultdict[str, list[str]] = defaultdict(list)
    for kind, name in layers:
        by_kind[kind].append(name)
    if by_kind:
        kinds = "; ".join(f"{kind} (in {listed(names)})" for kind, names in by_kind.items())
        raise UnsupportedError(
            f"unsupported operators: {kinds}. Cut them off with `inputs` and `outputs`, or use `strop.register_op`"
        )


def find_tensors(wanted: Iterable[str], names: Mapping[str, Key]) -> dict[str, Key]:
    """The tensors that a user named."""
    for name in wanted:
        if name not in names:
            close = difflib.get_close_matches(name, names)
            raise InputError(f"the model has no tensor {name!r}" + (f"; similar are {listed(close)}" if close else ""))
    return {name: names[name] for name in wanted}


def cut(
    layers: Sequence[Layer[Key]], given: Collection[Key], wanted: Iterable[Key], effects: Iterable[Layer[Key]] = ()
) -> list[Layer[Key]]:
    """The layers that compute `wanted` from `given`, and those with `effects`, in the file's order where that works."""
    producers = {key: layer for layer in layers for key in layer.outputs}

    def sources(keys: Iterable[Key]) -> list[Layer[Key]]:
        return [producers[key] for key in keys if key in producers and key not in given]

    needed: set[Layer[Key]] = set()
    pending = [*sources(wanted), *effects]
    while pending:
        if (layer := pending.pop()) not in needed:
            needed.add(layer)
            pending += sources(layer.inputs)

    ordered: dict[Layer[Key], None] = {}
    entered: set[Layer[Key]] = set()
    pending = [layer for layer in reversed(layers) if layer in needed]
    while pending:
        waiting = [source for source in sources(pending[-1].inputs) if source not in ordered]
        if not waiting:
            ordered[pending.pop()] = None
        elif pending[-1] in entered:
            raise ModelError(f"{pending[-1]} depends on its own output")
        else:
            entered.add(pending[-1])
            pending += waiting
    return list(ordered)


def input_type(name: str, shape: Sequence[Any] | None, encoding: Encoding, options: ReadOptions) -> TensorType:
    """An input's type, from the file's `shape` unless the options give one.

    In `shape`, a string names a symbol and None or -1 is an unnamed one. A shape of None is unknown.
    """
    if name in options.values:
        return TensorType(np.shape(options.values[name]), encoding)
    shape = options.shapes.get(name, shape)
    if shape is None:
        raise Undecided(f"the shape of the input {name!r} is not in the file; give it in `shapes`")
    return TensorType([f"{name}.{axis}" if size in (None, -1) else size for axis, size in enumerate(shape)], encoding)


def add_input(g: Builder, name: str, tensor: TensorType, options: ReadOptions) -> Value:
    """Declare an input. If the options give its contents, layers read those instead."""
    value = g.input(name, tensor)
    if name in options.values:
        return Value(tensor, name, constant=np.array(options.values[name], tensor.dtype))
    return value


def deferred(
    g: Builder, inputs: Mapping[str, Encoding], outputs: Iterable[str], options: ReadOptions, cause: Undecided
) -> Graph:
    """The stand-in for a graph that met `cause` while `g` built it. It is read again when a call says more."""
    blamed = [cause.value] if isinstance(cause, NeedsContents) and cause.value else []
    shapes_are_known = all(name in g.inputs and g.inputs[name].type.is_static for name in inputs)
    if shapes_are_known and not blamed:
        blamed = [value for node in g.nodes if node.op.defines for value in node.inputs]
    upstream = _upstream(blamed)
    needed = [name for name, value in g.inputs.items() if value in upstream and name not in options.values]
    if shapes_are_known and not needed:
        raise UnsupportedError(str(cause)) from None
    return Graph(
        {name: g.inputs.get(name) or Value(TensorType((), encoding), name) for name, encoding in inputs.items()},
        {name: Value(TensorType(()), name) for name in outputs},
        [],
        metadata={"deferred": str(cause)},
        specialize_on=(*options.values, *needed),
        is_deferred=True,
    )


def _upstream(values: Iterable[Value]) -> set[Value]:
    seen: set[Value] = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.producer.inputs if value.producer else []
    return seen


def _shapes_by_input(
    shapes: Mapping[str, Any], inputs: Mapping[str, Key], names: Mapping[str, Key], original: Mapping[str, Key]
) -> dict[str, Any]:
    """`shapes` under the inputs' own names, for formats that have several names for one tensor."""
    own_names = {key: name for name, key in (*original.items(), *inputs.items())}
    if strangers := [name for name in shapes if name not in names or names[name] not in own_names]:
        raise InputError(f"`shapes` names {listed(strangers)}, but the model's inputs are {listed(inputs)}")
    return {name if name in inputs else own_names[names[name]]: shape for name, shape in shapes.items()}


class Reader(Generic[Key]):
    """A table of tensors that a file's layers fill in. Subclasses supply the first four methods."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.g = Builder()
        self.tensors: dict[Key, Value] = {}

    def declared(self, key: Key) -> tuple[Sequence[Any] | None, Encoding]:
        """The shape (as `input_type` takes it) and the encoding that the file gives a tensor that is to be an input."""
        raise NotImplementedError

    def converter(self, layer: Layer[Key]) -> Callable[[Any, Layer[Key]], Value | Sequence[Value]] | None:
        """The function of this reader and a layer that gives the layer's outputs; None for an unknown operator."""
        raise NotImplementedError

    def stored(self, key: Key) -> Value:
        """A tensor that no layer computes, such as a weight."""
        raise ModelError(f"nothing computes the tensor {key!r}")

    def name_of(self, key: Key) -> str:
        return str(key)

    def __getitem__(self, key: Key) -> Value:
        if key not in self.tensors:
            self.define(key, self.stored(key))
        return self.tensors[key]

    def define(self, key: Key, value: Value) -> None:
        value.name = value.name or self.name_of(key)
        self.tensors[key] = value

    def read(
        self,
        layers: Sequence[Layer[Key]],
        inputs: Mapping[str, Key],
        outputs: Mapping[str, Key],
        names: Mapping[str, Key],
        effects: Iterable[Layer[Key]] = (),
    ) -> Graph:
        """The graph from the file's `inputs` to its `outputs`, unless the options choose others among `names`."""
        options, names = self.options, {**names, **outputs, **inputs}
        original, chosen = inputs, find_tensors(options.inputs or (), names)
        outputs = outputs if options.outputs is None else find_tensors(options.outputs, names)
        kept = cut(layers, {*chosen.values(), *inputs.values()}, outputs.values(), effects)
        if options.inputs is not None or options.outputs is not None:
            unfed = {key for layer in kept for key in layer.inputs}.union(outputs.values()).difference(chosen.values())
            inputs = {**chosen, **{name: key for name, key in inputs.items() if key in unfed}}
        options = replace(options, shapes=_shapes_by_input(options.shapes, inputs, names, original))
        refuse_unknown((layer.kind, layer.name) for layer in kept if self.converter(layer) is None)
        declared = {name: self.declared(key) for name, key in inputs.items()}
        try:
            for name, key in inputs.items():
                self.tensors[key] = add_input(self.g, name, input_type(name, *declared[name], options), options)
            self.convert(kept, keep=set(inputs.values()))
            return self.g.build({name: self[key] for name, key in outputs.items()})
        except Undecided as cause:
            return deferred(self.g, {name: pair[1] for name, pair in declared.items()}, outputs, options, cause)

    def computed_type(self, key: Key, layers: Sequence[Layer[Key]], inputs: Mapping[str, Key]) -> TensorType | None:
        """The type that the layers before a cut would give a tensor, if this fresh reader can convert them."""
        shapes = {name: shape for name, shape in self.options.shapes.items() if name in inputs}
        self.options = ReadOptions(shapes, outputs=("",))
        try:
            graph = self.read(layers, inputs, {"": key}, {})
        except StropError:
            return None
        if graph.is_deferred:
            return None
        found, hint = graph.outputs[""], self.name_of(key)
        return found.type.with_shape(
            size if isinstance(size, int) else f"{hint}.{axis}" for axis, size in enumerate(found.shape)
        )

    def convert(self, layers: Iterable[Layer[Key]], keep: Collection[Key] = ()) -> None:
        """Add the layers' nodes, and define their outputs other than those to `keep` as they are."""
        for layer in layers:
            function = self.converter(layer)
            assert function is not None
            try:
                with self.g.layer(layer.name):
                    results = function(self, layer)
            except StropError as error:
                if repr(layer.name) not in str(error):
                    error.args = (f"{layer}: {error}",)
                raise
            for key, value in zip(layer.outputs, [results] if isinstance(results, Value) else results, strict=False):
                if key not in keep:
                    self.define(key, value)
