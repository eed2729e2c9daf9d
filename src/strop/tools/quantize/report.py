"""Measuring a quantized model against its original."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from strop.graph import Graph, InputError
from strop.runtime import Model
from strop.tools.closeness import Closeness
from strop.tools.labels import class_scores
from strop.tools.samples import Feeds, Progress, Samples, recoded
from strop.tools.tensors import to_real

_TIMING_SECONDS = 0.2
_LEAST_CALLS, _MOST_CALLS = 3, 200


@dataclass(frozen=True)
class Change:
    """A figure of the float model, and of its quantized copy."""

    before: float
    after: float


@dataclass(frozen=True)
class Agreement:
    """How close the copy's outputs are over all samples.

    `errors` are relative RMS errors by output; `error` and `decibels` are the worst output's. `top1` is the share of
    items with the same best class, for a model whose one output is class scores.
    """

    samples: int
    error: float
    decibels: float
    errors: dict[str, float]
    top1: float | None


@dataclass(frozen=True)
class Quantized:
    """What `strop.quantize` made. `size` is in bytes and `seconds` is per call."""

    graph: Graph = field(repr=False)
    path: Path | None
    size: Change
    seconds: Change
    agreement: Agreement
    integer_layers: list[str] = field(repr=False)
    float_layers: list[str]
    preprocessing: dict[str, str]


def _real_outputs(model: Model, feeds: Feeds) -> Feeds:
    results = model.run(feeds)
    return {spec.name: to_real(results[spec.name], spec) for spec in model.outputs}


def agreement(original: Model, copy: Model, samples: Samples, progress: Progress | None = None) -> Agreement:
    """Both models run the samples in order, from a fresh state."""
    original, copy = original.stream(), copy.stream()
    outputs = {spec.name: Closeness() for spec in original.outputs}
    calls = items = same_class = 0
    for _, feeds in samples.named(progress):
        expected = _real_outputs(original, feeds)
        actual = _real_outputs(copy, recoded(feeds, original.inputs, copy.inputs))
        for closeness, got, wanted in zip(outputs.values(), actual.values(), expected.values(), strict=True):
            closeness.add(got, wanted)
        calls += 1
        try:
            best, wanted = (class_scores(side).argmax(1) for side in (actual, expected))
        except InputError:
            continue
        if len(outputs) == 1 and best.shape == wanted.shape:
            items, same_class = items + len(best), same_class + int((best == wanted).sum())
    worst = max(outputs.values(), key=lambda closeness: closeness.error)
    errors = {name: closeness.error for name, closeness in outputs.items()}
    return Agreement(calls, worst.error, worst.decibels, errors, same_class / items if items else None)


def timing(models: Sequence[Model], feeds: Feeds) -> Change:
    """The median call of two models that take turns."""
    calls = [(model.stream(), recoded(feeds, models[0].inputs, model.inputs), list[float]()) for model in models]
    deadline = time.perf_counter() + _TIMING_SECONDS
    for turn in range(_MOST_CALLS):
        for model, own_feeds, times in calls:
            start = time.perf_counter()
            model.run(own_feeds)
            times.append(time.perf_counter() - start)
        if turn + 1 >= _LEAST_CALLS and time.perf_counter() > deadline:
            break
    return Change(*(float(np.median(times)) for *_, times in calls))


def constant_bytes(graph: Graph) -> int:
    constants = {value for node in graph.walk() for value in node.inputs}
    return sum(value.constant.nbytes for value in constants if value.constant is not None)
