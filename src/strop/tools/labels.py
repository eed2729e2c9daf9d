"""Class names, and the best classes in a classifier's scores."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from strop.graph import InputError

MAX_CLASSES = 10_000_000
USUAL_TOP = 5
_NUMBERED = re.compile(r"(\d{1,12})(?:\s*[:,;]\s*|\s+)(.+)")
_BACKGROUND = {"background", "__background__", "_background_", "dummy", "???"}
_IMAGENET_CLASSES = 1000


def read_text(path: str | PathLike[str]) -> str:
    """A UTF-8 text file, without its byte-order mark and with any line endings as `\\n`."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}): save it as UTF-8"
        ) from error


def read_labels(path: str | PathLike[str]) -> list[str]:
    """Class names in class order.

    The file has a name a line, perhaps after its class number; or all names on one line, between tabs, semicolons or
    commas; or, as .json, a list of names or an object from numbers to names, alone or under "id2label".
    """
    text = read_text(path)
    labels = _from_json(text, path) if Path(path).suffix.lower() == ".json" else _from_lines(text, path)
    if not labels:
        raise InputError(f"{path} holds no labels")
    return labels


def _from_json(text: str, path: str | PathLike[str]) -> list[str]:
    try:
        content = json.loads(text)
        if isinstance(content, list):
            return [str(name) for name in content]
        # Keras lists each class as [synset, name].
        names = content.get("id2label", content).items()
        return _by_number({int(key): str(name[-1] if isinstance(name, list) else name) for key, name in names}, path)
    except (ValueError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is not a JSON list of names, nor an object from numbers to names: {error}") from error


def _from_lines(text: str, path: str | PathLike[str]) -> list[str]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if len(lines) == 1:
        separator = next((mark for mark in "\t;," if mark in lines[0]), "\n")
        lines = [name.strip() for name in lines[0].split(separator) if name.strip()]
    numbered = {int(match[1]): _unquoted(match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))}
    # Names may begin with a number too ("1 euro", "2 euro"); class numbers start at 0 or 1 and tell the names apart.
    if len(numbered) == len(lines) and min(numbered, default=2) <= 1 and len(set(numbered.values())) > 1:
        return _by_number(numbered, path)
    return [_unquoted(line) for line in lines]


def _unquoted(name: str) -> str:
    """With plain spaces, and without the quotes that spreadsheets put around a name that holds a comma."""
    name = " ".join(name.split())
    return name[1:-1].replace('""', '"') if len(name) > 1 and name[0] == name[-1] == '"' else name


def _by_number(names: dict[int, str], path: str | PathLike[str]) -> list[str]:
    if names and not 0 <= min(names) <= max(names) < MAX_CLASSES:
        raise InputError(f"{path}: class numbers must lie between 0 and {MAX_CLASSES - 1}")
    return [names.get(number, str(number)) for number in range(max(names, default=-1) + 1)]


def match_labels(labels: Sequence[str], classes: int) -> list[str]:
    """One name per class. ImageNet models and label files come with and without a first "background" class."""
    labels = list(labels)
    if len(labels) == classes + 1 and labels[0].lower() in _BACKGROUND:
        return labels[1:]
    if len(labels) == classes - 1 == _IMAGENET_CLASSES:
        return ["background", *labels]
    if len(labels) != classes:
        raise InputError(f"there are {len(labels)} labels, but the model scores {classes} classes")
    return labels


def class_scores(outputs: Mapping[str, np.ndarray], labels: Sequence[str] | None = None) -> np.ndarray:
    """A classifier's scores as [item, class]: its first output that is one row an item, and fits the labels."""
    problem = ""
    for array in outputs.values():
        rows = array.reshape(len(array), -1) if array.ndim > 1 and array.size else array.reshape(1, -1)
        if rows.shape[1] > 1 and rows.shape[1] in array.shape:
            try:
                if labels:
                    match_labels(labels, rows.shape[1])
            except InputError as error:
                problem = problem or str(error)
            else:
                return rows
    shapes = {name: list(array.shape) for name, array in outputs.items()}
    raise InputError(problem or f"none of the outputs {shapes} holds one score a class")


@dataclass(frozen=True)
class Prediction:
    """A class and its score."""

    index: int
    label: str
    score: float


def top_classes(scores: np.ndarray, labels: Sequence[str] | None = None, count: int = USUAL_TOP) -> list[Prediction]:
    """The best classes of one item's scores, best first. Ties go to the lower class."""
    scores = np.ravel(scores).astype(np.float64)
    names = None if labels is None else match_labels(labels, len(scores))
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [Prediction(index, names[index] if names else str(index), float(scores[index])) for index in best]
