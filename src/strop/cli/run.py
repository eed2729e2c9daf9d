"""`strop run`: one call of a model, with its results shown as classes, detections or tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from strop.cli.options import EngineOptions, InputsArgument, JsonOption, LabelsOption, ModelOptions, PictureOptions
from strop.cli.output import note, print_json, print_table, say
from strop.graph import InputError
from strop.tools.detections import Detection, find_detections
from strop.tools.draw import draw
from strop.tools.images import open_picture
from strop.tools.inputs import ARRAY_SUFFIXES, InputReader
from strop.tools.labels import USUAL_TOP, Prediction, class_scores, top_classes
from strop.tools.outputs import write_arrays
from strop.tools.tensors import describe, shape_text, to_real

SHOWN_VALUES = 8


def command(
    source: ModelOptions,
    files: InputsArgument = None,
    *,
    labels_file: LabelsOption = None,
    top: Annotated[
        int | None, Option("--top", min=1, metavar="N", help="Show this many classes; 5 by default.")
    ] = None,
    drawing: Annotated[
        Path | None, Option("--draw", metavar="FILE", help="Save the picture with its detections drawn on it.")
    ] = None,
    threshold: Annotated[float, Option("--threshold", help="Least score of a detection.")] = 0.5,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz, or the only one as .npy.")
    ] = None,
    as_json: JsonOption = False,
    picture: PictureOptions,
    engine: EngineOptions,
) -> None:
    """Run a model once. Classifiers show their best classes, detectors their boxes, and others their tensors."""
    model = source.load(engine)
    labels = source.labels(model, labels_file)
    reader = source.reader(model, picture)
    results = model.run(source.feeds(reader, files))
    if not source.sources(files) and model.inputs:
        note("no input was given, so the model ran on stand-in values")
    if output:
        write_arrays(output, results)

    real = {spec.name: to_real(results[spec.name], spec) for spec in model.outputs}
    detections = find_detections(real, labels, threshold)
    classes = None
    if detections is None and (labels or top or reader.image_readers):
        classes = _classify(real, labels, top, insist=bool(labels_file or top))
    if detections is not None:
        detections = _on_picture(detections, reader, source.sources(files), drawing)
    elif drawing:
        outputs = ", ".join(map(describe, model.outputs))
        raise InputError(
            f"--draw needs a detector that ends in boxes and scores, but this model's outputs are {outputs}"
        )

    if as_json:
        tensors = {name: {"shape": a.shape, "dtype": a.dtype.name, "values": a} for name, a in results.items()}
        report = {"preprocessing": reader.applied(), "classes": classes, "detections": detections, "outputs": tensors}
        print_json({key: value for key, value in report.items() if value is not None})
        return
    for name, steps in reader.applied().items():
        note(f"{name}: {steps}")
    if detections is not None:
        _print_detections(detections, threshold)
    elif classes is not None:
        _print_classes(classes)
    else:
        print_table(None, [_tensor_row(name, array) for name, array in results.items()])


def _classify(
    real: Mapping[str, np.ndarray], labels: list[str] | None, top: int | None, insist: bool
) -> list[list[Prediction]] | None:
    """Each item's best classes. Unless they were asked for, only a model with nothing but class scores has them."""
    try:
        scores = class_scores(real, labels)
    except InputError:
        if insist:
            raise
        return None
    return [top_classes(row, labels, top or USUAL_TOP) for row in scores] if insist or len(real) == 1 else None


def _on_picture(
    detections: list[Detection], reader: InputReader, files: list[str], drawing: Path | None
) -> list[Detection]:
    """The detections in the pixels of the picture as the user has it, if the input was one."""
    if not reader.image_readers:
        if drawing:
            raise InputError("--draw needs a picture as the model's input")
        return detections
    named, positional = reader.split(files)
    path = next(path for path in [*named.values(), *positional] if path.suffix.lower() not in ARRAY_SUFFIXES)
    size = open_picture(path).size
    window = next(iter(reader.image_readers.values())).window(size)
    detections = [detection.placed(window, size) for detection in detections]
    if drawing:
        draw(path, detections, drawing)
    return detections


def _print_classes(classes: list[list[Prediction]]) -> None:
    for item, best in enumerate(classes):
        if item:
            say()
        print_table(["class", "score", "label"], [(p.index, f"{p.score:.4f}", p.label) for p in best], ">>")


def _print_detections(detections: list[Detection], threshold: float) -> None:
    if not detections:
        say(f"nothing was detected with a score of {threshold:g} or more")
        return
    rows = [(d.index, f"{d.score:.4f}", *(f"{edge:.4g}" for edge in d.box), d.label) for d in detections]
    print_table(["class", "score", "left", "top", "right", "bottom", "label"], rows, ">>>>>>")


def _tensor_row(name: str, array: np.ndarray) -> list[Any]:
    values = " ".join(
        f"{value:.6g}" if isinstance(value, float) else str(value) for value in array.flat[:SHOWN_VALUES].tolist()
    )
    if array.size > SHOWN_VALUES:
        values += f" ... (from {float(array.min()):.6g} to {float(array.max()):.6g})"
    return [name, f"{array.dtype.name}{shape_text(array.shape)}", values]
