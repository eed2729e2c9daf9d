"""The profiler, in the text and JSON forms of Arm NN's."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from strop.graph import Array

if TYPE_CHECKING:
    from strop.runtime import Model

# Scripts tell a workload's backend by how its name starts.
_PREFIXES = {"reference": "Ref", "cpu": "Neon", "gpu": "Cl"}
_DEVICES = {"Ref": "CpuRef", "Neon": "CpuAcc", "Cl": "GpuAcc"}
_MEASUREMENTS = {"Wall clock time": "duration", "Wall clock time (Start)": "start", "Wall clock time (Stop)": "stop"}


@dataclass
class Event:
    """Times are in microseconds."""

    name: str
    start: float
    stop: float
    children: list["Event"] = field(default_factory=list)

    @property
    def duration(self) -> float:
        return self.stop - self.start

    def walk(self) -> Iterator["Event"]:
        yield self
        for child in self.children:
            yield from child.walk()


def _inference_event(moments: Sequence[float], steps: Sequence[tuple[Any, float]]) -> Event:
    """From the clock in seconds at the start, after inputs, after outputs and at the end, and each step's seconds."""
    start, with_inputs, with_outputs, stop = (moment * 1e6 for moment in moments)
    execute, now = Event("Execute", with_outputs, stop), with_outputs
    for step, seconds in steps:
        kernel = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z]+", step.kernel.split(" ")[0]))
        name = f"{_PREFIXES.get(step.backend, step.backend)}{kernel}Workload_Execute"
        execute.children.append(Event(name, now, now := now + seconds * 1e6))
    preparations = [Event("PrepareInputs", start, with_inputs), Event("PrepareOutputs", with_inputs, with_outputs)]
    return Event("EnqueueWorkload", start, stop, [*preparations, execute])


def _device(name: str) -> str:
    return next((device for prefix, device in _DEVICES.items() if name.startswith(prefix)), "Unknown")


class IProfiler:
    def __init__(self) -> None:
        self._is_enabled = False
        self._inferences: list[Event] = []

    def EnableProfiling(self, enableProfiling: bool) -> None:
        self._is_enabled = bool(enableProfiling)

    def IsProfilingEnabled(self) -> bool:
        return self._is_enabled

    def run(self, model: "Model", feeds: Mapping[str, Array]) -> dict[str, Array]:
        """`model.run` for fixed shapes, recorded as one inference."""
        start = perf_counter()
        feeds, with_inputs = {name: np.asarray(array, order="C") for name, array in feeds.items()}, perf_counter()
        results = {spec.name: np.empty([int(size) for size in spec.shape], spec.dtype) for spec in model.outputs}
        with_outputs = perf_counter()
        steps = model.time_steps(feeds, out=results)
        self._inferences.append(_inference_event((start, with_inputs, with_outputs, perf_counter()), steps))
        return results

    def as_json(self) -> str:
        """A tree of events, in which each measurement has one number per inference."""
        numbers = count(2)

        def node(events: Sequence[Event], number: int) -> dict[str, Any]:
            tree: dict[str, Any] = {"type": "Event"}
            for label, attribute in _MEASUREMENTS.items() if events else ():
                raw = [round(getattr(event, attribute), 3) for event in events]
                tree[f"{label}_#{number}"] = {"type": "Measurement", "raw": raw, "unit": "us"}
            for children in zip(*(event.children for event in events), strict=False):
                number = next(numbers)
                tree[f"{children[0].name}_#{number}"] = node(children, number)
            return tree

        return json.dumps({"ArmNN": {"inference_measurements_#1": node(self._inferences, 1)}}, indent="\t") + "\n"

    def event_log(self) -> str:
        """Every event, and then statistics by name, in milliseconds."""
        lines = ["Event Sequence - Name | Duration (ms) | Start (ms) | Stop (ms) | Device"]
        durations: defaultdict[str, list[float]] = defaultdict(list)
        for event in (event for inference in self._inferences for event in inference.walk()):
            times = "".join(f" {time / 1e3:20.6f}" for time in (event.duration, event.start, event.stop))
            lines.append(f"{event.name:>50}{times} {_device(event.name):>19}")
            durations[event.name].append(event.duration / 1e3)
        lines += ["", "Event Stats - Name | Avg (ms) | Min (ms) | Max (ms) | Total (ms) | Count"]
        for name, values in sorted(durations.items()):
            figures = "".join(f" {summary(values):9.6g}" for summary in (fmean, min, max, sum))
            lines.append(f"\t{name:>50}{figures} {len(values):9}")
        return "\n".join(lines) + "\n"


class ProfilerData(NamedTuple):
    """Each has `time_unit` and an `execution_time` per inference; a workload also has its `backend`."""

    inference_data: dict[str, Any]
    per_workload_execution_data: dict[str, dict[str, Any]]


def get_profiling_data(profiler: IProfiler) -> ProfilerData:
    def times(event: dict[str, Any]) -> dict[str, Any]:
        found = (value for key, value in event.items() if key.startswith("Wall clock time_#"))
        return next(({"time_unit": value["unit"], "execution_time": value["raw"]} for value in found), {})

    root = json.loads(profiler.as_json())["ArmNN"]["inference_measurements_#1"]
    execute: dict[str, Any] = next((event for key, event in root.items() if key.startswith("Execute_#")), {})
    events = {key: event for key, event in execute.items() if key != "type" and event["type"] == "Event"}
    return ProfilerData(
        times(execute), {key: times(event) | {"backend": _device(key)} for key, event in events.items()}
    )
