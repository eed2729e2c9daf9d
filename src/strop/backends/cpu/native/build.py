"""From a `Program` to what runs it: machine code, weights in one block, and a table."""

from collections.abc import Callable, Iterable

from strop.backends.cpu.emit import module_text
from strop.backends.cpu.native import codegen, system
from strop.backends.cpu.native.entry import entry_routines
from strop.backends.cpu.native.executable import CpuExecutable, Parts
from strop.backends.cpu.native.executor import executor_routines
from strop.backends.cpu.native.linker import link
from strop.backends.cpu.native.process import MAX_THREADS, Process
from strop.backends.cpu.native.routine import routines_text
from strop.backends.cpu.native.tabulate import layout_of
from strop.backends.cpu.program import SLACK, Call, KernelSink, Program
from strop.backends.cpu.targets import Target
from strop.backends.cpu.targets.host import host_architecture
from strop.backends.protocol import Step
from strop.graph import Array
from strop.graph.memory import check_total

_BATCH_CHARACTERS = 20_000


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
        layout = layout_of(program, states, threads)
        if not layout.formulas.symbols:
            layout.bind()  # Refuses a model that is too large, before anything is allocated.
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
        sources=program.sources,
        outputs=program.outputs,
        states=states,
        steps=steps,
        step_rows=list(calls),
        errors={row: (call.layers or (call.name,), call.errors) for row, call in calls.items() if call.errors},
    )
    return CpuExecutable(parts)
