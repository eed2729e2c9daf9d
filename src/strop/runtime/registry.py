"""Finding backends by name: the built-in ones, then those of installed packages."""

from collections.abc import Callable, Sequence
from importlib import import_module

from strop.backends.protocol import Backend, Options
from strop.graph import InputError, UnsupportedError

ENTRY_POINT_GROUP = "strop.backends"
BUILT_IN = {
    "cpu": ("strop.backends.cpu.backend", "CpuBackend"),
    "gpu": ("strop.backends.gpu.backend", "GpuBackend"),
    "reference": ("strop.backends.reference", "ReferenceBackend"),
}


def backend_names() -> list[str]:
    """Every backend that can be asked for."""
    from importlib.metadata import entry_points

    return sorted({*BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names})


def _factory(name: str) -> Callable[[Options], Backend]:
    if name in BUILT_IN:
        module, attribute = BUILT_IN[name]
        return getattr(import_module(module), attribute)
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        return entry.load()
    raise InputError(f"there is no backend {name!r}; choose from {', '.join(backend_names())}")


def create_backends(wanted: Sequence[str | Backend], options: Options) -> list[Backend]:
    """A backend for each name. One that is already an object is used as it is."""
    try:
        return [_factory(backend)(options) if isinstance(backend, str) else backend for backend in wanted]
    except ImportError as error:
        raise UnsupportedError(f"one of the backends {list(wanted)} cannot be loaded: {error}") from error
