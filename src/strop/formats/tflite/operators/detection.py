"""Non-maximum suppression and detection post-processing."""

from strop.formats.tflite.call import CUSTOM, Call, converts
from strop.formats.tflite.custom import flexbuffer_map
from strop.graph import ModelError, Value
from strop.ops.detection import DetectionSettings, SuppressBoxes, count_kept, detection_post_process, suppress_boxes


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(call: Call) -> list[Value]:
    """Version 5 adds soft suppression, and gives the scores too. Unused places hold 0."""
    g, op = call.g, SuppressBoxes(call.size(2), drops_equal_overlap=True)
    boxes, scores = g.unsqueeze(call[0], 0), g.unsqueeze(call[1], (0, 1))
    found = suppress_boxes(g, op, boxes, scores, call[3], call[4], call.optional(5) or 0.0)
    indices, kept_scores = (g.squeeze(part, (0, 1)) for part in found)
    return [g.relu(indices), *([kept_scores] if call.kind.endswith("V5") else []), count_kept(g, indices)]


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
