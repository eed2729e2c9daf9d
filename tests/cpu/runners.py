"""Running a `Program` with guard bands, on this machine, as AArch64 under qemu, or as AVX-512 in Bochs.

Every array ends at an unreadable page and starts after a band, the arena's buffers lie apart with bands
between them, and whatever should be written first starts as junk. A program runs twice: with each
step's items in one call, and one by one on other junk. Both runs must give the same bytes.
"""

import atexit
import ctypes
import functools
import mmap
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from strop.backends.cpu.kernels.kernel import Machine
from strop.backends.cpu.lower import lower
from strop.backends.cpu.native import codegen, system
from strop.backends.cpu.native.build import weights_of
from strop.backends.cpu.native.executor import executor_routines
from strop.backends.cpu.native.image import Library
from strop.backends.cpu.native.linker import link
from strop.backends.cpu.native.records import Row, Table
from strop.backends.cpu.native.routine import routines_text
from strop.backends.cpu.native.tabulate import layout_of
from strop.backends.cpu.program import ALIGNMENT
from strop.backends.cpu.targets import TARGETS
from strop.backends.cpu.targets.catalog import runs_here
from strop.backends.cpu.targets.host import host_architecture
from strop.graph import RunError
from strop.graph.dims import evaluate
from strop.graph.evaluate import bind_shapes
from tests.cpu.bochs import is_misread, run_in_bochs
from tests.support import require

QEMU_CPUS = {"neon": "cortex-a53", "neon-dot": "cortex-a76", "neon-i8mm": "max"}
CROSS_COMPILER = "aarch64-linux-gnu-gcc"
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")

_BAND = 256
_LARGEST_PAGE = 65536


def require_qemu():
    require(shutil.which(QEMU[0]) and shutil.which(CROSS_COMPILER), f"needs {QEMU[0]} and {CROSS_COMPILER}")


def emulator_of(target):
    """The name of the emulator that has a target's instructions, if there is one."""
    if target.architecture == "aarch64":
        return "qemu"
    has_all = "avx512f" in target.features and "avx512bf16" not in target.features
    return "bochs" if has_all and host_architecture() == "x86_64" else None


def run_graph(graph, sources, target, threads=1):
    """The outputs of a graph whose nodes the cpu backend all takes. States among `sources` are updated in place.

    `target` is a record or a name. One that this machine lacks runs under qemu or Bochs if either has its
    instructions, and otherwise in portable ones.
    """
    target = TARGETS[target] if isinstance(target, str) else target
    if not runs_here(target) and emulator_of(target) is None:
        target = target.emulated()
    bindings = {}
    bind_shapes(graph.sources, sources, bindings)
    program = lower(graph, Machine(target, threads))
    if (
        not runs_here(target)
        and emulator_of(target) == "bochs"
        and is_misread(codegen.assembly(program.module, target))
    ):
        program = lower(graph, Machine(target.emulated(), threads))
    return run_program(program, sources, bindings, states=len(graph.states))


@dataclass
class _Apart:
    """An arena plan in which no memory is reused."""

    buffers: tuple

    def place(self, sizes):
        ends = [0, *accumulate((size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT + _BAND for size in sizes)]
        return ends[:-1], ends[-1]


def run_program(program, sources, bindings=None, states=0):
    """The program's outputs. A kernel's error raises `RunError`, and a broken contract `AssertionError`."""
    bindings = bindings or {}
    plan = _Apart(program.arena.buffers)
    layout = layout_of(replace(program, arena=plan), states, 1)
    table = layout.bind([bindings[symbol] for symbol in layout.formulas.symbols])
    sizes = [evaluate(buffer.size, bindings) for buffer in plan.buffers]
    shapes = [tuple(evaluate(dim, bindings) for dim in tensor.shape) for tensor in program.outputs]
    may_change = np.zeros(table[Table.ARENA_BYTES], bool)
    for offset, size in zip(plan.place(sizes)[0], sizes, strict=True):
        may_change[offset : offset + size] = True
    scratch = max(evaluate(size, bindings) for size in program.scratch_bytes)
    may_change[table[Table.OPERANDS_AT] : table[Table.SCRATCH_AT] + scratch] = True

    image = link([*codegen.compile_objects([program.module], program.target), _executor(program.target.architecture)])
    emulators = {"qemu": _run_in_qemu, "bochs": functools.partial(run_in_bochs, band=_BAND)}
    run = _run_here if runs_here(program.target) else emulators[emulator_of(program.target)]
    weights, runs = weights_of(program), []
    rows = table[Table.ROWS :][: len(program.steps) * len(Row)].reshape(-1, len(Row))
    for junk, items_per_call in ((0xFF, 2**30), (0x5A, 1)):
        rows[:, Row.SLICE] = items_per_call
        contents = [weights, np.full(may_change.size, junk, np.uint8)]
        contents += [np.frombuffer(np.asarray(source).tobytes(), np.uint8) for source in sources]
        contents += [np.full(evaluate(tensor.nbytes, bindings), junk, np.uint8) for tensor in program.outputs]
        before = [np.concatenate([np.full(_BAND, junk, np.uint8), part]) for part in contents]
        status, step, after = run(program, image, table, before)
        if status:
            raise RunError(f"{program.steps[step].layers}: {program.steps[step].errors[status - 1]}")
        assert all(np.all(part[:_BAND] == junk) for part in after), "a kernel wrote before the start of an array"
        after = [part[_BAND:] for part in after]
        stray = np.flatnonzero(after[1][: may_change.size] != junk)
        assert may_change[stray].all(), f"a kernel wrote between the arena's buffers, at {stray[~may_change[stray]][0]}"
        fixed = 2 + len(sources) - states
        for index in (0, *range(2, fixed)):
            assert np.array_equal(after[index], contents[index]), "a kernel changed its weights or an input"
        runs.append([part.tobytes() for part in after[fixed:]])
    assert runs[0] == runs[1], "a result depends on how items are divided, or on memory that nothing wrote"
    for state, data in zip(sources[len(sources) - states :], runs[0], strict=False):
        state[...] = np.frombuffer(data, state.dtype).reshape(state.shape)
    triples = zip(runs[0][states:], program.outputs, shapes, strict=True)
    return [np.frombuffer(data, tensor.dtype).reshape(shape).copy() for data, tensor, shape in triples]


@functools.cache
def _executor(architecture):
    architecture = architecture or host_architecture()
    text = routines_text(executor_routines(architecture))
    return codegen.compile_objects([text], replace(TARGETS["generic"], architecture=architecture))[0]


def _guarded(contents):
    pages = system.allocate(contents.size + -contents.size % mmap.PAGESIZE + mmap.PAGESIZE)
    system.protect(pages[-mmap.PAGESIZE :], 0)
    copy = pages[-mmap.PAGESIZE - contents.size : -mmap.PAGESIZE]
    copy[:] = contents
    return copy


def _run_here(program, image, table, regions):
    library, regions = Library(image), [_guarded(region) for region in regions]
    bases = np.array([0, *(system.address(region) + _BAND for region in regions)], np.int64)
    kernels = np.array([library[f"kernel_{number}"] for number in range(program.kernel_count)], np.int64)
    cursor = np.zeros(2, np.int64)
    execute = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(library["strop_execute"])
    status = execute(*map(system.address, (table, bases, kernels)), 0, system.address(cursor), 2**63 - 1)
    return status, cursor[0], regions


@functools.cache
def _driver():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    subprocess.run([CROSS_COMPILER, "-O1", Path(__file__).with_name("driver.c"), "-o", f"{folder}/driver"], check=True)
    return f"{folder}/driver"


def _run_in_qemu(program, image, table, regions):
    require_qemu()
    items = [image.code + bytes(-len(image.code) % _LARGEST_PAGE), len(image.imports)]
    for name, slot in image.imports.items():
        items += [slot, name.encode() + b"\0"]
    items += [image.symbols["strop_execute"], program.kernel_count]
    items += [image.symbols[f"kernel_{number}"] for number in range(program.kernel_count)]
    items += [table.tobytes(), len(regions), *(region.tobytes() for region in regions)]
    message = b"".join(np.int64(len(x)).tobytes() + x if isinstance(x, bytes) else np.int64(x).tobytes() for x in items)
    command = [*QEMU, "-cpu", QEMU_CPUS[program.target.name], _driver()]
    done = subprocess.run(command, input=message, capture_output=True, timeout=300)
    assert done.returncode == 0, f"the program ended with {done.returncode}: {done.stderr.decode()}"
    reply = np.frombuffer(done.stdout, np.uint8)
    status, step = reply[:16].view(np.int64)
    return status, step, np.split(reply[16:], np.cumsum([region.size for region in regions[:-1]]))
