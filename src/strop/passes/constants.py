"""Computing whatever is known before a call."""

from strop.graph import Node, Op, Value
from strop.ops.assembler import known
from strop.ops.elementwise import Elementwise
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, is_conversion, rule


@rule(Match(Op))
def fold_constants(g: Rewriter, node: Node) -> list[Value] | None:
    """An operator on constants is a constant. `Builder` decides which are worth storing."""
    if not node.inputs or not node.op.is_pure or any(known(value) is None for value in node.inputs):
        return None
    results = g.apply_all(node.op, node.inputs, [output.encoding for output in node.outputs])
    return results if all(known(result) is not None for result in results) else None


@rule(Match(Elementwise, "x"))
def fold_dequantized_constant(g: Rewriter, node: Node, x: Value) -> Value | None:
    """Quantized weights that no integer layer took become floats."""
    if x.constant is None or not is_conversion(node) or node.output.quantization:
        return None
    return g.constant(node.output.encoding.encode(x.encoding.decode(x.constant)))
