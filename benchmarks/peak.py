"""One core's multiply-add peak, in float32 and in exact 8-bit integers, measured with a generated loop."""

import argparse
import ctypes
import math
import time

import llvmlite.binding as llvm
import numpy as np

from strop.backends.cpu.emit import Emitter, Pointer, module_text
from strop.backends.cpu.targets import Dot, Target, choose_target
from strop.backends.cpu.targets.target import FLOAT32_DOT

COLUMNS, STEPS, PASSES = 2, 16, 10_000
SECONDS = 0.1


def _loop(target: Target, dot: Dot, rows: int) -> str:
    """A tile of independent sums. Its operands come from the first-level cache, or LLVM would multiply them once."""
    k, lanes = Emitter(), target.lanes(dot.sums)
    memory, width = Pointer(k, "%memory", dot.sums), min(lanes * dot.depth, target.lanes(dot.data))
    sums = [(memory + index * lanes).load(lanes) for index in range(rows * COLUMNS)]
    for _ in k.range(PASSES, carry=sums):
        for step in k.range(0, STEPS * lanes, lanes, carry=sums):
            weights = [(memory + step + column * lanes).view(dot.weights).load(width) for column in range(COLUMNS)]
            for row in range(rows):
                data = (memory + step + (COLUMNS + row) * lanes).view(dot.data).load(width)
                for index, vector in enumerate(weights, row * COLUMNS):
                    sums[index] = target.instructions.dot(k, dot, sums[index], data, vector)
    for index, total in enumerate(sums):
        (memory + index * lanes).store(total)
    return module_text([f"define void @loop(ptr %memory) {{\n{k.body()}\nret void\n}}"], k.declarations)


def _rate(target: Target, dot: Dot, rows: int) -> float:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ",".join(f"+{feature}" for feature in target.features)
    machine = llvm.Target.from_default_triple().create_target_machine(cpu=target.cpu, features=features, opt=2)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_loop(target, dot, rows)), machine)
    engine.finalize_object()
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("loop"))
    memory = np.zeros((STEPS + 2 * target.registers) * target.vector_bytes, np.uint8)
    aligned = memory.ctypes.data + -memory.ctypes.data % target.vector_bytes
    fastest, deadline = math.inf, time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < deadline or fastest == math.inf:
        loop(aligned)
        fastest = min(fastest, time.perf_counter() - start)
    return PASSES * STEPS * rows * COLUMNS * target.lanes(dot.sums) * dot.depth / fastest


def _best_rate(target: Target, dot: Dot) -> float:
    # The sums, the weights and one row of data stay in registers. Smaller tiles leave room for products.
    most = (target.registers - COLUMNS - 1) // COLUMNS
    return max(_rate(target, dot, rows) for rows in (most, most - 1, most - 2))


def measure(target_name: str | None = None) -> dict[str, float]:
    """Multiply-adds a second, for "float" and for "quantized" models. Instructions that saturate do not count."""
    target = choose_target(target_name)
    return {"float": _best_rate(target, FLOAT32_DOT), "quantized": _best_rate(target, target.integer_dots[0])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target")
    for kind, rate in measure(parser.parse_args().target).items():
        print(f"{kind}: {2e-9 * rate:.1f} GOP/s")
