"""From a program to its table: where each buffer lies and how each step is shared, as formulas over the symbols."""

import itertools
import math

import numpy as np

from strop.backends.cpu.native.layout import Layout, as_word
from strop.backends.cpu.native.records import JUMP, Base, Row, Table
from strop.backends.cpu.program import SLACK, Address, Call, Jump, Program
from strop.graph.formulas import Number, Recorder, Term, largest, smallest

# All in estimated cycles.
_LEAST_SHARE = 3_000  # A hand-off and the cache misses that follow it take about half of this.
_LEAST_THEFT = 6_000
_LONGEST_SLICE = 15_000_000  # Ctrl-C is noticed between slices.
_BRIEF_CALL = 20_000
_STEP_OVERHEAD = 30

_MOST_ITEMS_IN_SLICE = 2**30
_PAGE = 4096


def _round_up(size: Number, multiple: int) -> Number:
    return (size + (multiple - 1)) // multiple * multiple


def _clip(number: Number, low: int, high: Number) -> Number:
    return low if high == low else smallest(largest(number, low), high)


def _schedule(items: Number, cycles: Number, threads: int) -> dict[Row, Number]:
    items, cycles = largest(items, 1), largest(cycles, 0) + _STEP_OVERHEAD
    sharing = 1 if threads == 1 else _clip(smallest(items, cycles // _LEAST_SHARE), 1, threads)
    per_thread = _clip(items * _LONGEST_SLICE // cycles, 1, _MOST_ITEMS_IN_SLICE // threads)
    at_once = smallest(per_thread * sharing, items)
    return {
        Row.THREADS: sharing,
        Row.SLICE: at_once,
        Row.GRAIN: 1 if threads == 1 else smallest((items * _LEAST_THEFT - 1) // cycles + 1, items),
        Row.CYCLES: largest(at_once * cycles // items, 1),
    }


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


class _Tabulator:
    def __init__(self, program: Program) -> None:
        self.program, self.recorder = program, Recorder()
        self.number = self.recorder.number
        self.words: list[Number] = [0] * (Table.ROWS + len(program.steps) * len(Row))
        # The sizes in a branch that is not taken may be anything.
        self.sizes = [largest(self.number(buffer.size), 0) for buffer in program.arena.buffers]
        self.offsets, self.tensor_bytes = program.arena.place(self.sizes)
        self.scratch = largest(0, *map(self.number, program.scratch_bytes))

    def column(self, field: Row) -> list[Number]:
        return self.words[Table.ROWS + field : Table.ROWS + len(self.program.steps) * len(Row) : len(Row)]

    def add_rows(self, states: int, threads: int) -> None:
        words, number, steps = self.words, self.number, self.program.steps
        first_commit = len(steps) - _committing(self.program, states)
        for index, step in enumerate(steps):
            if isinstance(step, Call):
                operands, row = step.operands, _schedule(number(step.items), number(step.cycles), threads)
                row |= {Row.KERNEL: step.kernel, Row.ITEMS: number(step.items)}
            else:
                operands, row = () if step.unless is None else (step.unless,), _schedule(1, 0, 1)
                row |= {Row.KERNEL: JUMP, Row.ITEMS: step.step}
            row |= {Row.OPERANDS: len(words), Row.OPERAND_COUNT: len(operands)}
            if index >= first_commit:
                row[Row.CYCLES] = 0  # No pause may leave the states half written.
            for field, word in row.items():
                words[Table.ROWS + index * len(Row) + field] = word
            for operand in operands:
                if isinstance(operand, Address):
                    start = self.offsets[operand.index] if operand.base == "arena" else 0
                    words += _base(self.program, operand), start + number(operand.offset)
                else:
                    words += Base.ZERO, number(operand)

    def add_head(self) -> None:
        words, steps = self.words, self.program.steps
        words[Table.STEPS], words[Table.SHAPES] = len(steps), len(words)
        words += [self.number(dim) for x in (*self.program.sources, *self.program.outputs) for dim in x.shape]
        words[Table.THREADS] = largest(1, *self.column(Row.THREADS))
        if not any(isinstance(step, Jump) and step.step <= index for index, step in enumerate(steps)):
            cycles = sum(largest(self.number(step.cycles), 0) for step in steps if isinstance(step, Call))
            words[Table.IS_BRIEF] = smallest(_BRIEF_CALL // (cycles + 1), 1)
        # Whole pages apart, so that no thread's prefetching takes lines that another is writing.
        words[Table.OPERANDS_AT] = _round_up(self.tensor_bytes, _PAGE)
        operand_bytes = _round_up(8 * largest(0, *self.column(Row.OPERAND_COUNT)), 128)
        words[Table.SCRATCH_AT] = words[Table.OPERANDS_AT] + operand_bytes
        words[Table.SCRATCH_BYTES] = _round_up(self.scratch, _PAGE)
        words[Table.ARENA_BYTES] = words[Table.SCRATCH_AT] + words[Table.SCRATCH_BYTES] * words[Table.THREADS] + SLACK

    def measures(self) -> list[Number]:
        arrays = [*self.program.sources, *self.program.outputs]
        shapes = [list(map(self.number, tensor.shape)) for tensor in arrays]
        # As in the verifier and in NumPy, an empty axis does not excuse the others.
        elements = [math.prod([largest(size, 1) for size in shape]) for shape in shapes]
        claimed = [count * tensor.dtype.itemsize for count, tensor in zip(elements, arrays, strict=True)]
        elements += [size // b.itemsize for size, b in zip(self.sizes, self.program.arena.buffers, strict=True)]
        return [
            smallest(0, *itertools.chain(*shapes)),
            largest(self.scratch, *self.sizes, *claimed),
            largest(0, *elements),
            self.tensor_bytes + sum(claimed),
            self.words[Table.ARENA_BYTES] + sum(claimed),
        ]


def layout_of(program: Program, states: int, threads: int) -> Layout:
    """The layout for at most this many threads, of a program whose last sources are states."""
    tabulator = _Tabulator(program)
    tabulator.add_rows(states, threads)
    tabulator.add_head()
    words, recorder = tabulator.words, tabulator.recorder
    open_words = {place: word.place for place, word in enumerate(words) if isinstance(word, Term)}
    return Layout(
        words=np.array([0 if isinstance(word, Term) else as_word(word) for word in words], np.int64),
        formulas=recorder.formulas,
        open_places=np.array(list(open_words), np.intp),
        open_registers=np.array(list(open_words.values()), np.intp),
        measures=np.array(list(map(recorder.place, tabulator.measures())), np.intp),
        arena=program.arena,
        slack=SLACK,
    )
