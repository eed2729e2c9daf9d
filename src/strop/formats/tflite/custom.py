"""The options of custom operators, and the operators that users register."""

from typing import Any

from strop.formats.tflite.call import Call
from strop.formats.tflite.file import damage_reported
from strop.formats.tflite.tensors import encoding_of
from strop.graph import ModelError, TensorType, Value
from strop.ops.custom import custom


def flexbuffer_map(data: bytes) -> dict[str, Any]:
    from flatbuffers import flexbuffers

    with damage_reported("its table of options"):
        return dict(flexbuffers.Loads(data)) if data else {}


def registered(call: Call) -> list[Value]:
    """Its attributes are the file's FlexBuffer map, or else `options`, the bytes as they are."""
    try:
        attributes = flexbuffer_map(call.operator.custom_options)
    except ModelError:
        attributes = {"options": call.operator.custom_options}
    declared = [call.declared(index) for index in range(len(call.operator.outputs))]
    inputs = [call[index] for index in range(len(call.operator.inputs)) if call.has(index)]
    types = []
    for tensor in declared:
        # The declared shape holds only for the declared inputs; with others, it is taken to follow the first one.
        follows = inputs and tensor.shape == call.tensor(0).shape
        types.append(TensorType(inputs[0].shape if follows else tensor.shape, encoding_of(tensor)))
    if not call.operator.is_custom:
        attributes = vars(call.options)
    return custom(call.g, call.kind, inputs, attributes, types)
