"""From a `Program` to what runs it: machine code, weights in one block, and a table."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from strop.backends.cpu.emit import module_text
from strop.backends.cpu.native import codegen, system
from strop.backends.cpu.native.entry import entry_routines
from strop.backends.cpu.native.executable import CpuExecutable, Parts
from strop.backends.cpu.native.executor import executor_routines
from strop.backends.cpu.native.layout import Layout
from strop.backends.cpu.native.linker import link
from strop.backends.cpu.native.process import MAX_THREADS, Process
from strop.backends.cpu.native.records import JUMP, Base, Row, Table
from strop.backends.cpu.native.routine import routines_text
from strop.backends.cpu.program import SLACK, Address, Call, Jump, KernelSink, Program
from strop.backends.cpu.targets import Target
from strop.backends.cpu.targets.host import host_architecture
from strop.backends.protocol import Step
from strop.graph import Array, Dim, Expr
from strop.graph.memory import check_total

_BATCH_CHARACTERS = 20_000


def _base(program: Program, operand: Address) -> int:
    if operand.base in ("source", "output"):
        return Base.ARRAYS + operand.index + (len(program.sources) if operand.base == "output" else 0)
    return Base.WEIGHTS if operand.base == "weights" else Base.ARENA


def _committing(program: Program, states: int) -> int:
    """How many steps at the end only copy the next states into place."""

    def copies_state(step: Call | Jump) -> bool:
        operands = step.operands if isinstance(step, Call) and not step.layers else ()
        sources = (operand for operand in operands if isinstance(operand, Address) and operand.base == "source")
        return any(source.index >= len(program.sources) - states for source in sources)

    return len(list(itertools.takewhile(copies_state, reversed(program.steps))))


def layout_of(program: Program, states: int = 0) -> Layout:
    words: list[Dim] = [0] * (Table.ROWS + len(program.steps) * len(Row))
    buffers: dict[int, int] = {}
    for index, step in enumerate(program.steps):
        row = Table.ROWS + index * len(Row)
        if isinstance(step, Call):
            operands, words[row + Row.KERNEL], words[row + Row.ITEMS] = step.operands, step.kernel, step.items
        else:
            operands = () if step.unless is None else (step.unless,)
            words[row + Row.KERNEL], words[row + Row.ITEMS] = JUMP, step.step
        words[row + Row.OPERANDS], words[row + Row.OPERAND_COUNT] = len(words), len(operands)
        for operand in operands:
            words += (_base(program, operand), operand.offset) if isinstance(operand, Address) else (Base.ZERO, operand)
            if isinstance(operand, Address) and operand.base == "arena":
                buffers[len(words) - 1] = operand.index
    arrays = [*program.sources, *program.outputs]
    words[Table.STEPS], words[Table.SHAPES] = len(program.steps), len(words)
    words += [dim for tensor in arrays for dim in tensor.shape]
    table_length = len(words)
    words += [step.cycles if isinstance(step, Call) else 0 for step in program.steps]
    words += [*(buffer.size for buffer in program.arena.buffers), *program.scratch_bytes]

    open_words = {place: word for place, word in enumerate(words) if isinstance(word, Expr)}
    numbers = {dim: number for number, dim in enumerate(dict.fromkeys(open_words.values()))}
    return Layout(
        words=np.array([0 if isinstance(word, Expr) else min(word, 2**62) for word in words], np.int64),
        table_length=table_length,
        dims=list(numbers),
        dim_places=np.array(list(open_words), np.intp),
        dim_numbers=np.array([numbers[dim] for dim in open_words.values()], np.intp),
        buffer_places=np.array(list(buffers), np.intp),
        buffer_numbers=np.array(list(buffers.values()), np.intp),
        arena=program.arena,
        arrays=arrays,
        committing=_committing(program, states),
        slack=SLACK,
    )


def weights_of(program: Program) -> Array:
    block = system.allocate(program.weights_bytes + SLACK)
    # Largest first: the temporaries that make them then come while most of the block is still untouched.
    for offset, packed in sorted(program.weights, key=lambda pair: -int(pair[1].type.nbytes)):
        array = packed.make()
        block[offset : offset + int(packed.type.nbytes)].view(packed.dtype).reshape(array.shape)[...] = array
    return block


class _Batches:
    """Takes kernels as they are generated, and hands them on in batches that are worth a module's overhead."""

    def __init__(self, compiler: codegen.Compiler) -> None:
        self.compiler = compiler
        self.jobs: list[codegen.Job] = []
        self._functions: list[str] = []
        self._declarations: set[str] = set()

    def add(self, function: str, declarations: Iterable[str]) -> None:
        self._functions.append(function)
        self._declarations.update(declarations)
        if sum(map(len, self._functions)) >= _BATCH_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        if self._functions:
            self.jobs.append(
                self.compiler.add(codegen.tuned_for_host(module_text(self._functions, self._declarations)))
            )
        self._functions, self._declarations = [], set()


def build(lower: Callable[[KernelSink], Program], target: Target, threads: int, states: int) -> CpuExecutable:
    """An executable for this process. LLVM compiles each kernel that `lower` hands over while it generates the next."""
    threads = min(threads, MAX_THREADS)
    with codegen.Compiler(target) as compiler:
        shared, architecture = None, host_architecture()
        if Process.current is None:
            shared = compiler.add(routines_text([*executor_routines(architecture), *entry_routines(architecture)]))
        kernels = _Batches(compiler)
        program = lower(kernels.add)
        kernels.flush()
        layout = layout_of(program, states)
        if not layout.dims:
            layout.bind({}, threads)  # Refuses a model that is too large, before anything is allocated.
        check_total(program.weights_bytes, "the packed weights")
        weights = weights_of(program)
    process = Process.current if shared is None else Process.get(link([shared.data]))
    assert process is not None
    calls = {row: step for row, step in enumerate(program.steps) if isinstance(step, Call)}
    steps = [Step(c.layers, "cpu", c.name, "", c.multiply_adds, c.bytes_moved, c.is_integer) for c in calls.values()]
    parts = Parts(
        shared=process.library.image,
        kernels=link([job.data for job in kernels.jobs]),
        kernel_count=program.kernel_count,
        weights=weights,
        layout=layout,
        threads=threads,
        sources=program.sources,
        outputs=program.outputs,
        states=states,
        steps=steps,
        step_rows=list(calls),
        errors={row: (call.layers or (call.name,), call.errors) for row, call in calls.items() if call.errors},
    )
    return CpuExecutable(parts)
