"""What `strop.profile` measures. Times are in seconds, sizes in bytes, and a multiply-add is two operations."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from strop.formats import replace_file
from strop.graph import InputError
from strop.runtime.probe import Memory
from strop.tools.report.layers import Layer
from strop.tools.report.page import page
from strop.tools.report.table import summary_lines, table_lines
from strop.tools.report.trace import trace


@dataclass(frozen=True)
class StepProfile:
    """One step of `Model.explain`, measured. What cannot be known of it is None."""

    index: int
    layers: tuple[str, ...]
    backend: str
    kernel: str
    declined: str
    seconds: float
    """The median over all calls."""
    fastest_seconds: float
    share_of_time: float
    is_integer: bool
    multiply_adds: int | None
    share_of_peak: float | None
    bytes_moved: int | None
    """The size of the weights and tensors that it is given."""
    arena_bytes: int
    """The size of the tensors that are alive in arenas while it runs."""


@dataclass(frozen=True)
class Peaks:
    """What the call's threads can do at best on this machine, in a second. That of main memory is one core's."""

    float_multiply_adds: float
    integer_multiply_adds: float
    cache_bytes: float
    memory_bytes: float


@dataclass(frozen=True, repr=False)
class Profile:
    """Where a call's time and memory go. It prints as a table."""

    name: str
    shapes: dict[str, tuple[int, ...]]
    target: str
    threads: int
    calls: int
    seconds: float
    """The median of ordinary calls, which took turns with the profiled ones."""
    profiled_seconds: float
    step_seconds: float
    """The sum over all steps."""
    share_of_peak: float | None
    peaks: Peaks
    steps: list[StepProfile]
    layers: list[Layer]
    memory: list[Memory]

    def __repr__(self) -> str:
        return self.table()

    def table(self, top: int | None = None) -> str:
        """Every step in order, or only the `top` slowest; and the totals."""
        slowest = sorted(self.steps, key=lambda step: step.seconds, reverse=True)[:top]
        return "\n".join([*table_lines(self.steps if top is None else slowest), "", *summary_lines(self)])

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `strop profile --json` prints it."""
        return asdict(self)

    def to_trace(self) -> dict[str, Any]:
        """The median call in the Trace Event format, for Perfetto."""
        return trace(self)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return page(self.to_dict())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page (`.html`), the trace (`.trace.json`) or the data (any other `.json`)."""
        name = Path(path).name.lower()
        if name.endswith(".html"):
            text = self.to_html()
        elif name.endswith(".json"):
            text = json.dumps(self.to_trace() if name.split(".")[-2] == "trace" else self.to_dict())
        else:
            raise InputError(f"{path}: the name must end in .html, .trace.json or .json")
        replace_file(path, text.encode())
