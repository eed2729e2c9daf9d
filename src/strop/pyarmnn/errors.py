"""PyArmNN's scripts catch RuntimeError, so Strop's errors are passed on as that too."""

from collections.abc import Iterator
from contextlib import contextmanager

from strop.graph import StropError


class ArmNNError(StropError, RuntimeError):
    """What Arm NN's C++ exceptions become in Python."""


@contextmanager
def as_runtime_errors() -> Iterator[None]:
    try:
        yield
    except StropError as error:
        raise ArmNNError(str(error)) from None
