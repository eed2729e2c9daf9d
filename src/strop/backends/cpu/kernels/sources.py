"""Operators without inputs: counting, sizes and random numbers."""

import zlib

import numpy as np

from strop.backends.cpu.emit import Var
from strop.backends.cpu.kernels.epilogue import Epilogue
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine
from strop.backends.cpu.kernels.map import map_cycles, vector_plan
from strop.backends.cpu.kernels.sweep import Sweep
from strop.graph import TensorType, Value
from strop.graph.dims import product
from strop.ops.noise import draw, key_of, scrambled
from strop.ops.random import Random
from strop.ops.sizes import Iota, Sizes
from strop.plan.fusion import Group
from strop.plan.tails import columns_axis


def _fresh_key(key: Value, group: Group, machine: Machine) -> Kernel:
    """From the processor's clock, and from what sets this layer apart from one that runs within the same tick."""
    k = Kernel(machine, "random key")
    address = k.define(f"ptrtoint {k.output(group.output)} to i64", np.dtype(np.int64))
    clock = k.call("llvm.readcyclecounter", address, pure=False)
    layer = zlib.crc32(repr(group.layers).encode())
    first = scrambled(scrambled(clock.to(np.uint32)) ^ address.to(np.uint32))
    k.output(key).store(k.concat([first, scrambled(first + (clock >> 32).to(np.uint32) + layer)]))
    return k


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None
    op, shape, axis, steps = group.head.op, group.output.shape, columns_axis(group), []
    key = Value(TensorType((2,), np.uint32))
    if isinstance(op, Random) and op.seed is not None:
        key.constant = np.array(key_of(op.seed), np.uint32)
    elif isinstance(op, Random):
        steps.append(_fresh_key(key, group, machine))
    lanes = min(vector_plan(group, machine.target)[0], machine.target.lanes())
    sweep = Sweep((), product(shape[:axis]), product(shape[axis:]), lanes)
    cycles = map_cycles(group, machine.target, 50 if isinstance(op, Random) else 2)
    k = Kernel(machine, op.name.lower(), items=sweep.items, cycles=cycles)
    epilogue, encoding = Epilogue(k, group, axis), group.head.output.encoding
    if isinstance(op, Sizes):
        sizes = k.local(np.int64, len(op.elements) + lanes)
        for at, size in enumerate(op.elements):
            (sizes + at).store(k.index(k.size(size)))
    for batch in sweep.batches(k):
        (place,) = batch.places
        first = k.index(place.row * k.size(sweep.columns) + place.column)
        result: Var = first.to(np.uint32) + k.vector(range(lanes), np.uint32)
        if isinstance(op, Random):
            result = draw(k.math, op.distribution, result, [(k.input(key) + word).load() for word in range(2)])
        elif isinstance(op, Sizes):
            result = (sizes + first).load(lanes)
        epilogue.store([result.to(encoding.decoded)], batch.places)
    return [*steps, k]


FAMILY = Family((Iota, Sizes, Random), _generate)
