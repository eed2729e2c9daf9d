"""From a graph to something that runs: optimize, assign, cut into stages and let each backend compile its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from strop.backends.protocol import Backend, Executable, Step
from strop.graph import Array, Graph, Node, Value
from strop.graph.conditions import Checklist, recording
from strop.graph.dims import substitute, symbols_of, typical
from strop.graph.memory import Footprint, check_total, weights_bytes
from strop.graph.verify import verify
from strop.ops.control import Control
from strop.ops.sizes import BindSizes
from strop.passes import optimize
from strop.passes.idle import drop_idle_channels
from strop.plan.batches import batch_symbol
from strop.runtime.assignment import Choice, check_all_taken, choose, expand_declined
from strop.runtime.compiled import Compiled, Settings
from strop.runtime.partition import partition
from strop.runtime.pipeline import Driven, Pipeline, Sizer, Stage, Subgraph, Watcher
from strop.runtime.portions import Portions
from strop.runtime.registry import create_backends


def prepare(graph: Graph, backends: Sequence[Backend], precision: str, *, is_watched: bool = False) -> Graph:
    """A verified and optimized copy of the graph, in which declined composites have been expanded.

    If its inner tensors will be watched, they keep all their channels.
    """
    with recording() as assumed:
        verify(graph)
    check_total(weights_bytes(graph), "the model's weights")  # Before any pass writes them out.
    optimized = optimize(graph, precision=precision).copy()
    if not is_watched:
        drop_idle_channels(optimized)
    prepared = expand_declined(optimized, backends)
    check_total(weights_bytes(prepared) + Footprint.of(prepared).peak({}), "the model's tensors")
    inner = {condition for node in graph.walk() for sub in node.op.subgraphs for condition in sub.conditions}
    conditions = [*prepared.conditions, *(condition for condition in assumed if condition not in inner)]
    return replace(prepared, conditions=list(dict.fromkeys(conditions)))


def compile_graph(graph: Graph, settings: Settings) -> Compiled:
    options = settings.options
    backends = create_backends(settings.backends, options)
    executable = None
    steps: list[Step] = []
    if not graph.is_deferred:
        original, graph = graph, prepare(graph, backends, options.precision, is_watched=settings.debug is not None)
        check_all_taken(graph, backends)
        executable, steps = _compile(graph, backends, settings.debug)
        graph = replace(graph, metadata=original.metadata, specialize_on=original.specialize_on)
    is_native = executable is not None and all(step.backend == "cpu" for step in steps)
    return Compiled(
        {name: value.type for name, value in graph.inputs.items()},
        {name: value.type for name, value in graph.outputs.items()},
        [state.initial for state in graph.states],
        Checklist(graph.conditions),
        graph.metadata,
        graph.specialize_on,
        executable,
        steps,
        options.threads,
        Footprint() if is_native else Footprint.of(graph),
        _portions(graph, options.threads) if is_native and settings.debug is None else None,
    )


def _portions(graph: Graph, threads: int) -> Portions | None:
    if (batch := batch_symbol(graph)) is None:
        return None
    sizes = {value.type.nbytes for node in graph.nodes for value in node.outputs}
    per_item = sorted((substitute(size, {batch: 1}) for size in sizes if batch in symbols_of([size])), key=str)
    return Portions(batch, max(per_item, key=typical, default=1), weights_bytes(graph), threads)


def _compile(graph: Graph, backends: Sequence[Backend], watcher: Watcher | None) -> tuple[Executable, list[Step]]:
    """An executable for the whole graph, and its steps with the reasons for each fallback."""
    choices = {node: choose(node, backends) for node in graph.nodes}
    if watcher is None:
        owners = {node: choice.backend or isinstance(node.op, BindSizes) or node for node, choice in choices.items()}
        runs = partition({node: id(owner) for node, owner in owners.items()})
    else:
        runs = [[node] for node in graph.nodes]
    made = {value for value in graph.outputs.values() if value.producer is not None}
    is_one_piece = watcher is None and len(runs) == 1 and len(made) == len(graph.outputs)
    if is_one_piece and not graph.nodes[-1].op.defines and (backend := choices[graph.nodes[0]].backend) is not None:
        whole = backend.compile(replace(graph, specialize=None, metadata={}).copy())
        return whole, _with_reasons(whole.steps, graph.nodes, choices)
    pipeline = _pipeline(graph, runs, choices, backends, watcher)
    return pipeline, list(pipeline.steps)


def _with_reasons(steps: Iterable[Step], nodes: Sequence[Node], choices: dict[Node, Choice]) -> list[Step]:
    reasons: dict[str | None, dict[str, None]] = {}
    for node in nodes:
        for layer in node.layers or (None,):
            reasons.setdefault(layer, {})[choices[node].declined] = None

    def declined(step: Step) -> str:
        found = dict.fromkeys(reason for layer in step.layers or (None,) for reason in reasons.get(layer, ()))
        return step.declined or "; ".join(filter(None, found))

    steps = list(steps)
    if [(step.layers, step.kernel) for step in steps] == [(node.layers, node.op.name) for node in nodes]:
        return [replace(step, declined=choices[node].declined) for step, node in zip(steps, nodes, strict=True)]
    return [replace(step, declined=declined(step)) for step in steps]


def _pipeline(
    graph: Graph,
    runs: list[list[Node]],
    choices: dict[Node, Choice],
    backends: Sequence[Backend],
    watcher: Watcher | None,
) -> Pipeline:
    slots = {value: slot for slot, value in enumerate(graph.sources)}
    constants: list[Array | None] = []

    def slots_of(values: Iterable[Value]) -> list[int]:
        for value in (values := list(values)):
            if value not in slots:
                slots[value] = len(graph.sources) + len(constants)
                constants.append(None if value.constant is None else np.asarray(value.constant, order="C"))
        return [slots[value] for value in values]

    last_run = {value: index for index, nodes in enumerate(runs) for node in nodes for value in node.inputs}
    last_run.update(dict.fromkeys(graph.results, len(runs)))
    stages = []
    steps: list[Step] = []
    for index, nodes in enumerate(runs):
        defined = symbols_of(symbol for node in nodes for symbol in node.op.defines)
        checks = [check for check in graph.conditions if defined & symbols_of((check.left, check.right))]
        if (backend := choices[nodes[0]].backend) is None:
            reads, writes = nodes[0].inputs, nodes[0].outputs
            executable: Executable = (
                Sizer(op, repr(nodes[0]))
                if isinstance(op := nodes[0].op, BindSizes)
                else _driven(nodes[0], choices[nodes[0]], backends, watcher)
            )
            steps += executable.steps
        else:
            made = dict.fromkeys(value for node in nodes for value in node.outputs)
            used = dict.fromkeys(value for node in nodes for value in node.inputs)
            reads = [value for value in used if value not in made and value.constant is None]
            writes = [value for value in made if watcher or last_run.get(value, index) > index]
            executable = backend.compile(Graph(_numbered(reads), _numbered(writes), nodes).copy())
            steps += _with_reasons(executable.steps, nodes, choices)
        read, start = slots_of(reads), len(graph.sources) + len(constants)
        written = slice(start, start + len(slots_of(writes)))
        releases = slots_of(value for value in (*reads, *writes) if last_run.get(value, index) == index)
        names = [value.name or repr(value.producer) for value in writes]
        stages.append(Stage(executable, read, written, releases, Checklist(checks) if checks else None, names))
    return Pipeline(stages, constants, slots_of(graph.results), len(graph.states), steps, watcher)


def _numbered(values: Iterable[Value]) -> dict[str, Value]:
    return {str(index): value for index, value in enumerate(values)}


def _detached(values: Iterable[Value]) -> list[Value]:
    """Values that keep no graph, and so no unpacked weights, alive."""
    return [Value(value.type) for value in values]


def _driven(node: Node, choice: Choice, backends: Sequence[Backend], watcher: Watcher | None) -> Driven:
    assert isinstance(node.op, Control)
    steps = [Step(node.layers, "python", node.op.name, choice.declined)]
    subgraphs, outlines = [], []
    for inner in node.op.subgraphs:
        executable, inner_steps = _compile(inner, backends, watcher)
        steps += inner_steps
        subgraphs.append(Subgraph(executable, _detached(inner.sources), Checklist(inner.conditions)))
        outlines.append(Graph(_numbered(_detached(inner.sources)), _numbered(_detached(inner.results)), []))
    return Driven(node.op.with_subgraphs(outlines), repr(node), subgraphs, _detached(node.outputs), steps)
