"""Which kernel family serves which operator."""

import numpy as np

from strop.backends.cpu.kernels import (
    assemble,
    attention,
    blocks,
    determinant,
    extremes,
    fourier,
    gather,
    matmul,
    nonzero,
    normalize,
    recurrent,
    reduce,
    regions,
    resize,
    scan,
    sort,
    sources,
    suppress,
)
from strop.backends.cpu.kernels import map as map_kernels
from strop.backends.cpu.kernels.kernel import Family
from strop.backends.cpu.targets import Target
from strop.graph import Node
from strop.ops.bitcast import Bitcast
from strop.ops.contraction import Contraction
from strop.ops.control import If, While
from strop.ops.loops import StackingLoop
from strop.ops.movement import Reshape
from strop.ops.reduction import Pool
from strop.plan.legalize import obstacle

# Chains take every layer of these kinds but the products of two run-time operands.
_LAYERS = Family((Contraction, Pool), matmul.generate, lambda node, target: obstacle(node), rules=matmul.RULES)
FAMILIES: tuple[Family, ...] = (
    _LAYERS,
    map_kernels.FAMILY,
    assemble.FAMILY,
    attention.FAMILY,
    blocks.FAMILY,
    determinant.FAMILY,
    extremes.FAMILY,
    fourier.FAMILY,
    gather.FAMILY,
    nonzero.FAMILY,
    normalize.FAMILY,
    recurrent.FAMILY,
    reduce.FAMILY,
    regions.FAMILY,
    resize.FAMILY,
    scan.FAMILY,
    sort.FAMILY,
    sources.FAMILY,
    suppress.FAMILY,
)
RULES = tuple(rule for family in FAMILIES for rule in family.rules)


def family_of(node: Node) -> Family | None:
    return next((family for family in FAMILIES if isinstance(node.op, family.operators)), None)


def declines(node: Node, target: Target) -> str | None:
    """Why no kernel can run the node; None if one can."""
    if node.op.defines:
        return "a size depends on its data"
    for value in node.inputs + node.outputs:
        if value.dtype.kind not in "biuf" and not (value.encoding.is_half or value.dtype == np.bool_):
            return f"no kernel takes {value.dtype}"
        if value.type.is_per_axis and value.constant is None:
            return "only constants may be quantized per axis"
    if isinstance(node.op, If | While | StackingLoop):
        reasons = (declines(inner, target) for subgraph in node.op.subgraphs for inner in subgraph.nodes)
        return next(filter(None, reasons), None)
    if isinstance(node.op, Reshape | Bitcast):
        return None
    family = family_of(node)
    return family.declines(node, target) if family else f"there is no kernel for {node.op.name}"
