"""Random numbers as a function of a key and a counter, so that every backend and thread count draws the same ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def key_of(seed: int) -> tuple[int, ...]:
    """Two 32-bit words, unrelated even for neighbouring seeds."""
    return tuple(np.random.SeedSequence(seed % 2**64).generate_state(2).tolist())


def scrambled(word: Any) -> Any:
    """A permutation of the uint32 numbers in which each bit of the result depends on all of the argument's."""
    word = (word ^ word >> 16) * 0x7FEB352D
    word = (word ^ word >> 15) * 0x846CA68B
    return word ^ word >> 16


def draw(m: Any, distribution: str, counters: Any, key: Sequence[Any]) -> Any:
    """One float32 per uint32 counter: `uniform` in [0, 1), or standard `normal`."""
    mixed = scrambled(counters + key[0]) ^ key[1]

    def uniform(word: Any) -> Any:
        return m.cast(m.cast(scrambled(word) >> 8, np.int32), np.float32) * 2.0**-24

    if distribution == "uniform":
        return uniform(mixed)
    return m.sqrt(-2 * m.log(1 - uniform(mixed))) * m.cos(2 * math.pi * uniform(scrambled(~mixed)))  # Box and Muller
