"""`ModelAccuracyTool`: top-1 to top-5 over a folder of pictures and a list of their classes."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import BadParameter, Option

import strop
from strop.cli.accuracy import check_all_ran
from strop.cli.armnn.flags import read_model, with_lists_spread, words
from strop.cli.armnn.image_tensor_generator import DataLayout, Framework, preprocessing_for
from strop.cli.launch import launch
from strop.cli.output import progress_bar, say
from strop.graph import InputError
from strop.pyarmnn.optimizer import choose_backends
from strop.tools.accuracy import read_truth
from strop.tools.inputs import read_numbers


def command(
    model_path: Annotated[str, Option("--model-path", "-m", metavar="FILE", help="A model of any format.")],
    framework: Annotated[Framework, Option("--model-format", "-f", help="Whose normalization to apply.")],
    folder: Annotated[Path, Option("--data-dir", "-d", metavar="FOLDER", help="The pictures.")],
    labels: Annotated[
        Path, Option("--model-output-labels", "-p", metavar="FILE", help="Each class's names, with commas between.")
    ],
    truth: Annotated[
        Path, Option("--validation-labels-path", "-v", metavar="FILE", help="A class a line, in the pictures' order.")
    ],
    inputs: Annotated[list[str] | None, Option("--input-name", "-i", help="By default, the model's own.")] = None,
    outputs: Annotated[list[str] | None, Option("--output-name", "-o", help="By default, the model's own.")] = None,
    layout: Annotated[DataLayout, Option("--data-layout", "-l")] = "NHWC",
    compute: Annotated[list[str] | None, Option("--compute", "-c", help="Backends; CpuAcc CpuRef by default.")] = None,
    span: Annotated[
        str, Option("--validation-range", "-r", metavar="FIRST:LAST", help="From 1, inclusive; 0 is the last.")
    ] = "1:0",
    excluded: Annotated[
        Path | None,
        Option("--blacklist-path", "--excludelist-path", "-b", "-e", metavar="FILE", help="Pictures' numbers to skip."),
    ] = None,
) -> None:
    """Measure how often a picture's class is among a model's best one to five."""
    answers = list(read_truth(truth, folder).items())
    skipped = set(read_numbers(excluded, np.int64).tolist()) if excluded else set()
    chosen = dict(answers[number - 1] for number in _numbers(span, len(answers)) if number not in skipped)
    graph = read_model(model_path, None, words(inputs), (), words(outputs)).graph
    model = strop.compile(graph, backends=choose_backends(words(compute) or ["CpuAcc"]))
    if len(model.inputs) != 1:
        raise InputError(f"the model must take one picture, but its inputs are {list(graph.inputs)}")
    preprocessing = preprocessing_for(framework, model.inputs[0].dtype, layout)
    with progress_bar("classifying") as progress:
        result = strop.accuracy(
            model, folder, labels=labels, truth=chosen, preprocessing=preprocessing, progress=progress
        )
    for places in range(1, 6):
        say(f"Top {places} Accuracy: {100 * result.top(places):g}%")
    check_all_ran(result.failed)


def _numbers(span: str, count: int) -> range:
    found = re.fullmatch(r"\s*([0-9]{1,12})\s*:\s*([0-9]{1,12})\s*", span)
    first, last = (int(found[1]), int(found[2]) or count) if found else (0, 0)
    if not 1 <= first <= last <= count:
        raise BadParameter(f"{span!r} is not FIRST:LAST within 1:{count}", param_hint="--validation-range")
    return range(first, last + 1)


def main(arguments: Sequence[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    launch(command, with_lists_spread(given, ("-c", "--compute")), "ModelAccuracyTool")
