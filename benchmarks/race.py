"""Race Strop against LiteRT, ONNX Runtime and OpenVINO on the zoo's models.

Each engine gets the same file, inputs and thread count, through its Python API, in a process of its own. The engines
take turns, and the figure is the median call. The ratio is the fastest peer's time over Strop's.
"""

import argparse
import os
import platform
import re
import shlex
import signal
import statistics
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
from llvmlite.binding import get_host_cpu_name

from benchmarks import work, zoo
from benchmarks.engines import ENGINES, HOME, Feeds, Options
from benchmarks.results import Race, Result, milliseconds, shown
from benchmarks.worker import EngineError, Worker
from strop.backends.cpu import peak

# Sizes of a model's free axes under --vary, relative to the usual ones, in an order with no pattern.
VARIATIONS = (1.0, 0.5, 1.4, 0.8, 1.1, 0.6, 1.3, 0.9, 1.5, 0.7, 1.2)
# Detection networks halve a picture five times and add the levels up again.
PICTURE_MULTIPLE = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="parts of file names; all TFLite and ONNX models by default")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results, for benchmarks.report")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each engine")
    parser.add_argument("--seconds", type=float, default=0.1, help="length of a turn")
    parser.add_argument("--best", action="store_true", help="take the fastest call, not the median: for a busy machine")
    parser.add_argument("--target", help="Strop's instruction set")
    parser.add_argument("--precision", default="float32", help="for Strop and OpenVINO: float32, bfloat16 or float16")
    parser.add_argument("--openvino-isa", metavar="ISA", help="hold OpenVINO to an instruction set, such as AVX2")
    parser.add_argument("--verbose", action="store_true", help="show what the engines print")
    shapes = parser.add_argument_group("shapes", "These leave out the models that have no such free axis.")
    shapes.add_argument("--batch", type=int)
    shapes.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"))
    shapes.add_argument("--length", type=int, help="of a sequence")
    fixed = shapes.add_mutually_exclusive_group()
    fixed.add_argument("--vary", action="store_true", help="a different length or picture size on each call")
    fixed.add_argument("--fix-shapes", action="store_true", help="tell every engine the shapes when it loads")
    return parser.parse_args()


def samples_for(entry: zoo.Entry, arguments: argparse.Namespace) -> list[Feeds]:
    """The inputs that the calls cycle through; none if the model lacks a free axis that was asked for."""
    height, width = arguments.size or (None, None)
    asked = {"batch": arguments.batch, "height": height, "width": width, "length": arguments.length}
    extents = {axis: extent for axis, extent in asked.items() if extent}
    if not extents.keys() <= entry.free_axes.keys():
        return []
    if not arguments.vary:
        return [entry.feeds(**extents)]
    usual = {axis: extent for axis, extent in (entry.free_axes | extents).items() if axis != "batch"}
    samples: list[Feeds] = []
    for seed, factor in enumerate(VARIATIONS if usual else ()):
        for axis, extent in usual.items():
            multiple = 1 if axis == "length" else PICTURE_MULTIPLE
            extents[axis] = max(round(extent * factor / multiple), 1) * multiple
        samples.append(entry.feeds(seed, **extents))
    return samples


def difference(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float | None:
    """The worst relative RMS among the outputs, if their shapes match."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return None
    pairs = [(ours.astype(float), theirs.astype(float)) for ours, theirs in zip(actual, expected, strict=True)]
    return max(float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)) for ours, theirs in pairs)


def run_heat(
    entry: zoo.Entry,
    samples: Sequence[Feeds],
    workers: Mapping[str, Worker],
    result: Result,
    arguments: argparse.Namespace,
) -> None:
    """Time one model at one thread count, and fill in `result`."""
    shapes = {name: array.shape for name, array in samples[0].items()} if arguments.fix_shapes else None
    options = Options(result.threads, arguments.target, arguments.precision, shapes if entry.free_axes else None)
    runners = [name for name in workers if entry.format in ENGINES[name].formats]
    for name in runners:
        workers[name].send("load", entry.path(), options, samples)
    outputs = {}
    for name in runners:
        try:
            outputs[name] = workers[name].receive()
        except EngineError as error:
            result.failures[name] = str(error)
    if {"strop", HOME[entry.format]} <= outputs.keys():
        result.difference = difference(outputs["strop"], outputs[HOME[entry.format]])

    times: dict[str, list[float]] = {name: [] for name in outputs}
    for _ in range(arguments.rounds):
        for name in list(times):
            try:
                workers[name].send("time", arguments.seconds)
                times[name] += workers[name].receive()
            except EngineError as error:
                result.failures[name] = str(error)
                del times[name]
    summary = min if arguments.best else statistics.median
    result.seconds = {name: summary(calls) for name, calls in times.items()}


def cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text(encoding="utf-8") if sys.platform == "linux" else ""
    named = re.search(r"^model name\s*: (.+)$", info, re.MULTILINE)
    return f"{named[1] if named else platform.machine()} ({get_host_cpu_name()})"


def installed_version(engine: str) -> str:
    try:
        return version(ENGINES[engine].package)
    except PackageNotFoundError:
        # Without its dependencies, because OpenVINO's would bring its telemetry along.
        install = "pip install --no-deps openvino" if engine == "openvino" else "pip install '.[dev]'"
        raise SystemExit(f"{engine} is not installed: run `{install}`, or leave it out with --engines") from None


def print_row(name: str, threads: object, *cells: str) -> None:
    print(f"{name:<30}{threads:>8}", *(f"{cell:>12}" for cell in cells), flush=True)


def print_result(race: Race, result: Result) -> None:
    times = [milliseconds(result.seconds.get(name)) for name in race.versions]
    figures = shown(result.ratio, ".2f"), shown(race.share_of_peak(result), ".0%"), shown(result.difference, ".0e")
    print_row(result.model, result.threads, *times, *figures)
    for name, reason in result.failures.items():
        print(f"    {name} failed: {reason[:200]}")


def main() -> int:
    arguments = parse_arguments()
    if arguments.openvino_isa:
        os.environ["ONEDNN_MAX_CPU_ISA"] = arguments.openvino_isa
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Stopped workers cannot notice that their parent is gone.
    race = Race(
        command=shlex.join(["python", "-m", "benchmarks.race", *sys.argv[1:]]),
        cpu=cpu_name(),
        versions={name: installed_version(name) for name in arguments.engines},
        peak=peak.measure(arguments.target, arguments.precision),
    )
    print(race.cpu, *(f"{kind} peak {2e-9 * rate:.0f} GOP/s a core" for kind, rate in race.peak.items()), sep="; ")
    print_row("model (times in ms)", "threads", *race.versions, "ratio", "of peak", "difference")
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(name, arguments.verbose))) for name in arguments.engines}
        for entry in zoo.select(arguments.patterns):
            if not (samples := samples_for(entry, arguments)):
                continue
            try:
                multiply_adds = statistics.mean(work.multiply_adds(entry.path(), feeds) for feeds in samples)
            except zoo.UnavailableError as error:
                print(f"skipped {error}")
                continue
            for threads in arguments.threads:
                result = Result(entry.name, entry.kind, threads, multiply_adds)
                run_heat(entry, samples, workers, result, arguments)
                race.results.append(result)
                print_result(race, result)
    for threads in race.thread_counts:
        if ratios := race.ratios(threads):
            means = ", ".join(f"{name} {mean:.2f}" for name, mean in race.means(threads).items())
            print(f"{threads} thread(s), {len(ratios)} models: geometric mean {means}; worst {min(ratios):.2f}")
    if arguments.json:
        race.save(arguments.json)
    if not race.results:
        print("no model matched and could be had", file=sys.stderr)
    return int(not race.results or any("strop" in result.failures for result in race.results))


if __name__ == "__main__":
    sys.exit(main())
