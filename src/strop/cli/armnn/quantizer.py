"""`ArmnnQuantizer`: write an integer copy of a float model as `.armnn`."""

import csv
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from strop.cli.armnn.flags import read_model
from strop.cli.armnn.tensor_files import read_tensor
from strop.cli.launch import launch
from strop.cli.output import note, progress_bar
from strop.formats import replace_file
from strop.formats.armnn.writer import write
from strop.graph import Graph, InputError, Value
from strop.ops.elementwise import Elementwise
from strop.ops.reduction import Softmax
from strop.tools.labels import read_text
from strop.tools.quantize import prepared
from strop.tools.quantize.calibration import Calibration, calibrate
from strop.tools.quantize.plan import Plan, carried
from strop.tools.quantize.ranges import Range
from strop.tools.quantize.recipe import Recipe
from strop.tools.quantize.rewrite import quantized_graph
from strop.tools.samples import open_samples, reader_for

_GUESS: Range = (-15, 15)
_GUESSES: dict[str, Range] = {"add": (-20, 20), "abs": (0, 15), "softplus": (0, 15), "leaky_relu": (-5, 15)}
_GUESSES |= {"sigmoid": (0, 1), "tanh": (-1, 1)}


def command(
    infile: Annotated[str, Option("--infile", "-f", metavar="FILE", help="A float model of any format.")],
    outdir: Annotated[Path, Option("--outdir", "-d", metavar="FOLDER", help="Where to write.")],
    outfile: Annotated[str, Option("--outfile", "-o", metavar="NAME", help="The name of the file to write.")],
    scheme: Annotated[
        Literal["QAsymm8", "QAsymmU8", "QAsymmS8", "QSymmS8", "QSymm16", "QSymmS16"], Option("--scheme", "-s")
    ] = "QAsymmU8",
    csvfile: Annotated[
        Path | None, Option("--csvfile", "-c", metavar="FILE", help="Rows of pass id, binding id and tensor file.")
    ] = None,
    preserve: Annotated[bool, Option("--preserve-data-type", "-p", help="Keep float inputs and outputs.")] = False,
) -> None:
    """Quantize a model with the least and greatest values that its tensors take on the listed inputs."""
    path = outdir / outfile
    if not outdir.is_dir():
        raise InputError(f"there is no folder {outdir}")
    if path.exists():
        raise InputError(f"{path} exists already")
    recipe = Recipe(
        "int16" if scheme.endswith("16") else "int8" if scheme.endswith("S8") else "uint8",
        "min-max",
        per_channel=scheme.endswith(("S8", "16")),
        round_all=True,
        integer_io=not preserve,
        symmetric=scheme.startswith("QSymm"),
    )
    graph, layers = prepared(read_model(infile, None, (), (), ()).graph, recipe)
    plan = Plan(graph, layers, recipe)
    if csvfile is None:
        note("ArmnnQuantizer: without --csvfile, ranges are Arm NN's fixed guesses; check the result with strop verify")
        guesses = _guessed_ranges(graph)
        calibration = Calibration({value: guesses[plan.range_source(value)] for value in plan.rounded})
    else:
        reader = reader_for(graph, None)
        passes = (
            {name: read_tensor(str(file), reader.specs[name]) for name, file in files.items()}
            for files in _passes(csvfile, graph.metadata["binding_ids"]["inputs"])
        )
        with open_samples(passes, reader) as samples, progress_bar("calibrating") as progress:
            calibration = calibrate(plan, recipe, samples, {}, progress)
    replace_file(path, write(quantized_graph(plan, recipe, calibration)))


def _passes(path: Path, binding_ids: dict[str, int]) -> list[dict[str, Path]]:
    """Each pass's files by input name. A relative path is looked for beside the list first."""
    names = {str(binding): name for name, binding in binding_ids.items()}
    passes: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    lines = read_text(path).split("\n")
    delimiter = next((mark for mark in ",;\t" if any(line.count(mark) >= 2 for line in lines)), ",")
    for number, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
        cells = [cell.strip() for cell in row if cell.strip()]
        if not cells or not (passes or any(cell.isdecimal() for cell in cells)):  # Blank, a title or a header.
            continue
        if len(cells) != 3:
            raise InputError(f"{path}, line {number}: a row is a pass id, a binding id and a file, got {cells}")
        pass_id, binding, file = cells
        # ImageCSVFileGenerator writes 0, whatever id the model's one input has.
        name = next(iter(binding_ids)) if binding == "0" and len(names) == 1 else names.get(binding)
        if name is None:
            raise InputError(f"{path}, line {number}: no input has the binding id {binding}; they are {binding_ids}")
        if name in passes[pass_id]:
            raise InputError(f"{path}, line {number}: pass {pass_id} has a file for binding id {binding} already")
        passes[pass_id][name] = path.parent / file if (path.parent / file).exists() else Path(file)
    for pass_id, files in passes.items():
        if missing := binding_ids.keys() - files.keys():
            raise InputError(f"{path}: pass {pass_id} has no file for {sorted(missing)}")
    if not passes:
        raise InputError(f"{path} lists no files")
    return list(passes.values())


def _guessed_ranges(graph: Graph) -> dict[Value, Range]:
    """The ranges that Arm NN assumes for each kind of layer."""
    ranges: defaultdict[Value, Range] = defaultdict(lambda: _GUESS)
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Elementwise) and op.function == "clip":
            low, high = (
                guess if math.isinf(limit) else limit for limit, guess in zip(op.parameters, _GUESS, strict=True)
            )
            ranges[node.output] = low, high
        elif isinstance(op, Elementwise):
            ranges[node.output] = _GUESSES.get(op.function, _GUESS)
        elif isinstance(op, Softmax) and not op.log:
            ranges[node.output] = 0, 1
        elif sources := [ranges[value] for value in carried(node)]:
            ranges[node.output] = min(low for low, _ in sources), max(high for _, high in sources)
    return ranges


def main(arguments: Sequence[str] | None = None) -> None:
    launch(command, sys.argv[1:] if arguments is None else arguments, "ArmnnQuantizer")
