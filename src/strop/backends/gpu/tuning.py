"""Finding a device's best record by timing a small network under each candidate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from strop.backends import cache
from strop.backends.gpu.backend import GpuExecutable, default_record, record_key
from strop.backends.gpu.devices import Device, choose_device
from strop.backends.gpu.record import DeviceRecord
from strop.graph import Graph, RunError
from strop.ops import Builder

_REPEATS = 7
_LEAST_GAIN = 0.03  # A smaller one may be noise.

# The search settles one question after another, keeping its best answers so far.
_QUESTIONS: tuple[list[dict[str, Any]], ...] = (
    [{"width": width} for width in (2, 4, 8, 16)],
    [{"rows": rows, "vectors": vectors} for rows, vectors in ((2, 2), (4, 1), (4, 2), (6, 2), (8, 2), (4, 3), (6, 4))],
    [{"depth": depth} for depth in (1, 2, 4)],
    [{"group": group} for group in (1, 32, 64, 128, 256)],
    [{"chunk": chunk} for chunk in (1, 4, 256)],
)


def _sample_network() -> Graph:
    """A dense, an expanding, a depthwise and a projecting convolution, and a pool: what vision models spend time on."""
    g, rng = Builder(), np.random.default_rng(0)
    x = g.input("x", (1, 48, 48, 96))
    for shape, groups in (((96, 3, 3, 96), 1), ((384, 1, 1, 96), 1), ((384, 3, 3, 1), 384), ((96, 1, 1, 384), 1)):
        weights = g.constant(rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5, np.float32)
        x = g.relu(g.conv(x, weights, padding="same", groups=groups))
    return g.build(g.pool("max", x, 2, strides=2))


def _seconds(graph: Graph, device: Device, record: DeviceRecord) -> float:
    executable = GpuExecutable(graph, device, record)
    sources = [np.ones([int(size) for size in value.shape], value.dtype) for value in graph.sources]
    times = np.zeros((_REPEATS, len(executable.steps)))
    for row in times:
        executable.time(sources, {}, row)
    return float(times.min(axis=0).sum())


def tune(device: str | int | None = None, progress: Callable[[int, int], None] | None = None) -> DeviceRecord:
    """Find the fastest record for a device, and keep it in the cache for every later model.

    `progress(done, total)` is called after each candidate.
    """
    chosen, graph = choose_device(device), _sample_network()
    best = default_record(chosen)
    times = {best: _seconds(graph, chosen, best)}
    changes = [change for question in _QUESTIONS for change in question]
    for done, change in enumerate(changes, 1):
        candidate = replace(best, **change)
        if candidate not in times and candidate.group <= chosen.largest_group:
            try:
                times[candidate] = _seconds(graph, chosen, candidate)
            except RunError:  # The tile needs more registers than the device has.
                times[candidate] = float("inf")
            if times[candidate] < times[best] * (1 - _LEAST_GAIN):
                best = candidate
        if progress:
            progress(done, len(changes))
    cache.store(record_key(chosen), best)
    return best
