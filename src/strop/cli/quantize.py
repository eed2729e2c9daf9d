"""`strop quantize`: write an integer copy of a float model, and say what it gained and lost."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

import strop
from strop.cli.options import EngineOptions, JsonOption, ModelOptions, PictureOptions
from strop.cli.output import note, print_json, print_table, progress_bar, say
from strop.tools.text import size_text, time_text

if TYPE_CHECKING:
    from strop.tools.quantize import Quantized


def command(
    source: ModelOptions,
    samples: Annotated[
        Path, Argument(metavar="SAMPLES", help="A folder of typical pictures, .npy or .npz files; or one such file.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="An .onnx or .armnn file.")],
    *,
    scheme: Annotated[
        Literal["int8", "uint8", "int16", "dynamic"],
        Option("--scheme", help="How activations are stored. dynamic measures their ranges on each call."),
    ] = "int8",
    ranges: Annotated[
        Literal["least-error", "min-max", "percentile"] | None,
        Option("--ranges", help="How a range is chosen from the samples; least-error by default."),
    ] = None,
    percentile: Annotated[
        float | None, Option("--percentile", metavar="PERCENT", help="For percentile ranges; 99.999 by default.")
    ] = None,
    per_channel: Annotated[
        bool | None, Option("--per-channel/--per-tensor", help="Weights' scales; per channel except for uint8.")
    ] = None,
    no_bias_correction: Annotated[
        bool, Option("--no-bias-correction", help="Leave the shift that rounding the weights causes.")
    ] = False,
    max_error: Annotated[
        float | None,
        Option("--max-error", metavar="ERROR", help="Keep layers in float until the relative error is within this."),
    ] = None,
    keep_float: Annotated[
        list[str] | None, Option("--keep-float", metavar="LAYER", help="A name, or a pattern with *; repeatable.")
    ] = None,
    round_all: Annotated[
        bool, Option("--round-all", help="Round every integer layer's result, as other engines need to be fast.")
    ] = False,
    integer_io: Annotated[bool, Option("--integer-io", help="Quantize the inputs and outputs too (.armnn).")] = False,
    as_json: JsonOption = False,
    picture: PictureOptions,
    engine: EngineOptions,
) -> None:
    """Calibrate a float model on samples and write its integer copy, with size, speed and error before and after."""
    if percentile is not None and ranges not in (None, "percentile"):
        raise BadParameter(f"it has no meaning with --ranges {ranges}", param_hint="--percentile")
    with _stages() as progress:
        result = strop.quantize(
            source.path,
            samples,
            output,
            scheme=scheme,
            ranges=ranges or ("least-error" if percentile is None else "percentile"),
            percentile=99.999 if percentile is None else percentile,
            per_channel=per_channel,
            bias_correction=not no_bias_correction,
            max_error=max_error,
            keep_float=keep_float or (),
            round_all=round_all,
            integer_io=integer_io,
            preprocessing=picture.preprocessing(),
            progress=progress,
            **source.keywords(),
            **engine.keywords(),
        )
    if as_json:
        print_json({name: value for name, value in vars(result).items() if name != "graph"})
    else:
        _print_report(result)


@contextmanager
def _stages() -> Iterator[Callable[[str, int, int], None]]:
    """A progress bar for one stage after another."""
    bars: dict[str, Callable[[int, int], None]] = {}
    with ExitStack() as shown:

        def advance(stage: str, done: int, total: int) -> None:
            if stage not in bars:
                shown.close()
                bars.clear()
                bars[stage] = shown.enter_context(progress_bar(stage))
            bars[stage](done, total)

        yield advance


def _print_report(result: "Quantized") -> None:
    for name, steps in result.preprocessing.items():
        note(f"{name}: {steps}")
    size, seconds, agreement = result.size, result.seconds, result.agreement
    rows = [
        ("size", size_text(size.before), size_text(size.after), _ratio(size.before / size.after, "smaller", "larger")),
        (
            "time",
            time_text(seconds.before),
            time_text(seconds.after),
            _ratio(seconds.before / seconds.after, "faster", "slower"),
        ),
        ("error", "0", f"{agreement.error:.4f}", f"{agreement.decibels:.1f} dB, on {agreement.samples} sample(s)"),
    ]
    if len(agreement.errors) > 1:
        rows += [("", "0", f"{error:.4f}", name) for name, error in agreement.errors.items()]
    if agreement.top1 is not None:
        rows.append(("same top class", "100.0%", f"{agreement.top1:.1%}", ""))
    print_table(("", "float", "quantized", ""), rows, "<>>")
    for name in result.float_layers:
        say(f"kept in float: {name}")
    count = len(result.integer_layers)
    say(f"wrote {result.path}, with {count} of {count + len(result.float_layers)} layers as integers")


def _ratio(gain: float, better: str, worse: str) -> str:
    return f"{gain:.1f} times {better}" if gain >= 1 else f"{1 / gain:.1f} times {worse}"
