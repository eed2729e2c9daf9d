"""If, Loop and Scan."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from strop.formats.base import NeedsContents
from strop.formats.onnx.builder import Body, Nothing, OnnxBuilder, TensorList
from strop.formats.onnx.registry import Ints, converts
from strop.graph import Dim, Expr, Graph, ModelError, Node, Op, TensorType, Undecided, UnsupportedError, Value
from strop.graph.conditions import same
from strop.graph.dims import bounds, fresh_symbol, symbols_of
from strop.ops import rearrange
from strop.ops.assembler import known
from strop.ops.control import If, While
from strop.ops.elementwise import Elementwise
from strop.ops.loops import Fail, StackingLoop

_MOST_UNROLLED = 10_000

Step = Callable[[OnnxBuilder, Sequence[Value]], list[Value]]


def _are_tensors(values: Sequence[Value]) -> bool:
    return not any(isinstance(value, TensorList | Nothing) for value in values)


@contextlib.contextmanager
def _blaming(child: OnnxBuilder, operands: Sequence[Value]) -> Iterator[None]:
    """Contents that a subgraph needs come from whatever it has been given."""
    try:
        yield
    except NeedsContents as error:
        error.value = Value(TensorType(()), producer=Node(Op(), [*operands, *child.captures], []))
        raise


def _subgraph(
    child: OnnxBuilder, formal: Sequence[Value], captured: Sequence[Value], outputs: Sequence[Value]
) -> Graph:
    inputs = [*formal, *(child.captures.get(value) or Value(value.type) for value in captured)]
    child.inputs = {f"input_{at}": value for at, value in enumerate(inputs)}
    return child.build({f"output_{at}": value for at, value in enumerate(outputs)})


def _compared_sizes(g: OnnxBuilder, condition: Value) -> tuple[Dim, Dim] | None:
    """The two sizes whose equality is the condition, if the inputs' shapes decide them."""
    while (node := condition.producer) and node.op.moves_data and len(node.inputs) == 1:
        condition = node.inputs[0]
    if node is None or node.op != Elementwise("equal") or node.output.type.size != 1 or node.inputs[0].encoding.is_real:
        return None
    left, right = (g.partly_known(value)[0] for value in node.inputs)
    return None if left is None or right is None or g.depends_on_data(left, right) else (left, right)


@converts("If")
def if_(g: OnnxBuilder, condition: Value, *, then_branch: Body, else_branch: Body) -> list[Value]:
    if (decided := g.folded(condition).constant) is not None:
        return (then_branch if decided.item() else else_branch)(g, [])
    children, would_fail = [OnnxBuilder(g), OnnxBuilder(g)], g.would_fail
    results: dict[int, list[Value]] = {}
    failure = ""
    for at, branch in enumerate((then_branch, else_branch)):
        try:
            with _blaming(children[at], [condition]):
                results[at] = branch(children[at], [])
        except ModelError as error:  # A branch may be meant for other shapes, and never be taken with these.
            if failure:
                raise
            failure, children[at] = str(error), OnnxBuilder(g)
        except Undecided as error:  # Perhaps the branch that cannot be read is never taken.
            if isinstance(error, NeedsContents) or not all(x.type.is_static for x in g.root.inputs.values()):
                raise
            raise NeedsContents(str(error), condition) from None
    if not all(map(_are_tensors, results.values())):
        raise NeedsContents("its branches give sequences, so its condition must be known before it runs", condition)
    for at in {0, 1} - results.keys():
        types = tuple(
            y.type.with_shape([size if isinstance(size, int) else 0 for size in y.shape]) for y in results[1 - at]
        )
        results[at] = children[at].apply_all(Fail(failure, types), [])
    if [y.rank for y in results[0]] != [y.rank for y in results[1]]:
        if (sizes := _compared_sizes(g, condition)) is None:
            raise NeedsContents("its branches differ in rank, so its condition must be known before it runs", condition)
        # This is how PyTorch writes "squeeze the axis if its size is 1", which it nearly always is.
        if would_fail(results[1]):
            same(*sizes, "the sizes that its condition compares")
        else:
            g.guess(*sizes, exact=True)
        return then_branch(g, [])
    captured = list({**children[0].captures, **children[1].captures})
    branches = [_subgraph(children[at], [], captured, results[at]) for at in (0, 1)]
    pairs = zip(results[0], results[1], strict=True)
    differing = [(x, y) for a, b in pairs for x, y in zip(a.shape, b.shape, strict=True) if x != y]
    varying = tuple(fresh_symbol("branch", max(min(bounds(x)[0], bounds(y)[0]), 0)) for x, y in differing)
    return g.apply_all(If(branches[0], branches[1], varying), [g.reshape(condition, ()), *captured])


def _settled_body(
    g: OnnxBuilder, step: Step, initial: Sequence[Value]
) -> tuple[OnnxBuilder, list[Value], list[Value], list[Expr]]:
    """The body's builder, inputs and outputs, with a new symbol for each size that an iteration changes."""
    types = [value.type for value in initial]
    varying: list[Expr] = []
    while True:
        child, formal = OnnxBuilder(g), [Value(tensor) for tensor in types]
        with _blaming(child, initial):
            outputs = step(child, formal)
        if not _are_tensors(outputs) or [y.rank for y in outputs[: len(types)]] != [x.rank for x in types]:
            raise UnsupportedError("what it carries from one iteration to the next must be tensors of a fixed rank")
        settled = len(varying)
        for at, (tensor, y) in enumerate(zip(types, outputs, strict=False)):
            shape = list(tensor.shape)
            for axis, (old, new) in enumerate(zip(shape, y.shape, strict=True)):
                if old != new and old not in varying:
                    varying.append(symbol := fresh_symbol("loop"))
                    shape[axis] = symbol
            types[at] = tensor.with_shape(shape)
        if len(varying) == settled:
            return child, formal, outputs, varying


def _repeat(
    g: OnnxBuilder, step: Step, limit: Value | None, initial: Sequence[Value], count: Dim | None
) -> list[Value]:
    """Run `step` on (iteration, go on, *carried) while it says to go on, at most `limit` times.

    `step` gives the same again and then rows to stack. `count` is the number of iterations if that is known.
    """

    def counted(child: OnnxBuilder, formal: Sequence[Value]) -> list[Value]:
        proceed, *results = step(child, formal)
        return [child.add(formal[0], 1), child.reshape(proceed, ()), *results]

    initial = [g.constant(0, np.int64), *initial]
    child, formal, outputs, varying = _settled_body(g, counted, initial)
    test, seen = OnnxBuilder(g), [Value(value.type) for value in formal]
    proceed = (
        test.elementwise("and", seen[1], test.elementwise("less", seen[0], test.capture(limit))) if limit else seen[1]
    )
    captured = list({**child.captures, **test.captures})
    graphs = _subgraph(test, seen, captured, [proceed]), _subgraph(child, formal, captured, outputs)
    if len(outputs) == len(initial):
        return g.apply_all(While(*graphs, tuple(varying)), [*initial, *captured])[2:]
    inner = symbols_of([*varying, *(symbol for node in child.nodes for symbol in node.op.defines)])
    fresh = [] if count is not None else [fresh_symbol("iterations")]
    shapes = []
    for row in outputs[len(initial) :]:
        shape = [fresh_symbol("row") if symbols_of([size]) & inner else size for size in row.shape]
        varying += [new for new, old in zip(shape, row.shape, strict=True) if new != old and isinstance(new, Expr)]
        shapes.append((fresh[0] if count is None else count, *shape))
    return g.apply_all(StackingLoop(*graphs, (*varying, *fresh), tuple(shapes)), [*initial, *captured])[2:]


def _unrolled(
    g: OnnxBuilder, body: Body, limit: Value | None, proceed: Value | None, carried: list[Value]
) -> list[Value]:
    """A loop that carries sequences, whose lengths must be known."""
    if limit is None and proceed is None:
        raise ModelError("it never ends")
    rows: list[list[Value]] = []
    flag = proceed or g.constant(True)
    (count,) = g.integers(limit, "the trip count of a loop over sequences") or [_MOST_UNROLLED + 1]
    while len(rows) < count and (proceed is None or g.integers(flag, "the condition of a loop over sequences")[0]):
        flag, *results = body(g, [g.constant(len(rows), np.int64), flag, *carried])
        carried = results[: len(carried)]
        if len(rows) >= _MOST_UNROLLED:
            raise ModelError(f"a loop over sequences is past the limit of {_MOST_UNROLLED:,} iterations")
        rows.append(results[len(carried) :])
    return [*carried, *(rearrange.stack(g, parts, 0) for parts in zip(*rows, strict=True))]


@converts("Loop", takes_any=True)
def loop(
    g: OnnxBuilder, limit: Value | None = None, proceed: Value | None = None, *initial: Value, body: Body
) -> list[Value]:
    if not _are_tensors(initial):
        return _unrolled(g, body, limit, proceed, list(initial))
    limit = limit and g.reshape(limit, ())
    flag = g.reshape(proceed, ()) if proceed else g.constant(True)
    if limit and known(limit) is not None and flag.constant:
        # If the body never stops it, the number of rows that it stacks is a size like any other.
        trial = OnnxBuilder(g)
        with contextlib.suppress(ModelError, UnsupportedError):
            if body(trial, [Value(limit.type), flag, *(Value(value.type) for value in initial)])[0].constant:
                return _repeat(g, body, limit, [flag, *initial], g.length(g.clip(limit, 0)))
    return _repeat(g, body, limit, [flag, *initial], None)


@converts("Scan")
def scan(
    g: OnnxBuilder,
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:
    if g.opset < 9:
        return _batched_scan(g, operands, body, num_scan_inputs, directions)
    states, scanned = operands[:-num_scan_inputs], list(operands[-num_scan_inputs:])
    scanned = [g.move_axis(x, axis, 0) for x, axis in zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)]
    results = _scan(g, body, states, scanned, scan_input_directions)
    for at in range(len(states), len(results)):
        if scan_output_directions and scan_output_directions[at - len(states)]:
            results[at] = rearrange.reverse(g, results[at], [0])
        if scan_output_axes:
            results[at] = g.move_axis(results[at], 0, scan_output_axes[at - len(states)])
    return results


def _scan(
    g: OnnxBuilder, body: Body, states: Sequence[Value], scanned: Sequence[Value], backwards: Ints
) -> list[Value]:
    pairs = zip(scanned, backwards or [0] * len(scanned), strict=True)
    scanned = [rearrange.reverse(g, x, [0]) if reverse else x for x, reverse in pairs]
    count = scanned[0].shape[0]
    for x in scanned:
        same(x.shape[0], count, "the lengths of the scanned inputs")

    def step(child: OnnxBuilder, formal: Sequence[Value]) -> list[Value]:
        iteration, proceed, *carried = formal
        return [proceed, *body(child, [*carried, *(child.gather(child.capture(x), iteration) for x in scanned)])]

    return _repeat(g, step, g.sizes(count), [g.constant(True), *states], count)


def _batched_scan(g: OnnxBuilder, operands: Sequence[Value], body: Body, scanned: int, backwards: Ints) -> list[Value]:
    """Opset 8 scans each entry of a batch apart, which is a scan over the batch."""
    lengths, *operands = operands
    if lengths is not None:
        raise UnsupportedError("sequence_lens is not supported; convert the model to opset 9 or later")

    def entry(g: OnnxBuilder, inputs: Sequence[Value]) -> list[Value]:
        return _scan(g, body, inputs[:-scanned], inputs[-scanned:], backwards)

    return _scan(g, entry, [], operands, ())
