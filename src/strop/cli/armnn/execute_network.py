"""`ExecuteNetwork`: run a model on numbers from text files, with the flags of release 20.02 and of later ones."""

import csv
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import BadParameter, Option

from strop.cli.armnn.flags import read_model, refuse_flags, with_lists_spread, words
from strop.cli.armnn.tensor_files import line_of, read_tensor, shown, wants_reals, write_tensor
from strop.cli.launch import OptionGroup, launch
from strop.cli.output import note, say
from strop.graph import Array, InputError, RunError
from strop.pyarmnn.optimizer import BackendOption, BackendOptions, IOptimizedNetwork, Optimize, OptimizerOptions
from strop.pyarmnn.profiler import IProfiler
from strop.tools.labels import read_text

if TYPE_CHECKING:
    from strop.pyarmnn.network import Blueprint
    from strop.runtime import Model

_REFUSED = {
    "-a --enable-external-profiling -j --outgoing-capture-file -k --incoming-capture-file -g "
    "--file-only-external-profiling -u --counter-capture-period --timeline-profiling --file-format": (
        "Strop does not speak to Streamline; use -e or `strop profile`"
    ),
    "-b --dynamic-backends-path": "backends are Python packages, found through entry points",
    "--save-cached-network --cached-network-filepath": "compiled models are always cached, in STROP_CACHE",
    "--tuning-level --tuning-path --MLGOTuningFilePath": "there is no GPU tuner",
    "--parse-unsupported": "give such operators a meaning with strop.register_op, or cut them off with -i and -o",
    "-P --thread-pool-size --simultaneous-iterations": "use --number-of-threads, or `strop batch`",
    "-A --compare-with-tflite": "Strop does not contain TFLite's kernels; use -B CpuRef or `strop verify`",
    "-F --print-intermediate-layers-to-file": "redirect the output of -p",
    "--serialize-to-armnn": "use ArmnnConverter",
}
Texts = list[str] | None


@dataclass(frozen=True)
class Network(OptionGroup):
    """Which model, and how to compile it."""

    model_path: Annotated[str | None, Option("--model-path", "-m", metavar="FILE")] = None
    model_format: Annotated[
        str | None, Option("--model-format", "-f", help="Such as tflite-binary or caffe-text; by default, detected.")
    ] = None
    compute: Annotated[Texts, Option("--compute", "-c", help="CpuAcc (the default), GpuAcc or CpuRef, in order.")] = (
        None
    )
    input_names: Annotated[Texts, Option("--input-name", "-i", help="With commas between.")] = None
    output_names: Annotated[Texts, Option("--output-name", "-o", help="With commas between.")] = None
    shapes: Annotated[Texts, Option("--input-tensor-shape", "-s", help="Like 1,8,8,3, with colons between.")] = None
    subgraph: Annotated[int, Option("--subgraph-number", "-x", min=0, max=0, help="The first is the network.")] = 0
    fp16: Annotated[bool, Option("--fp16-turbo-mode", "-h", help="Compute in float16.")] = False
    bf16: Annotated[bool, Option("--bf16-turbo-mode", help="Compute in bfloat16.")] = False
    threads: Annotated[int, Option("--number-of-threads", min=0, help="0 fits the machine.")] = 0
    debug: Annotated[bool, Option("--print-intermediate-layers", "-p", help="Print every tensor as JSON.")] = False
    executor: Annotated[str, Option("--tflite-executor", "-T", help="parser, delegate or opaquedelegate.")] = "parser"
    always: Annotated[
        bool,
        Option(
            *("--infer-output-shape", "--allow-expanded-dims", "--enable-fast-math", "--import-inputs-if-aligned"),
            *("--reuse-buffers", "-R", "--armnn-tflite-delegate", "-D"),
            help="These ask for what Strop always does.",
        ),
    ] = False

    def read(self) -> "Blueprint":
        if self.model_path is None:
            raise BadParameter("name the model to run", param_hint="--model-path")
        if self.executor not in ("parser", "delegate", "opaquedelegate"):
            raise BadParameter(f"{self.executor!r} has no meaning in Strop", param_hint="--tflite-executor")
        inputs, outputs = words(self.input_names), words(self.output_names)
        return read_model(self.model_path, self.model_format, inputs, words(self.shapes, ":"), outputs)

    def optimize(self, blueprint: "Blueprint", backends: Texts) -> IOptimizedNetwork:
        threads = BackendOptions("CpuAcc", [BackendOption("NumberOfThreads", self.threads)])
        options = OptimizerOptions(self.fp16, self.debug, self.bf16, m_ModelOptions=[threads])
        optimized, messages = Optimize(blueprint.network(), words(backends, r",\s") or ["CpuAcc"], None, options)
        for message in messages:
            note(message)
        return optimized


@dataclass(frozen=True)
class Data(OptionGroup):
    """Where inputs come from and where outputs go."""

    files: Annotated[Texts, Option("--input-tensor-data", "-d", help="Text or .npy files; zeros if absent.")] = None
    input_types: Annotated[Texts, Option("--input-type", "-y", help="float, int, qasymmu8 or qasymms8.")] = None
    output_types: Annotated[Texts, Option("--output-type", "-z", help="Likewise. Both default to the model's.")] = None
    quantize: Annotated[bool, Option("--quantize-input", "-q", help="The files hold real numbers.")] = False
    dequantize: Annotated[bool, Option("--dequantize-output", "-l", help="Show real numbers.")] = False
    destinations: Annotated[Texts, Option("--write-outputs-to-file", "-w", help="Text or .npy files.")] = None
    is_quiet: Annotated[bool, Option("--do-not-print-output", "-N")] = False

    def feeds(self, model: "Model") -> list[dict[str, Array]]:
        """The inputs of each call. Calls take turns with the sets of files."""
        types = _one_each(self.input_types, model.inputs, "--input-type")
        reals = [wants_reals(spec, name) or self.quantize for spec, name in zip(model.inputs, types, strict=True)]
        if not self.files:
            note("Warning: no input files were given, so the inputs are zeros and the outputs mean nothing")
            return [{spec.name: np.zeros([int(size) for size in spec.shape], spec.dtype) for spec in model.inputs}]
        return [
            {
                spec.name: read_tensor(path, spec, quantize=real)
                for spec, path, real in zip(model.inputs, paths, reals, strict=True)
            }
            for paths in _sets(self.files, model.inputs, "--input-tensor-data")
        ]

    def shown(self, model: "Model", results: Mapping[str, Array]) -> dict[str, Array]:
        types = _one_each(self.output_types, model.outputs, "--output-type")
        return {
            spec.name: shown(results[spec.name], spec, dequantize=wants_reals(spec, name) or self.dequantize)
            for spec, name in zip(model.outputs, types, strict=True)
        }


def _sets(texts: Texts, specs: Sequence[Any], flag: str) -> list[list[str]]:
    """A list of words, in sets of one per tensor."""
    given = words(texts)
    if given and (not specs or len(given) % len(specs)):
        raise InputError(f"{flag} has {len(given)} entries, for the tensors {[spec.name for spec in specs]}")
    return [given[start : start + len(specs)] for start in range(0, len(given), len(specs) or 1)]


def _one_each(texts: Texts, specs: Sequence[Any], flag: str) -> Sequence[str | None]:
    sets = _sets(texts, specs, flag)
    if len(sets) > 1:
        raise InputError(f"{flag} has more entries than there are tensors: {[spec.name for spec in specs]}")
    return sets[0] if sets else [None] * len(specs)


def command(
    network: Network,
    data: Data,
    iterations: Annotated[int, Option("--iterations", "-I", min=1)] = 1,
    threshold: Annotated[float, Option("--threshold-time", "-r", help="Fail above this many milliseconds.")] = 0.0,
    profile: Annotated[bool, Option("--event-based-profiling", "-e", help="Print each step's time as JSON.")] = False,
    visualize: Annotated[bool, Option("--visualize-optimized-model", "-v", help="Write MODEL.dot.")] = False,
    details: Annotated[bool, Option("--output-network-details", help="Print each step's kernel.")] = False,
    details_only: Annotated[bool, Option("--output-network-details-only", help="And do not run.")] = False,
    expected: Annotated[Texts, Option("--compare-output", "-C", help="Files that -w wrote.")] = None,
    rival: Annotated[Texts, Option("--compare-output-with-backend", "-B")] = None,
    cases: Annotated[Path | None, Option("--test-cases", "-t", help="A CSV file with flags in each row.")] = None,
    concurrent: Annotated[bool, Option("--concurrent", "-n", help="Run the rows of -t at once.")] = False,
) -> None:
    """Run a model and print its outputs."""
    if cases:
        _run_cases(cases, concurrent)
        return
    if concurrent:
        raise BadParameter("it has a meaning only with --test-cases", param_hint="--concurrent")
    blueprint = network.read()
    optimized = network.optimize(blueprint, network.compute)
    model = optimized.model
    if visualize:
        optimized.SerializeToDot(Path(str(network.model_path)).with_suffix(".dot"))
    for line in str(model.explain()).splitlines() if details or details_only else ():
        say(line)
    if details_only:
        return
    feeds, destinations = data.feeds(model), _sets(data.destinations, model.outputs, "--write-outputs-to-file")
    references = _sets(expected, model.outputs, "--compare-output")
    other = network.optimize(blueprint, rival).model if rival else None
    profiler, is_shown = IProfiler(), not data.is_quiet or destinations or other or references
    for turn in range(max(iterations, len(feeds))):
        start, given = perf_counter(), feeds[turn % len(feeds)]
        results = profiler.run(model, given) if profile else model.run(given)
        milliseconds = (perf_counter() - start) * 1e3
        arrays = data.shown(model, results) if is_shown or turn == 0 else {}  # The first checks the types.
        _report(arrays, data, destinations[turn % len(destinations)] if destinations else ())
        if other:
            _compare(arrays, list(data.shown(other, other.run(given)).values()))
        if references:
            _compare(arrays, list(map(_read_like, references[turn % len(references)], arrays.items())))
        _report_time(milliseconds, threshold)
    if profile:
        print(profiler.as_json(), end="")


def _report(arrays: Mapping[str, Array], data: Data, paths: Sequence[str]) -> None:
    for name, array in () if data.is_quiet else arrays.items():
        say(f"{name}: {line_of(array)}")
    for path, (name, array) in zip(paths, arrays.items(), strict=False):
        write_tensor(path, name, array)


def _report_time(milliseconds: float, threshold: float) -> None:
    say(f"Info: Inference time: {milliseconds:.2f} ms")
    if threshold:
        say(f"Info: Threshold time: {threshold:.2f} ms")
        say(f"Info: Threshold time - Inference time: {threshold - milliseconds:.2f} ms")
        if milliseconds > threshold:
            raise RunError("Elapsed inference time is greater than provided threshold time.")


def _read_like(path: str, output: tuple[str, Array]) -> Array:
    from strop.runtime import TensorInfo

    return read_tensor(path, TensorInfo(output[0], output[1].shape, output[1].dtype, None))


def _compare(arrays: Mapping[str, Array], others: Sequence[Array]) -> None:
    """Arm NN's measure: over the bytes, not the values."""
    for array, other in zip(arrays.values(), others, strict=True):
        first, second = (np.frombuffer(x.tobytes(), np.uint8).astype(float) for x in (array, other))
        say(f"Byte level root mean square error: {np.sqrt(np.mean((first - second) ** 2)):g}")


def _run_cases(path: Path, concurrent: bool) -> None:
    """Each row is a command line, in one cell or in many, and runs in a process of its own."""
    rows = [[cell.strip() for cell in row if cell.strip()] for row in csv.reader(read_text(path).splitlines())]
    commands = [shlex.split(row[0]) if len(row) == 1 else row for row in rows if row]
    if not commands or any({"-t", "--test-cases"} & {word.partition("=")[0] for word in row} for row in commands):
        raise InputError(f"{path} must hold rows of ExecuteNetwork's flags, other than --test-cases")

    def run(arguments: list[str]) -> subprocess.CompletedProcess[str]:
        return subprocess.run([sys.executable, "-m", __spec__.name, *arguments], stdout=subprocess.PIPE, text=True)

    failed = []
    with ThreadPoolExecutor(None if concurrent else 1) as pool:
        for number, outcome in enumerate(pool.map(run, commands), 1):
            print(outcome.stdout, end="")
            failed += [number] if outcome.returncode else []
    if failed:
        raise RunError(f"the test cases {failed} of {path} failed")


def main(arguments: Sequence[str] | None = None) -> None:
    given = list(sys.argv[1:] if arguments is None else arguments)
    # -h meant float16 at first and help later. By itself it can only be the second.
    given = ["--help"] if given in ([], ["-h"]) else with_lists_spread(given, ("-c", "--compute"))
    refuse_flags(given, _REFUSED, "ExecuteNetwork")
    launch(command, given, "ExecuteNetwork")


if __name__ == "__main__":
    main()
