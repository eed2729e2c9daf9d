"""What one core can do at best: multiply-adds in a generated loop, and copies."""

import ctypes
import functools
import math
import time
from collections.abc import Callable

import numpy as np

from strop.backends.cpu.emit import Emitter, Pointer, module_text
from strop.backends.cpu.native import codegen, system
from strop.backends.cpu.native.image import Library
from strop.backends.cpu.native.linker import link
from strop.backends.cpu.targets import Dot, Target, choose_target
from strop.backends.cpu.targets.target import FLOAT32_DOT

COLUMNS, STEPS, PASSES = 2, 16, 10_000
SECONDS = 0.1
_BEYOND_CACHES = 128 << 20
_BYTES_BETWEEN_CLOCKS = 16 << 20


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


def _fastest(call: Callable[[], object], seconds: float) -> float:
    """The shortest of at least three calls, by this thread's clock, which stops while other programs have the core."""
    fastest, calls, deadline = math.inf, 0, time.thread_time() + seconds
    while (start := time.thread_time()) < deadline or calls < 3:
        call()
        fastest, calls = min(fastest, time.thread_time() - start), calls + 1
    return fastest


def _rate(target: Target, dot: Dot, rows: int, seconds: float) -> float:
    library = Library(link(codegen.compile_objects([_loop(target, dot, rows)], target)))
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["loop"])
    memory = system.allocate((STEPS + 2 * target.registers) * target.vector_bytes)
    duration = _fastest(functools.partial(loop, system.address(memory)), seconds)
    return PASSES * STEPS * rows * COLUMNS * target.lanes(dot.sums) * dot.depth / duration


def _best_rate(target: Target, dot: Dot, seconds: float) -> float:
    # The sums, the weights and one row of data stay in registers. Smaller tiles leave room for products.
    most = (target.registers - COLUMNS - 1) // COLUMNS
    return max(_rate(target, dot, rows, seconds) for rows in (most, most - 1, most - 2))


def measure(target_name: str | None = None, precision: str = "float32", seconds: float = 0) -> dict[str, float]:
    """Multiply-adds a second, for "float" and for "quantized" models. Instructions that saturate do not count."""
    target = choose_target(target_name, precision)
    dots = {"float": (*target.half_dots, FLOAT32_DOT)[0], "quantized": target.integer_dots[0]}
    return {kind: _best_rate(target, dot, seconds or SECONDS) for kind, dot in dots.items()}


def _copy_rate(size: int, seconds: float) -> float:
    source, destination = np.split(system.allocate(size), 2)
    source.fill(1)  # Pages that were never written would all be one page of zeros.
    copies = max(_BYTES_BETWEEN_CLOCKS // size, 1)

    def copy() -> None:
        for _ in range(copies):
            np.copyto(destination, source)

    return size * copies / _fastest(copy, seconds)


def bandwidths(target_name: str | None = None, seconds: float = 0) -> dict[str, float]:
    """Bytes read plus bytes written a second, by a copy within the second-level "cache", and in main "memory"."""
    sizes = {"cache": choose_target(target_name).l2_bytes // 2, "memory": _BEYOND_CACHES}
    return {place: _copy_rate(size, seconds or SECONDS) for place, size in sizes.items()}
