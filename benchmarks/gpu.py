"""Time zoo models on the gpu backend, and give each one's share of the device's measured multiply-add peak."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import strop
from benchmarks import work, zoo
from strop.backends.cpu import peak
from strop.backends.gpu import MALI_LIKE, Device, GpuBackend
from strop.backends.gpu.backend import record_for
from strop.backends.gpu.devices import choose_device, context_of, opencl
from strop.backends.gpu.driver import build
from strop.backends.protocol import Options

USUAL = ("mobilenet", "resnet", "deeplab", "minilm")
SECONDS, LEAST_CALLS = 1.0, 5
# Float layers sum with fused multiply-adds, and quantized ones in int32.
UPDATES = {"float": ("float", "fma({sum}, a, b)"), "quantized": ("uint", "{sum} * a + b")}


def _call_times(call: Callable[[], object], seconds: float) -> list[float]:
    """The first call is not counted: a driver may compile in it."""
    call()
    times: list[float] = []
    while len(times) < LEAST_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _rate(device: Device, kind: str, width: int, chains: int) -> float:
    """Multiply-adds a second, over independent chains that never touch memory."""
    cl, context, (scalar, update) = opencl(), context_of(device.index), UPDATES[kind]
    vector, sums = f"{scalar}{width}", [f"sum{chain}" for chain in range(chains)]
    per_unit, steps = (8, 200_000) if device.kind == "cpu" else (8192, 2000)
    items = device.compute_units * per_unit
    source = f"""kernel void peak(global {vector} *memory, global {vector} *results) {{
        {vector} a = memory[0], b = memory[1] + ({scalar})(get_global_id(0) & 1);
        {" ".join(f"{vector} {name} = memory[{at + 2}];" for at, name in enumerate(sums))}
        for (int i = 0; i < {steps}; i++) {{ {" ".join(f"{name} = {update.format(sum=name)};" for name in sums)} }}
        results[get_global_id(0)] = {" + ".join(sums)};
    }}"""
    zeros = np.zeros((max(items, chains + 2), width), np.uint32)
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=zeros) for _ in range(2)]
    kernel, queue = cl.Kernel(build(device, source), "peak"), cl.CommandQueue(context)
    for index, buffer in enumerate(buffers):
        kernel.set_arg(index, buffer)
    group = (1,) if device.kind == "cpu" else None
    fastest = min(_call_times(lambda: cl.enqueue_nd_range_kernel(queue, kernel, (items,), group).wait(), 0.1))
    return items * steps * chains * width / fastest


def device_peak(device: Device) -> dict[str, float]:
    """The best rate over a few vector shapes, for "float" and for "quantized" models."""
    return {kind: max(_rate(device, kind, *shape) for shape in ((4, 8), (8, 12), (16, 12))) for kind in UPDATES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=USUAL, help="parts of the models' file names")
    parser.add_argument("--device", help="by number or name")
    parser.add_argument("--mali-like", action="store_true", help="use that record instead of the device's own")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    record, peaks = MALI_LIKE if arguments.mali_like else record_for(device), device_peak(device)
    print(f"{device.name}, {device.platform} {device.driver}, {device.compute_units} compute units\n{record}")
    print(
        f"Device peak: {2e-9 * peaks['float']:.0f} GFLOP/s in float32, {2e-9 * peaks['quantized']:.0f} GOP/s in int32"
    )
    if device.kind == "cpu":  # A driver may not use the CPU's widest instructions.
        print(
            f"The same cores' peak without OpenCL: {2e-9 * peak.measure()['float'] * device.compute_units:.0f} GFLOP/s"
        )
    print("\n| Model | Time (ms) | GOP/s | Share of the device's peak | Steps elsewhere |\n|---|--:|--:|--:|--:|")
    for entry in zoo.select(arguments.patterns):
        path, feeds = entry.path(), entry.feeds()
        model = strop.load(path, backends=[GpuBackend(Options(device=device.index), record), "cpu", "reference"])
        seconds = statistics.median(_call_times(partial(model.run, feeds), SECONDS))
        rate = work.multiply_adds(path, feeds) / seconds
        elsewhere = sum(step.backend != "gpu" for step in model.explain())
        print(
            f"| {entry.name} | {1e3 * seconds:.2f} | {2e-9 * rate:.1f} | {rate / peaks[entry.kind]:.0%} | {elsewhere} |"
        )


if __name__ == "__main__":
    main()
