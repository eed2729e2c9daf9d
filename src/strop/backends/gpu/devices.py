"""Finding OpenCL devices, and the one context that a process keeps for each."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from strop.graph import InputError, RunError, UnsupportedError

_KINDS = ("gpu", "accelerator", "cpu")  # In order of preference.
_OUT_OF_MEMORY = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")
_STARTED_IN: set[int] = set()  # The process that loaded the drivers, once one has.


class NoDeviceError(UnsupportedError):
    """pyopencl, a driver or a device is missing."""


@dataclass(frozen=True)
class Device:
    """An OpenCL device. `index` and any part of `name` select it as `device=`. Sizes are in bytes."""

    index: int
    name: str
    kind: str
    platform: str
    driver: str
    compute_units: int
    memory: int
    largest_buffer: int
    largest_group: int
    vector_width: int
    has_float64: bool
    divides_exactly: bool

    @property
    def identity(self) -> tuple[str, ...]:
        """Compiled programs and tuned records hold wherever this is the same."""
        return self.name, self.platform, self.driver


def _check_process() -> None:
    """A driver's threads and locks do not survive a fork, so a child that used them would hang."""
    if _STARTED_IN - {os.getpid()}:
        raise RunError(
            "OpenCL was started before this process was forked, and cannot be used in the child; "
            "use multiprocessing's 'spawn' method, or first use the gpu backend after the fork"
        )


def opencl() -> Any:
    """The pyopencl module."""
    _check_process()
    try:
        import pyopencl
    except ImportError as error:
        raise NoDeviceError(f"pyopencl cannot be imported ({error}); install Strop with its 'gpu' extra") from None
    return pyopencl


@functools.cache
def _handles() -> list[Any]:
    cl = opencl()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise NoDeviceError("no OpenCL driver is installed; install your GPU's, or PoCL to run on the CPU") from None
    _STARTED_IN.add(os.getpid())
    handles = [handle for platform in platforms for handle in platform.get_devices()]
    if not (usable := [handle for handle in handles if handle.available and handle.compiler_available]):
        raise NoDeviceError(f"the OpenCL drivers ({', '.join(each.name for each in platforms)}) offer no device")
    return usable


def _describe(index: int, handle: Any) -> Device:
    cl = opencl()
    return Device(
        index=index,
        name=handle.name.strip(),
        kind=next((kind for kind in _KINDS if handle.type & getattr(cl.device_type, kind.upper())), "accelerator"),
        platform=handle.platform.name,
        driver=handle.driver_version,
        compute_units=handle.max_compute_units,
        memory=handle.global_mem_size,
        largest_buffer=handle.max_mem_alloc_size,
        largest_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        vector_width=handle.preferred_vector_width_float,
        has_float64="cl_khr_fp64" in handle.extensions.split(),
        divides_exactly=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
    )


def list_devices() -> list[Device]:
    """Every usable OpenCL device. If there is none, the error says what is missing."""
    return [_describe(index, handle) for index, handle in enumerate(_handles())]


def choose_device(wanted: str | int | None = None) -> Device:
    """The device with this index, or the first with this text in its name; by default the first GPU, if any."""
    devices = list_devices()
    if wanted is None:
        return min(devices, key=lambda device: _KINDS.index(device.kind))
    for device in devices:
        if wanted in (device.index, str(device.index)) or _is_named(device, wanted):
            return device
    listed = "; ".join(f"{device.index}: {device.name}" for device in devices)
    raise InputError(f"there is no OpenCL device {wanted!r}; give the index or part of the name of one of {listed}")


def _is_named(device: Device, wanted: object) -> bool:
    return isinstance(wanted, str) and not wanted.isdecimal() and wanted.casefold() in device.name.casefold()


@functools.cache
def context_of(index: int) -> Any:
    return opencl().Context([_handles()[index]])


@contextmanager
def driver_errors(device: Device) -> Iterator[None]:
    """Report a driver's failures as Strop's own."""
    cl = opencl()
    try:
        yield
    except cl.Error as error:
        is_memory = any(code in str(error) for code in _OUT_OF_MEMORY)
        cause = "ran out of memory or registers; use a smaller input or the cpu backend" if is_memory else "failed"
        raise RunError(f"the OpenCL device {device.name} {cause}: {error}") from None
