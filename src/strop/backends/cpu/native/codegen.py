"""From IR to object code. This is the only module that uses LLVM, and it runs none of LLVM's IR passes."""

import ctypes
import functools
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import llvmlite.binding as llvm

from strop.backends.cpu.native import system
from strop.backends.cpu.targets import Target
from strop.backends.cpu.targets.host import host_architecture

_MOST_THREADS = 8


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def elf_triple(target: Target) -> str:
    """Code for this process is always ELF, on any system, since Strop links it itself."""
    return f"{target.architecture or host_architecture()}-unknown-linux-gnu"


def _machine(target: Target, triple: str) -> Any:
    features = [f"+{feature}" for feature in target.features]
    if triple.startswith("aarch64") and sys.platform == "darwin":
        features.append("+reserve-x18")
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=2, reloc="pic", codemodel="small"
    )


def _parse(text: str, triple: str, machine: Any, cleanup: ExitStack) -> Any:
    # A context of its own, because one keeps every constant and type that it has ever seen.
    context = cleanup.enter_context(llvm.create_context())
    with machine.target_data as data:
        head = f'target triple = "{triple}"\ntarget datalayout = "{data}"\n'
    module = cleanup.enter_context(llvm.parse_assembly(head + text, context))
    module.verify()
    return module


class Job:
    """A parsed module. `data` is its object file, once its `Compiler` has finished."""

    def __init__(self, text: str, target: Target, triple: str) -> None:
        with ExitStack() as cleanup:
            self._machine = cleanup.enter_context(_machine(target, triple))
            self._module = _parse(text, triple, self._machine, cleanup)
            self._cleanup = cleanup.pop_all()
        self._buffer: Any = None
        self.data = b""

    def run(self) -> None:
        # llvmlite lets one thread into LLVM at a time, though modules that share no context or machine are independent.
        emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        self._buffer = emit(self._machine, self._module, 1, ctypes.byref(ctypes.c_char_p()))

    @property
    def has_run(self) -> bool:
        return self._buffer is not None

    def close(self) -> None:
        if self._buffer:
            self.data, self._buffer = _take(self._buffer), None
        self._cleanup.close()


class Compiler:
    """Compiles modules on spare cores while Python generates more. The end of its `with` block waits for them all."""

    def __init__(self, target: Target, triple: str | None = None) -> None:
        self.target, self.triple = target, triple or elf_triple(target)
        self._open: list[Job] = []
        self._waiting: deque[Job] = deque()
        self._threads: list[threading.Thread] = []
        self._spare_cores = min(system.default_threads(), _MOST_THREADS) - 1

    def __enter__(self) -> Self:
        system.FORK_GATE.acquire()
        return self

    def add(self, module: str) -> Job:
        _initialize()
        for job in [job for job in self._open if job.has_run]:
            self._open.remove(job)
            job.close()
        self._open.append(job := Job(module, self.target, self.triple))
        self._waiting.append(job)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < self._spare_cores:
            self._threads.append(threading.Thread(target=self._work))
            with suppress(RuntimeError):  # The system has no thread to spare.
                self._threads[-1].start()
        return job

    def _work(self) -> None:
        with suppress(IndexError):
            while True:
                self._waiting.popleft().run()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self._work()
        finally:
            self._waiting.clear()
            try:
                for thread in filter(threading.Thread.is_alive, self._threads):
                    thread.join()
                for job in self._open:  # Not after an interrupted wait: a thread may still be using one.
                    job.close()
            finally:
                system.FORK_GATE.release()


def compile_objects(modules: Sequence[str], target: Target, triple: str | None = None) -> list[bytes]:
    """An object file for each module."""
    with Compiler(target, triple) as compiler:
        jobs = [compiler.add(module) for module in modules]
    return [job.data for job in jobs]


def _take(buffer: Any) -> bytes:
    library = llvm.ffi.lib
    data = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return data


def assembly(module: str, target: Target) -> str:
    """The module as assembly text, for people and for tools that estimate cycles."""
    with system.FORK_GATE, ExitStack() as cleanup:
        _initialize()
        machine = cleanup.enter_context(_machine(target, elf_triple(target)))
        return machine.emit_assembly(_parse(module, elf_triple(target), machine, cleanup))


def tuned_for_host(module: str) -> str:
    """The module, scheduled for this very processor. That adds no instructions to the target's."""
    with system.FORK_GATE:
        return module.replace(" nounwind ", f' nounwind "tune-cpu"="{llvm.get_host_cpu_name()}" ')
