"""Choosing what runs a call: the model as compiled, or a version specialized for these inputs."""

import pickle
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from strop.backends import cache
from strop.backends.cpu.native.system import FORK_GATE
from strop.backends.protocol import Direct
from strop.graph import Array, Bindings, Expr, InputError, ModelError, RunError, UnsupportedError
from strop.graph.memory import check_total
from strop.runtime.arrays import check_shape
from strop.runtime.compiled import Compiled, Settings, Shapes
from strop.runtime.origins import NamedShapes, Origin
from strop.runtime.recall import Recall

MAX_VARIANTS = 16
_MAX_KNOWN_SHAPES = 256

T = TypeVar("T")


def _recent(recent: dict[Any, T], key: Hashable, limit: int, make: Callable[[], T]) -> T:
    """A least-recently-used lookup. It takes no lock, which a fork could leave held; a race only repeats work."""
    found = recent.pop(key, None)
    recent[key] = found = make() if found is None else found
    if len(recent) > limit:
        recent.pop(next(iter(list(recent))), None)
    return found


class Variants:
    """The compiled forms of one model, which all its streams share."""

    def __init__(self, origin: Origin, settings: Settings, general: Compiled | None = None) -> None:
        self.origin, self.settings = origin, settings
        with FORK_GATE:
            self.general = general = general or origin.compile(settings, {}, {})
        self._known: dict[Shapes, Bindings] = {}
        self._special: dict[Hashable, Compiled] = {}
        executable = general.executable
        self.direct = executable if executable is None or isinstance(executable, Direct) else Recall(executable)

    def __reduce__(self) -> tuple[Any, ...]:
        # The compiled form is pickled apart, so that a machine that cannot use it never unpacks it.
        compiled = pickle.dumps(self.general, protocol=5) if self.settings.is_portable else None
        return _restore, (self.origin, self.settings, cache.machine_identity(), compiled)

    def select(self, arrays: Sequence[Array]) -> tuple[Compiled, Bindings]:
        """What runs these inputs, and their symbols' values."""
        shapes = tuple([array.shape for array in arrays])
        compiled, objection = self.general, None
        if (bindings := self._known.get(shapes)) is not None:
            return compiled, dict(bindings)
        if compiled.executable is not None:
            for (name, tensor), shape in zip(compiled.inputs.items(), shapes, strict=True):
                check_shape(name, shape, tensor)
            bound = compiled.bind(shapes)
            objection = compiled.objection(shapes, bound)
            if objection is None and all(bound.values()):
                check_total(compiled.footprint.peak(bound), "the tensors", RunError)
                return compiled, dict(_recent(self._known, shapes, _MAX_KNOWN_SHAPES, lambda: bound))
            if found := self._select_open(shapes, bound):
                return found
        named = dict(zip(compiled.inputs, arrays, strict=True))
        while True:  # Knowing some inputs may show that the contents of more are needed.
            values = {name: named[name] for name in compiled.specialize_on}
            key = (shapes, *((name, array.tobytes()) for name, array in values.items()))
            compiled = _recent(self._special, key, MAX_VARIANTS, partial(self._compile, shapes, values, objection))
            if compiled.executable is not None:
                return compiled, {}

    def _select_open(self, shapes: Shapes, bound: Bindings) -> tuple[Compiled, Bindings] | None:
        """A version that fixes only the sizes of 0, or of 0 and 1, so that one serves every prompt's empty cache."""
        for largest in (0, 1):
            free = {name for name, size in bound.items() if size > largest}
            if not free or largest not in bound.values():
                continue
            named = {
                name: tuple(
                    dim.name if isinstance(dim, Expr) and dim.name and dim.name in free else size
                    for dim, size in zip(tensor.shape, shape, strict=True)
                )
                for (name, tensor), shape in zip(self.general.inputs.items(), shapes, strict=True)
            }
            with suppress(ModelError):  # Fixing every size then gives the clearer error.
                special = _recent(self._special, tuple(named.items()), MAX_VARIANTS, partial(self._compile_open, named))
                bindings = special.bind(shapes)
                if special.executable is not None and special.objection(shapes, bindings) is None:
                    check_total(special.footprint.peak(bindings), "the tensors", RunError)
                    return special, bindings
        return None

    def _compile_open(self, shapes: NamedShapes) -> Compiled:
        with FORK_GATE:
            return self.origin.compile(self.settings, shapes, {})

    def _compile(self, shapes: Shapes, values: dict[str, Array], objection: str | None) -> Compiled:
        named = dict(zip(self.general.inputs, shapes, strict=True))
        try:
            with FORK_GATE:
                special = self.origin.compile(self.settings, named, {name: x.copy() for name, x in values.items()})
            if special.executable is not None and (failure := special.objection(shapes, {})):
                raise ModelError(failure)
        except ModelError as error:
            described = ", ".join(f"{name!r} {list(shape)}" for name, shape in named.items())
            raise InputError(f"the model cannot run on inputs of shapes {described}: {objection or error}") from None
        if special.executable is None and set(special.specialize_on) <= values.keys():
            raise UnsupportedError(special.metadata.get("deferred", "the model's sizes cannot be worked out"))
        return special

    @property
    def latest(self) -> Compiled:
        """The general version; for a deferred model, the one that ran last."""
        return self.general if self.general.executable else [self.general, *self._special.values()][-1]


def _restore(origin: Origin, settings: Settings, identity: str, compiled: bytes | None) -> Variants:
    with FORK_GATE:
        is_usable = compiled is not None and identity == cache.machine_identity()
        return Variants(origin, settings, pickle.loads(compiled) if compiled and is_usable else None)
