"""Running one function as a command: groups of options, and errors as messages and exit codes."""

import inspect
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import typer


class OptionGroup:
    """Base of dataclasses whose fields are typer parameters. A command takes the whole group as one parameter."""


def new_app() -> typer.Typer:
    """Plain help, because importing rich would double the time to print it."""
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def _with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """The same command as typer wants it, with each group's fields as parameters of its own."""
    own: list[inspect.Parameter] = []
    shared: list[inspect.Parameter] = []
    groups: dict[str, type] = {}
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        if not (isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup)):
            own.append(parameter)
            continue
        groups[parameter.name] = parameter.annotation
        for field in inspect.signature(parameter.annotation).parameters.values():
            # A required argument keeps its place; the help lists shared options after the command's own.
            (own if field.default is field.empty else shared).append(field)

    def spread(**values: Any) -> None:
        gathered = {
            name: group(**{field: values.pop(field) for field in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**values, **gathered)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own + shared]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    spread.__doc__ = command.__doc__
    return spread


def _message(error: Exception) -> str:
    from strop.graph import StropError

    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, StropError | OSError | MemoryError):
        return str(error) or "out of memory"
    return f"a fault in Strop, {type(error).__name__}: {error} (STROP_TRACEBACK=1 shows where)"


def launch(command: Callable[..., None], arguments: Sequence[str], name: str) -> NoReturn:
    """Parse the arguments, run the command and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label must not fail a command in an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    app = new_app()
    app.command(context_settings=app.info.context_settings)(_with_groups_spread(command))
    try:
        app(args=list(arguments), prog_name=name)
    except Exception as error:
        if os.environ.get("STROP_TRACEBACK"):
            raise
        from strop.cli.output import note

        note(f"{name}: {_message(error)}")
        sys.exit(1)
    sys.exit(0)
