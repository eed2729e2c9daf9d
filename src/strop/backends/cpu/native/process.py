"""What all executables of a process share: the executor's code, and one pool of worker threads."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from strop.backends.cpu.native import system
from strop.backends.cpu.native.image import Image, Library
from strop.backends.cpu.native.layout import Calculator
from strop.backends.cpu.native.records import LINE, MOST_SPINS, Lane, Pool

MAX_THREADS = 1024
# The more workers there are, the sooner each sleeps, so that idling stays cheap.
_FEWEST_SPINS, _SPINS_OF_ALL = 2048, 32768

_METH_FASTCALL = 0x80
_NEW_FROM_DESCR = 94  # Its place in NumPy's table of C functions.
_POINTER = ctypes.c_void_p
ENTRIES = ("in_order", "by_name", "into", "with_table")


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_builtin = _python_function("PyCFunction_NewEx", ctypes.py_object, _POINTER, ctypes.py_object, _POINTER)
_capsule_pointer = _python_function("PyCapsule_GetPointer", ctypes.POINTER(_POINTER), ctypes.py_object, _POINTER)
_new_lock = _python_function("PyThread_allocate_lock", _POINTER)
_acquire_lock = _python_function("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)
_release_lock = _python_function("PyThread_release_lock", None, _POINTER)
_start_thread = _python_function("PyThread_start_new_thread", ctypes.c_long, _POINTER, _POINTER)
_keep_forever = _python_function("Py_IncRef", None, ctypes.py_object)


class _Method(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("function", _POINTER), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Process:
    """Workers are plain threads that Python does not know of. Its C locks serve as their portable semaphores."""

    current: "Process | None" = None

    def __init__(self, image: Image) -> None:
        self.library = Library(image)
        self.pool = system.allocate(8 * (Pool.LANES + MAX_THREADS * LINE)).view(np.int64)
        self.main_thread = np.zeros(1, np.uint64)
        numpy_functions = _capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
        self.new_array: int = numpy_functions[_NEW_FROM_DESCR]
        self._methods = {
            name: _Method(name.encode(), self.library[f"strop_{name}"], _METH_FASTCALL)
            for name in (*ENTRIES, "calculate")
        }
        self.calculate: Calculator = self._builtin("calculate", None)
        self._start_afresh(threading.main_thread().ident or 0)
        os.register_at_fork(after_in_child=lambda: self._start_afresh(threading.get_ident()))
        _keep_forever(self)  # Workers may still be spinning in this code while Python shuts down.

    @classmethod
    def get(cls, image: Image) -> "Process":
        """The process's one instance. Every executable carries the same image, in case it is the first."""
        with system.FORK_GATE:
            cls.current = cls.current or cls(image)
            return cls.current

    def _start_afresh(self, main_thread: int) -> None:
        self.pool[: Pool.LANES + (self.pool[Pool.WORKERS] + 1) * LINE] = 0
        self.pool[Pool.WAIT] = ctypes.cast(_acquire_lock, _POINTER).value or 0
        self.pool[Pool.POST] = ctypes.cast(_release_lock, _POINTER).value or 0
        self.pool[Pool.YIELD] = system.symbol_address("sched_yield") or 0
        self.main_thread[0] = main_thread
        self._growing = threading.Lock()
        self._threads = 1
        self._prepare_lane(0)

    def _prepare_lane(self, index: int) -> int:
        lane = self.pool[Pool.LANES + index * LINE :]
        semaphore = _new_lock()
        _acquire_lock(semaphore, 0)
        lane[Lane.SEMAPHORE], lane[Lane.INDEX] = semaphore, index
        return system.address(lane)

    def provide(self, threads: int) -> None:
        """Start workers until this many threads can share a step. If the system has no more, fewer do the work."""
        if threads <= self._threads:
            return
        with self._growing:
            self.pool[Pool.PATIENCE] = max(_FEWEST_SPINS, min(MOST_SPINS, _SPINS_OF_ALL // threads))
            for index in range(int(self.pool[Pool.WORKERS]) + 1, threads):
                if _start_thread(self.library["strop_work"], self._prepare_lane(index)) == -1:
                    break
                self.pool[Pool.WORKERS] = index
            self._threads = max(threads, self._threads)

    def entries(self, owner: tuple[Any, ...]) -> list[Callable[..., Any]]:
        """The `ENTRIES` as built-in functions. `owner` is a context, followed by all that it points to."""
        return [self._builtin(name, owner) for name in ENTRIES]

    def _builtin(self, name: str, owner: object) -> Callable[..., Any]:
        return _new_builtin(ctypes.addressof(self._methods[name]), owner, None)
