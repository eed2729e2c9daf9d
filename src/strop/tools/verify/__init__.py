"""`strop.verify`: two ways of running a model, compared layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import strop
from strop.graph import Array, Encoding, Graph, InputError, Quantization, Value
from strop.ops.contraction import Contraction
from strop.runtime.compiled import Settings
from strop.tools.closeness import Closeness
from strop.tools.images import Preprocessing
from strop.tools.samples import Feeds, ModelLike, feeds_of, graph_of, reader_for, recoded
from strop.tools.verify.pairing import landmarks, pair_up
from strop.tools.verify.probing import observe, settled

__all__ = ["Difference", "Verification", "verify"]

# Relative RMS errors that rounding alone explains, by the coarsest kind of number that only one side uses.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "quantized": 0.15}


@dataclass(frozen=True)
class Difference:
    """One tensor's comparison. Errors are relative RMS.

    `error` is what has built up since the inputs. `own_error` is what is left when its layer is given the other side's
    inputs, and `largest` is the largest difference of an element then. An output has no layer: its errors are equal.
    """

    name: str
    layers: tuple[str, ...]
    operator: str
    error: float
    own_error: float
    largest: float
    differs: bool


@dataclass(frozen=True)
class Verification:
    """What `strop.verify` found. It is true if nothing differs."""

    tolerance: float
    layers: list[Difference] = field(repr=False)
    outputs: list[Difference]
    preprocessing: dict[str, str]

    @property
    def first(self) -> Difference | None:
        """The earliest layer that differs."""
        return next((layer for layer in self.layers if layer.differs), None)

    def worst(self, count: int = 5) -> list[Difference]:
        """The layers that add the most error, worst first."""
        flawed = (layer for layer in self.layers if layer.own_error)
        return sorted(flawed, key=lambda layer: (not layer.differs, -layer.own_error))[:count]

    def __bool__(self) -> bool:
        return not any(tensor.differs for tensor in (*self.layers, *self.outputs))


@dataclass(frozen=True)
class _Limit:
    """With `forgives_rounding`, tensors stored alike in few bits may also hold neighbouring numbers."""

    error: float
    forgives_rounding: bool


@dataclass(frozen=True)
class _Tensor:
    array: Array
    encoding: Encoding

    def closeness_to(self, expected: "_Tensor") -> Closeness:
        return Closeness().add(self.encoding.decode(self.array), expected.encoding.decode(expected.array))

    def differs_from(self, expected: "_Tensor", limit: _Limit) -> bool:
        error = self.closeness_to(expected).error
        is_stored_alike = self.encoding == expected.encoding and self.array.shape == expected.array.shape
        if error <= limit.error or not (limit.forgives_rounding and is_stored_alike):
            return error > limit.error
        if self.encoding.quantization:
            return bool(np.abs(self.array.astype(np.int64) - expected.array).max() > 1)
        return not self.encoding.is_half or error > _TOLERANCES[self.encoding.dtype.name]

    def meaning_as(self, other: "_Tensor") -> "_Tensor":
        """ONNX gives a quantized output as bare codes, which the other side's scale explains."""
        is_bare = self.encoding == Encoding(other.encoding.dtype)
        return _Tensor(self.array, other.encoding) if is_bare else self

    def stored_as(self, encoding: Encoding) -> Array:
        return self.array if encoding == self.encoding else encoding.encode(self.encoding.decode(self.array))


@dataclass(frozen=True)
class _Side:
    """A model, its inputs and how it is compiled."""

    whole: Graph
    graph: Graph
    feeds: Feeds
    options: Mapping[str, Any]

    def observe(self, values: list[Value], substitutes: Mapping[Value, Array] | None = None) -> dict[Value, Array]:
        return observe(self.graph, values, self.feeds, self.options, substitutes) if values else {}

    def outputs(self) -> dict[str, _Tensor]:
        """From the model as `strop.compile` makes it, with every fusion."""
        model = strop.compile(self.whole, **self.options)
        results = model.run(self.feeds)
        quantizations: dict[str, Quantization | None] = {spec.name: spec.quantization for spec in model.outputs}
        return {name: _Tensor(array, Encoding(array.dtype, quantizations[name])) for name, array in results.items()}


def verify(
    model: ModelLike,
    sample: Any = None,
    *,
    copy: "ModelLike | None" = None,
    against: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    preprocessing: Preprocessing | None = None,
    **options: Any,
) -> Verification:
    """Compare a model, or a quantized or converted `copy` of it, with the model as run `against` other options.

    `options` are those of `strop.load`, for the side under test. `against` holds `strop.compile`'s options for the
    trusted side, such as `{"target": "avx2"}`; by default that is the reference backend. `sample` is one call's inputs:
    a file or array, a tuple of them, or a dict by name; by default, seeded stand-in values. `tolerance` is a relative
    RMS error; by default, what the two sides' kinds of numbers explain.
    """
    against = {"backends": ("reference",)} if against is None else against
    if unknown := against.keys() - Settings.__dataclass_fields__.keys():
        raise InputError(f"`against` takes the options of strop.compile, not {sorted(unknown)}")
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"the tolerance is a relative error from 0 up, such as 0.001, got {tolerance}")
    original, engine = graph_of(model, options)
    reader = reader_for(original, preprocessing)
    feeds = reader.stand_ins() if sample is None else feeds_of(sample, reader)
    trusted = _Side(original, settled(original, feeds), feeds, against)
    if copy is None:
        tested = _Side(original, trusted.graph, feeds, engine)
    else:
        other, _ = graph_of(copy, {} if isinstance(copy, Graph) else options)
        if (len(other.inputs), len(other.outputs)) != (len(original.inputs), len(original.outputs)):
            raise InputError(f"the two models must have as many inputs and outputs, but are {original} and {other}")
        own_feeds = recoded(feeds, reader.specs.values(), reader_for(other, None).specs.values())
        tested = _Side(other, settled(other, own_feeds), own_feeds, engine)
    limit = _Limit(_usual_tolerance(trusted, tested), True) if tolerance is None else _Limit(tolerance, False)
    layers = _compare_layers(trusted, tested, limit)
    # Once one rounding to integers has gone the other way, the rest drift apart, with no layer at fault.
    drifts = tolerance is None and _roundings(tested.graph) and any(layer.own_error for layer in layers[:-1])
    outputs = _compare_outputs(trusted, tested, _Limit(_TOLERANCES["quantized"], True) if drifts else limit)
    return Verification(limit.error, layers, outputs, reader.applied())


def _roundings(graph: Graph) -> set[float | None]:
    """The scales to which a graph rounds its tensors, with None for those that a call measures."""
    nodes = list(graph.walk())
    computed = (value for node in nodes for value in node.outputs if not value.type.is_per_axis)
    scales: set[float | None] = {value.quantization.scale for value in computed if value.quantization}
    return scales | {None for node in nodes if isinstance(node.op, Contraction) and not node.output.encoding.is_real}


def _usual_tolerance(trusted: _Side, tested: _Side) -> float:
    ours, theirs = _roundings(trusted.graph), _roundings(tested.graph)
    # A converted copy may have a conversion more or less at its border.
    if len(ours ^ theirs) > len(ours & theirs):
        return _TOLERANCES["quantized"]
    precisions = {Settings(**side.options).precision for side in (trusted, tested)}
    halves = [
        {v.dtype.name for n in side.whole.walk() for v in n.inputs if v.encoding.is_half} for side in (trusted, tested)
    ]
    return max(_TOLERANCES[name] for name in precisions | (halves[0] ^ halves[1]))


def _compare_layers(trusted: _Side, tested: _Side, limit: _Limit) -> list[Difference]:
    if tested.graph is trusted.graph:
        values = [value for node in trusted.graph.nodes for value in node.outputs]
        expected, actual = trusted.observe(values), tested.observe(values)
        pairs = {value: value for value in values}
    else:
        expected, actual = (side.observe(landmarks(side.graph)) for side in (trusted, tested))
        pairs = pair_up(trusted.graph, expected, tested.graph, actual)
        expected |= {old: expected[old].reshape(actual[new].shape) for new, old in pairs.items()}
    wanted = {new: _Tensor(expected[old], old.encoding) for new, old in pairs.items()}
    errors = {new: _Tensor(actual[new], new.encoding).closeness_to(wanted[new]).error for new in pairs}
    if any(errors.values()):
        actual = tested.observe(list(pairs), {new: wanted[new].stored_as(new.encoding) for new in pairs})
    layers, seen = [], set(expected)
    for new, old in pairs.items():
        assert old.producer is not None
        alone = _Tensor(actual[new], new.encoding)
        own, differs = alone.closeness_to(wanted[new]), alone.differs_from(wanted[new], limit)
        names, operator = _credits(old, seen)
        layers.append(Difference(names[0], names, operator, errors[new], own.error, own.largest, differs))
    return layers


def _credits(value: Value, seen: set[Value]) -> tuple[tuple[str, ...], str]:
    """The layers and the operator that made a value, which may be the clip of a result that was not looked at."""
    node = value.producer
    assert node is not None
    before = node.inputs[0].producer if node.inputs and node.inputs[0] not in seen else None
    nodes = [before, node] if before and not before.op.moves_data and len(node.inputs) == 1 else [node]
    names = tuple(dict.fromkeys(name for each in nodes for name in each.layers if name))
    return names or (value.name or node.op.name,), nodes[0].op.name


def _compare_outputs(trusted: _Side, tested: _Side, limit: _Limit) -> list[Difference]:
    expected, actual = trusted.outputs(), tested.outputs()
    if actual.keys() != expected.keys():
        actual = dict(zip(expected, actual.values(), strict=True))
    outputs = []
    for name in expected:
        got, wanted = actual[name].meaning_as(expected[name]), expected[name].meaning_as(actual[name])
        found, differs = got.closeness_to(wanted), got.differs_from(wanted, limit)
        outputs.append(Difference(name, (), "output", found.error, found.error, found.largest, differs))
    return outputs
