"""Detection post-processing, and stand-ins for operators that Arm NN does not know."""

from collections.abc import Sequence
from dataclasses import replace

from strop.formats.armnn.layers.call import Call, maps
from strop.graph import Array, Bindings, Node, TensorType, Undecided, Value
from strop.ops.custom import Custom, is_registered
from strop.ops.detection import DetectionSettings, detection_post_process

DETECTION_FIELDS = {
    "classes": "NumClasses",
    "max_detections": "MaxDetections",
    "score_threshold": "NmsScoreThreshold",
    "iou_threshold": "NmsIouThreshold",
    "classes_per_detection": "MaxClassesPerDetection",
    "detections_per_class": "DetectionsPerClass",
    "regular_nms": "UseRegularNms",
}


@maps("DetectionPostProcess", inputs=2)
def _detection_post_process(c: Call) -> list[Value]:
    fields = {name: getattr(c.d, field) for name, field in DETECTION_FIELDS.items()}
    settings = DetectionSettings(scales=(c.d.ScaleY, c.d.ScaleX, c.d.ScaleH, c.d.ScaleW), **fields)
    return detection_post_process(c.g, c.x, c.inputs[1], c.constant("Anchors"), settings)


class StandIn(Custom):
    """Runs what is registered under its layer's name, or else under "StandIn"."""

    @property
    def name(self) -> str:
        return "StandIn"

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        is_general = is_registered(self.name) and not is_registered(self.kind)
        return Custom.compute(replace(self, kind=self.name) if is_general else self, node, arrays, bindings)


@maps("StandIn", inputs=None)
def _stand_in(c: Call) -> list[Value]:
    if any(shape is None or None in shape for shape, _ in c.outputs):
        raise Undecided("its outputs have no declared shapes for these inputs")
    types = tuple(TensorType(shape, encoding.decoded) for shape, encoding in c.outputs)
    return c.g.apply_all(StandIn(c.name, types, {}), c.inputs, [info.encoding for info in c.outputs])
