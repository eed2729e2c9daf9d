"""The TFLite reader."""

from strop.formats.base import Layer, cut, find_tensors, listed, refuse_unknown
from strop.formats.source import ReadOptions, Source
from strop.formats.tflite.file import ModelFile
from strop.formats.tflite.metadata import embedded_metadata
from strop.formats.tflite.scope import Scope, converter_of
from strop.graph import Graph, InputError


def read(source: Source, options: ReadOptions) -> Graph:
    """The first subgraph under its tensors' names, or the chosen signature under the names that it gives."""
    file = ModelFile(source.data)
    if options.signature is not None and options.signature not in file.signatures:
        known = f"it has {listed(file.signatures)}" if file.signatures else "it has none"
        raise InputError(f"the model has no signature {options.signature!r}; {known}")
    signature = None if options.signature is None else file.signatures[options.signature]
    index = signature.subgraph if signature else 0
    file.check_expansion(index)
    scope = Scope(file, index, options)
    inputs = signature.inputs if signature else {scope.names[key]: key for key in scope.subgraph.inputs}
    outputs = signature.outputs if signature else {scope.names[key]: key for key in scope.subgraph.outputs}
    names = {name: key for key, name in enumerate(scope.names)} | outputs | inputs

    effects = scope.effects()
    if options.inputs is None and options.outputs is None:
        _refuse_unknown_operators(file, index)
    else:
        given = find_tensors(options.inputs or (), names).values()
        wanted = find_tensors(options.outputs or outputs, names).values()
        effects = _effects_of_cut(scope, set(given), list(wanted))
    graph = scope.read(scope.layers, inputs, outputs, names, effects)

    graph.metadata["signatures"] = list(file.signatures)
    graph.metadata["default_shapes"] = {name: scope.subgraph.tensors[names[name]].shape for name in graph.inputs}
    if index == 0:
        graph.metadata.update(embedded_metadata(file, options))
    return graph


def _refuse_unknown_operators(file: ModelFile, index: int) -> None:
    """One error for the operators of all the subgraphs that this one may run."""
    refuse_unknown(
        (operator.kind, subgraph.tensors[operator.outputs[0]].name if operator.outputs else "")
        for subgraph in file.reachable(index)
        for operator in subgraph.operators
        if not converter_of(operator)
    )


def _effects_of_cut(scope: Scope, given: set[int], wanted: list[int]) -> list[Layer[int]]:
    """A part of a model keeps only the assignments to the variables that it reads."""
    handles = {layer.outputs[0]: layer.raw.options.shared_name for layer in scope.layers if layer.kind == "VAR_HANDLE"}
    effects: list[Layer[int]] = []
    while True:
        kept = cut(scope.layers, given, wanted, effects)
        read = {handles.get(key) for layer in kept for key in layer.inputs if layer.kind != "ASSIGN_VARIABLE"}
        needed = [e for e in scope.effects() if e.kind != "ASSIGN_VARIABLE" or handles.get(e.inputs[0]) in read]
        if needed == effects:
            return effects
        effects = needed
