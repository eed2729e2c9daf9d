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


def grouped_attention(operands, attributes):
    return model(
        f"""(float[n, t, 128] rows, float[n, 2, p, 16] keys, float[n, 2, p, 16] values, int32[n, all] mask)
                => (y, new_keys, new_values) {{
            q, k, v = Split<axis = 2>(rows, widths)
            counts = ReduceSum<keepdims = 0>(mask, axes)
            last = Sub(counts, one)
            shape = Shape(mask)
            length = Gather(shape, one)
            total = Cast<to = 6>(length)
            y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2 {attributes}>(
                {operands}, keys, values, last, total, cos, sin)
        }}""",
        widths=[64, 32, 32],
        axes=[1],
        one=np.int32(1),
        cos=normal(40, 8),
        sin=normal(40, 8, seed=1),
    )


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ("q, k, v", ", do_rotary = 1"),
        ('rows, "", ""', ", do_rotary = 1, rotary_interleaved = 1, scale = 0.1"),
        ("q, k, v", ", local_window_size = 3, softcap = 2.0"),
    ],
)
def test_grouped_attention_grows_its_cache_or_fills_a_buffer(operands, attributes):
    data = grouped_attention(operands, attributes)
    loaded = load(data, ["cpu"])
    for count, room, lengths in ((5, 0, [5, 5]), (1, 5, [6, 6]), (1, 5, [6, 3]), (4, 7, [11]), (1, 30, [9, 8])):
        is_used = np.arange(room) < np.array(lengths)[:, None] - count
        keys, values = (normal(len(lengths), 2, room, 16, seed=seed) * is_used[:, None, :, None] for seed in (1, 2))
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int32)
        feeds = {"rows": normal(len(lengths), count, 128), "keys": keys, "values": values, "mask": mask}
        assert_alike(loaded.run(feeds).values(), oracle(data, feeds))


def test_a_first_prompt_takes_only_its_first_position():
    data = model(
        """(float[n, t, 48] rows, float[n, 1, p, 16] past, int32[n] last, int32 total, int64[n, t] ids) => (y) {
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1, do_rotary = 1>(
                rows, "", "", past, past, last, total, cos, sin, ids)
        }""",
        cos=normal(40, 8),
        sin=normal(40, 8, seed=1),
    )
    loaded = load(data, ["cpu"])
    for ids, past in (([[3, 9, 1], [7, 0, 2]], 0), ([[9], [4]], 3), ([[9, 2]], 3)):
        batch, count = np.shape(ids)
        feeds = {"rows": normal(batch, count, 48), "past": normal(batch, 1, past, 16), "ids": np.array(ids)}
        feeds |= {"last": np.full(batch, past + count - 1, np.int32), "total": np.array(past + count, np.int32)}
        assert_alike(loaded.run(feeds).values(), oracle(data, feeds))
