"""`ArmnnConverter`: write a model of any format as `.armnn`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from strop.cli.armnn.flags import read_model, with_lists_spread, words
from strop.cli.launch import launch
from strop.formats import replace_file
from strop.formats.armnn.writer import write
from strop.formats.source import locate
from strop.graph import InputError

_LISTS = ("-i", "--input-name", "-s", "--input-tensor-shape", "-o", "--output-name")


def command(
    model_path: Annotated[str, Option("--model-path", "-m", metavar="FILE", help="The model to convert.")],
    output_path: Annotated[Path, Option("--output-path", "-p", metavar="FILE", help="The file to write.")],
    model_format: Annotated[
        str | None, Option("--model-format", "-f", help="Such as tflite-binary or caffe-text; by default, detected.")
    ] = None,
    inputs: Annotated[list[str] | None, Option("--input-name", "-i", help="Names, with spaces between.")] = None,
    shapes: Annotated[
        list[str] | None, Option("--input-tensor-shape", "-s", help="Like 1,224,224,3, with spaces between inputs.")
    ] = None,
    outputs: Annotated[list[str] | None, Option("--output-name", "-o", help="Names, with spaces between.")] = None,
) -> None:
    """Convert a model to Arm NN's format, with the binding ids that Arm NN's parsers give."""
    graph = read_model(model_path, model_format, inputs or (), words(shapes, ":"), outputs or ()).graph
    if output_path.exists() and output_path.samefile(locate(model_path)):
        raise InputError(f"{output_path} is the model itself: name another file to write")
    # The writer keeps ids only if they rise, and Arm NN's users know tensors by id rather than by place.
    for side, ids in graph.metadata["binding_ids"].items():
        values = getattr(graph, side)
        setattr(graph, side, {name: values[name] for name in sorted(values, key=ids.__getitem__)})
    replace_file(output_path, write(graph))


def main(arguments: Sequence[str] | None = None) -> None:
    launch(command, with_lists_spread(sys.argv[1:] if arguments is None else arguments, _LISTS), "ArmnnConverter")
