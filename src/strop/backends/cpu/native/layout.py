"""A program's table with its sizes left open, and binding those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from strop.backends.cpu.native.records import LARGEST_WORD, Table
from strop.graph import Array, RunError
from strop.graph.formulas import Formulas
from strop.graph.limits import MAX_TENSOR_BYTES, MAX_TENSOR_ELEMENTS
from strop.graph.memory import check_total
from strop.plan.memory import ArenaPlan

Calculator = Callable[[Array, Array], bool]
"""Runs the code of `Formulas` on registers in place. It gives false if a number comes near `LARGEST_WORD`."""


@dataclass
class Layout:
    """The table is `words`, but at `open_places` it has what the formulas leave in `open_registers`.

    The registers in `measures` hold the least size of an axis, the most bytes and the most elements of a tensor, the
    bytes of all tensors, and those with the threads' scratch.
    """

    words: Array
    formulas: Formulas
    open_places: Array
    open_registers: Array
    measures: Array
    arena: ArenaPlan
    slack: int

    @cached_property
    def _arrays(self) -> tuple[Array, Array] | None:
        formulas = self.formulas
        if max(map(abs, formulas.initial)) >= LARGEST_WORD:
            return None
        return np.array(formulas.code, np.int32).reshape(-1, 4), np.array(formulas.initial, np.int64)

    def _registers(self, values: Sequence[int], calculate: Calculator | None) -> Array:
        if calculate and self._arrays:
            code, registers = self._arrays[0], self._arrays[1].copy()
            for place, value in zip(self.formulas.symbol_places, values, strict=True):
                registers[place] = value
            if calculate(code, registers):
                return registers
        return np.array([as_word(number) for number in self.formulas.run(values)], np.int64)

    def bind(self, values: Sequence[int] = (), calculate: Calculator | None = None) -> Array:
        """The table for these values of the formulas' symbols."""
        registers = self._registers(values, calculate)
        least, most_bytes, most_elements, tensors, total = registers[self.measures].tolist()
        if least < 0:
            raise RunError("a tensor would have a negative size")
        if most_bytes > MAX_TENSOR_BYTES:
            raise RunError(f"a tensor would take {most_bytes:,} bytes; the limit is {MAX_TENSOR_BYTES:,}")
        check_total(tensors, "the tensors", RunError)
        if most_elements > MAX_TENSOR_ELEMENTS:
            raise RunError(f"a tensor would have {most_elements:,} elements; the limit is {MAX_TENSOR_ELEMENTS:,}")
        check_total(total, "the tensors and every thread's scratch", RunError)
        table = self.words.copy()
        table[self.open_places] = registers[self.open_registers]
        return table

    @property
    def steps(self) -> int:
        return int(self.words[Table.STEPS])


def as_word(number: int) -> int:
    return max(-LARGEST_WORD, min(number, LARGEST_WORD))
