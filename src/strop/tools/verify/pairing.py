"""Finding which tensors of two files of one network are the same tensor.

Converters and quantizers rename, add and drop nodes, but keep the number of products before a tensor, and its shape
but for axes of size 1. Among the tensors that agree in those, a shared name decides, and then the contents.
"""

from collections import defaultdict
from collections.abc import Mapping

from strop.graph import Array, Graph, Node, Value
from strop.ops.contraction import Contraction
from strop.passes.patterns import is_conversion
from strop.tools.closeness import Closeness
from strop.tools.quantize.plan import is_clip

# Tensors further apart than this are a pair only if they have a name or an operator in common.
_UNRELATED = 0.5
_COMPARED_ELEMENTS = 4096


def landmarks(graph: Graph) -> list[Value]:
    """The real results of computing nodes. Before a clip there is none, since quantizers clip by the range alone."""
    users = graph.users()

    def is_only_clipped(value: Value) -> bool:
        return bool(users[value]) and all(
            is_clip(user) or (is_conversion(user) and is_only_clipped(user.output)) for user in users[value]
        )

    nodes = (node for node in graph.nodes if node.op.subgraphs or not (node.op.moves_data or is_conversion(node)))
    return [value for node in nodes for value in node.outputs if value.encoding.is_real and not is_only_clipped(value)]


def _depths(graph: Graph) -> defaultdict[Value, int]:
    depths: defaultdict[Value, int] = defaultdict(int)
    for node in graph.nodes:
        depth = max((depths[value] for value in node.inputs), default=0) + isinstance(node.op, Contraction)
        depths.update(dict.fromkeys(node.outputs, depth))
    return depths


def _excerpt(value: Value, array: Array) -> Array:
    # An odd stride visits every channel of the usual channel counts.
    return value.encoding.decode(array).ravel()[:: array.size // _COMPARED_ELEMENTS | 1]


def _kind(value: Value) -> str:
    """The operator behind a value and its clip."""
    node: Node | None = value.producer
    assert node is not None
    return _kind(node.inputs[0]) if is_clip(node) and node.inputs[0].producer else node.op.name


def pair_up(
    graph: Graph, tensors: Mapping[Value, Array], copy: Graph, copied: Mapping[Value, Array]
) -> dict[Value, Value]:
    """For those of the copy's tensors that have one, their counterpart in the original, in the original's order."""
    groups: defaultdict[object, tuple[dict[Value, Array], dict[Value, Array]]] = defaultdict(lambda: ({}, {}))
    for side, (depths, arrays) in enumerate([(_depths(graph), tensors), (_depths(copy), copied)]):
        for value, array in arrays.items():
            groups[depths[value], array.squeeze().shape][side][value] = _excerpt(value, array)
    partners: dict[Value, Value] = {}
    for olds, news in groups.values():
        offers = []
        for old, expected in olds.items():
            for new, actual in news.items():
                error, is_namesake = Closeness().add(actual, expected).error, bool(old.name) and old.name == new.name
                if error < _UNRELATED or is_namesake or _kind(old) == _kind(new):
                    offers.append((not is_namesake, error, old, new))
        taken: set[Value] = set()
        for *_, old, new in sorted(offers, key=lambda offer: offer[:2]):
            if old not in partners and new not in taken:
                partners[old] = new
                taken.add(new)
    return {partners[old]: old for old in tensors if old in partners}
