"""What a call costs through PyArmNN's and LiteRT's interfaces, ExecuteNetwork and `strop batch`, beyond `Model.run`.

Run as `python -m benchmarks.interfaces [PATTERN...]`, on TFLite models of the zoo. Each time is its best turn's mean.
A batch is compared with reading the same file and calling `Model.run`. It also stores each result, and the last column
is what the file system alone takes for that.
"""

import argparse
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import numpy as np

import strop
import strop.pyarmnn as ann
from benchmarks.zoo import Entry, select
from strop.cli.armnn import execute_network
from strop.litert import Interpreter
from strop.tools.batch import batch
from strop.tools.inputs import InputReader
from strop.tools.outputs import npz_bytes, write_arrays

Feeds = Mapping[str, np.ndarray]
Timer = Callable[[int], list[float]]
"""Makes about this many calls, and gives the time at which each one ended."""

_USUAL = ("mlperf_ad_int8", "v1_0.25_224_uint8", "v1_0.25_224_fp32", "v2_1.0_224_int8", "ssd_mobilenet_v1", "deeplab")
_TURNS = 5
_FEWEST_CALLS, _MOST_CALLS = 20, 1000


def _repeated(call: Callable[[], object], count: int) -> list[float]:
    return [(call(), time.perf_counter())[1] for _ in range(count)]


def _pyarmnn(path: Path, feeds: Feeds) -> Callable[[], object]:
    parser, runtime = ann.ITfLiteParser(), ann.IRuntime()
    options = ann.OptimizerOptions(
        m_ModelOptions=[ann.BackendOptions("CpuAcc", [ann.BackendOption("NumberOfThreads", 1)])]
    )
    network, _ = ann.Optimize(parser.CreateNetworkFromBinaryFile(str(path)), ["CpuAcc"], None, options)
    number, _ = runtime.LoadNetwork(network)
    inputs = [parser.GetNetworkInputBindingInfo(0, name) for name in feeds]
    outputs = ann.make_output_tensors(
        [parser.GetNetworkOutputBindingInfo(0, name) for name in parser.GetSubgraphOutputTensorNames(0)]
    )
    arrays = list(feeds.values())

    def call() -> object:
        runtime.EnqueueWorkload(number, ann.make_input_tensors(inputs, arrays), outputs)
        return ann.workload_tensors_to_ndarray(outputs)

    return call


def _litert(path: Path, feeds: Feeds) -> Callable[[], object]:
    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    inputs = [(detail["index"], feeds[detail["name"]]) for detail in interpreter.get_input_details()]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def call() -> object:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


class _Stopwatch(io.StringIO):
    """Standard output that notes when ExecuteNetwork reports a call."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def write(self, text: str) -> int:
        if "Inference time" in text:
            self.times.append(time.perf_counter())
        return len(text)


def _execute_network(path: Path, sample: Path, inputs: int, count: int) -> list[float]:
    files = ",".join([str(sample)] * inputs)
    with redirect_stdout(_Stopwatch()) as stopwatch, suppress(SystemExit):
        execute_network.main(["-m", str(path), "-d", files, "-N", "-I", str(count), "--number-of-threads", "1"])
    return stopwatch.times


def _batch(path: Path, sample: Path, count: int) -> list[float]:
    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        (inputs := Path(folder, "in")).mkdir()
        for number in range(count):
            os.link(sample, inputs / f"{number}{sample.suffix}")
        batch(path, inputs, Path(folder, "out"), threads=1, progress=lambda *_: times.append(time.perf_counter()))
    return times


def _store(data: bytes, count: int) -> list[float]:
    folder, names = tempfile.mkdtemp(), iter(range(count))
    unfinished = f"{tempfile.mkdtemp(dir=folder)}/file"

    def call() -> None:
        file = os.open(unfinished, os.O_WRONLY | os.O_CREAT)
        os.write(file, data)
        os.close(file)
        os.replace(unfinished, f"{folder}/{next(names)}")

    times = _repeated(call, count)
    shutil.rmtree(folder)
    return times


def measure(entry: Entry, seconds: float) -> dict[str, float]:
    """The seconds per call of `Model.run`, and then what each interface adds."""
    path, feeds = entry.path(), entry.feeds()
    model = strop.load(path, threads=1)
    reader = InputReader(model.inputs)
    with tempfile.TemporaryDirectory() as folder:
        write_arrays(sample := Path(folder, "sample.npy" if len(feeds) == 1 else "sample.npz"), feeds)
        timers: dict[str, Timer] = {
            "Model.run": partial(_repeated, partial(model.run, feeds)),
            "pyarmnn": partial(_repeated, _pyarmnn(path, feeds)),
            "litert": partial(_repeated, _litert(path, feeds)),
            "ExecuteNetwork": partial(_execute_network, path, sample, len(feeds)),
            "batch": partial(_batch, path, sample),
            "storing": partial(_store, npz_bytes(model.run(feeds))),
            "reading": partial(_repeated, lambda: model.run(reader.read(sample))),
        }
        count = int(np.clip(seconds / _TURNS / np.diff(timers["Model.run"](3)).min(), _FEWEST_CALLS, _MOST_CALLS))
        turns = [{name: np.diff(timer(count)).mean() for name, timer in timers.items()} for _ in range(_TURNS)]
    best = {name: min(turn[name] for turn in turns) for name in timers}
    baselines = dict.fromkeys(("pyarmnn", "litert", "ExecuteNetwork"), best["Model.run"]) | {
        "batch": best.pop("reading")
    }
    return {name: seconds - baselines.get(name, 0) for name, seconds in best.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=_USUAL, help="parts of model names")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each interface on each model")
    arguments = parser.parse_args()
    for row, entry in enumerate(select(arguments.patterns, ["tflite"])):
        added = measure(entry, arguments.seconds)
        run = added.pop("Model.run")
        if not row:
            print(f"{'us a call':30}{'Model.run':>10}" + "".join(f"{name:>17}" for name in added))
        cells = (f"{seconds * 1e6:+.1f} ({seconds / run:.1%})" for seconds in added.values())
        print(f"{entry.name:30}{run * 1e6:10.1f}" + "".join(f"{cell:>17}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
