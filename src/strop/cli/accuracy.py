"""`strop accuracy`: top-1 and top-5 over a labelled folder."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import strop
from strop.cli.options import EngineOptions, JsonOption, LabelsOption, ModelOptions, PictureOptions
from strop.cli.output import note, print_json, print_table, progress_bar, say
from strop.graph import InputError

_SHOWN_FAILURES = 10


def command(
    source: ModelOptions,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Pictures or arrays, in a subfolder per class.")],
    *,
    labels_file: LabelsOption = None,
    truth: Annotated[
        Path | None, Option("--truth", metavar="FILE", help="Each file's name and class, instead of subfolders.")
    ] = None,
    mistakes: Annotated[bool, Option("--mistakes", help="List the files that were classified wrongly.")] = False,
    as_json: JsonOption = False,
    picture: PictureOptions,
    engine: EngineOptions,
) -> None:
    """Measure how often a classifier's best class is right, and how often one of its best five is."""
    model = source.load(engine)
    with progress_bar("classifying") as progress:
        result = strop.accuracy(
            model,
            folder,
            labels=source.labels(model, labels_file),
            truth=truth,
            preprocessing=picture.preprocessing(),
            progress=progress,
        )
    if as_json:
        print_json({"top1": result.top1, "top5": result.top5, **vars(result)})
    else:
        for name, steps in result.preprocessing.items():
            note(f"{name}: {steps}")
        note(f"classes are told by {result.classes_from}")
        if mistakes and result.mistakes:
            rows = [(wrong.file, wrong.expected, wrong.predicted, wrong.rank) for wrong in result.mistakes]
            print_table(("file", "class", "predicted", "rank of its class"), rows)
            say()
        print_table(
            None, [("files", result.count), ("top-1", f"{result.top1:.2%}"), ("top-5", f"{result.top5:.2%}")], "<>"
        )
    check_all_ran(result.failed)


def check_all_ran(failed: dict[str, str]) -> None:
    """Figures that leave files out are printed, but are no success."""
    if failed:
        reasons = "".join(f"\n  {file}: {reason}" for file, reason in list(failed.items())[:_SHOWN_FAILURES])
        raise InputError(f"{len(failed)} file(s) could not be run, and are not counted:{reasons}")
