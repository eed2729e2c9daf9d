"""`strop profile`: where a model's time and memory go."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from strop.cli.options import EngineOptions, InputsArgument, JsonOption, ModelOptions, PictureOptions
from strop.cli.output import note, print_json
from strop.formats import replace_file
from strop.tools.profile import MOST_CALLS, profile


def command(
    source: ModelOptions,
    files: InputsArgument = None,
    *,
    top: Annotated[int | None, Option("--top", min=1, metavar="N", help="Show only the N slowest steps.")] = None,
    html: Annotated[
        Path | None, Option("--html", metavar="FILE", help="Save a page with the graph, timeline, roofline and arena.")
    ] = None,
    trace: Annotated[Path | None, Option("--trace", metavar="FILE", help="Save a JSON trace for Perfetto.")] = None,
    seconds: Annotated[float, Option("--seconds", min=0, max=600, help="How long to measure.")] = 1.0,
    calls: Annotated[
        int | None, Option("--calls", min=1, max=MOST_CALLS, metavar="N", help="Measure this many calls instead.")
    ] = None,
    as_json: JsonOption = False,
    picture: PictureOptions,
    engine: EngineOptions,
) -> None:
    """Show each step's time, share of the processor's peak and memory, on the given inputs or on stand-in values."""
    model = source.load(engine)
    reader = source.reader(model, picture)
    report = profile(model, source.feeds(reader, files), seconds=seconds, calls=calls, name=Path(source.model).name)
    for name, steps in reader.applied().items():
        note(f"{name}: {steps}")
    if html:
        replace_file(html, report.to_html().encode())
        note(f"wrote {html}")
    if trace:
        replace_file(trace, json.dumps(report.to_trace()).encode())
        note(f"wrote {trace}")
    if as_json:
        print_json(report)
    else:
        print(report.table(top))
