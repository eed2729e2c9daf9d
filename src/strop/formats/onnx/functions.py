"""Operators' names and versions, and the functions by which ONNX defines its rarer operators."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto, defs, helper
from onnx.shape_inference import InferenceError

from strop.formats.onnx.registry import check_plain
from strop.graph import ModelError, UnsupportedError, Value


def domain_of(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def kind_of(domain: str, name: str, overload: str = "") -> str:
    return ".".join(filter(None, (domain_of(domain), name))) + (f":{overload}" if overload else "")


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def standard_schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    """The node's schema, if that defines it by a function."""
    domain = domain_of(node.domain)
    version = min(max(opsets.get(domain, 1), 1), defs.onnx_opset_version())
    if not defs.has(node.op_type, version, domain):
        return None
    schema: Any = defs.get_schema(node.op_type, version, domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _type_proto(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def standard_function(
    node: NodeProto, opsets: Mapping[str, int], inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> tuple[FunctionProto, list[AttributeProto]]:
    """The function that defines this node, and the defaults of its attributes."""
    if (schema := standard_schema(node, opsets)) is None:
        raise UnsupportedError(f"this form of it does not exist in opset {opsets.get(domain_of(node.domain))}")
    if strangers := attributes.keys() - schema.attributes.keys():
        raise UnsupportedError(f"the attribute {min(strangers)!r} is not one of {', '.join(schema.attributes)}")
    for value in inputs:
        check_plain(value)
    # The function is generated in C++, which takes a node that fits its schema for granted.
    given = [value is not None for value in inputs] + [False] * len(schema.inputs)
    required = [formal.option == formal.option.Single for formal in schema.inputs]
    missing = [formal.name for formal, has, must in zip(schema.inputs, given, required, strict=False) if must > has]
    missing += [name for name, formal in schema.attributes.items() if formal.required and name not in attributes]
    if missing or not schema.min_output <= len(node.output) <= schema.max_output:
        raise ModelError(f"it lacks {', '.join(missing)}" if missing else f"it cannot have {len(node.output)} outputs")
    if schema.has_function:
        body = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        names = [f"input{at}" if value else "" for at, value in enumerate(inputs)]
        call = helper.make_node(node.op_type, names, node.output)
        call.attribute.extend(
            helper.make_attribute(name, item, attr_type=int(schema.attributes[name].type))
            for name, item in attributes.items()
        )
        version = min(schema.context_dependent_function_opset_versions)
        types = [_type_proto(value).SerializeToString() for value in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
        except (RuntimeError, defs.SchemaError, InferenceError) as error:
            raise ModelError(str(error)) from None
    function = FunctionProto.FromString(body)
    if not function.node:
        raise UnsupportedError("ONNX does not define it for these inputs and attributes")
    return function, [formal.default_value for formal in schema.attributes.values() if formal.default_value.type]
