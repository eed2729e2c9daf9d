"""A profile as lines of text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from strop.tools.tensors import shape_text
from strop.tools.text import printable, size_text, table_text, time_text

if TYPE_CHECKING:
    from strop.tools.report.records import Profile, StepProfile

_HEADER = ("step", "time", "share", "GOP/s", "of peak", "moved", "arena", "backend", "kernel", "layers")
_LONGEST_NAME = 36


def _layers_text(layers: Sequence[str]) -> str:
    """The first and the last, each cut to its end, which says the most."""
    # TensorFlow's converter names a layer after all that it merged into it, with the layer's own name first.
    names = [name.partition(";")[0] or name for name in layers]
    names = [name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}" for name in names]
    return ", ".join(names if len(names) <= 2 else [names[0], f"({len(names) - 2} more)", names[-1]])


def _row(step: StepProfile) -> tuple[str, ...]:
    return (
        str(step.index),
        time_text(step.seconds),
        f"{step.share_of_time:.1%}",
        f"{2e-9 * step.multiply_adds / step.seconds:.1f}" if step.multiply_adds and step.seconds else "",
        f"{step.share_of_peak:.0%}" if step.share_of_peak else "",
        size_text(step.bytes_moved) if step.bytes_moved else "",
        size_text(step.arena_bytes) if step.arena_bytes else "",
        step.backend,
        step.kernel,
        _layers_text(step.layers),
    )


def table_lines(steps: Sequence[StepProfile]) -> list[str]:
    """A row for each step."""
    return table_text(_HEADER, map(_row, steps), ">>>>>>>").splitlines()


def _cpu_lines(profile: Profile) -> list[str]:
    peaks, memory = profile.peaks, profile.memory
    reached = f"; the call reaches {profile.share_of_peak:.0%}" if profile.share_of_peak else ""
    weights, arena = sum(part.weight_bytes for part in memory), sum(part.arena_bytes for part in memory)
    scratch = sum(part.scratch_bytes for part in memory)
    return [
        f"peak    {2e-9 * peaks.float_multiply_adds:.0f} GOP/s float and "
        f"{2e-9 * peaks.integer_multiply_adds:.0f} GOP/s integer with {profile.target}{reached}",
        f"memory  {size_text(weights)} weights, {size_text(arena)} arena, {size_text(scratch)} scratch a thread",
    ]


def summary_lines(profile: Profile) -> list[str]:
    """What was measured, and the totals."""
    inputs = ", ".join(f"{name} {shape_text(shape)}" for name, shape in profile.shapes.items())
    is_whole = profile.step_seconds > 0.9 * profile.seconds
    rest = "" if is_whole else "; the rest of a call is overhead, or lost to other programs"
    return [
        f"inputs  {printable(inputs)}",
        f"call    {time_text(profile.seconds)} on {profile.threads} thread(s), the median of {profile.calls}; "
        f"{time_text(profile.profiled_seconds)} while profiling",
        f"steps   {time_text(profile.step_seconds)} in {len(profile.steps)} step(s){rest}",
        *(_cpu_lines(profile) if profile.memory else ()),
    ]
