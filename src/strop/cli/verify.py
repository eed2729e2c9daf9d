"""`strop verify`: compare two ways of running a model, and name the layers at fault."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import strop
from strop.cli.options import EngineOptions, JsonOption, ModelOptions, PictureOptions
from strop.cli.output import note, print_json, print_table, say
from strop.graph import RunError

if TYPE_CHECKING:
    from strop.tools.verify import Difference

_MODEL_SUFFIXES = (".onnx", ".armnn", ".tflite", ".pb", ".pbtxt", ".caffemodel", ".prototxt")


def command(
    source: ModelOptions,
    files: Annotated[
        list[str] | None,
        Argument(
            metavar="[COPY] INPUT",
            help="A quantized or converted copy to check against MODEL, if any; then input files, as for run.",
        ),
    ] = None,
    *,
    against: Annotated[
        str | None, Option("--against", metavar="LIST", help="The trusted side's backends; reference by default.")
    ] = None,
    against_target: Annotated[
        str | None, Option("--against-target", metavar="NAME", help="Trust the cpu backend with this instruction set.")
    ] = None,
    against_precision: Annotated[
        str, Option("--against-precision", metavar="NAME", help="The trusted side's precision.")
    ] = "float32",
    tolerance: Annotated[
        float | None, Option("--tolerance", metavar="ERROR", help="Relative RMS error; by default, that of rounding.")
    ] = None,
    every: Annotated[bool, Option("--all", help="List every layer in order, instead of the worst five.")] = False,
    as_json: JsonOption = False,
    picture: PictureOptions,
    engine: EngineOptions,
) -> None:
    """Compare a model on two backends, targets or precisions, or with its copy. Exits with 1 if they differ."""
    files = list(files or ())
    copy = files.pop(0) if files and Path(files[0]).suffix.lower() in _MODEL_SUFFIXES else None
    backends = against or ("cpu,reference" if against_target else "reference")
    trusted = EngineOptions(backends, engine.threads, against_target, against_precision, engine.device)
    sample = tuple(source.sources(files)) or None
    result = strop.verify(
        source.path,
        sample,
        copy=copy,
        against=trusted.keywords(),
        tolerance=tolerance,
        preprocessing=picture.preprocessing(),
        **source.keywords(),
        **engine.keywords(),
    )
    if as_json:
        print_json({"agrees": bool(result), "first": result.first, "worst": result.worst(), **vars(result)})
    else:
        for name, steps in result.preprocessing.items():
            note(f"{name}: {steps}")
        if sample is None:
            note("no input was given, so both ran on stand-in values")
        rows = map(_row, [*(result.layers if every else result.worst()), *result.outputs])
        print_table(("own error", "error so far", "largest", "", "operator", "name"), rows, ">>>")
        if result:
            say(f"the outputs and all {len(result.layers)} compared layers agree within {result.tolerance:g}")
    if result.first:
        count = sum(layer.differs for layer in result.layers)
        raise RunError(
            f"the first layer that differs is {result.first.name!r} ({result.first.operator}); "
            f"{count} of {len(result.layers)} differ by more than {result.tolerance:g}"
        )
    if not result:
        names = [output.name for output in result.outputs if output.differs]
        raise RunError(f"the outputs {names} differ by more than {result.tolerance:g}, though no layer does by itself")


def _row(tensor: "Difference") -> list[Any]:
    own = f"{tensor.own_error:.3g}" if tensor.layers else ""
    figures = own, f"{tensor.error:.3g}", f"{tensor.largest:.3g}"
    return [*figures, "DIFFERS" if tensor.differs else "", tensor.operator, tensor.name]
