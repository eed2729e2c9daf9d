"""Errors of the types that LiteRT raises, so that a script's `except` clauses keep working."""

from collections.abc import Iterator
from contextlib import contextmanager

from strop.graph import StropError


class ArgumentError(StropError, ValueError):
    """A model, tensor or option is not what the call takes."""


class StateError(StropError, RuntimeError):
    """The model cannot be prepared or run."""


@contextmanager
def raised_as(kind: type[StropError]) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, StateError):
        raise
    except StropError as error:
        raise kind(str(error)) from None
