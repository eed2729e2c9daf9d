"""Custom operators: detection post-processing, MediaPipe's, and those that users register."""

import struct
from typing import Any

from strop.formats.tflite.call import CUSTOM, Call, converts
from strop.formats.tflite.file import damage_reported
from strop.formats.tflite.operators.contraction import transposed_pads
from strop.formats.tflite.tensors import encoding_of
from strop.graph import ModelError, TensorType, Value
from strop.ops.custom import custom
from strop.ops.detection import DetectionSettings, detection_post_process

_PADDINGS = {1: "same", 2: "valid"}


def flexbuffer_map(data: bytes) -> dict[str, Any]:
    from flatbuffers import flexbuffers

    with damage_reported("its table of options"):
        return dict(flexbuffers.Loads(data)) if data else {}


def _c_integers(call: Call, count: int) -> tuple[int, ...]:
    """MediaPipe's operators keep their options as the bytes of a C structure that starts with the padding."""
    with damage_reported("its table of options"):
        fields = struct.unpack_from(f"<{count}i", call.operator.custom_options)
    if fields[0] not in _PADDINGS:
        raise ModelError(f"the padding must be 1 (same) or 2 (valid), got {fields[0]}")
    return fields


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
        follows = inputs and tensor.shape == call.scope.subgraph.tensors[call.operator.inputs[0]].shape
        types.append(TensorType(inputs[0].shape if follows else tensor.shape, encoding_of(tensor)))
    if not call.operator.is_custom:
        attributes = vars(call.options)
    return custom(call.g, call.kind, inputs, attributes, types)


@converts("TFLite_Detection_PostProcess", table=CUSTOM)
def detection(call: Call) -> list[Value]:
    options = flexbuffer_map(call.operator.custom_options)
    try:
        settings = DetectionSettings(
            classes=int(options["num_classes"]),
            max_detections=int(options["max_detections"]),
            score_threshold=float(options["nms_score_threshold"]),
            iou_threshold=float(options["nms_iou_threshold"]),
            scales=(options["y_scale"], options["x_scale"], options["h_scale"], options["w_scale"]),
            classes_per_detection=int(options["max_classes_per_detection"]),
            detections_per_class=int(options.get("detections_per_class", 100)),
            regular_nms=bool(options.get("use_regular_nms", False)),
        )
    except KeyError as missing:
        raise ModelError(f"its option {missing} is missing") from None
    return detection_post_process(call.g, call[0], call[1], call[2], settings)


@converts("Convolution2DTransposeBias", table=CUSTOM)
def conv_transpose_bias(call: Call) -> Value:
    x, w = call[0], call[1]
    if (x.rank, w.rank) != (4, 4):
        raise ModelError(f"the input and the weights must have 4 dimensions, got {x.type} and {w.type}")
    code, stride_w, stride_h = _c_integers(call, 3)
    strides, padding = (stride_h, stride_w), _PADDINGS[code]
    along = zip(x.shape[1:3], w.shape[1:3], strides, strict=True)
    space = [size * step if padding == "same" else (size - 1) * step + taps for size, taps, step in along]
    pads = transposed_pads(x, w, space, strides, (1, 1), padding)
    return call.g.conv(x, w, call[2], strides=strides, padding=pads, transposed=True, out=call.out)
