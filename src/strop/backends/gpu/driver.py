"""Putting a program on a device, and running it there."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from strop.backends import cache
from strop.backends.gpu.devices import Device, context_of, opencl
from strop.backends.gpu.lower import ALIGNMENT, Place, Program
from strop.graph import Array, RunError, UnsupportedError
from strop.graph.dims import static


class _Constant:
    """A read-only buffer. Equal ones are shared by all programs on a device, for as long as any needs them."""

    def __init__(self, device: Device, data: Array) -> None:
        cl = opencl()
        padded = data if data.size >= ALIGNMENT else np.pad(data, (0, ALIGNMENT - data.size))
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        self.buffer = cl.Buffer(context_of(device.index), flags, hostbuf=padded)


_CONSTANTS: WeakValueDictionary[tuple[int, bytes], _Constant] = WeakValueDictionary()


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _upload(device: Device, array: Array) -> _Constant:
    data = _bytes_of(array)
    key = device.index, hashlib.sha256(data.data).digest()
    return _CONSTANTS.get(key) or _CONSTANTS.setdefault(key, _Constant(device, data))


def build(device: Device, source: str) -> Any:
    """A compiled program, from the disk cache if it is there."""
    cl, context = opencl(), context_of(device.index)
    options = ["-w", "-cl-std=CL1.2", *["-cl-fp32-correctly-rounded-divide-sqrt"] * device.divides_exactly]
    if device.platform == "Portable Computing Language":
        # PoCL has a cache of its own, and would compile every kernel a second time to hand out a binary.
        return cl.Program(context, source).build(options, cache_dir=False)
    key = cache.key_of("gpu program", device.identity, options, source)
    if (binary := cache.fetch(key)) is not None:
        with contextlib.suppress(cl.Error):  # A driver may refuse its own binary after an update.
            return cl.Program(context, context.devices, [binary]).build(options)
    program = cl.Program(context, source).build(options, cache_dir=False)
    cache.store(key, bytes(program.binaries[0]))
    return program


def _check_memory(device: Device, program: Program) -> None:
    operands = (operand for launch in program.launches for operand in launch.operands)
    constants = {id(array): array.nbytes for array in operands if not isinstance(array, int)}
    largest, total = max([program.arena_bytes, *constants.values()]), program.arena_bytes + sum(constants.values())
    if largest > device.largest_buffer or total > device.memory:
        raise UnsupportedError(
            f"the model needs {total:,} bytes of device memory, {largest:,} of them in one buffer, but {device.name} "
            f"has {device.memory:,}, at most {device.largest_buffer:,} in one; use a smaller input or the cpu backend"
        )


class LoadedProgram:
    """A program with its buffers and kernel arguments set. One call may use it at a time."""

    def __init__(self, device: Device, program: Program) -> None:
        _check_memory(device, program)
        cl, context = opencl(), context_of(device.index)
        self._queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._arena = cl.Buffer(context, cl.mem_flags.READ_WRITE, program.arena_bytes)
        self._sources, self._results, self._checks = program.sources, program.results, program.checks
        self._constants: list[_Constant] = []
        self._launches: list[tuple[int, Any, tuple[int], tuple[int]]] = []
        compiled = build(device, program.source) if program.launches else None
        for launch in program.launches:
            kernel = cl.Kernel(compiled, f"kernel_{launch.kernel}")
            for index, place in enumerate(launch.operands):
                buffer, offset = self._locate(device, place)
                kernel.set_arg(2 * index, buffer)
                kernel.set_arg(2 * index + 1, np.uint64(offset))
            group = launch.group
            if not launch.is_team:  # A kernel that needs many registers may allow only a smaller group.
                limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, context.devices[0])
                group = min(group, limit)
            self._launches.append((launch.step, kernel, (-(-launch.work_items // group) * group,), (group,)))

    def _locate(self, device: Device, place: Place) -> tuple[Any, int]:
        if isinstance(place, int):
            return self._arena, place
        self._constants.append(_upload(device, place))
        return self._constants[-1].buffer, 0

    def run(self, sources: Sequence[Array], seconds: Array | None) -> list[Array]:
        """The graph's results. The device's time for each step is added to `seconds`, if that is given."""
        cl, queue, arena = opencl(), self._queue, self._arena
        flags = np.zeros(len(self._checks), np.int32)
        results = [np.empty(static(tensor.shape), tensor.dtype) for _, tensor in self._results]
        events = []
        try:
            for offset, array in zip([0, *self._sources], [flags, *sources], strict=True):
                if array.size:
                    copy = cl.enqueue_copy(queue, arena, _bytes_of(array), dst_offset=offset, is_blocking=False)
                    events.append((0, copy))
            events += [(step, cl.enqueue_nd_range_kernel(queue, *launch)) for step, *launch in self._launches]
            for place, array in zip([0, *(place for place, _ in self._results)], [flags, *results], strict=True):
                if not isinstance(place, int):
                    _bytes_of(array)[:] = _bytes_of(place)
                elif array.size:
                    copy = cl.enqueue_copy(queue, _bytes_of(array), arena, src_offset=place, is_blocking=False)
                    events.append((-1, copy))
        finally:
            queue.finish()
        if flags.any():
            raise RunError(self._checks[flags.argmax()])
        if seconds is not None:
            for step, event in events:
                seconds[step] += (event.profile.end - event.profile.start) * 1e-9
        return results
