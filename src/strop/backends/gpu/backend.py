"""`GpuBackend`: claim what has an OpenCL kernel, and compile it for each set of shapes that a call brings."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from strop.backends import cache
from strop.backends.gpu import families
from strop.backends.gpu.devices import Device, NoDeviceError, choose_device, driver_errors
from strop.backends.gpu.driver import LoadedProgram
from strop.backends.gpu.kernels.kernel import Machine
from strop.backends.gpu.lower import Plan, lower
from strop.backends.gpu.record import MALI_LIKE, WIDTHS, DeviceRecord, for_cpu
from strop.backends.protocol import Options, Step
from strop.graph import Array, Bindings, Graph, Node, UnsupportedError

MOST_SHAPES = 8
"""Each piece of a model keeps its programs, and their arenas, for this many recent sets of shapes."""


def record_key(device: Device) -> str:
    return cache.key_of("gpu record", device.identity)


def default_record(device: Device) -> DeviceRecord:
    if device.kind == "cpu":
        return for_cpu(max(width for width in WIDTHS if width <= max(device.vector_width, 4)))
    return MALI_LIKE


def record_for(device: Device) -> DeviceRecord:
    """The record that tuning left in the cache, or else the default for the device's kind."""
    return cache.fetch(record_key(device)) or default_record(device)


def _load(plan: Plan, device: Device, machine: Machine, *sizes: int) -> LoadedProgram:
    graph, groups = plan.specialize(dict(zip(plan.symbols, sizes, strict=True)))
    for value in (*graph.sources, *(group.output for group in groups)):
        if reason := families.too_large(value, device):
            raise UnsupportedError(f"{reason}; use a smaller input or the cpu backend")
    return LoadedProgram(device, lower(graph, groups, machine))


class GpuExecutable:
    """Calls from several threads take turns."""

    def __init__(self, graph: Graph, device: Device, record: DeviceRecord) -> None:
        plan = Plan(graph)
        self.steps: Sequence[Step] = plan.steps
        self._device, self._symbols = device, plan.symbols
        self._inputs, self._outputs = len(graph.inputs), len(graph.outputs)
        self._lock = threading.Lock()
        machine = Machine(replace(record, group=min(record.group, device.largest_group)), device.divides_exactly)
        self._program: Callable[..., LoadedProgram]
        if plan.symbols:
            self._program = lru_cache(MOST_SHAPES)(partial(_load, plan, device, machine))
        else:  # Nothing keeps the plan, and so the host's copy of the weights.
            with driver_errors(device):
                only = _load(plan, device, machine)
            self._program = lambda: only

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        return self.time(sources, bindings, None)

    def time(self, sources: Sequence[Array], bindings: Bindings, seconds: Array | None) -> list[Array]:
        # The check for a fork comes first, since the child may have inherited the lock held.
        with driver_errors(self._device), self._lock:
            results = self._program(*(bindings[name] for name in self._symbols)).run(sources, seconds)
        for state, following in zip(sources[self._inputs :], results[self._outputs :], strict=True):
            state[...] = following
        return results[: self._outputs]


class GpuBackend:
    """Without a device it declines every layer, so that the next backend takes over and `explain()` says why."""

    name = "gpu"

    def __init__(self, options: Options | None = None, record: DeviceRecord | None = None) -> None:
        self.record = record
        self.device: Device | None = None
        self._absence = ""
        try:
            self.device = choose_device(options.device if options else None)
        except NoDeviceError as error:
            self._absence = str(error)

    def declines(self, node: Node) -> str | None:
        return families.declines(node, self.device) if self.device else self._absence

    def compile(self, graph: Graph) -> GpuExecutable:
        assert self.device is not None
        return GpuExecutable(graph, self.device, self.record or record_for(self.device))
