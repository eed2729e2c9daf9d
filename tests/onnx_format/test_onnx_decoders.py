"""Decoders with a cache, in the spelling of PyTorch's exporters."""

import numpy as np
import pytest

import strop
from strop.passes import optimize
from strop.runtime import origins
from tests.onnx_format.support import assert_alike, f32, load, model, normal, oracle

DECODER = model(
    """(float[n, 4, t, 8] q, float[n, 2, t, 8] new, float[n, 2, p, 8] past, float[n, 1, 1, all] mask) => (y, cache) {
        cache = Concat<axis = 2>(past, new)
        n = Shape<end = 1>(cache)
        rest = Shape<start = 2>(cache)
        wide = Concat<axis = 0>(n, two, two, rest)
        merged = Concat<axis = 0>(n, four, rest)
        single = Unsqueeze(cache, two)
        copies = Expand(single, wide)
        v = Reshape(copies, merged)
        k = Transpose<perm = [0, 1, 3, 2]>(v)
        scaled_q = Mul(q, root)
        scaled_k = Mul(k, root)
        scores = MatMul(scaled_q, scaled_k)
        masked = Add(scores, mask)
        shares = Softmax(masked)
        y = MatMul(shares, v)
    }""",
    two=[2],
    four=[4],
    root=f32(8**-0.25),
)


def step(batch, length, past, mask_length=None):
    return {
        "q": normal(batch, 4, length, 8),
        "new": normal(batch, 2, length, 8),
        "past": normal(batch, 2, past, 8, seed=1),
        "mask": normal(batch, 1, 1, mask_length or length + past),
    }


@pytest.fixture
def compilations(monkeypatch):
    graphs, compile_graph = [], origins._compile
    monkeypatch.setattr(origins, "_compile", lambda graph, how: graphs.append(graph) or compile_graph(graph, how))
    return graphs


def test_the_cache_is_neither_scaled_nor_copied_for_each_head():
    nodes = optimize(strop.read(DECODER)).nodes
    assert {node.op.name for node in nodes} == {"Concat", "Transpose", "Attention"}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_one_version_serves_every_prompt(backend, compilations):
    loaded = load(DECODER, [backend])
    for feeds in (step(1, 5, 0), step(1, 1, 5), step(2, 9, 0), step(2, 3, 9), step(1, 1, 0)):
        assert_alike(loaded.run(feeds).values(), oracle(DECODER, feeds))
    assert len(compilations) == 2


def test_one_version_serves_every_call_in_which_a_size_of_one_broadcasts(compilations):
    loaded = load(DECODER)
    for feeds in (step(2, 5, 3, 1), step(3, 2, 7, 1)):
        assert_alike(loaded.run(feeds).values(), oracle(DECODER, feeds))
    assert len(compilations) == 2


def test_sizes_are_still_checked_beside_an_empty_cache():
    loaded = load(DECODER)
    with pytest.raises(strop.StropError, match="cannot run on inputs of shapes"):
        loaded.run(step(2, 5, 0, 4))
    with pytest.raises(strop.StropError, match="cannot run on inputs of shapes"):
        loaded.run(step(2, 5, 0) | {"past": np.zeros((3, 2, 0, 8), np.float32)})


def test_the_cache_is_never_transposed():
    data = model("""(float[n, t, 16, 8] q, float[n, t, 2, 8] k, float[n, 2, p, 8] past, float[n, 1, t, 8] turn)
        => (turned_q, cache) {
        heads_q = Transpose<perm = [0, 2, 1, 3]>(q)
        heads_k = Transpose<perm = [0, 2, 1, 3]>(k)
        scaled_q = Mul(heads_q, turn)
        turned_q = Transpose<perm = [0, 2, 1, 3]>(scaled_q)
        turned_k = Mul(heads_k, turn)
        cache = Concat<axis = 2>(past, turned_k)
    }""")
    graph = optimize(strop.read(data))
    assert graph.inputs["past"] in graph.outputs["cache"].producer.inputs
