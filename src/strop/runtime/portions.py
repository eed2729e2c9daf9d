"""Running a large batch a few items at a time, so that its tensors stay in the last-level cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.backends.protocol import Executable
from strop.graph import Array, Bindings, Dim
from strop.graph.dims import ceil_div, evaluate

# A portion's largest tensor has at least so many bytes, which repays reading the weights once more.
_LEAST_BYTES = 4 << 20


@dataclass(frozen=True)
class Portions:
    """For a graph that treats the items of the size `batch` alone."""

    batch: str
    item_bytes: Dim
    """Of the largest tensor."""
    weights_bytes: int
    threads: int

    def size(self, bindings: Bindings) -> int:
        """The items of one portion; zero if the batch is best run whole."""
        least = max(_LEAST_BYTES, self.weights_bytes // 4)
        items = ceil_div(least, max(evaluate(self.item_bytes, bindings), 1) * self.threads) * self.threads
        return items if 2 * items <= bindings[self.batch] else 0

    def run(self, executable: Executable, arrays: Sequence[Array], bindings: Bindings, size: int) -> list[Array]:
        total = bindings[self.batch]
        results: list[Array] = []
        for start in range(0, total, size):
            stop = min(start + size, total)
            parts = executable.run([array[start:stop] for array in arrays], {**bindings, self.batch: stop - start})
            results = results or [np.empty((total, *part.shape[1:]), part.dtype) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[start:stop] = part
        return results
