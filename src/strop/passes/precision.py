"""Half precision: widened wherever a file has it, and brought in for products where the user asks."""

import numpy as np

from strop.graph import FLOAT32, Encoding, InputError, Node, Op, Value
from strop.ops.contraction import Conv, MatMul
from strop.ops.elementwise import Cast, Elementwise, Reinterpret
from strop.ops.movement import Gather
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, Rule, is_conversion, made_by, rule

PRECISIONS = ("float32", "float16", "bfloat16")


def _wide(g: Rewriter, value: Value) -> Value:
    """A half-precision value as float32, without its rounding unless a cast asked for that."""
    if not value.encoding.is_half:
        return value
    if value.producer is not None and is_conversion(value.producer):
        value = value.producer.inputs[0]
    return g.convert(value, FLOAT32)


@rule(Match(Op))
def widen(g: Rewriter, node: Node) -> list[Value] | None:
    """Compute in float32. Conversions back to half precision remain only where the graph's border needs them."""
    op = node.op
    if not any(value.encoding.is_half for value in (*node.inputs, *node.outputs)) or isinstance(op, Reinterpret):
        return None
    if is_conversion(node) or isinstance(op, Cast):
        (x,) = node.inputs
        if not (x.encoding.is_half and is_conversion(x.producer)):
            return None
        return [g.repeat(node, _wide(g, x))]
    is_lookup = isinstance(op, Gather) and node.inputs[0].constant is not None  # A table is best left small.
    if op.subgraphs or is_lookup or not node.outputs:
        return None
    inputs = [_wide(g, value) for value in node.inputs]
    if op.moves_data and inputs == node.inputs:
        return None
    wanted = [FLOAT32 if output.encoding.is_half else output.encoding for output in node.outputs]
    results = g.apply_all(op, inputs, wanted)
    return [g.convert(result, output.encoding) for result, output in zip(results, node.outputs, strict=True)]


@rule(Match(Cast, "x"))
def cast_as_conversion(g: Rewriter, node: Node, x: Value) -> Value | None:
    """Casts to float32 from other real types take the one form that the other rules know."""
    return (
        g.convert(x, FLOAT32) if x.encoding.is_real and x.encoding.decoded == np.float32 == node.output.dtype else None
    )


def narrowing(precision: str) -> list[Rule]:
    """The rules that give float32 products operands of this precision."""
    if precision not in PRECISIONS:
        raise InputError(f"the precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    if precision == "float32":
        return []
    import ml_dtypes

    half = Encoding(np.float16 if precision == "float16" else ml_dtypes.bfloat16)

    def narrowed(g: Rewriter, value: Value) -> Value:
        widening = made_by(value, Elementwise)
        is_widened = is_conversion(widening) and widening.inputs[0].encoding == half
        return widening.inputs[0] if is_widened else g.convert(value, half)

    @rule(Match((Conv, MatMul)))
    def narrow(g: Rewriter, node: Node) -> Value | None:
        """Data and weights are rounded; the bias, the sums and the result are not."""
        if any(value.encoding != FLOAT32 for value in node.inputs[:2]):
            return None
        if precision == "bfloat16" and isinstance(node.op, Conv) and node.op.groups > node.inputs[1].shape[-1] == 1:
            return None  # No instruction multiplies single bfloat16 numbers, so a depthwise layer would only lose.
        return g.repeat(node, *(narrowed(g, value) for value in node.inputs[:2]), *node.inputs[2:])

    return [narrow]
