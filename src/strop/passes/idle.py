"""Dropping the channels that no result depends on.

Training with weight decay, and pruning, leave channels whose weights are all zero. A channel is idle if every layer
that mixes channels either gives it no weight or finds it zero. It then goes from all the tensors that carry it.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from strop.graph import Array, Graph, Node, Quantization, TensorType, Value
from strop.graph.dims import ceil_div
from strop.graph.evaluate import evaluate_node
from strop.ops.contraction import Contraction, Conv, MatMul
from strop.ops.elementwise import Pointwise
from strop.ops.movement import Reshape
from strop.ops.reduction import Pool, Reduce

# Channels go in whole vectors, since a part of one costs as much.
_MULTIPLE = 16


@dataclass(eq=False)
class _Bundle:
    """Tensors whose channels correspond one to one, and the layers that read them by mixing channels."""

    tensors: list[Value]
    mixers: list[Node] = field(default_factory=list)
    is_fixed: bool = False
    kept: Array | None = None
    """The channels that stay, unless all do."""


def _has_weights(node: Node) -> bool:
    is_layer = isinstance(node.op, Conv) or (isinstance(node.op, MatMul) and node.inputs[1].rank == 2)
    return is_layer and all(value.constant is not None and value.type.size != 0 for value in node.inputs[1:])


def _mixes(node: Node) -> bool:
    return _has_weights(node) and (not isinstance(node.op, Conv) or node.op.groups == 1)


def _carried(node: Node) -> list[Value]:
    """The inputs whose channels are those of the output, if the node treats each channel alone."""
    op, first = node.op, node.inputs[:1]
    if len(node.outputs) != 1 or not (channels := node.output.shape[-1:]):
        return []
    if isinstance(op, Pointwise):
        if any(value.shape[-1:] not in ((), (1,), channels) for value in node.inputs):
            return []  # A free size that only a condition ties to the channels.
        return [value for value in node.inputs if value.constant is None and value.shape[-1:] == channels]
    is_depthwise = isinstance(op, Conv) and _has_weights(node) and (op.groups,) == channels and op.groups > 1
    keeps = is_depthwise or isinstance(op, Pool | Reshape | Reduce)
    return first if keeps and first[0].shape[-1:] == channels else []


def _bundles(graph: Graph) -> dict[Value, _Bundle]:
    bundles = {value: _Bundle([value]) for node in graph.nodes for value in (*node.inputs, *node.outputs)}
    fixed = [*graph.sources, *graph.results]
    for node in graph.nodes:
        if _mixes(node):
            bundles[node.inputs[0]].mixers.append(node)
            continue
        carried = _carried(node)
        fixed += [value for value in node.inputs if value not in carried] + ([] if carried else node.outputs)
        for value in carried:
            small, large = sorted((bundles[value], bundles[node.output]), key=lambda bundle: len(bundle.tensors))
            if small is not large:
                large.tensors += small.tensors
                large.mixers += small.mixers
                bundles.update(dict.fromkeys(small.tensors, large))
    fixed += [value for value in bundles if value.constant is not None or value.type.is_per_axis]
    for value in filter(bundles.__contains__, fixed):
        bundles[value].is_fixed = True
    return bundles


def _links(node: Node) -> Array:
    """[output channels, input channels of a group]: whether any weight joins the two."""
    w = node.inputs[1]
    is_used = np.asarray(w.constant != (w.quantization.spread(w.rank)[1].astype(w.dtype) if w.quantization else 0))
    return is_used.T if isinstance(node.op, MatMul) else np.asarray(is_used.any(tuple(range(1, w.rank - 1))))


def _without_data(node: Node) -> Array:
    """What each channel of a layer is where its products are all zero."""
    op, output, biases = node.op, node.output.encoding, node.inputs[2:]
    assert isinstance(op, Contraction)
    if not biases or (bias := biases[0].constant) is None:
        return np.zeros(int(node.output.shape[-1]))
    if not op.is_integer(node):
        return output.decode(output.encode(biases[0].encoding.decode(bias)))
    steps = op.integer_bias(node, bias).astype(np.float32) * op.multiplier(node)
    return output.decode(output.round(steps) if output.quantization else output.encode(steps))


def _levels_of(node: Node, levels: dict[Value, Array]) -> Array | None:
    """For each channel of a node's output, the one number that it always holds; NaN if it varies."""
    carried = _carried(node)
    if _has_weights(node) and (carried or _mixes(node)):
        links, live = _links(node), np.asarray(levels.get(node.inputs[0], np.nan) != 0)
        varies = (links & (live[..., None] if carried else live)).any(1)
        return None if varies.all() else np.where(varies, np.nan, _without_data(node))
    if not carried or not all(value in levels for value in carried):
        return None
    if not isinstance(node.op, Pointwise):
        has_elements = all(isinstance(size, int) and size > 0 for size in carried[0].shape[1:])
        keeps_zeros = isinstance(node.op, Reshape) or (isinstance(node.op, Reduce) and has_elements)
        return np.where(levels[carried[0]] == 0, 0, np.nan) if keeps_zeros else None
    arrays = []
    for value in node.inputs:
        if value in carried:
            arrays.append(value.encoding.encode(np.nan_to_num(levels[value])))
        elif value.constant is not None and set(value.shape[:-1]) <= {1} and not value.type.is_per_axis:
            arrays.append(value.constant.reshape(-1))
        else:
            return None
    flat = Node(node.op, node.inputs, [Value(node.output.type.with_shape(node.output.shape[-1:]))])
    varies = ~np.isfinite([levels[value] for value in carried]).all(0)
    return np.where(varies, np.nan, node.output.encoding.decode(evaluate_node(flat, arrays, {})[0]))


def _taken(value: Value, channels: Array | None, axis: int) -> Value:
    if channels is None or value.constant is None or value.rank == 0 or value.shape[axis] == 1:
        return value
    array, quantization = value.constant.take(channels, axis), value.quantization
    if quantization and quantization.axis == axis % value.rank:
        quantization = Quantization(quantization.scale[channels], quantization.zero_point[channels], quantization.axis)
    return Value(TensorType(array.shape, array.dtype, quantization), value.name, constant=array)


def _narrow(node: Node, bundles: dict[Value, _Bundle]) -> None:
    """Fit a node's constants and attributes to the channels that are kept."""
    op, kept = node.op, bundles[node.output].kept
    if isinstance(op, Contraction):
        x, w, *biases = node.inputs
        w = _taken(w, kept, op.channel_axis(w.rank))
        if _mixes(node):
            w = _taken(w, bundles[x].kept, 0 if isinstance(op, MatMul) else -1)
        elif isinstance(op, Conv) and kept is not None:
            node.op = replace(op, groups=len(kept))
        node.inputs = [x, w, *(_taken(bias, kept, 0) for bias in biases)]
    elif kept is not None:
        node.inputs = [_taken(value, kept, -1) for value in node.inputs]
        node.op = Reshape((*op.shape[:-1], len(kept))) if isinstance(op, Reshape) else op


def drop_idle_channels(graph: Graph) -> None:
    bundles = _bundles(graph)
    nodes = [node for node in graph.nodes if _mixes(node) or _carried(node)]
    free = [node for node in nodes if not bundles[node.output].is_fixed]
    levels: dict[Value, Array] = {}
    for node in free:
        if node.output.encoding.is_real and (found := _levels_of(node, levels)) is not None:
            levels[node.output] = found
    # From the end, since the weights of a channel that is dropped need no inputs.
    for bundle in reversed(dict.fromkeys(bundles[node.output] for node in free)):
        is_needed = np.zeros(int(bundle.tensors[0].shape[-1]), bool)
        for mixer in bundle.mixers:
            links, outputs = _links(mixer), bundles[mixer.output].kept
            is_needed |= (links if outputs is None else links[outputs]).any(0) & (levels.get(mixer.inputs[0], 1) != 0)
        if (count := max(ceil_div(int(is_needed.sum()), _MULTIPLE), 1) * _MULTIPLE) < len(is_needed):
            bundle.kept = np.sort(np.argsort(~is_needed, kind="stable")[:count])
    for node in nodes:
        _narrow(node, bundles)
    for node in free:
        if (kept := bundles[node.output].kept) is not None:
            node.output.type = node.output.type.with_shape((*node.output.shape[:-1], len(kept)))
