"""Protobuf messages from a table of their fields, so that a format needs no generated code."""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from strop.formats.detect import is_text
from strop.graph import ModelError

_FIELD = re.compile(r"(?P<type>\w+)(?P<repeated>\[\])? (?P<name>\w+) (?P<number>\d+)(?: = (?P<default>[^,\s]+))?")
_Field = descriptor_pb2.FieldDescriptorProto


def message_class(root: str, messages: Mapping[str, str], enums: Mapping[str, Mapping[str, int]]) -> Any:
    """The class of the message `root`.

    A message lists its fields with commas, each as `type name number`, then `= default` if it has one.
    `type[]` is a repeated field.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{root}.proto")
    for name, values in enums.items():
        # Each enum gets a message around it, because its values' names would otherwise clash with others'.
        enum = file.message_type.add(name=name).enum_type.add(name="Value")
        for label, number in values.items():
            enum.value.add(name=label, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in _FIELD.finditer(fields):
            added = message.field.add(name=field["name"], number=int(field["number"]), default_value=field["default"])
            added.label = _Field.LABEL_REPEATED if field["repeated"] else _Field.LABEL_OPTIONAL
            if field["type"] in enums:
                added.type, added.type_name = _Field.TYPE_ENUM, f".{field['type']}.Value"
            elif field["type"] in messages:
                added.type, added.type_name = _Field.TYPE_MESSAGE, f".{field['type']}"
            else:
                added.type = getattr(_Field, f"TYPE_{field['type'].upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(root))


def as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace")


def parse(kind: Any, data: bytes, name: str) -> Any:
    """A message of the class `kind` from its binary or text form. Fields that the class lacks are skipped."""
    try:
        if is_text(data):
            return text_format.Merge(as_text(data), kind(), allow_unknown_field=True)
        return kind.FromString(data)
    except (DecodeError, text_format.ParseError) as error:
        raise ModelError(f"{name} is damaged or cut off: {str(error)[:300]}") from None


def label(message: Any, field: str) -> str:
    """The name of an enum field's value."""
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


def outline(data: bytes) -> dict[str, list[Any]]:
    """A text message read without a schema: each field's list of values, with a dict for each inner message."""
    return _outline_fields(text_format.Tokenizer(as_text(data).split("\n")), closing="")


def _outline_fields(tokens: Any, closing: str) -> dict[str, list[Any]]:
    fields: dict[str, list[Any]] = {}
    while not (tokens.TryConsume(closing) if closing else tokens.AtEnd()):
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_outline_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_outline_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return fields


def _outline_value(tokens: Any) -> Any:
    for opening, closing in ("{}", "<>"):
        if tokens.TryConsume(opening):
            return _outline_fields(tokens, closing)
    if tokens.token[:1] in ("'", '"'):
        return tokens.ConsumeString()
    for consume in (tokens.ConsumeInteger, tokens.ConsumeFloat, tokens.ConsumeBool):
        try:
            return consume()
        except text_format.ParseError:
            continue
    return tokens.ConsumeIdentifier()
