"""Running graphs on the gpu backend, as this device would and as a Mali GPU would."""

from dataclasses import replace

import numpy as np
import pytest

from strop.backends.gpu import MALI_LIKE, GpuBackend
from strop.graph.evaluate import bind_shapes, evaluate_graph
from strop.graph.verify import verify
from strop.ops import Builder
from strop.runtime.assignment import expand_declined
from tests.cpu.harness import assert_agrees

both_records = pytest.mark.parametrize("record", ["own", "mali"])


def backend_for(record):
    """The Mali-like one also does without exact division, which OpenCL leaves optional."""
    backend = GpuBackend(record=MALI_LIKE if record == "mali" else None)
    if record == "mali":
        backend.device = replace(backend.device, divides_exactly=False)
    return backend


def compute(graph, arrays, record="own"):
    verify(graph)
    backend, bindings = backend_for(record), {}
    graph = expand_declined(graph.copy(), [backend])
    assert not [reason for node in graph.nodes if (reason := backend.declines(node))]
    bind_shapes(graph.sources, arrays, bindings)
    return backend.compile(graph).run(arrays, bindings)


def check(graph, arrays, record, **options):
    """The differential harness, with the gpu backend in place of a CPU target."""
    pairs = zip(compute(graph, arrays, record), evaluate_graph(graph, arrays), strict=True)
    for (name, value), (actual, expected) in zip(graph.outputs.items(), pairs, strict=True):
        try:
            assert_agrees(actual, expected, value.encoding, **options)
        except AssertionError as error:
            error.add_note(f"output {name}: {[(node.op, node.inputs) for node in graph.nodes]}")
            raise


def graph_of(build, *arrays):
    g = Builder()
    return g.build(build(g, *(g.input(f"x{at}", np.shape(array), array.dtype) for at, array in enumerate(arrays))))
