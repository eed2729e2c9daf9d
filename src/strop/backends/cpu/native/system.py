"""All that is particular to an operating system: cores, memory, executable pages and the C library."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from strop.graph import Array, UnsupportedError
from strop.graph.memory import control_groups, file_words

_HUGE_PAGE = 2**21
_HARDWARE_CAPABILITIES = (16, 26)  # AT_HWCAP, AT_HWCAP2


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each control group that holds this process."""
    for folder in control_groups("cpu", root):
        older = file_words(folder / "cpu.cfs_quota_us") + file_words(folder / "cpu.cfs_period_us")
        limit = file_words(folder / "cpu.max") or older
        if len(limit) == 2 and all(word.isdigit() for word in limit):
            yield int(limit[0]) / int(limit[1])


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def default_threads(root: Path = Path("/")) -> int:
    """The fast cores that affinity allows, or fewer under a container's quota."""
    cpus = allowed_cpus()
    capacities = [
        int(word) for cpu in cpus for word in file_words(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity")
    ]
    # On big.LITTLE, the slow cluster has about half the capacity of the others, or less.
    fast = sum(capacity > 0.6 * max(capacities) for capacity in capacities) or len(cpus)
    return max(1, min([fast, *map(math.floor, _quotas(root))]))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@functools.cache
def cpu_identity() -> str:
    """Text that differs between any two CPUs that might be given different code."""
    if sys.platform != "linux":
        brand, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        _libc().sysctlbyname(b"machdep.cpu.brand_string", brand, ctypes.byref(size), None, ctypes.c_size_t(0))
        return f"{sys.platform} {os.uname().machine} {brand.value!r}"
    lines = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        for line in iter(file.readline, "\n"):  # The first core only: the kernel is slow to describe each.
            if not line:
                break
            if line.startswith(("flags", "Features", "model", "cpu family", "CPU part", "cache size")):
                lines.append(line)
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", _libc()))
    return f"linux {os.uname().machine} {[getauxval(key) for key in _HARDWARE_CAPABILITIES]} {lines}"


def symbol_address(name: str) -> int | None:
    """Where a function of the C library, the maths library or Python is. Python is linked to both libraries."""
    function = getattr(_libc(), name, None) if not name.endswith("__") else None
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def address(array: Array) -> int:
    return array.__array_interface__["data"][0]


def _pages(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"{size:,} bytes cannot be allocated") from None


def allocate(size: int) -> Array:
    """Zeroed bytes that start at a page, and are given back to the system when dropped. Large ones get huge pages."""
    if size < _HUGE_PAGE // 4 or sys.platform != "linux":
        return np.frombuffer(_pages(size), np.uint8)[:size]
    pages = _pages(size + -size % _HUGE_PAGE + _HUGE_PAGE)
    with contextlib.suppress(OSError):  # A kernel may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(pages, np.uint8)
    return whole[-address(whole) % _HUGE_PAGE :][:size]


def protect(memory: Array, access: int) -> None:
    """Set the access to whole pages of `allocate`'s memory."""
    if _libc().mprotect(ctypes.c_void_p(address(memory)), ctypes.c_size_t(memory.size), access):
        reason = os.strerror(ctypes.get_errno())
        raise UnsupportedError(f"this system forbids generated code ({reason}); use backends=['reference']")


def executable_memory(code: bytearray) -> Array:
    """A copy of the code that can be run and no longer written."""
    memory = np.frombuffer(_pages(len(code)), np.uint8)
    memory[: len(code)] = np.frombuffer(code, np.uint8)
    protect(memory, mmap.PROT_READ | mmap.PROT_EXEC)  # On Linux this also brings the instruction cache up to date.
    if sys.platform == "darwin":
        _libc().sys_icache_invalidate(ctypes.c_void_p(address(memory)), ctypes.c_size_t(memory.size))
    return memory


FORK_GATE = threading.RLock()
"""Held while importing and compiling. A fork waits for it, or the child would inherit locks that are held."""
os.register_at_fork(before=FORK_GATE.acquire, after_in_parent=FORK_GATE.release, after_in_child=FORK_GATE.release)
