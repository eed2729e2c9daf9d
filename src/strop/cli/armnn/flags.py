"""What Arm NN's tools share: their way of writing lists, and the flags that name a model."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

from typer import BadParameter

from strop.cli.output import note
from strop.formats import read
from strop.formats.detect import Format
from strop.formats.source import Source
from strop.pyarmnn.network import Blueprint
from strop.pyarmnn.parsers import parse


def with_lists_spread(arguments: Sequence[str], flags: Collection[str]) -> list[str]:
    """`-c A B` as `-c A -c B`, for the flags that take several words."""
    spread: list[str] = []
    flag = ""
    for argument in arguments:
        if argument.startswith("-"):
            flag = argument.partition("=")[0]
        elif flag in flags and spread[-1] != flag:
            spread.append(flag)
        spread.append(argument)
    return spread


def refuse_flags(arguments: Sequence[str], reasons: Mapping[str, str], tool: str) -> None:
    """Exit, naming every flag that has no meaning here. A key of `reasons` lists flags with spaces between."""
    given = [argument.partition("=")[0] for argument in arguments if argument.startswith("-")]
    found = [(flag, reason) for flag in given for flags, reason in reasons.items() if flag in flags.split()]
    for flag, reason in found:
        note(f"{tool}: {flag} has no meaning here: {reason}")
    if found:
        sys.exit(2)


def words(texts: Sequence[str] | None, separators: str = ",") -> list[str]:
    return [word.strip() for text in texts or () for word in re.split(f"[{separators}]", text) if word.strip()]


def read_model(
    path: str, model_format: str | None, inputs: Sequence[str], shapes: Sequence[str], outputs: Sequence[str]
) -> Blueprint:
    """The model between the named tensors. `shapes` are like `1,224,224,3`, in the order of the inputs."""
    kind: Any = model_format and model_format.removesuffix("-binary").removesuffix("-text")
    if kind not in (None, *get_args(Format)):
        known = ", ".join(f"{name}-binary" for name in get_args(Format))
        raise BadParameter(f"{model_format!r} is not one of {known} or their -text forms", param_hint="--model-format")
    source = Source.open(path)
    try:
        sizes = [[int(size) for size in words([shape], r",\s")] for shape in shapes]
    except ValueError:
        raise BadParameter(f"{list(shapes)} are not like 1,224,224,3", param_hint="--input-tensor-shape") from None
    if sizes and not inputs:
        inputs = list(read(source, outputs=outputs or None).inputs)
    if sizes and len(sizes) != len(inputs):
        raise BadParameter(f"{len(sizes)} shapes do not fit the inputs {inputs}", param_hint="--input-tensor-shape")
    return parse(source, kind, dict(zip(inputs, sizes, strict=False)), inputs=inputs or None, outputs=outputs or None)
