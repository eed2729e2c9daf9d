"""Whatever a model calls its tensors, layers and sizes, none of it reaches generated code."""

import pytest

from strop.backends.cpu import lower as cpu
from strop.backends.cpu.kernels.kernel import Machine as CpuMachine
from strop.backends.cpu.targets import choose_target
from strop.backends.gpu import lower as gpu
from strop.backends.gpu.families import family_of
from strop.backends.gpu.kernels.kernel import Machine as GpuMachine
from strop.backends.gpu.record import MALI_LIKE
from strop.graph.dims import symbol
from tests.cpu import kernel_cases, layer_cases

MARK = "marked"
DRAWN = {family: cases for cases in (kernel_cases, layer_cases) for family in cases.FAMILIES}


def marked(family, seed):
    graph = DRAWN[family].draw(family, seed)[0]
    sizes = set().union(*(node.symbols() for node in graph.nodes))
    graph = graph.copy({name: symbol(f'{MARK} "*/\n{name}') for name in sizes})
    for node in graph.nodes:
        node.layers = (MARK,)
        for value in node.inputs + node.outputs:
            value.name = MARK
    graph.inputs = {MARK + name: value for name, value in graph.inputs.items()}
    graph.outputs = {MARK + name: value for name, value in graph.outputs.items()}
    return graph


@pytest.mark.parametrize("family", DRAWN)
def test_names_are_absent_from_kernels(family):
    target, sources = choose_target(None), []
    for graph in (marked(family, seed) for seed in range(3)):
        if not any(cpu.declines(node, target) for node in graph.nodes):
            sources.append(cpu.lower(graph, CpuMachine(target)).module)
        is_fixed = all(value.type.is_static for value in graph.sources)  # The GPU's kernels are made per shape.
        if is_fixed and all(family_of(node) and not family_of(node).declines(node) for node in graph.nodes):
            sources.append(gpu.lower(*gpu.Plan(graph).specialize({}), GpuMachine(MALI_LIKE, False)).source)
    assert sources and MARK not in "".join(sources)
