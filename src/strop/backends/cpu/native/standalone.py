"""A program as one object file for C programs: kernels, weights, table, executor and pool, behind a few functions.

`strop.tools.c_sources` writes the header that declares them.
"""

import hashlib
import re
from dataclasses import dataclass, replace

import numpy as np

from strop.backends.cpu.emit import Pointer, Var, module_text
from strop.backends.cpu.emit.values import INDEX
from strop.backends.cpu.native import codegen
from strop.backends.cpu.native.build import weights_of
from strop.backends.cpu.native.executor import executor_routines
from strop.backends.cpu.native.processor_check import processor_check
from strop.backends.cpu.native.records import LINE, MOST_SPINS, Base, Cursor, Lane, Pool, Table
from strop.backends.cpu.native.routine import Routine, Words, constant_bytes, routines_text
from strop.backends.cpu.native.tabulate import layout_of
from strop.backends.cpu.program import ALIGNMENT, Call, Program
from strop.graph import Array

UNSUPPORTED_PROCESSOR = -1
_POOL_ALIGNMENT = 8 * LINE
_UNKNOWN, _LACKING, _PRESENT = range(3)


@dataclass(frozen=True)
class Standalone:
    """An object file, and what its user must supply. The status `n` means `errors[n - 1]`."""

    data: bytes
    weights_bytes: int
    arena_bytes: int
    state_bytes: int
    pool_bytes: int
    threads: int
    errors: list[str]


def _global(r: Routine, name: str) -> Words:
    return Words(r, Pointer(r, f"@strop_{name}", INDEX))


def _aligned(address: Var, alignment: int) -> Var:
    """Callers give a little more memory than is needed, so that any address will do."""
    return (address + (alignment - 1)) & -alignment


def _supported(name: str, architecture: str) -> Routine:
    r = Routine(f"{name}_supported", 0, architecture)
    answer = _global(r, "answer")  # Asking takes tens of microseconds in a virtual machine.
    with r.when(answer.read(0) == _UNKNOWN):
        answer.publish(0, r.select(r.invoke("strop_check") != 0, _PRESENT, _LACKING))
    r.leave(r.word(answer.read(0) == _PRESENT))
    return r


def _reset(name: str, architecture: str, size: int) -> Routine:
    r = Routine(f"{name}_reset", 1, architecture)
    if size:
        state = r.pointer(_aligned(r.parameters[0], ALIGNMENT))
        r.call_void("llvm.memcpy.p0.p0.i64", state, _global(r, "state").start, r.full(size), r.full(False, bool))
    return r


def _run(name: str, architecture: str, program: Program, state_offsets: list[int]) -> Routine:
    r = Routine(f"{name}_run", 5, architecture)
    arena, state, inputs, outputs, pool = r.parameters
    r.leave_if(r.invoke(f"{name}_supported") == 0, UNSUPPORTED_PROCESSOR)
    bases = {Base.ZERO: r.full(0), Base.WEIGHTS: _global(r, "weights").address, Base.ARENA: _aligned(arena, ALIGNMENT)}
    arrays = [r.words(inputs)[index] for index in range(len(program.sources) - len(state_offsets))]
    arrays += [_aligned(state, ALIGNMENT) + offset for offset in state_offsets]
    arrays += [r.words(outputs)[index] for index in range(len(program.outputs))]
    addresses, cursor = r.variables(*(bases[base] for base in sorted(bases)), *arrays), r.variables(0, 0)
    table, kernels = _global(r, "table").address, _global(r, "kernels").address
    pool = _aligned(pool, _POOL_ALIGNMENT)
    with r.forever() as stop_if:
        status = r.variables(r.invoke("strop_execute", table, addresses.address, kernels, pool, cursor.address, 2**62))
        stop_if(status[0] >= 0)
    r.leave_if(status[0] != 0, _global(r, "first_errors")[cursor[Cursor.STEP]] + status[0])
    return r


def _pool_routines(name: str, architecture: str, threads: int) -> list[Routine]:
    start = r = Routine(f"{name}_pool_init", 5, architecture)
    pool, (_, wanted, wait, post, semaphores) = r.words(_aligned(r.parameters[0], _POOL_ALIGNMENT)), r.parameters
    for word in r.range(Pool.LANES + threads * LINE):
        pool[word] = 0
    pool[Pool.WORKERS] = r.max(r.min(wanted, threads), 1) - 1
    pool[Pool.PATIENCE], pool[Pool.WAIT], pool[Pool.POST] = MOST_SPINS, wait, post
    for thread in r.range(pool[Pool.WORKERS] + 1):
        lane = pool + Pool.LANES + thread * LINE
        lane[Lane.INDEX] = thread
        with r.when(wait != 0):
            lane[Lane.SEMAPHORE] = r.words(semaphores)[thread]

    work = r = Routine(f"{name}_pool_work", 2, architecture)
    pool, thread = r.words(_aligned(r.parameters[0], _POOL_ALIGNMENT)), r.parameters[1]
    with r.when((thread > 0) & (thread <= pool[Pool.WORKERS])):
        r.invoke("strop_work", (pool + Pool.LANES + thread * LINE).address)

    close = r = Routine(f"{name}_pool_close", 1, architecture)
    r.invoke("strop_close", _aligned(r.parameters[0], _POOL_ALIGNMENT))
    return [start, work, close]


def _kernels_text(program: Program) -> str:
    """Only the kernels get the target's instructions, so that the rest can run anywhere and say what is missing."""
    features = ",".join(f"+{feature}" for feature in program.target.features)
    text = re.sub(r"^define ", "define internal ", program.module, flags=re.MULTILINE)
    listed = ", ".join(f"ptr @kernel_{number}" for number in range(program.kernel_count))
    table = f"@strop_kernels = internal constant [{program.kernel_count} x ptr] [{listed}]"
    return f"""{text.replace(" nounwind ", f' nounwind "target-features"="{features}" ')}\n{table}"""


def compile_standalone(program: Program, states: list[Array], *, name: str, triple: str, threads: int) -> Standalone:
    """The library for a program with fixed shapes, whose last sources are states that start as given."""
    architecture = "x86_64" if triple.startswith("x86_64") else "aarch64"
    table = layout_of(program, len(states), threads).bind()
    errors: list[str] = []
    first_errors = []
    for step in program.steps:
        first_errors.append(len(errors))
        if isinstance(step, Call):
            errors += [f"{', '.join(step.layers) or step.name}: {message}" for message in step.errors]
    padded = [state.tobytes() + bytes(-state.nbytes % ALIGNMENT) for state in states]
    *state_offsets, state_bytes = np.cumsum([0, *map(len, padded)]).tolist()

    public = [_supported(name, architecture), _reset(name, architecture, state_bytes)]
    public += [_run(name, architecture, program, state_offsets), *_pool_routines(name, architecture, threads)]
    check, definitions = processor_check(program.target, triple, architecture)
    routines = routines_text([*public, check, *executor_routines(architecture)], [routine.name for routine in public])
    constants = {
        "weights": weights_of(program).data,
        "table": table.data,
        "state": memoryview(b"".join(padded)),
        "first_errors": np.array(first_errors, np.int64).data,
    }
    text = "\n".join(
        [_kernels_text(program), routines, *definitions, f"@strop_answer = internal global i64 {_UNKNOWN}"]
    )
    declaration = re.compile(r"^declare .*\n", re.MULTILINE)  # The kernels and the routines have some in common.
    text = module_text([declaration.sub("", text)], declaration.findall(text))
    return Standalone(
        data=_compile_with_constants(text, constants, program, triple),
        weights_bytes=program.weights_bytes,
        arena_bytes=int(table[Table.ARENA_BYTES]) + ALIGNMENT,
        state_bytes=state_bytes and state_bytes + ALIGNMENT,
        pool_bytes=8 * (Pool.LANES + threads * LINE) + _POOL_ALIGNMENT,
        threads=threads,
        errors=errors,
    )


def _compile_with_constants(text: str, constants: dict[str, memoryview], program: Program, triple: str) -> bytes:
    """LLVM gets each constant as a mark and zeros, which are then overwritten: as text, weights would be too slow."""
    seed = hashlib.sha256(text.encode()).digest()
    marks = {name: hashlib.sha256(seed + name.encode()).digest() for name in constants}
    for name, data in constants.items():
        mark, zeros = constant_bytes(marks[name]), f"[{data.nbytes} x i8]"
        kind = f"{{[{len(marks[name])} x i8], {zeros}}}"
        text += f"\n@strop_{name} = internal constant {kind} {{{mark}, {zeros} zeroinitializer}}"
        text += f", align {ALIGNMENT}"
    compiled = bytearray(codegen.compile_objects([text], replace(program.target, features=()), triple)[0])
    places = {name: compiled.index(mark) for name, mark in marks.items()}
    for name, data in constants.items():
        compiled[places[name] : places[name] + data.nbytes] = data.tobytes()
    return bytes(compiled)
