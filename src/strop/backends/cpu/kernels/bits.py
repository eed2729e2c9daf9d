"""A vector's truths as the bits of a word, so that scalar code visits only the lanes that matter."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Emitter, Index, Var
from strop.backends.cpu.emit.values import INDEX


def word_of(truths: Var) -> Var:
    """Bit `n` is lane `n`, of at most 64."""
    k, kind = truths.k, f"i{truths.lanes}"
    if truths.lanes == 1:
        return truths.to(INDEX)
    bits = k.pure(f"bitcast {truths} to {kind}", INDEX)
    return bits if truths.lanes == 64 else k.pure(f"zext {kind} {bits.ref} to i64", INDEX)


def lowest_bit(word: Var) -> Var:
    return word.k.call("llvm.cttz.i64", word, word, word.k.full(False, bool))


def set_bits(k: Emitter, word: Var, carry: list[Any]) -> Iterator[Var]:
    """A loop over the numbers of the bits that are set, from the lowest."""
    state = [word, *carry]
    for _ in k.repeat(lambda: state[0] != 0, state):
        carry[:] = state[1:]
        yield lowest_bit(state[0])
        state[:] = state[0] & state[0] - 1, *carry
    carry[:] = state[1:]


def ordered(bits: Var) -> Var:
    """Between a float's bits and a signed integer that sorts like it, either way."""
    return bits ^ (bits >> 8 * bits.dtype.itemsize - 1 & int(np.iinfo(bits.dtype).max))


def lanes_before(k: Emitter, count: Index, lanes: int) -> Index:
    """A word with a bit for each of the first `count` lanes, of fewer than 64."""
    return (1 << count) - 1 if isinstance(count, int) else (k.full(1) << k.min(count, lanes)) - 1
