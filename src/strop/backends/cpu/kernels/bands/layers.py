"""Which stage computes a layer, and when it needs a `Feed` before it."""

from strop.backends.cpu.kernels.bands.arithmetic import Products, dots_for, products_of
from strop.backends.cpu.kernels.bands.dense import Dense
from strop.backends.cpu.kernels.bands.depthwise import Depthwise
from strop.backends.cpu.kernels.bands.pooling import AveragePool, MaxPool
from strop.backends.cpu.kernels.bands.stage import Stage, geometry_of
from strop.backends.cpu.kernels.bands.window import WindowStage
from strop.backends.cpu.kernels.bands.winograd import winograd_stages
from strop.backends.cpu.kernels.codes import Storage
from strop.backends.cpu.targets import Dot, Target
from strop.graph import Node
from strop.graph.dims import typical
from strop.ops.contraction import Conv, MatMul
from strop.ops.reduction import Pool
from strop.plan.fusion import Group

# Bytes per cycle at which weights arrive from main memory.
_MEMORY_RATE = 8
# Fewer leave its register tiles half empty whenever a free size is shorter than the typical one.
_FEWEST_WINOGRAD_PIXELS = 24


def is_banded(node: Node) -> bool:
    """Whether a stage computes this node, once `legalize` has been over it."""
    if isinstance(node.op, MatMul):
        weights = node.inputs[1]
        return weights.rank == 2 and all(value.constant is not None for value in node.inputs[1:])
    return isinstance(node.op, Conv | Pool)


def _byte_dots(products: Products, target: Target) -> list[Dot]:
    """The instructions that would take this layer if some weights were set aside."""
    low, high = products.weight_range
    dots = [dot for dot in (*target.integer_dots, *target.product_dots) if dot.weights.itemsize == 1]
    return [dot for dot in dots if dot.span or low < -128 or high > 127]


def stage_of(group: Group, target: Target) -> Stage:
    """The choice does not depend on the thread count, since it may change a float result's last bits."""
    node = group.head
    assert node is not None
    geometry = geometry_of(node)
    if isinstance(node.op, Pool):
        return (MaxPool if node.op.function == "max" else AveragePool)(group, geometry, target)
    products = products_of(node)
    if products.weights.shape[-1] == 1 and geometry.channels == geometry.output_channels and isinstance(node.op, Conv):
        return Depthwise(group, geometry, products, target)

    def cost(stage: Stage) -> float:
        arithmetic, memory = stage.cycles(typical(geometry.y.outputs)), stage.weight_bytes / _MEMORY_RATE
        return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)

    direct = Dense(group, geometry, products, target, dots_for(products, target))
    options: list[Stage] = [direct]
    is_plain_bytes = (
        products.is_integer and products.data.dtype.itemsize == 1 and geometry.channels == products.weights.shape[-1]
    )
    if direct.arithmetic.weight_zero:  # With few columns, wider operands may cost less than row sums.
        options.append(Dense(group, geometry, products, target, target.integer_dots[1:]))
    # These instructions work on whole vectors of columns, so there must be enough of them.
    if is_plain_bytes and geometry.output_channels > target.lanes() // 2:
        options += [
            Dense(group, geometry, products, target, [dot], sets_aside=True) for dot in _byte_dots(products, target)
        ]
        options += [Dense(group, geometry, products, target, [dot]) for dot in target.product_dots if not dot.span]
    if geometry.pixels >= _FEWEST_WINOGRAD_PIXELS:
        options += winograd_stages(group, geometry, products, target)
    return min(options, key=cost)


def reads_in_place(stage: Stage, is_exposed: bool) -> bool:
    """Whether a stage can read its input tensor as it is. One that `is_exposed` may lie in a caller's array."""
    y, x = stage.geometry.y, stage.geometry.x
    is_ready = stage.storage == Storage(stage.group.inputs[0].dtype)
    # Interleaved taps may reach whole pixels too far, which the arena's slack does not cover.
    has_slack = not is_exposed and isinstance(stage, WindowStage) and stage.depth == 1
    return is_ready and not ((stage.overreads and not has_slack) or y.is_padded or x.is_padded)
