"""Where tensors are placed, and branches, loops and state in the step table."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import strop
from strop.backends.cpu.kernels.kernel import Machine
from strop.backends.cpu.lower import lower
from strop.backends.cpu.native.codegen import assembly
from strop.backends.cpu.targets import TARGETS, choose_target
from strop.ops.bitcast import bitcast
from strop.ops.control import If, While
from strop.ops.loops import StackingLoop
from strop.ops.reduction import Softmax
from strop.passes import optimize
from strop.plan.memory import Buffer, plan_arena
from tests.cpu.harness import check
from tests.cpu.layer_cases import FAMILIES, draw
from tests.support import random_array


def on_both_backends(graph):
    native = strop.compile(graph, backends=["cpu"])
    return native, strop.compile(graph, backends=["reference"])


def subgraph(values, body):
    g = strop.Builder()
    return g.build(body(g, *(g.input(str(at), value.type) for at, value in enumerate(values))))


@pytest.mark.parametrize("condition", [True, False])
def test_branch_runs_natively(condition):
    g = strop.Builder()
    test, x = g.input("test", (), bool), g.input("x", ("n", 5))
    first, second = subgraph([x], lambda g, x: g.mul(x, 3.0)), subgraph([x], lambda g, x: x)
    native, _ = on_both_backends(g.build(g.add(g.apply(If(first, second), test, x), x)))
    data = np.arange(10, dtype=np.float32).reshape(2, 5)
    np.testing.assert_array_equal(native(np.array(condition), data), data * (4 if condition else 2))


@pytest.mark.parametrize("turns", [0, 1, 7])
def test_loop_swaps_its_variables_and_keeps_what_it_reads(turns):
    g = strop.Builder()
    count, a, b = g.input("count", (), np.int32), g.input("a", (40,)), g.input("b", (40,))
    operands = [count, a, b, g.softmax(a)]
    goes_on = subgraph(operands, lambda g, n, a, b, fixed: g.elementwise("greater", n, 0))
    body = subgraph(operands, lambda g, n, a, b, fixed: [g.sub(n, 1), g.softmax(g.softmax(g.add(b, fixed))), a])
    native, reference = on_both_backends(g.build(g.apply_all(While(goes_on, body), operands)[1:]))
    arrays = np.int32(turns), *np.random.default_rng(0).standard_normal((2, 40), np.float32)
    np.testing.assert_allclose(native(*arrays), reference(*arrays), rtol=1e-5)


@pytest.mark.parametrize("turns", [1, 7])
def test_loop_stacks_rows_that_its_later_turns_leave_alone(turns):
    g = strop.Builder()
    x, given = g.input("x", (40,)), g.input("turns", ("n",))
    operands = [g.sizes(given.shape[0]), x]
    goes_on = subgraph(operands, lambda g, n, x: g.elementwise("greater", n, 0))

    def step(g, n, x):
        wide = g.softmax(g.mul(g.broadcast(x, (9, 40)), np.arange(9.0)[:, None]))
        return [g.sub(n, 1), g.reduce("sum", g.softmax(wide, 0), 0), x, g.reduce("max", wide, 1)]

    loop = StackingLoop(goes_on, subgraph(operands, step), (), ((given.shape[0], 40), (given.shape[0], 9)))
    native, reference = on_both_backends(g.build([g.softmax(y) for y in g.apply_all(loop, operands)[1:]]))
    arrays = np.linspace(-3, 3, 40, dtype=np.float32), np.zeros(turns, np.float32)
    for actual, expected in zip(native(*arrays), reference(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_bitcast_reads_the_same_bytes():
    g = strop.Builder()
    native, _ = on_both_backends(g.build(g.add(bitcast(g, g.mul(g.input("x", ("n",)), 2), np.uint16), 1)))
    x = np.linspace(-3, 3, 7, dtype=np.float32)
    np.testing.assert_array_equal(native(x), (x * 2).view(np.uint16).reshape(7, 2) + 1, strict=True)


def test_state_is_overwritten_only_after_it_is_read():
    g = strop.Builder()
    x, window = g.input("x", (2,)), g.state(g.constant(np.zeros(6, np.float32)))
    window.next = g.concat([g.narrow(window.current, 0, 2, 4), x], 0)
    native, _ = on_both_backends(g.build(window.current))
    seen = [native(np.full(2, step, np.float32)).tolist() for step in (1, 2, 3)]
    assert seen == [[0] * 6, [0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 2, 2]]


def test_more_elements_than_kernels_count_are_refused():
    g = strop.Builder()
    x = g.input("x", ("n",), np.uint8)
    model = strop.compile(g.build(g.arg_reduce("max", g.reshape(g.add(g.unsqueeze(x, 1), x), (-1,)), 0)))
    with pytest.raises(strop.StropError, match="2,500,000,000 elements; the limit"):
        model(np.zeros(50_000, np.uint8))
    with pytest.raises(strop.StropError, match="elements; the limit"):
        g.input("y", (50_000, 50_000), np.uint8)


@given(
    st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 12), st.integers(0, 5), st.integers(0, 9000)), max_size=25)
)
def test_buffers_alive_together_never_overlap_at_any_size(drawn):
    buffers = [Buffer(size, first, first + length) for size, first, length, _ in drawn]
    sizes = [actual for *_, actual in drawn]
    offsets, total = plan_arena(buffers, 64).place(sizes)
    for step in range(18):
        alive = sorted(
            (offsets[at], sizes[at]) for at, b in enumerate(buffers) if b.first <= step <= b.last and sizes[at]
        )
        limits = [*(start for start, _ in alive[1:]), total]
        assert all(start % 64 == 0 and start + size <= end for (start, size), end in zip(alive, limits, strict=False))


@pytest.mark.zoo
@pytest.mark.parametrize(
    "name", ["mobilenet_v2_1.0_224_uint8", "ssd_mobilenet_v3_int8", "deeplabv3_257_fp32", "blazeface_short_fp16"]
)
def test_arena_is_close_to_the_live_tensors(zoo, name):
    graph = strop.read(zoo(f"{name}.tflite"))
    arena = lower(optimize(graph), Machine(TARGETS["avx2"], 2)).arena
    sizes = [buffer.size for buffer in arena.buffers]
    peak = max(sum(b.size for b in arena.buffers if b.first <= start.first <= b.last) for start in arena.buffers)
    assert arena.place(sizes)[1] <= 1.2 * peak


@pytest.mark.zoo
@pytest.mark.parametrize("target", ["avx512-vnni", "neon", "neon-i8mm"])
@pytest.mark.parametrize("name", ["mobilenet_v1_0.25_224_uint8", "mlperf_vww_int8", "mlperf_resnet8_int8"])
def test_trained_models_give_the_same_bits_on_other_targets(zoo, name, target):
    graph = optimize(strop.read(zoo(f"{name}.tflite")))
    logits = next(node for node in graph.nodes if isinstance(node.op, Softmax)).inputs[0]
    graph = replace(graph, outputs={"logits": logits}).pruned()
    (source,) = graph.sources
    shape = [size if isinstance(size, int) else 1 for size in source.shape]
    check(graph, [random_array(np.random.default_rng(0), shape, source.dtype)], target)


def test_avx2_vnni_instructions_compile():
    """No emulator has them, so this target may otherwise be tested only through portable ones."""
    target = TARGETS["avx2-vnni"]
    modules = [lower(draw(family, seed)[0], Machine(target)).module for family in FAMILIES for seed in (0, 1)]
    assert "vpdpbusd" in "".join(assembly(module, target) for module in modules)


def test_repeated_groups_keep_their_own_tensors_and_constants():
    g, rng = strop.Builder(), np.random.default_rng(0)
    inputs = [g.input(name, (70, 90)) for name in "xy"]
    gains = [2.0, 2.0, 3.0, *(g.constant(rng.standard_normal(90, np.float32)) for _ in range(2))]
    results = [g.mul(g.softmax(x, 0), gain) for gain in gains for x in inputs]
    results += [g.sub(*inputs), g.sub(*inputs[::-1]), g.sub(inputs[0], inputs[0])]
    check(g.build(results), list(rng.standard_normal((2, 70, 90), np.float32)), choose_target(None))
