"""`strop batch`: a model over a folder."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from strop.cli.options import EngineOptions, JsonOption, LabelsOption, ModelOptions, PictureOptions
from strop.cli.output import json_text, note, print_json, progress_bar, say
from strop.runtime import Model
from strop.tools.batch import BatchReport, batch
from strop.tools.labels import USUAL_TOP, class_scores, top_classes
from strop.tools.tensors import to_real

CLASSES_FILE = "classes.jsonl"


def command(
    source: ModelOptions,
    inputs: Annotated[Path, Argument(metavar="INPUTS", help="A folder of pictures, .npy or .npz files.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="A folder for the results.")],
    *,
    labels_file: LabelsOption = None,
    top: Annotated[
        int | None, Option("--top", min=1, metavar="N", help=f"List each input's best classes in {CLASSES_FILE}.")
    ] = None,
    ray: Annotated[bool, Option("--ray", help="Run on Ray Data, on a local instance by default.")] = False,
    ray_address: Annotated[
        str | None, Option("--ray-address", metavar="ADDRESS", help="Use this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    as_json: JsonOption = False,
    picture: PictureOptions,
    engine: EngineOptions,
) -> None:
    """Run a model on every file in a folder, and save each one's outputs as an .npz in OUT.

    A bad file is reported and stops nothing. After an interruption, the same command does what is left.
    """
    classifier = source.load(engine) if top or labels_file else None
    labels = source.labels(classifier, labels_file) if classifier else None
    with progress_bar("Running") as progress:
        report = batch(
            source.path,
            inputs,
            output,
            preprocessing=picture.preprocessing(),
            metadata=source.example.metadata if source.example else None,
            ray=ray_address or ("local" if ray else None),
            progress=progress,
            cache=not engine.no_cache,
            **source.keywords(),
            **engine.keywords(),
        )
    for name, steps in report.preprocessing.items():
        note(f"{name}: {steps}")
    for name, reason in report.failed.items():
        note(f"failed: {name}: {reason}")
    if classifier:
        _write_classes(report, classifier, labels, top or USUAL_TOP)
    if as_json:
        print_json({key: getattr(report, key) for key in ("output", "computed", "kept", "failed", "preprocessing")})
    else:
        say(f"{report.computed} computed, {report.kept} already done, {len(report.failed)} failed; results in {output}")
    if report.failed:
        raise Exit(1)


def _write_classes(report: BatchReport, model: Model, labels: list[str] | None, top: int) -> None:
    with (report.output / CLASSES_FILE).open("w", encoding="utf-8") as file:
        for name, results in report.results():
            real = {spec.name: to_real(results[spec.name], spec) for spec in model.outputs}
            for scores in class_scores(real, labels):
                print(json_text({"file": name, "classes": top_classes(scores, labels, top)}), file=file)
