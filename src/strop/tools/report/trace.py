"""A profile in the Trace Event format, which Perfetto and Chromium's tracing page open."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strop.tools.report.records import Profile


def trace(profile: Profile) -> dict[str, Any]:
    """The steps' median times end to end under one call, and a counter of the arena's live bytes."""
    track = {"pid": 1, "tid": 1}
    events: list[dict[str, Any]] = []
    now = 0  # In whole nanoseconds, since viewers drop a slice that overlaps its neighbour by a rounding error.
    for step in profile.steps:
        length = round(step.seconds * 1e9)
        name = ", ".join(step.layers) or step.kernel
        start = {"ts": now / 1000, **track}
        events.append(
            {"name": name, "cat": step.backend, "ph": "X", "dur": length / 1000, "args": asdict(step), **start}
        )
        events.append({"name": "arena", "ph": "C", "args": {"bytes": step.arena_bytes}, **start})
        now += length
    process = {"name": "process_name", "ph": "M", "args": {"name": profile.name}, **track}
    call = {"name": "call", "cat": "model", "ph": "X", "ts": 0, "dur": now / 1000, **track}
    return {"traceEvents": [process, call, *events], "displayTimeUnit": "ns"}
