"""Which kernels serve which operator, and what none of them takes."""

import numpy as np

from strop.backends.gpu.devices import Device
from strop.backends.gpu.kernels import lines, maps, product, window
from strop.backends.gpu.kernels.kernel import Family
from strop.graph import Node, Value
from strop.ops.bitcast import Bitcast
from strop.ops.contraction import Contraction
from strop.ops.elementwise import Pointwise, Reinterpret
from strop.ops.movement import Concat, Reshape
from strop.ops.reduction import Pool
from strop.ops.resize import Resize
from strop.plan.legalize import obstacle

# Kernels index with 32-bit integers, which GPUs are fastest at, and round counts up to whole work-groups.
MOST_ELEMENTS = 2**31 - 2**21
VIEWS = (Reshape, Reinterpret, Bitcast)
"""Operators whose output is their input's bytes."""

_FAMILIES = (
    Family((Contraction,), product.generate, obstacle),
    Family((Pool,), window.pool, obstacle),
    Family((Pointwise, Reinterpret), maps.pointwise),
    Family(maps.MOVES, maps.move),
    Family((Concat,), maps.concatenate),
    Family((Resize,), maps.resize),
    Family(lines.OPERATORS, lines.generate),
)


def family_of(node: Node) -> Family | None:
    return next((family for family in _FAMILIES if isinstance(node.op, family.operators)), None)


def too_large(value: Value, device: Device) -> str | None:
    if not value.type.is_static:
        return None
    if int(value.type.nbytes) > device.largest_buffer:
        return f"{value.type} is larger than the device's largest buffer, {device.largest_buffer:,} bytes"
    return f"{value.type} has more than {MOST_ELEMENTS:,} elements" if int(value.type.size) > MOST_ELEMENTS else None


def declines(node: Node, device: Device) -> str | None:
    """Why no kernel can run the node on this device; None if one can."""
    family = family_of(node)
    if family is None and not isinstance(node.op, VIEWS):
        return f"there is no kernel for {node.op.name}"
    for value in node.inputs + node.outputs:
        if value.dtype.kind not in "biuf" and not value.encoding.is_half:
            return f"no kernel takes {value.dtype}"
        if value.dtype == np.float64 and not device.has_float64:
            return "the device has no float64"
        if value.type.is_per_axis and (value.constant is None or not isinstance(node.op, Contraction | Pointwise)):
            return "only weights and elementwise constants may be quantized per axis"
        if reason := too_large(value, device):
            return reason
    return family.declines(node) if family else None
