"""Choosing what runs a call: the model as compiled, or a version specialized for these inputs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from strop.graph import Array, Bindings, Graph, InputError, ModelError
from strop.runtime.arrays import check_shape
from strop.runtime.compiled import Compiled, Settings, Shapes

MAX_VARIANTS = 16
_MAX_KNOWN_SHAPES = 256

Specializer = Callable[[dict[str, tuple[int, ...]], dict[str, Array]], Graph]
T = TypeVar("T")


def _recent(cache: dict[Any, T], key: Hashable, limit: int, make: Callable[[], T]) -> T:
    """A least-recently-used lookup. It takes no lock, which a fork could leave held; a race only repeats work."""
    found = cache.pop(key, None)
    cache[key] = found = make() if found is None else found
    if len(cache) > limit:
        cache.pop(next(iter(list(cache))), None)
    return found


class Variants:
    """`specialize` makes the graph for concrete inputs; it is None where no call can need that."""

    def __init__(self, general: Compiled, settings: Settings, specialize: Specializer | None) -> None:
        self.general = general
        self.settings = settings
        self.specialize = specialize
        self._known: dict[Shapes, Bindings] = {}
        self._special: dict[Hashable, Compiled] = {}

    def select(self, arrays: Sequence[Array]) -> tuple[Compiled, Bindings]:
        """What runs these inputs, and their symbols' values."""
        shapes = tuple([array.shape for array in arrays])
        general = self.general
        if (bindings := self._known.get(shapes)) is not None:
            return general, dict(bindings)
        objection = None
        if general.executable is not None:
            for (name, tensor), shape in zip(general.inputs.items(), shapes, strict=True):
                check_shape(name, shape, tensor)
            bindings = general.bind(shapes)
            objection = general.objection(shapes, bindings)
            if objection is None and all(bindings.values()):
                return general, dict(_recent(self._known, shapes, _MAX_KNOWN_SHAPES, lambda: bindings))
        named = dict(zip(general.inputs, arrays, strict=True))
        values = {name: named[name] for name in general.specialize_on}
        key = (shapes, *(array.tobytes() for array in values.values()))
        special = _recent(self._special, key, MAX_VARIANTS, lambda: self._compile(shapes, values, objection))
        return special, {}

    def _compile(self, shapes: Shapes, values: dict[str, Array], objection: str | None) -> Compiled:
        from strop.runtime.compiler import compile_graph

        named = dict(zip(self.general.inputs, shapes, strict=True))
        described = ", ".join(f"{name!r} {list(shape)}" for name, shape in named.items())
        try:
            if self.specialize is None:
                raise ModelError("its sizes cannot be worked out")
            graph = self.specialize(named, {name: array.copy() for name, array in values.items()})
            special = compile_graph(graph, self.settings)
            if special.executable is None:
                raise ModelError("its sizes stay undecided")
            if failure := special.objection(shapes, {}):
                raise ModelError(failure)
        except ModelError as error:
            raise InputError(f"the model cannot run on inputs of shapes {described}: {objection or error}") from None
        return special

    @property
    def latest(self) -> Compiled:
        """The general version; for a deferred model, the one that ran last."""
        return self.general if self.general.executable else [self.general, *self._special.values()][-1]
