"""`profile`: the time, share of peak and memory of each step of a call."""

import functools
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from strop.backends.cpu import peak
from strop.backends.cpu.targets import choose_target
from strop.graph import Array, Dim, Graph, InputError
from strop.graph.dims import substitute
from strop.runtime import Model, compile, load
from strop.runtime.probe import Memory, Probe
from strop.tools.inputs import InputReader
from strop.tools.report.layers import list_layers
from strop.tools.report.records import Peaks, Profile, StepProfile

__all__ = ["Profile", "profile"]

MOST_CALLS = 10_000
_LEAST_CALLS = 3
_WARM_UP_SHARE = 0.1
_PEAK_SECONDS = 0.02


def profile(
    model: Model | Graph | str | os.PathLike[str] | bytes,
    feeds: Mapping[str, Any] | Array | None = None,
    *,
    seconds: float = 1.0,
    calls: int | None = None,
    name: str | None = None,
    **options: Any,
) -> Profile:
    """Call a model for about `seconds`, or `calls` times, and give each step's median time.

    `feeds` are the inputs by name, or the one input; by default, seeded stand-in values. `options` are those of
    `strop.load` for a file, and of `strop.compile` for a graph. `name` is the report's title.
    """
    if calls is not None and not (isinstance(calls, int) and 1 <= calls <= MOST_CALLS):
        raise InputError(f"calls must be a whole number from 1 to {MOST_CALLS:,}, got {calls!r}")
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise InputError(f"seconds must be a number from 0 up, got {seconds!r}")
    name = name or (Path(model).name if isinstance(model, str | os.PathLike) else "model")
    model = _compiled(model, options)
    feeds = _by_name(model, feeds)
    probe = Probe(model, feeds)
    _sample(probe, 0 if calls else seconds * _WARM_UP_SHARE, 1, MOST_CALLS)
    plain, profiled, samples = _sample(probe, seconds, calls or _LEAST_CALLS, calls or MOST_CALLS)
    target = choose_target(probe.settings.target).name
    peaks, memory = _peaks(target, probe.settings.precision, model.threads), probe.memory()
    steps = _steps(probe, samples, peaks, memory)
    at_peak = sum(step.seconds * (step.share_of_peak or 0) for step in steps)
    return Profile(
        name=name,
        shapes={info.name: tuple(np.shape(feeds[info.name])) for info in model.inputs},
        target=target,
        threads=model.threads,
        calls=len(samples),
        seconds=plain,
        profiled_seconds=profiled,
        step_seconds=sum(step.seconds for step in steps),
        share_of_peak=at_peak / plain or None,
        peaks=peaks,
        steps=steps,
        layers=list_layers(probe.graph(), probe.input_bindings),
        memory=memory,
    )


def _compiled(model: Model | Graph | str | os.PathLike[str] | bytes, options: dict[str, Any]) -> Model:
    if isinstance(model, Graph):
        return compile(_with_names(model), **options)
    if not isinstance(model, Model):
        return load(model, **options)
    if options:
        raise InputError(f"the model is compiled already, so {', '.join(options)} cannot apply; pass its file or graph")
    return model


def _by_name(model: Model, feeds: Any) -> Mapping[str, Any]:
    if feeds is None:
        return InputReader(model.inputs, metadata=model.metadata).stand_ins()
    if isinstance(feeds, Mapping):
        return feeds
    if len(model.inputs) != 1:
        raise InputError(f"feeds must be a dict with the model's inputs {[info.name for info in model.inputs]}")
    return {model.inputs[0].name: feeds}


def _with_names(graph: Graph) -> Graph:
    """A copy in which every node belongs to a layer, as those of a graph built by hand may not."""
    graph = graph.copy()
    for index, node in enumerate(graph.walk()):
        node.layers = node.layers or (f"{node.op.name} {index}",)
    return graph


def _sample(probe: Probe, seconds: float, least: int, most: int) -> tuple[float, float, Array]:
    """The median ordinary call, the median profiled call, and a row of steps' times for each of the latter.

    The two kinds take turns, so that a change in the machine's speed affects both alike.
    """
    plain, profiled, rows = [], [], list[Array]()
    deadline = time.perf_counter() + seconds
    while len(rows) < least or (len(rows) < most and time.perf_counter() < deadline):
        rows.append(np.zeros(len(probe.steps)))
        plain.append(probe.plain_call())
        profiled.append(probe.timed_call(rows[-1]))
    return float(np.median(plain)), float(np.median(profiled)), np.array(rows)


@functools.cache
def _one_core(target: str, precision: str) -> dict[str, float]:
    return peak.measure(target, precision, _PEAK_SECONDS) | peak.bandwidths(target, _PEAK_SECONDS)


def _peaks(target: str, precision: str, threads: int) -> Peaks:
    core = _one_core(target, precision)
    return Peaks(core["float"] * threads, core["quantized"] * threads, core["cache"] * threads, core["memory"])


def _live_bytes(memory: list[Memory], steps: int) -> list[int]:
    changes = np.zeros(steps + 1, np.int64)
    for block in (block for part in memory for block in part.blocks):
        changes[block.first] += block.size
        changes[block.last + 1] -= block.size
    return np.cumsum(changes).tolist()


def _steps(probe: Probe, samples: Array, peaks: Peaks, memory: list[Memory]) -> list[StepProfile]:
    medians, fastest = np.median(samples, axis=0).tolist(), samples.min(axis=0).tolist()
    total, looped, live = sum(medians), probe.looped(), _live_bytes(memory, len(medians))

    def count(dim: Dim, index: int) -> int | None:
        # The backend's figure is for one run of the step, so it does not hold in a loop or a branch not taken.
        number = substitute(dim, probe.bindings)
        return number if isinstance(number, int) and number > 0 and medians[index] and not looped[index] else None

    steps = []
    for index, (step, seconds) in enumerate(zip(probe.steps, medians, strict=True)):
        work = count(step.multiply_adds, index)
        rate = peaks.integer_multiply_adds if step.is_integer else peaks.float_multiply_adds
        steps.append(
            StepProfile(
                index=index,
                layers=step.layers,
                backend=step.backend,
                kernel=step.kernel,
                declined=step.declined,
                seconds=seconds,
                fastest_seconds=fastest[index],
                share_of_time=seconds / total if total else 0.0,
                is_integer=step.is_integer,
                multiply_adds=work,
                share_of_peak=work / seconds / rate if work and step.backend == "cpu" else None,
                bytes_moved=count(step.bytes_moved, index),
                arena_bytes=live[index],
            )
        )
    return steps
