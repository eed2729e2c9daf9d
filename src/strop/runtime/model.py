"""`Model`: a compiled network, ready to call."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from strop.backends.protocol import Shortcuts, Step
from strop.graph import Array, Bindings, InputError
from strop.graph.dims import substitute
from strop.runtime import pipeline
from strop.runtime.arrays import check_buffer, to_input
from strop.runtime.compiled import Compiled
from strop.runtime.recall import out_of_memory
from strop.runtime.records import Explanation, TensorInfo
from strop.runtime.variants import Variants

_models: weakref.WeakSet[Model] = weakref.WeakSet()


def _renew_locks() -> None:
    # The thread that held a lock at the fork does not exist in the child.
    for model in _models:
        model._connect()


os.register_at_fork(after_in_child=_renew_locks)


class Model:
    """Made by `strop.load` or `strop.compile`. Any number of threads may call one model at once."""

    def __init__(self, variants: Variants) -> None:
        general = variants.general
        self.inputs = [TensorInfo.of(name, tensor) for name, tensor in general.inputs.items()]
        self.outputs = [TensorInfo.of(name, tensor) for name, tensor in general.outputs.items()]
        self.metadata = general.metadata
        self.threads = general.threads
        self._variants = variants
        self._general = general
        self._states = [np.array(initial, order="C") for initial in general.initial_states]
        self._connect()
        _models.add(self)

    def _connect(self) -> None:
        """Make a lock, and shortcuts that share it and the list of states."""
        self._lock, direct, general = threading.RLock(), self._variants.direct, self._general
        self._in_order, self._by_name, self._into = (
            direct.shortcuts(list(general.inputs), list(general.outputs), self._states, self._lock)
            if direct
            else Shortcuts()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return Model, (self._variants,), [state.copy() for state in self._states]

    def __setstate__(self, states: list[Array]) -> None:
        self._states[:] = states

    def __repr__(self) -> str:
        return f"<Model from {list(self._general.inputs)} to {list(self._general.outputs)}>"

    def __call__(self, *arrays: Any) -> Any:
        """The outputs for inputs in their order: one array, or a tuple of several."""
        if (result := self._in_order(arrays)) is not None:
            return result
        if len(arrays) != len(self.inputs):
            raise InputError(f"the model takes {self._wanted()}, got {len(arrays)} array(s)")
        results = self._execute(*self._select(arrays))
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, feeds: Mapping[str, Any], *, out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """The outputs by name, as new arrays or in the buffers of `out`."""
        if (results := self._by_name(feeds) if out is None else self._into(feeds, out)) is not None:
            return results
        if out is not None:
            self._check_out(out)
            return _fill(out, self.run(feeds))
        return dict(zip(self._general.outputs, self._execute(*self._select(self._ordered(feeds))), strict=True))

    def _check_out(self, out: Mapping[str, Array]) -> None:
        outputs = self._general.outputs
        if not (isinstance(out, Mapping) and out.keys() <= outputs.keys()):
            raise InputError(f"out must be a dict with some of the outputs {list(outputs)}, got {_keys(out)}")
        for name, buffer in out.items():
            # Before the call where possible, so that a mistake does not use up a step of the state.
            if self._general.executable is not None and outputs[name].is_static:
                check_buffer(name, buffer, outputs[name].dtype, outputs[name].shape)

    def time_steps(
        self, feeds: Mapping[str, Any], *, out: Mapping[str, Array] | None = None
    ) -> list[tuple[Step, float]]:
        """Run once, and give each record of `explain` with the seconds that its step took."""
        self._check_out(out or {})
        compiled, arrays, bindings = self._select(self._ordered(feeds))
        seconds = np.zeros(len(compiled.steps))
        results = self._execute(compiled, arrays, bindings, seconds)
        _fill(out or {}, dict(zip(self._general.outputs, results, strict=True)))
        steps = [
            replace(
                step,
                multiply_adds=substitute(step.multiply_adds, bindings),
                bytes_moved=substitute(step.bytes_moved, bindings),
            )
            for step in compiled.steps
        ]
        return list(zip(steps, seconds.tolist(), strict=True))

    def reset(self) -> None:
        """Put a recurrent model's state back to how it starts."""
        if self._states:
            with self._lock:
                self._states[:] = [np.array(initial, order="C") for initial in self._general.initial_states]

    def stream(self) -> Model:
        """A handle with the same calls and code, and a fresh state of its own."""
        return Model(self._variants)

    def explain(self) -> Explanation:
        """A record per step: its `layers`, `backend` and `kernel`, and why a faster backend `declined`."""
        return Explanation(self._variants.latest.steps)

    def _wanted(self) -> str:
        described = ", ".join(f"{name!r} {tensor}" for name, tensor in self._general.inputs.items())
        return f"{len(self.inputs)} input(s) ({described})"

    def _ordered(self, feeds: Mapping[str, Any]) -> list[Any]:
        names = self._general.inputs
        if not isinstance(feeds, Mapping) or feeds.keys() != names.keys():
            raise InputError(f"run takes a dict with the model's {self._wanted()}, got {_keys(feeds)}")
        return [feeds[name] for name in names]

    def _select(self, given: Sequence[Any]) -> tuple[Compiled, list[Array], Bindings]:
        pairs = zip(self._general.inputs.items(), given, strict=True)
        arrays = [to_input(name, array, tensor) for (name, tensor), array in pairs]
        compiled, bindings = self._variants.select(arrays)
        if compiled is not self._general:
            arrays = [
                array for name, array in zip(self._general.inputs, arrays, strict=True) if name in compiled.inputs
            ]
        return compiled, arrays, bindings

    def _execute(
        self, compiled: Compiled, arrays: list[Array], bindings: Bindings, seconds: Array | None = None
    ) -> list[Array]:
        assert compiled.executable is not None
        with self._lock if compiled.initial_states else nullcontext():
            if compiled.initial_states:
                if _layout(self._states) != _layout(compiled.initial_states):
                    self._states[:] = [np.array(initial, order="C") for initial in compiled.initial_states]
                arrays = [*arrays, *self._states]
            try:
                if compiled.portions and seconds is None and (size := compiled.portions.size(bindings)):
                    return compiled.portions.run(compiled.executable, arrays, bindings, size)
                results = pipeline.run(
                    compiled.executable, arrays, dict(bindings) if seconds is None else bindings, seconds
                )
            except MemoryError as error:
                raise out_of_memory(error) from None
        if compiled is self._general and self._variants.direct and seconds is None:
            self._variants.direct.learn(arrays, bindings)
        return results


def _fill(out: Mapping[str, Array], results: dict[str, Array]) -> dict[str, Array]:
    for name, buffer in out.items():
        check_buffer(name, buffer, results[name].dtype, results[name].shape)
    for name, buffer in out.items():
        buffer[...] = results[name]
    return {**results, **out}


def _layout(arrays: Sequence[Array]) -> list[Any]:
    return [(array.shape, array.dtype) for array in arrays]


def _keys(given: Any) -> str:
    return str(list(given)) if isinstance(given, Mapping) else type(given).__name__
