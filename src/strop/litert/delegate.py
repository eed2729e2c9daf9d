"""The options of Arm NN's TFLite delegate, as Strop's."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from strop.backends.protocol import Options
from strop.graph import Array, StropError
from strop.litert.errors import ArgumentError
from strop.runtime.registry import create_backends

_BACKENDS = {"CpuAcc": "cpu", "CpuRef": "reference", "GpuAcc": "gpu"}
_FALLBACKS = ("cpu", "reference")
_TRUE, _FALSE = ("1", "true"), ("0", "false")
_PRECISIONS = {"reduce-fp32-to-fp16": "float16", "reduce-fp32-to-bf16": "bfloat16"}
_HONOURED = (
    *("backends", "number-of-threads", "disable-tflite-runtime-fallback", "debug-data", "serialize-to-dot"),
    *_PRECISIONS,
)
# These tune or check what Strop does anyway, and change no result.
_HINTS = (
    *("logging-severity", "enable-fast-math", "memory-import", "infer-output-shape", "allow-expanded-dims"),
    *("save-cached-network", "cached-network-filepath", "gpu-tuning-level", "gpu-tuning-file", "gpu-mlgo-tuning-file"),
)
_PROFILING = (
    *("gpu-kernel-profiling-enabled", "enable-internal-profiling", "enable-external-profiling", "timeline-profiling"),
    *("internal-profiling-detail", "outgoing-capture-file", "incoming-capture-file", "file-only-external-profiling"),
    *("counter-capture-period", "profiling-file-format"),
)
_REFUSED = dict.fromkeys(_PROFILING, "use `strop profile`") | {
    "dynamic-backends-path": "install the backend's Python package and name it in `backends`"
}


def _print_tensor(name: str, array: Array) -> None:
    print(name, array.dtype, list(array.shape), array.ravel().tolist())


def _flag(options: Mapping[str, str], key: str) -> bool:
    if (text := options.get(key, "false").lower()) not in _TRUE + _FALSE:
        raise ArgumentError(f"the option {key!r} is true or false, got {options[key]!r}")
    return text in _TRUE


def _backends(listed: str, *, falls_back: bool) -> list[str]:
    """As in Arm NN, a backend that this machine lacks is passed over."""
    wanted = [_BACKENDS.get(name, name) for name in listed.replace(",", " ").split()]
    found, reasons = [], []
    for name in wanted:
        try:
            if name not in _FALLBACKS:
                create_backends([name], Options(1, None, "float32", None))
            found.append(name)
        except StropError as error:
            reasons.append(str(error))
    if not found:
        raise ArgumentError(f"none of the backends {listed!r} is available: {'; '.join(reasons) or 'name one'}")
    return list(dict.fromkeys([*found, *(_FALLBACKS if falls_back else ())]))


class Delegate:
    """`settings` are the options for `strop.load`. `dot_path` is where to draw the optimized graph."""

    def __init__(self, library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        if "armnn" not in Path(library).name.lower():
            raise ArgumentError(f"cannot load the delegate {library}: Strop stands in for libarmnnDelegate.so only")
        given = {str(key): str(value) for key, value in (options or {}).items()}
        for key, text in given.items():
            if key in _REFUSED and text.lower() not in ("", *_FALSE):
                raise ArgumentError(f"the option {key!r} has no meaning in Strop; {_REFUSED[key]}")
            if key not in (*_HONOURED, *_HINTS, *_REFUSED):
                raise ArgumentError(f"the delegate has no option {key!r}; it has {', '.join(_HONOURED + _HINTS)}")
        falls_back = not _flag(given, "disable-tflite-runtime-fallback")
        self.settings: dict[str, Any] = {
            "backends": _backends(given.get("backends", "CpuAcc,CpuRef"), falls_back=falls_back)
        }
        self.dot_path = given.get("serialize-to-dot")

        if not (threads := given.get("number-of-threads", "0")).strip().isdecimal():
            raise ArgumentError(f"the option 'number-of-threads' is a whole number, or 0 for all, got {threads!r}")
        if int(threads):
            self.settings["threads"] = int(threads)
        reductions = [precision for key, precision in _PRECISIONS.items() if _flag(given, key)]
        if len(reductions) > 1:
            raise ArgumentError(f"only one of the options {' and '.join(_PRECISIONS)} can be true")
        if reductions:
            self.settings["precision"] = reductions[0]
        if _flag(given, "debug-data"):
            self.settings["debug"] = _print_tensor


def load_delegate(library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Delegate:
    """Takes the name and options of Arm NN's delegate. No library is loaded, so the file need not exist."""
    return Delegate(library, options)
