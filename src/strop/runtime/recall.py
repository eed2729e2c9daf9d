"""Shortcuts for executables that have none of their own."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from strop.backends.protocol import Executable, Lock, Shortcuts
from strop.graph import Array, Bindings, RunError

_MOST_KNOWN = 512
_outline = attrgetter("__class__", "dtype", "shape", "strides")


class Recall:
    """Makes any executable `Direct`: sources just like some that the runtime has checked are not checked again."""

    def __init__(self, executable: Executable) -> None:
        self._run = executable.run
        self._known: dict[tuple[Any, ...], Bindings] = {}

    def _results(self, sources: Sequence[Array]) -> list[Array] | None:
        try:
            bindings = self._known[(*map(_outline, sources),)]
        except (AttributeError, KeyError, TypeError):
            return None
        try:
            return self._run(sources, bindings.copy())
        except MemoryError as error:
            raise out_of_memory(error) from None

    def shortcuts(self, inputs: Sequence[str], outputs: Sequence[str], states: list[Array], lock: Lock) -> Shortcuts:
        def with_states(sources: Sequence[Array]) -> list[Array] | None:
            with lock:
                return self._results([*sources, *states])

        names, results_of = set(inputs), with_states if states else self._results

        def in_order(arrays: Sequence[Any]) -> Any:
            results = results_of(arrays)
            return None if results is None else results[0] if len(results) == 1 else tuple(results)

        def by_name(feeds: Any) -> dict[str, Array] | None:
            if type(feeds) is not dict or feeds.keys() != names:
                return None
            results = results_of([*map(feeds.__getitem__, inputs)])
            return None if results is None else dict(zip(outputs, results, strict=True))

        return Shortcuts(in_order, by_name)

    def learn(self, sources: Sequence[Array], bindings: Bindings) -> None:
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        self._known[(*map(_outline, sources),)] = bindings


def out_of_memory(error: MemoryError) -> RunError:
    return RunError(f"there is not enough memory for this call: {error}")
