"""Running a float model on samples, to learn each tensor's range and each layer's rounding drift."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import strop
from strop.graph import Array, InputError, Node, Value
from strop.ops import Builder
from strop.ops.contraction import Contraction
from strop.tools.quantize.plan import Plan
from strop.tools.quantize.ranges import Histogram, Range
from strop.tools.quantize.recipe import Recipe
from strop.tools.samples import Progress, Samples


@dataclass
class Calibration:
    """`drifts` says by how much, on average, rounding a layer's weights lowers each of its output channels."""

    ranges: dict[Value, Range]
    drifts: dict[Node, Array] = field(default_factory=dict)


def _drift(g: Builder, node: Node, recipe: Recipe) -> Value:
    """The layer on what rounding takes from its weights, summed by channel."""
    x, weights = node.inputs[0], node.inputs[1].constant
    assert weights is not None and isinstance(node.op, Contraction)
    encoding = recipe.weights(weights, node.op.channel_axis(weights.ndim))
    lost = g.apply(node.op, x, g.constant(weights - encoding.decode(encoding.encode(weights))))
    return g.reduce("mean", lost, range(lost.rank - 1))


def calibrate(
    plan: Plan, recipe: Recipe, samples: Samples, options: Mapping[str, Any], progress: Progress | None = None
) -> Calibration:
    """One pass over the samples, which keeps a histogram per tensor and nothing per sample."""
    graph, g = plan.graph, Builder()
    sources = {value: plan.range_source(value) for value in plan.rounded}
    needed = set(sources.values())
    ordered = (value for node in graph.nodes for value in (*node.inputs, *node.outputs))
    seen = {value: Histogram() for value in (*graph.inputs.values(), *ordered, *graph.results) if value in needed}
    corrected = [node for node in graph.nodes if node in plan.layers and isinstance(node.op, Contraction)]
    drifts = {node: _drift(g, node, recipe) for node in corrected if recipe.bias_correction}
    if not seen and not drifts:
        return Calibration({})
    probes = {str(index): value for index, value in enumerate([*seen, *drifts.values()])}
    model = strop.compile(replace(graph, nodes=graph.nodes + g.nodes, outputs=probes), **options)
    totals = {node: np.zeros(int(node.output.shape[-1])) for node in drifts}
    count = 0
    for origin, feeds in samples.named(progress):
        arrays = list(model.run(feeds).values())
        for (value, histogram), array in zip(seen.items(), arrays, strict=False):
            try:
                histogram.add(array, count=recipe.ranges != "min-max")
            except ValueError as error:
                name = repr(value.name) if value.name else f"the result of {value.producer!r}"
                raise InputError(f"{origin}: {name} has no range, as {error}") from None
        for total, array in zip(totals.values(), arrays[len(seen) :], strict=True):
            total += np.where(np.isfinite(array), array, 0)  # A layer with no rows has no mean.
        count += 1
    ranges = {value: recipe.range_of(histogram) for value, histogram in seen.items()}
    return Calibration(
        {value: ranges[source] for value, source in sources.items()},
        {node: total / count for node, total in totals.items()},
    )
