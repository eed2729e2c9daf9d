"""From IR to object code. This is the only module that uses LLVM, and it runs none of LLVM's IR passes."""

import ctypes
import functools
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import llvmlite.binding as llvm

from strop.backends.cpu.native import system
from strop.backends.cpu.targets import Target
from strop.backends.cpu.targets.host import host_architecture

_CHARACTERS_WORTH_A_THREAD = 30_000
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


def compile_objects(modules: Sequence[str], target: Target, triple: str | None = None) -> list[bytes]:
    """An object file for each module, compiled side by side."""
    triple = triple or elf_triple(target)
    buffers: dict[int, Any] = {}
    # llvmlite lets one thread into LLVM at a time, though modules that share no context or machine are independent.
    emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn

    def compile_one(index: int, machine: Any, module: Any) -> None:
        buffers[index] = emit(machine, module, 1, ctypes.byref(ctypes.c_char_p()))

    with system.FORK_GATE, ExitStack() as cleanup:
        _initialize()
        threads = []
        for index, text in enumerate(modules):
            machine = cleanup.enter_context(_machine(target, triple))
            arguments = index, machine, _parse(text, triple, machine, cleanup)
            threads.append(threading.Thread(target=compile_one, args=arguments))
        _run_all(threads)
        return [_take(buffers[index]) for index in range(len(modules))]


def _run_all(threads: list[threading.Thread]) -> None:
    """Returns or raises only once no thread is at work, since what they work on is then freed."""
    started = []
    try:
        for thread in threads[1:]:
            try:
                thread.start()
                started.append(thread)
            except RuntimeError:  # The system has no thread to spare.
                thread.run()
        threads[0].run()
    finally:
        interrupt = None
        while started:
            try:
                started[-1].join()
                started.pop()
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt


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


def split(module: str) -> list[str]:
    """Modules of about equal size, one for each core that can be kept busy, from one of independent functions."""
    declarations, *functions = re.split(r"^(?=define )", module, flags=re.MULTILINE)
    count = min(len(functions), len(module) // _CHARACTERS_WORTH_A_THREAD, _MOST_THREADS)
    parts = [declarations] * (min(count, system.default_threads()) if count > 1 else 1)
    for function in sorted(functions, key=len, reverse=True):
        parts[parts.index(min(parts, key=len))] += f"\n{function}"
    return parts
