"""Counting and finding the elements that are not zero, 64 at a time as the bits of a word."""

from collections.abc import Iterator
from typing import Any

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.emit.values import INDEX
from strop.backends.cpu.kernels.bits import lowest_bit, word_of
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine
from strop.backends.cpu.kernels.sweep import as_bits, unravel
from strop.backends.cpu.targets import Target
from strop.graph import Node, Value
from strop.ops.indexing import CountNonZero, FindNonZero
from strop.plan.fusion import Group

_WORD = 64


def _is_set(source: Pointer, lanes: int) -> Var:
    """By the bits, less a float's sign, since comparing would take denormals for zero."""
    bits = as_bits(source).load(lanes)
    return (bits << 1 if source.dtype.kind == "f" else bits) != 0


def _words(k: Kernel, x: Value, carry: list[Any]) -> Iterator[tuple[Index, Var]]:
    """The position of each run of elements, and a bit for each of them."""
    source, length = k.input(x), k.size(x.type.size)
    whole = length - length % _WORD
    for start in k.range(0, whole, _WORD, carry):
        yield start, word_of(_is_set(source + start, _WORD))
    rest = [k.full(0)]
    for at in k.range(whole, length, carry=rest):
        rest[0] |= _is_set(source + at, 1).to(INDEX) << at - whole
    yield whole, rest[0]


def _count(node: Node, machine: Machine) -> Kernel:
    (x,) = node.inputs
    k = Kernel(machine, "count nonzero", cycles=x.type.nbytes // machine.target.vector_bytes)
    total = [k.full(0)]
    for _, word in _words(k, x, total):
        total[0] += k.intrinsic("ctpop", word)
    k.output(node.output).store(total[0])
    return k


def _find(node: Node, op: FindNonZero, machine: Machine) -> Kernel:
    (x,) = node.inputs
    cycles = x.type.nbytes // machine.target.vector_bytes + 2 * node.output.type.size
    k = Kernel(machine, "find nonzero", cycles=cycles)
    found = [k.full(0)]
    for start, word in _words(k, x, found):
        # Another thread may have changed the caller's array since it was counted.
        stop, left = k.min(found[0] + k.intrinsic("ctpop", word), k.size(op.count)), [word]
        for row in k.range(found[0], stop, carry=left):
            position = lowest_bit(left[0]) + start
            for axis, index in enumerate(unravel(k, position, x.shape)):
                (k.output(node.output) + row * x.rank + axis).store(k.index(index))
            left[0] &= left[0] - 1
        found[0] = stop
    return k


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    return [_find(node, node.op, machine) if isinstance(node.op, FindNonZero) else _count(node, machine)]


def _declines(node: Node, target: Target) -> str | None:
    encoding = node.inputs[0].encoding
    return None if encoding.decoded == encoding.dtype else f"there is no kernel to find zeros in {encoding}"


FAMILY = Family((CountNonZero, FindNonZero), _generate, _declines, takes_tail=False)
