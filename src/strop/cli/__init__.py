"""The `strop` command. Each subcommand is a module here with a function `command`, imported only when it is used."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from strop import __version__
from strop.cli.launch import launch, new_app

COMMANDS = {
    "run": "Run a model on pictures or arrays.",
    "bench": "Time a model.",
    "inspect": "Show a model's inputs, outputs, layers and steps.",
    "profile": "Show where a model's time and memory go.",
    "verify": "Compare two ways of running a model, layer by layer.",
    "convert": "Write a model as .onnx or .armnn.",
    "quantize": "Make a smaller, faster integer copy of a float model.",
    "accuracy": "Measure top-1 and top-5 over a labelled folder.",
    "export": "Compile a model into a library for C programs.",
    "batch": "Run a model over a folder, here or on a Ray cluster.",
    "cache": "Show or clear the cache of compiled models.",
    "devices": "List or tune the OpenCL devices of the gpu backend.",
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"strop {__version__}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run, measure and convert neural networks. Try: strop run example:digits"""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0, with 1 and a message on standard error, or with 2 for wrong usage."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments and arguments[0] in COMMANDS:
        name, *rest = arguments
        launch(import_module(f"strop.cli.{name}").command, rest, f"strop {name}")
    # What is left is help, the version or a mistake, for which the commands' names and summaries are enough.
    app = new_app()
    app.callback(no_args_is_help=True)(_overview)
    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(lambda: main(arguments[1:]))
    app(args=arguments, prog_name="strop")
    sys.exit(0)
