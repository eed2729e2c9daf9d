"""Attention in one kernel, which never holds the whole matrix of scores."""

from strop.backends.cpu.emit import Var
from strop.backends.cpu.kernels.attention.lone import attend_alone
from strop.backends.cpu.kernels.attention.problem import Problem
from strop.backends.cpu.kernels.attention.tiles import QueryBlocks, block_rows
from strop.backends.cpu.kernels.epilogue import Epilogue
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32
from strop.backends.cpu.kernels.sweep import unravel
from strop.backends.cpu.targets import Target
from strop.graph import Node
from strop.graph.dims import ceil_div, is_static, product
from strop.ops.attention import Attention
from strop.plan.fusion import Group

_FEW_QUERIES = 3
"""Up to this many would not repay the packing of keys and values."""


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None
    problem = Problem(group.head)
    item_shape = (problem.batch, problem.heads, ceil_div(problem.queries, block_rows(problem.queries)))
    work = group.output.type.size // problem.values.depth * problem.length * (problem.q.depth + problem.values.depth)
    k = Kernel(machine, "attention", items=product(item_shape), cycles=work // machine.target.lanes())
    k.multiply_adds = work
    epilogue, queries, rows = Epilogue(k, group), k.size(problem.queries), block_rows(problem.queries)
    are_few = (queries <= _FEW_QUERIES) | (k.size(problem.length) == 0)
    if are_few is not False:
        with k.when(are_few):
            for item in k.each_item():
                batch, head, part = unravel(k, item, item_shape)
                for query in k.range(part * rows, k.min(part * rows + rows, queries)):
                    attend_alone(k, problem, epilogue, batch, head, query)
    if are_few is not True:
        with k.when(~are_few if isinstance(are_few, Var) else True):
            QueryBlocks(k, problem, epilogue).emit(item_shape)
    return [k]


def _declines(node: Node, target: Target) -> str | None:
    if not is_static(x.shape[3] for x in node.inputs[:3]):
        return "the depth of a head must be fixed"
    return declines_but_float32(node, target)


FAMILY = Family((Attention,), _generate, _declines)
