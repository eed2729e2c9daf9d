"""Keeping the fewest, most sensitive layers in float for an error bound to hold."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

import strop
from strop.graph import Graph, InputError, Node
from strop.tools.closeness import Closeness
from strop.tools.quantize.calibration import Calibration
from strop.tools.quantize.recipe import Recipe
from strop.tools.quantize.rewrite import SWITCHES, switched_graph
from strop.tools.samples import Progress, Samples

_RANKING_SAMPLES = 8


def by_sensitivity(
    graph: Graph,
    layers: Sequence[Node],
    recipe: Recipe,
    calibration: Calibration,
    samples: Samples,
    options: Mapping[str, Any],
    progress: Progress | None = None,
) -> list[Node]:
    """The layers in order of the error that each causes in the outputs when it alone is integer, largest first."""
    model = strop.compile(switched_graph(graph, layers, recipe, calibration), **options)
    spread = Samples(list(samples.items)[:: max(len(samples.items) // _RANKING_SAMPLES, 1)], samples.reader)
    chosen = list(islice(spread, _RANKING_SAMPLES))

    def outputs(integer: int | None) -> list[dict[str, Any]]:
        stream = model.stream()
        return [stream.run({**feeds, SWITCHES: np.arange(len(layers)) == integer}) for feeds in chosen]

    expected, errors = outputs(None), {}
    for index, layer in enumerate(layers):
        sums = {name: Closeness() for name in graph.outputs}
        for actual, wanted in zip(outputs(index), expected, strict=True):
            for name, closeness in sums.items():
                closeness.add(actual[name], wanted[name])
        errors[layer] = max(closeness.error for closeness in sums.values())
        if progress:
            progress(index + 1, len(layers))
    return sorted(layers, key=lambda layer: -errors[layer])


def within_bound(ranked: Sequence[Node], error_of: Callable[[Sequence[Node]], float], bound: float) -> Sequence[Node]:
    """A long tail of `ranked` whose measured error is within the bound, given that the whole of it is not."""
    too_few, enough = 0, len(ranked)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if error_of(ranked[middle:]) <= bound else (middle, enough)
    if enough == len(ranked):
        raise InputError(
            f"no layer can be quantized within an error of {bound:g}: the least sensitive one alone gives "
            f"{error_of(ranked[-1:]):.3g}. Allow more error, or try the int16 scheme"
        )
    return ranked[enough:]
