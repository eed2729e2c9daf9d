"""Written files give the results of the graphs that they came from."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import strop
from strop.formats.armnn.writer import write
from strop.graph import Encoding, Quantization, UnsupportedError
from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder, rearrange
from strop.ops.attention import attention
from strop.ops.functions import FUNCTIONS
from strop.ops.indexing import GatherND, ScatterND, TopK, nonzero
from strop.ops.recurrent import Gru, Lstm, recurrent
from strop.ops.resize import COORDINATES, MODES, Resize, resize
from tests.support import random_array

CODES = Encoding(np.int8, Quantization(0.05, -3))
BYTES = Encoding(np.uint8, Quantization(0.02, 100))
UNWRITABLE = {"asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2", "shift_left", "shift_right"}
PARAMETERS = {"clip": (-0.5, 1.0), "leaky_relu": (0.2,), "elu": (0.7,), "hard_sigmoid": (0.2, 0.5)}


def check(g, outputs):
    graph, rng = g.build(outputs), np.random.default_rng(0)
    copy = strop.read(write(graph))
    for ours, theirs in ((graph.inputs, copy.inputs), (graph.outputs, copy.outputs)):
        assert [(name, v.type) for name, v in ours.items()] == [(name, v.type) for name, v in theirs.items()]
    arrays = [random_array(rng, value.shape, value.dtype) for value in graph.inputs.values()]
    for actual, expected in zip(evaluate_graph(copy, arrays), evaluate_graph(graph, arrays), strict=True):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-4, atol=1e-5)


def normal(g, *shape):
    return g.constant(random_array(np.random.default_rng(shape), shape, np.float32))


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - UNWRITABLE))
def test_function(name):
    g, function = Builder(), FUNCTIONS[name]
    dtypes = [bool] * 2 if function.domain == "bits" else [bool if name == "where" else "f", "f", "f"]
    operands = [g.input(str(at), [(3, 5), (5,), (3, 1)][at], dtypes[at]) for at in range(function.arity)]
    check(g, g.elementwise(name, *operands, parameters=PARAMETERS.get(name, ())))


@given(
    st.integers(1, 3),
    st.sampled_from([(1, 4), (2, 2), (4, 1)]),
    st.integers(1, 2),
    st.integers(1, 2),
    st.sampled_from([None, "tensor", "axis", "weights"]),
    st.booleans(),
)
def test_convolution(axes, grouping, stride, dilation, quantized, transposed):
    g, (groups, depth) = Builder(), grouping
    transposed = transposed and axes < 3 and (dilation == 1 or quantized != "axis")
    is_integer, shape = quantized in ("tensor", "axis"), (8, *[2] * axes, depth)
    x = g.input("x", strop.TensorType((2, *[4] * axes, 4), CODES if is_integer else np.float32))
    scales = Quantization(np.linspace(1e-3, 2e-3, 8), 0, 0) if quantized == "axis" else Quantization(1e-3, 2)
    w = (
        g.constant(random_array(np.random.default_rng(1), shape, np.int8), None, scales)
        if quantized
        else normal(g, *shape)
    )
    options = {"strides": stride, "dilations": dilation, "padding": [(1, -1 if transposed else 0)] * axes}
    check(g, g.conv(x, w, normal(g, 8), **options, groups=groups, transposed=transposed, out=x.encoding))


@given(
    st.sampled_from(["max", "average"]),
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3
    ),
    st.integers(0, 3),
    st.sampled_from([BYTES, Encoding("f")]),
)
def test_pool(function, axes, most_counted, encoding):
    g, (window, strides, *sides) = Builder(), zip(*axes, strict=True)
    x, pads = g.input("x", strop.TensorType((1, *[5] * len(axes), 2), encoding)), list(zip(*sides, strict=True))
    counted = tuple((min(before, most_counted), min(after, most_counted)) for before, after in pads)
    check(g, g.pool(function, x, window, strides=strides, padding=pads, counted=counted, out=encoding))


@given(
    st.sampled_from(MODES),
    st.sampled_from([name for name in COORDINATES if name != "tf_crop_and_resize"]),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
)
def test_resize(mode, coordinates, size):
    g = Builder()
    check(g, resize(g, g.input("x", (1, 4, 5, 2)), Resize(size, mode, coordinates)))


GRAPHS = {
    "arg_reduce": lambda g, x: [
        g.arg_reduce("max", g.elementwise("floor", x), 1, last=True),
        g.arg_reduce("min", x, 2),
    ],
    "attention": lambda g, x: attention(g, *[g.unsqueeze(x, 0)] * 3),
    "broadcast": lambda g, x: rearrange.tile(g, x, (2, 1, 3)),
    "constant": lambda g, x: normal(g, 3),
    "conversions": lambda g, x: [g.convert(g.convert(x, CODES), BYTES), g.cast(x, np.int16), g.convert(x, np.float16)],
    "depth_to_space": lambda g, x: rearrange.depth_to_space(g, g.unsqueeze(x, 0), 2),
    "gather": lambda g, x: [g.gather(x, g.constant(-1), 1), g.apply(GatherND(), x, g.constant([[1, 2]]))],
    "gru": lambda g, x: recurrent(
        g, Gru(reverse=True), x, normal(g, 6, 4), normal(g, 6, 2), lengths=g.constant([1, 2, 0])
    ),
    "input": lambda g, x: {"same": x, "again": x},
    "integers": lambda g, x: g.clip(g.elementwise("floor_mod", g.cast(g.mul(x, 9), np.int32), 4), 1, 2),
    "lstm": lambda g, x: recurrent(g, Lstm(), x, normal(g, 8, 4), normal(g, 8, 2), norm_weights=normal(g, 8)),
    "matmul": lambda g, x: [g.matmul(x, normal(g, 4, 5), normal(g, 5)), g.matmul(x, g.transpose(x, (0, 2, 1)))],
    "normalize": lambda g, x: g.normalize(x, (0, 2)),
    "pad": lambda g, x: [
        g.pad(x, [(0, 1), (4, 0), (1, 1)], mode, 0.3) for mode in ("constant", "edge", "reflect", "wrap")
    ],
    "pad_by_data": lambda g, x: g.pad(x, [(0, 1), (2, 0), (0, 0)], fill=g.reduce("max", x, (0, 1, 2))),
    "reduce": lambda g, x: [g.reduce(function, x, (0, 2)) for function in ("sum", "mean", "max", "min", "prod")],
    "scalar": lambda g, x: g.add(g.reduce("sum", x, (0, 1, 2)), 1),
    "scatter": lambda g, x: g.apply(ScatterND("add"), x, g.constant([[1, 2]]), normal(g, 1, 4)),
    "shifts": lambda g, x: [
        g.elementwise(name, g.cast(g.mul(x, 1e6), np.int32), np.array([0, 5, 31, 40]))
        for name in ("shift_left", "shift_right")
    ],
    "slice": lambda g, x: g.slice(x, {0: (1, None, 1), 1: (None, None, -2), 2: (3, 1, -1)}),
    "softmax": lambda g, x: [
        g.softmax(x, 1, beta=2),
        g.softmax(x, 0, log=True),
        g.softmax(g.convert(x, BYTES), out=BYTES),
    ],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name):
    g = Builder()
    check(g, GRAPHS[name](g, g.input("x", (2, 3, 4))))


def test_refusal_names_every_layer_and_keeps_the_old_file(tmp_path):
    g, outputs = Builder(), []
    x = g.input("x", (5,))
    for name, build in {
        "best": lambda: g.apply_all(TopK(0, 2), [x])[0],
        "angle": lambda: g.elementwise("atan", x),
        "wide": lambda: g.cast(x, np.float64),
        "found": lambda: nonzero(g, x),
    }.items():
        with g.layer(name):
            outputs.append(build())
    (path := tmp_path / "model.armnn").write_bytes(b"old")
    with pytest.raises(UnsupportedError, match=r"TopK.*'best'.*Atan.*'angle'.*float64.*'wide'.*NonZero.*'found'"):
        strop.save(g.build(outputs), path)
    assert path.read_bytes() == b"old"


def test_free_shapes_are_refused():
    g = Builder()
    with pytest.raises(UnsupportedError, match=r"fixed shapes.*'x'.*batch"):
        write(g.build(g.relu(g.input("x", ("batch", 2)))))
