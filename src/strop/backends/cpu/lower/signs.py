"""Storing 8-bit tensors with the sign that the target multiplies, so that products read them in place."""

import numpy as np

from strop.backends.cpu.kernels.bands.layers import is_banded
from strop.backends.cpu.targets import Target
from strop.graph import Encoding, Graph, Node, Quantization
from strop.ops.elementwise import Elementwise
from strop.ops.reduction import Pool, Reduce


def _sees_real_numbers(node: Node) -> bool:
    """Whether a node's result depends on what codes stand for, and not on the codes."""
    if isinstance(node.op, Pool | Reduce) and node.op.function in ("max", "min"):
        return False  # These are fastest where their input and result share an encoding.
    return is_banded(node) or isinstance(node.op, Elementwise | Reduce)


def match_signs(graph: Graph, target: Target) -> None:
    """Edit a graph's inner tensors. Moving codes and zero point by 128 together changes no number."""
    wanted = next((dot.data for dot in (*target.product_dots, *target.integer_dots) if dot.data.itemsize == 1), None)
    if wanted is None:
        return
    users, results = graph.users(), set(graph.results)
    for node in filter(_sees_real_numbers, graph.nodes):
        x = node.output
        if x.quantization is None or x.dtype.itemsize > 1 or x.dtype == wanted or x.type.is_per_axis or x in results:
            continue
        if all(map(_sees_real_numbers, users[x])) and any(map(is_banded, users[x])):
            zero = x.quantization.zero_point + int(np.iinfo(wanted).min) - int(np.iinfo(x.dtype).min)
            x.type = x.type.with_encoding(Encoding(wanted, Quantization(x.quantization.scale, zero)))
