"""`strop convert`: write a model of any format as .onnx or .armnn."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import strop
from strop.cli.options import JsonOption, ModelOptions
from strop.cli.output import print_json, say, size_text
from strop.formats.source import locate
from strop.graph import InputError


def command(
    source: ModelOptions,
    destination: Annotated[Path | None, Argument(metavar="OUT", help="An .onnx or .armnn file.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT", help="The same, as an option.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model, or the part of it between named tensors, in the format that OUT's suffix names."""
    path = destination or output
    if path is None or (destination and output):
        raise BadParameter("name one file to write", param_hint="OUT")
    graph = source.read()
    if path.exists() and path.samefile(locate(source.path)):
        raise InputError(f"{path} is the model itself: name another file to write")
    strop.save(graph, path)
    if as_json:
        print_json({"output": path, "bytes": path.stat().st_size})
    else:
        say(f"wrote {path} ({size_text(path.stat().st_size)})")
