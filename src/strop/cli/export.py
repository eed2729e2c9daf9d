"""`strop export`: compile a model into a library for C programs."""

from pathlib import Path
from typing import Annotated

from typer import Option

import strop
from strop.cli.options import JsonOption, ModelOptions
from strop.cli.output import note, print_json, print_table, say, size_text


def command(
    source: ModelOptions,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    target: Annotated[
        str | None, Option("--target", metavar="NAME", help="Such as neon-dot or avx2; by default the best here.")
    ] = None,
    triple: Annotated[
        str | None,
        Option("--triple", metavar="TRIPLE", help="The system, such as arm64-apple-macosx; by default Linux."),
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Begins each C name; by default the file's.")
    ] = None,
    threads: Annotated[int, Option("--threads", min=1, metavar="N", help="The most that a call may use.")] = 1,
    precision: Annotated[str, Option("--precision", metavar="NAME", help="float32, float16 or bfloat16.")] = "float32",
    as_json: JsonOption = False,
) -> None:
    """Write an object file with the weights inside, its C header and an example main.c."""
    result = strop.export(
        source.path,
        output,
        target=target,
        triple=triple,
        name=name,
        threads=threads,
        precision=precision,
        **source.keywords(),
    )
    for path in result.kept:
        note(f"{path} has been edited, so it is left as it is")
    if as_json:
        print_json(result)
        return
    say(f"wrote {', '.join(map(str, result.files))} for {result.target} ({result.triple})")
    sizes = {
        "code": result.code_bytes,
        "weights": result.weights_bytes,
        "arena": result.arena_bytes,
        "state": result.state_bytes,
    }
    print_table(None, [(part, size_text(size)) for part, size in sizes.items() if size], "<>")
