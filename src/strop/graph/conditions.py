"""What type rules assume about symbolic sizes. Each assumption is checked when a call binds its symbols."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

from strop.graph.dims import Dim, Expr, Shape, bounds, substitute, symbols_of
from strop.graph.errors import ModelError
from strop.graph.formulas import Formulas, Recorder


@dataclass(frozen=True)
class Condition:
    """`left == right`, or `left >= right` where `exact` is false."""

    left: Dim
    right: Dim
    exact: bool
    what: str = field(compare=False)

    @cached_property
    def symbols(self) -> set[str]:
        return symbols_of((self.left, self.right))

    def failure(self, bindings: Mapping[str, int]) -> str | None:
        """Why the bindings break this condition; None if they keep it or leave it open."""
        left, right = substitute(self.left, bindings), substitute(self.right, bindings)
        low, high = bounds(left - right)
        if high >= 0 and not (self.exact and low > 0):
            return None
        return f"{self.what} must be {'equal' if self.exact else f'at least {right}'}, got {left}" + (
            f" and {right}" if self.exact else ""
        )


class Checklist:
    """Conditions that are checked call after call. Those with a symbol that is not bound yet are left for later."""

    def __init__(self, conditions: Iterable[Condition]) -> None:
        self.conditions = list(conditions)
        self._prepared: dict[tuple[str, ...], tuple[Formulas, list[tuple[int, int, Condition]]]] = {}

    def failure(self, bindings: Mapping[str, int]) -> str | None:
        """Why the bindings break one of the conditions, if they do."""
        if (names := tuple(bindings)) not in self._prepared:
            r, decided = Recorder(), [one for one in self.conditions if one.symbols <= bindings.keys()]
            places = [(r.place(r.number(one.left)), r.place(r.number(one.right)), one) for one in decided]
            self._prepared[names] = r.formulas, places
        formulas, sides = self._prepared[names]
        if sides:
            registers = formulas.run(map(bindings.__getitem__, formulas.symbols))
            for left, right, condition in sides:
                if registers[left] != registers[right] and (condition.exact or registers[left] < registers[right]):
                    return condition.failure(bindings)
        return None


_recorded: ContextVar[list[Condition] | None] = ContextVar("conditions", default=None)


@contextmanager
def recording() -> Iterator[list[Condition]]:
    """Collect the conditions that type rules assume inside this block."""
    conditions: list[Condition] = []
    token = _recorded.set(conditions)
    try:
        yield conditions
    finally:
        _recorded.reset(token)


def _assume(condition: Condition) -> None:
    if failure := condition.failure({}):
        raise ModelError(failure)
    low, high = bounds(condition.left - condition.right)
    proven = low == high if condition.exact else low >= 0
    if not proven and (conditions := _recorded.get()) is not None:
        conditions.append(condition)


def same(a: Dim, b: Dim, what: str) -> Dim:
    """The one size that `a` and `b` must both be."""
    if a == b:
        return a
    _assume(Condition(a, b, True, what))
    return min(a, b, key=lambda dim: (isinstance(dim, Expr), len(repr(dim))))


def at_least(a: Dim, b: Dim, what: str) -> None:
    _assume(Condition(a, b, False, what))


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. A symbolic size is assumed not to be the one that stretches."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim not in (1, result[axis]):
                result[axis] = same(result[axis], dim, f"sizes broadcast in {' with '.join(map(str, shapes))}")
    return tuple(result)
