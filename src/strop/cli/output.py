"""Printing: tables, notes, JSON and progress bars. Names from a model or a folder always stay plain text."""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any

from strop.tools.text import printable, table_text
from strop.tools.text import size_text as size_text
from strop.tools.text import time_text as time_text


def say(text: object = "") -> None:
    """Print one line of the result."""
    print(printable(text))


def note(text: object) -> None:
    """Print on standard error what is not part of the result."""
    print(*map(printable, str(text).split("\n")), sep="\n", file=sys.stderr)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], align: str = "") -> None:
    """Print columns. `align` has a `<` or `>` for each; left is the default."""
    print(table_text(header, rows, align), end="")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.__fspath__() if isinstance(value, PathLike) else value


def json_text(value: Any) -> str:
    """Dataclasses, arrays and paths as one line of JSON. It has no NaN or infinity, so those become null."""
    return json.dumps(_plain(value), default=str)


def print_json(value: Any) -> None:
    """Print a command's whole result as JSON."""
    print(json_text(value))


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """A function of (done, total) that moves a bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True, markup=False)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
