"""`strop bench`: how long a model takes to load and to run."""

import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
from typer import Option

from strop.cli.options import EngineOptions, InputsArgument, JsonOption, ModelOptions, PictureOptions
from strop.cli.output import note, print_json, print_table, time_text
from strop.tools.tensors import shape_text

WARM_UP_SHARE = 0.1


def time_calls(call: Callable[[], object], seconds: float, count: int | None = None) -> np.ndarray:
    """The duration of each call: `count` of them, or else at least one and for about that many seconds."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
        if len(times) == count or (count is None and end >= deadline):
            return np.array(times)


def command(
    source: ModelOptions,
    files: InputsArgument = None,
    *,
    seconds: Annotated[float, Option("--seconds", min=0, max=600, help="How long to measure.")] = 2.0,
    calls: Annotated[int | None, Option("--calls", min=1, metavar="N", help="Measure this many calls instead.")] = None,
    as_json: JsonOption = False,
    picture: PictureOptions,
    engine: EngineOptions,
) -> None:
    """Time a model's calls from Python, on the given inputs or on stand-in values."""
    start = time.perf_counter()
    model = source.load(engine)
    load = time.perf_counter() - start
    reader = source.reader(model, picture)
    feeds = source.feeds(reader, files)
    call = partial(model, *feeds.values())
    first = time_calls(call, 0)[0]
    time_calls(call, seconds * WARM_UP_SHARE)
    times = time_calls(call, seconds, calls)
    durations = {
        "load": load,
        "first_call": first,
        "fastest": times.min(),
        "median": np.median(times),
        "mean": times.mean(),
        "percentile_90": np.percentile(times, 90),
        "percentile_99": np.percentile(times, 99),
    }
    shapes = {name: array.shape for name, array in feeds.items()}
    if as_json:
        print_json({"shapes": shapes, "threads": model.threads, "calls": len(times), "seconds": durations})
        return
    for name, steps in reader.applied().items():
        note(f"{name}: {steps}")
    inputs = ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())
    rows = [("inputs", inputs), ("threads", str(model.threads)), ("calls", str(len(times)))]
    print_table(None, rows + [(name.replace("_", " "), time_text(value)) for name, value in durations.items()])
