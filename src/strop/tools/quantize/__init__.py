"""`strop.quantize`: an integer copy of a float model."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import strop
from strop.formats.source import locate
from strop.graph import Graph, InputError, Node, UnsupportedError
from strop.passes import optimize
from strop.runtime import Model
from strop.tools.images import Preprocessing
from strop.tools.quantize.calibration import calibrate
from strop.tools.quantize.plan import Plan, weighted_layers
from strop.tools.quantize.ranges import Method
from strop.tools.quantize.recipe import Recipe, Scheme
from strop.tools.quantize.report import Agreement, Change, Quantized, agreement, constant_bytes, timing
from strop.tools.quantize.rewrite import quantized_graph
from strop.tools.quantize.sensitivity import by_sensitivity, within_bound
from strop.tools.samples import ModelLike, graph_of, open_samples, reader_for

__all__ = ["Quantized", "prepared", "quantize"]


def quantize(
    model: ModelLike,
    samples: Any,
    output: "str | os.PathLike[str] | None" = None,
    *,
    scheme: Scheme = "int8",
    ranges: Method = "least-error",
    percentile: float = 99.999,
    per_channel: bool | None = None,
    bias_correction: bool = True,
    max_error: float | None = None,
    keep_float: Iterable[str] = (),
    round_all: bool = False,
    integer_io: bool = False,
    preprocessing: Preprocessing | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    **options: Any,
) -> Quantized:
    """Quantize a model file or `Graph`, write it to `output` (.onnx or .armnn) if that is given, and measure it.

    `samples` are typical inputs: a folder or file of pictures or arrays, a stack of arrays, or an iterable of arrays,
    paths, or tuples or dicts of them. `scheme` is "int8", "uint8", "int16" (activations; weights stay int8) or
    "dynamic" (ranges are measured on each call). `ranges` is "least-error", "min-max" or "percentile". Weights have a
    scale `per_channel` unless the scheme is "uint8".

    `max_error` keeps the most sensitive layers in float until every output's relative RMS error on the samples is
    within it; `keep_float` names others, with `*` as a wildcard. `round_all` rounds every integer layer's result, even
    where only float layers read it. `integer_io` quantizes the inputs and outputs too. `progress(stage, done, total)`
    is told how far it is. Other options are those of `strop.load`.
    """
    path = None if output is None else Path(output).expanduser()
    for_armnn = path is not None and path.suffix.lower() == ".armnn"
    per_channel = scheme != "uint8" if per_channel is None else per_channel
    recipe = Recipe(scheme, ranges, percentile, per_channel, bias_correction, round_all or for_armnn, integer_io)
    if max_error is not None and not max_error > 0:
        raise InputError(f"max_error is a relative error above 0, such as 0.05, got {max_error}")
    original, options = graph_of(model, options)
    files = [locate(model), *map(Path, original.metadata["files"])] if isinstance(model, str | os.PathLike) else []
    if path is not None:
        _check_destination(path, files, original, recipe)
    graph, candidates = prepared(original, recipe)
    layers = _without(candidates, [keep_float] if isinstance(keep_float, str) else list(keep_float))
    reader = reader_for(graph, preprocessing)

    def stage(name: str) -> Callable[[int, int], None] | None:
        return progress and partial(progress, name)

    with open_samples(samples, reader) as opened:
        calibration = calibrate(Plan(graph, layers, recipe), recipe, opened, options, stage("calibrating"))
        float_model = strop.compile(graph, **options)

        @lru_cache(maxsize=1)
        def attempt(*integer: Node) -> tuple[Graph, Model, Agreement]:
            copy = quantized_graph(Plan(graph, integer, recipe), recipe, calibration)
            compiled = strop.compile(copy, **options)
            return copy, compiled, agreement(float_model, compiled, opened, stage(f"checking {len(integer)} layers"))

        if max_error is not None and attempt(*layers)[2].error > max_error:
            ranked = by_sensitivity(graph, layers, recipe, calibration, opened, options, stage("ranking layers"))
            layers = within_bound(ranked, lambda integer: attempt(*integer)[2].error, max_error)
        copy, compiled, measured = attempt(*layers)
        seconds = timing([float_model, compiled], next(iter(opened)))
    if path is not None:
        strop.save(copy, path)
    if path is not None and files:
        size = Change(sum(file.stat().st_size for file in set(files)), path.stat().st_size)
    else:
        size = Change(constant_bytes(graph), constant_bytes(copy))
    chosen = set(layers)
    integer, kept = ([_name(node) for node in candidates if (node in chosen) == side] for side in (True, False))
    return Quantized(copy, path, size, seconds, measured, integer, kept, reader.applied())


def prepared(original: Graph, recipe: Recipe) -> tuple[Graph, list[Node]]:
    """The graph with batch normalizations and the like folded away, and its layers that can be quantized."""
    if original.is_deferred:
        reason = original.metadata.get("deferred", "it depends on a call")
        raise UnsupportedError(f"the model cannot be quantized as it is: {reason}. Fix its inputs' shapes with --shape")
    # Reading the file again, for other shapes, would give a graph with other tensors.
    graph = replace(optimize(original), specialize=None)
    if layers := weighted_layers(graph, recipe):
        return graph, layers
    if any(value.quantization for node in graph.walk() for value in node.inputs):
        raise InputError("the model is quantized already: give its float original")
    raise InputError(
        "there is nothing to quantize: outside branches and loops, the model has no float32 convolution or matrix "
        "product with constant weights"
    )


def _name(node: Node) -> str:
    return node.layers[0] if node.layers else node.output.name or node.op.name


def _without(layers: list[Node], patterns: Sequence[str]) -> Sequence[Node]:
    kept: set[Node] = set()
    for pattern in patterns:
        found = [
            node
            for node in layers
            if any(name == pattern or fnmatchcase(name, pattern) for name in (*node.layers, _name(node)))
        ]
        if not found:
            raise InputError(f"no layer with weights is named {pattern!r}; the first is {_name(layers[0])!r}")
        kept.update(found)
    if len(kept) == len(layers):
        raise InputError(f"{list(patterns)} keep every layer in float")
    return [node for node in layers if node not in kept]


def _check_destination(path: Path, files: Sequence[Path], graph: Graph, recipe: Recipe) -> None:
    """Refuse now what `save` would only after minutes of calibration."""
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".armnn"):
        raise InputError(f"{path}: the name must end in .onnx or .armnn")
    if not path.resolve().parent.is_dir():
        raise InputError(f"{path} cannot be written: there is no folder {path.parent}")
    if path.exists() and any(map(path.samefile, files)):
        raise InputError(f"{path} is the model itself: name another file to write")
    if graph.states:
        raise UnsupportedError(f"the model keeps state between calls, which an {suffix} file cannot")
    if suffix == ".onnx" and recipe.integer_io:
        raise InputError("ONNX cannot record the scale of an input or output: integer ones need an .armnn file")
    if suffix == ".armnn" and recipe.is_dynamic:
        raise InputError("Arm NN has no dynamic-range layers: write an .onnx file, or use another scheme")
    if suffix == ".armnn" and not all(value.type.is_static for value in graph.inputs.values()):
        free = ", ".join(f"{name!r} is {value.type}" for name, value in graph.inputs.items())
        raise UnsupportedError(f"Arm NN needs fixed shapes, but {free}; give them with `shapes` or --shape")
