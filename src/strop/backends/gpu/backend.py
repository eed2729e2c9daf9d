"""`GpuBackend`: claim what has an OpenCL kernel, and compile it for each set of shapes that a call brings."""

import threading
from collections.abc import Sequence
from dataclasses import replace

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


class GpuExecutable:
    """Calls from several threads take turns."""

    def __init__(self, graph: Graph, device: Device, record: DeviceRecord) -> None:
        self.device, self.plan = device, Plan(graph)
        self.machine = Machine(replace(record, group=min(record.group, device.largest_group)), device.divides_exactly)
        self.steps: Sequence[Step] = self.plan.steps
        self._programs: dict[tuple[int, ...], LoadedProgram] = {}
        self._lock = threading.Lock()
        if not self.plan.symbols:
            with driver_errors(device):
                self._program({})

    def _program(self, bindings: Bindings) -> LoadedProgram:
        key = tuple(bindings[name] for name in self.plan.symbols)
        program = self._programs.pop(key, None)
        if program is None:
            if len(self._programs) >= MOST_SHAPES:
                del self._programs[next(iter(self._programs))]
            graph, groups = self.plan.specialize(bindings)
            for value in (*graph.sources, *(group.output for group in groups)):
                if reason := families.too_large(value, self.device):
                    raise UnsupportedError(f"{reason}; use a smaller input or the cpu backend")
            program = LoadedProgram(self.device, lower(graph, groups, self.machine))
        return self._programs.setdefault(key, program)

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        return self.time(sources, bindings, None)

    def time(self, sources: Sequence[Array], bindings: Bindings, seconds: Array | None) -> list[Array]:
        # The check for a fork comes first, since the child may have inherited the lock held.
        with driver_errors(self.device), self._lock:
            results = self._program(bindings).run(sources, seconds)
        outputs = len(self.plan.graph.outputs)
        for state, following in zip(sources[len(self.plan.graph.inputs) :], results[outputs:], strict=True):
            state[...] = following
        return results[:outputs]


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
