"""`strop.accuracy`: how often a classifier is right on a labelled folder."""

import csv
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

import strop
from strop.graph import Graph, InputError
from strop.runtime import Model
from strop.tools.images import Preprocessing
from strop.tools.inputs import SAMPLE_SUFFIXES, InputReader, list_samples
from strop.tools.labels import USUAL_TOP, class_scores, match_labels, read_labels, read_text
from strop.tools.samples import ModelLike, Progress
from strop.tools.tensors import to_real

_SYNSET = re.compile(r"(n\d{8})\b[\s:,]*(.*)")
_NUMBER = re.compile(r"[0-9]{1,12}")
_SUFFIXES = "|".join(map(re.escape, sorted(SAMPLE_SUFFIXES)))
_ROW = re.compile(rf"""("?)(.+?(?:{_SUFFIXES}))\1(?:\s*[,;:]\s*|\s+)(.+)""", re.IGNORECASE)
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Mistake:
    """A file whose best class is not its own. `rank` is where its own class came, from 1."""

    file: str
    expected: str
    predicted: str
    rank: int


@dataclass(frozen=True)
class Accuracy:
    """What `strop.accuracy` measured on `count` files. `failed` gives the reason for each that could not be run."""

    count: int
    mistakes: list[Mistake] = field(repr=False)
    failed: dict[str, str]
    classes_from: str
    preprocessing: dict[str, str]

    def top(self, places: int) -> float:
        """The share of files whose class is among that many best."""
        return (self.count - sum(mistake.rank > places for mistake in self.mistakes)) / self.count

    @property
    def top1(self) -> float:
        return self.top(1)

    @property
    def top5(self) -> float:
        return self.top(USUAL_TOP)


def accuracy(
    model: "Model | ModelLike",
    folder: "str | PathLike[str]",
    *,
    labels: "Sequence[str] | str | PathLike[str] | None" = None,
    truth: "Mapping[str, str | int] | str | PathLike[str] | None" = None,
    preprocessing: Preprocessing | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Accuracy:
    """Classify every picture or array in a folder that has a subfolder per class.

    Subfolders are named by the `labels` (a list or a file; by default the model's own) or by class numbers; otherwise
    there must be one per class, and they count in sorted order. `truth` gives the classes instead: a dict from file
    names to labels or numbers, or a file of them. Other options are those of `strop.load`.
    """
    folder = Path(folder).expanduser()
    if isinstance(truth, str | PathLike):
        truth = read_truth(truth, folder)
    answers = _from_subfolders(folder) if truth is None else {str(file): str(name) for file, name in truth.items()}
    if not answers:
        raise InputError("no file has a class")
    if isinstance(model, Model) and options:
        raise InputError(f"{sorted(options)} apply to loading a model, and this one is loaded already")
    if not isinstance(model, Model):
        model = strop.compile(model, **options) if isinstance(model, Graph) else strop.load(model, **options)
    names = read_labels(labels) if isinstance(labels, str | PathLike) else labels or model.metadata.get("labels")
    reader, stream = InputReader(model.inputs, preprocessing, model.metadata), model.stream()
    key: _AnswerKey | None = None
    mistakes, failed = [], {}
    for done, (file, answer) in enumerate(answers.items(), 1):
        try:
            stream.reset()
            results = stream.run(reader.read(folder / file))
        except InputError as error:
            failed[file] = str(error)
        else:
            real = {spec.name: to_real(results[spec.name], spec) for spec in model.outputs}
            order, *others = np.argsort(-class_scores(real, names).astype(np.float64), kind="stable")
            if any(other[0] != order[0] for other in others):  # A fixed batch is filled with copies, which agree.
                raise InputError(f"{folder / file} holds {1 + len(others)} items, and a file must hold one")
            key = key or _AnswerKey(set(answers.values()), names, len(order), may_sort=truth is None)
            if (rank := int(np.isin(order, key.classes[answer]).argmax()) + 1) > 1:
                mistakes.append(Mistake(file, answer, key.names[order[0]], rank))
        if progress:
            progress(done, len(answers))
    if key is None:
        raise InputError(f"none of the {len(failed)} file(s) could be run; the first: {next(iter(failed.values()))}")
    return Accuracy(len(answers) - len(failed), mistakes, failed, key.origin, reader.applied())


def _from_subfolders(folder: Path) -> dict[str, str]:
    files = [path.relative_to(folder) for path in list_samples(folder)]
    if loose := [file for file in files if len(file.parts) < 2]:
        raise InputError(
            f"{folder / loose[0]} has no class: put each file in a subfolder named after its class, or list the "
            "classes in a file and give that as --truth"
        )
    return {str(file): file.parts[0] for file in files}


def read_truth(path: "str | PathLike[str]", folder: Path) -> dict[str, str]:
    """Classes by file name, from lines of a name and a class, a JSON object, or a class a line in the files' order."""
    text = read_text(path)
    if Path(path).suffix.lower() == ".json":
        try:
            return {file: str(answer) for file, answer in json.loads(text).items()}
        except (ValueError, AttributeError) as error:
            raise InputError(f"{path} is not a JSON object from file names to classes: {error}") from None
    lines = [line.strip(" \t,;") for line in text.split("\n") if line.strip(" \t,;")]
    # Titles and headers come before the first line that names a file.
    rows = list(dropwhile(lambda line: not re.search(rf"(?:{_SUFFIXES})\b", line, re.IGNORECASE), lines))
    if not rows:
        files = list_samples(folder)
        if len(files) != len(lines):
            raise InputError(f"{path} has {len(lines)} classes and no file names, but {folder} has {len(files)} files")
        return {str(file.relative_to(folder)): _cell(line) for file, line in zip(files, lines, strict=True)}
    answers = {}
    for line in rows:
        if (row := _ROW.fullmatch(line)) is None:
            raise InputError(f"{path}: {line[:200]!r} is not a file's name and then its class")
        answers[row[2]] = _cell(row[3])
    return answers


def _cell(text: str) -> str:
    return next(csv.reader([text]))[0] if text.startswith('"') else text


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


class _AnswerKey:
    """The classes that count as right for each answer. Two classes may share a name, as ImageNet's cranes do."""

    def __init__(self, answers: Collection[str], labels: Sequence[str] | None, count: int, *, may_sort: bool) -> None:
        self.names = match_labels(labels, count) if labels else [str(index) for index in range(count)]
        whole, partial = _index([name] for name in self.names), _index(map(_synonyms, self.names))
        by_name = {answer: whole.get(_plain(answer)) or partial.get(_plain(answer), []) for answer in answers}
        unknown = sorted(answer for answer in answers if not by_name[answer])
        # ImageNet models come with and without a first "background" class.
        skipped = int(count == len(answers) + 1 == _IMAGENET_CLASSES + 1)
        if labels and not unknown:
            self.classes, self.origin = by_name, "names of labels"
        elif all(map(_NUMBER.fullmatch, answers)):
            if (largest := max(map(int, answers))) >= count:
                raise InputError(f"there is a class {largest}, but the model's are numbered from 0 to {count - 1}")
            self.classes, self.origin = {answer: [int(answer)] for answer in answers}, "class numbers"
        elif may_sort and len(answers) + skipped == count and (not labels or all(map(_SYNSET.fullmatch, answers))):
            self.classes = {answer: [index] for index, answer in enumerate(sorted(answers), skipped)}
            self.origin = "subfolders in sorted order"
            self.names = self.names if labels else [*["background"] * skipped, *sorted(answers)]
        else:
            advice = "they are not among the labels" if labels else "give the model's labels with --labels"
            raise InputError(f"cannot tell which of the model's {count} classes {unknown[:5]} are: {advice}")


def _synonyms(label: str) -> list[str]:
    """`n01440764 tench, Tinca tinca` has three names, and so has `0:tench, Tinca tinca`."""
    synset = _SYNSET.fullmatch(label)
    rest = (synset[2] if synset else label).rpartition(":")[2]
    return [*(synset.groups() if synset else ()), rest, *rest.split(",")]


def _index(names_by_class: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    classes = defaultdict(list)
    for index, names in enumerate(names_by_class):
        for name in names:
            classes[_plain(name)].append(index)
    return classes
