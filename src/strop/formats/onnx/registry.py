"""The table of converters. A converter's signature is the list of the inputs and attributes that it honours.

Its positional parameters, after the builder, are a node's inputs, and its keyword-only ones are attributes.
A keyword-only parameter whose type is a dataclass collects the attributes that are its fields.
An attribute that later opsets turned into an input is passed as that input. A converter that returns None
leaves the node to the function that ONNX defines it by.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import UnionType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from strop.formats.onnx.builder import Nothing, OnnxBuilder, TensorList
from strop.formats.onnx.tensors import Widened, type_name
from strop.graph import ModelError, UnsupportedError, Value

Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Results: TypeAlias = Value | Sequence[Value] | None
Function = TypeVar("Function", bound=Callable[..., Results])


class Converter:
    """`takes_any` admits sequences, optionals and constants of narrow types as inputs."""

    def __init__(self, function: Callable[..., Results], takes_any: bool) -> None:
        self.function, self.takes_any = function, takes_any

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    @cached_property
    def _inputs(self) -> dict[str, bool]:
        """Whether each input is required."""
        return {p.name: p.default is p.empty for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD}

    @cached_property
    def _attributes(self) -> dict[str, inspect.Parameter]:
        own = [p for p in self._parameters if p.kind is p.KEYWORD_ONLY and p.name not in self._groups]
        grouped = [p for group in self._groups.values() for p in inspect.signature(group).parameters.values()]
        return {p.name: p for p in own + grouped}

    @cached_property
    def _groups(self) -> dict[str, Any]:
        named = {p.name: p.annotation for p in self._parameters if p.kind is p.KEYWORD_ONLY}
        return {name: kind for name, kind in named.items() if dataclasses.is_dataclass(kind) and kind is not Value}

    def __call__(self, g: OnnxBuilder, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> Results:
        given = dict(zip(self._inputs, [*inputs, *[None] * len(self._inputs)], strict=False))
        rest = list(inputs[len(given) :])
        if not any(p.kind is p.VAR_POSITIONAL for p in self._parameters):
            if any(rest):
                raise UnsupportedError(f"it has {len(inputs)} inputs; supported are {', '.join(given) or 'none'}")
            rest = []
        keywords = {}
        for name, attribute in attributes.items():
            if name in given and given[name] is None:
                given[name] = g.constant(attribute, np.int64 if isinstance(attribute, list) and not attribute else None)
            else:
                keywords[name] = self._checked(name, attribute)
        missing = [name for name, required in self._inputs.items() if required and given[name] is None]
        missing += [name for name, p in self._attributes.items() if p.default is p.empty and name not in keywords]
        if missing:
            raise ModelError(f"it lacks {', '.join(map(repr, missing))}")
        if not self.takes_any:
            for value in inputs:
                check_plain(value)
        for name, group in self._groups.items():
            fields = [field.name for field in dataclasses.fields(group) if field.name in keywords]
            keywords[name] = group(**{field: keywords.pop(field) for field in fields})
        return self.function(g, *given.values(), *rest, **keywords)

    def _checked(self, name: str, attribute: Any) -> Any:
        if name not in self._attributes:
            known = ", ".join(self._attributes) or "none"
            raise UnsupportedError(f"the attribute {name!r} is not supported; supported are {known}")
        annotation = self._attributes[name].annotation
        options = typing.get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        kinds = tuple(typing.get_origin(option) or option for option in options)
        if not isinstance(attribute, (*kinds, int) if float in kinds else kinds):
            raise ModelError(f"the attribute {name!r} must be {kinds[0].__name__}, got {attribute!r}")
        return attribute


CONVERTERS: dict[str, Converter] = {}
"""By operator name, after its domain and a dot unless that is the default one."""


def converts(*kinds: str, takes_any: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(kinds, Converter(function, takes_any)))
        return function

    return register


def check_plain(value: Value | None) -> None:
    if isinstance(value, Widened):
        raise UnsupportedError(f"a tensor of {type_name(value.code)} can only be dequantized or cast")
    if isinstance(value, TensorList | Nothing):
        raise UnsupportedError("a sequence or an empty optional stands where only a tensor is supported")


def one_of(name: str, given: Any, *known: Any) -> Any:
    """An attribute's value, which must be among those that are honoured."""
    if given not in known:
        raise UnsupportedError(f"{name} {given!r} is not one of {', '.join(map(repr, known))}")
    return given
