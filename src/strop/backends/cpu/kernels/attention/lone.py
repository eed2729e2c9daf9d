"""Attention for one query at a time, as in decoding. Vectors lie along the depth, and nothing is packed."""

import operator

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.emit.transcendental import exp_of_negative
from strop.backends.cpu.kernels.attention.problem import LOWEST, Problem
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.lines import OneLine
from strop.backends.cpu.kernels.sweep import offset_of, spans
from strop.graph import FLOAT32

_SUMS_AT_ONCE = 8


def attend_alone(k: Kernel, problem: Problem, epilogue: Epilogue, batch: Index, head: Index, query: Index) -> None:
    lanes, length, shared = k.target.lanes(), k.size(problem.length), problem.key_head(k, head)
    scores = k.scratch(np.float32, problem.length + lanes)
    _score(k, problem, scores, batch, head, query)
    line = OneLine(k, FLOAT32, [(length, 1)], lanes, scores, 1)

    def share(score: Var, at: Index, top: Var) -> Var:
        (scores + at).store(power := exp_of_negative(k.math, score - top))
        return power

    tops = [k.max(top, LOWEST) for top in line.fold(lambda score, _: score, k.max, k.full(-np.inf, np.float32))]
    factor = problem.inverse(k, *line.fold(share, operator.add, k.full(0, np.float32), tops))
    for start, vectors in spans(k, problem.values.depth, lanes, _SUMS_AT_ONCE):
        sums = [k.full(0, np.float32, lanes)] * len(vectors)
        for key in k.range(length, carry=sums):
            weight, row = (scores + key).load(), problem.values.row(k, batch, key, shared) + start
            for slot, (at, count) in enumerate(vectors):
                sums[slot] = k.fma(load_real(k, row + at, problem.values.encoding, lanes, count), weight, sums[slot])
        places = [Place(problem.output_row(k, batch, query, head), start + at, count) for at, count in vectors]
        epilogue.store([total * factor for total in sums], places)


def _score(k: Kernel, problem: Problem, scores: Pointer, batch: Index, head: Index, query: Index) -> None:
    q, keys, lanes, shared = problem.q, problem.keys, k.target.lanes(), problem.key_head(k, head)
    scaled = k.scratch(np.float32, q.depth + lanes)
    for at, ((_, count),) in spans(k, q.depth, lanes):
        (scaled + at).store(
            load_real(k, q.row(k, batch, query, head) + at, q.encoding, lanes, count) * problem.op.scale
        )
    for key in k.range(k.size(problem.length)):
        line = OneLine(k, keys.encoding, [(keys.depth, 1)], lanes, keys.row(k, batch, key, shared), _SUMS_AT_ONCE)

        def term(stored: Var, at: Index, line: OneLine = line) -> Var:
            return line.real(stored) * (scaled + at).load(stored.lanes)

        score = problem.capped(k, *line.fold(term, operator.add, k.full(0, np.float32)))
        if problem.mask is not None:
            source = k.input(problem.mask) + offset_of(k, [batch, head, query, key], problem.mask_strides)
            score += load_real(k, source, problem.mask.encoding, 1)
        (scores + key).store(score)
