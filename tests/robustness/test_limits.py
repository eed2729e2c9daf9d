"""Tiny files that ask for too much end quickly, and well within the cap on memory."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import strop
from strop.graph import ModelError, RunError, memory
from strop.ops import Builder
from tests.legacy.models import Frozen, caffe_inputs, caffe_layer
from tests.onnx_format.support import model, one_node
from tests.robustness.trials import endings
from tests.tflite.files import File

IMAGE, KERNEL = np.ones((1, 2, 4, 4), np.float32), np.ones((2, 2, 3, 3), np.float32)


def node(kind, *inputs, **attributes):
    return one_node(kind, inputs, **attributes)[0]


def chain(head, step, count, tail="y = Identity(v{last})", **constants):
    """`step` repeated, each time from `{a}` to `{b}`."""
    steps = " ".join(step.format(a=f"v{at}", b=f"v{at + 1}") for at in range(count))
    signature, _, first = head.partition("|")
    return model(f"({signature}) => (float[] y) {{ {first} {steps} {tail.format(last=count)} }}", **constants)


def tflite_calls(depth, calls):
    """Each subgraph runs the next one `calls` times."""
    f = File()
    for level in range(depth + 1):
        value = f.input([1])
        for _ in range(calls if level < depth else 0):
            options = {"name": "call", "decompositionSubgraphIndex": level + 1}
            value = f.op("STABLEHLO_COMPOSITE", [value], f.tensor([1], "float32"), "StableHLOComposite", **options)
        f.op("NEG", [value], f.output())
        f.begin()
    return bytes(f)


def tflite_sparse(length):
    f = File()
    weights = f.tensor([length], "int8", data=np.ones(4, np.int8))
    sparsity = f.graph.tensors[weights].sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.dimMetadata = [0], [schema.DimensionMetadataT(denseSize=length)]
    f.op("ADD", [f.input([1], "int8"), weights], f.output("int8"))
    return bytes(f)


def tflite_aliases(count):
    """Every subgraph is the same table, and so is every one of its tensors."""
    builder = flatbuffers.Builder()

    def holding(item, slot):
        builder.StartVector(4, count, 4)
        for _ in range(count):
            builder.PrependUOffsetTRelative(item)
        vector = builder.EndVector()
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
        return builder.EndObject()

    builder.StartObject(0)
    builder.Finish(holding(holding(builder.EndObject(), slot=0), slot=2), b"TFL3")
    return bytes(builder.Output())


def nested_loops(depth):
    """Each loop doubles a tensor that starts at a fixed size."""
    text = "w0 = Neg(x)"
    for at in range(1, depth + 1):
        text = f"""w{at} = Loop("", go, x) <body = b (int64 i{at}, bool c{at}, float[] v{at}) =>
            (bool c{at}, float[] u{at}) {{ {text} u{at} = Concat<axis=0>(v{at}, w{at - 1}) }}>"""
    return model(f"(float[1] x) => (float[] w{depth}) {{ {text} }}", go=True)


def tensorflow_constants(count, length, values):
    """Constants whose last value stands for all that follow it."""
    frozen = Frozen()
    total = frozen.placeholder("x", [1])
    for at in range(count):
        name = frozen.add("Const", f"c{at}", value=np.zeros(0, np.float32), dtype=np.dtype(np.float32))
        tensor = frozen.graph.node[-1].attr[0].value.tensor
        tensor.tensor_shape.dim[0].size = length
        tensor.float_val.extend(values)
        total = frozen.add("Maximum", f"m{at}", total, frozen.add("Neg", f"n{at}", name))
    return frozen.binary()


def tensorflow_outputs(count):
    frozen = Frozen()
    frozen.placeholder("x", [1])
    for at in range(count):
        frozen.add("Identity", f"n{at}", f"n{at - 1}:16000" if at else "x")
    return frozen.binary()


def caffe(kind, settings, **shapes):
    return (caffe_inputs(**shapes) + caffe_layer(kind, settings, shapes)).encode()


LIMIT, RESULT = ("refused", "limit"), ("result", "")
CASES = {
    "rank": (LIMIT, lambda: node("Reshape", np.float32([1]), [1] * 17)),
    "tensor": (LIMIT, lambda: node("Expand", np.float32([1]), [2**20, 2**20])),
    "tensor at a call": (LIMIT, lambda: model("(float[n] x) => (float[m] y) { y = Tile(x, k) }", k=[2**40])),
    "tensor sized by data": (("refused", "between 0 and"), lambda: model(
        "(int64[1] x) => (float[m] y) { z = Mul(x, x) n = Max(z, k) y = ConstantOfShape(n) }", k=[2**40]
        )),
    "empty tensor": (LIMIT, lambda: model(
        "(float[n] x) => (float[] y) { s = Shape(x) m = Mul(s, k) y = ConstantOfShape(m) }", k=[0, 2**40, 2**40])),
    "total": (LIMIT, lambda: chain(
        "float[1] x | v0 = Expand(x, k)", "{b} = Softmax({a})", 9, f"y = Sum({', '.join(f'v{n}' for n in range(10))})",
        k=[2**31])),
    "total at a call": (LIMIT, lambda: chain(
        "float[n] x | v0 = Tile(x, k)", "{b} = Softmax({a})", 9, f"y = Sum({', '.join(f'v{n}' for n in range(10))})",
        k=[2**30])),
    "weights": (LIMIT, lambda: tensorflow_constants(8, 2**31, [1])),
    "repeated values": (LIMIT, lambda: tensorflow_constants(1, 2**31, [1, 2])),
    "sparse levels": (LIMIT, lambda: tflite_sparse(2**31 - 1)),
    "outputs": (LIMIT, lambda: tensorflow_outputs(2000)),
    "nesting": (LIMIT, lambda: tflite_calls(40, 1)),
    "expansion": (LIMIT, lambda: tflite_calls(30, 2)),
    "aliased tables": (("refused", "more than its size allows"), lambda: tflite_aliases(2000)),
    "nested loops": (LIMIT, lambda: nested_loops(24)),
    "stride": (LIMIT, lambda: node("Conv", IMAGE, KERNEL, strides=[2**62, 1])),
    "dilation": (LIMIT, lambda: node("Conv", IMAGE, KERNEL, dilations=[2**40, 1], auto_pad="SAME_UPPER")),
    "padded input": (LIMIT, lambda: node("Conv", IMAGE, KERNEL, dilations=[2**20] * 2, auto_pad="SAME_UPPER")),
    "padding": (LIMIT, lambda: node("MaxPool", IMAGE, kernel_shape=[1, 1], strides=[2**20] * 2, pads=[2**20] * 4)),
    "window": (LIMIT, lambda: node("AveragePool", IMAGE, kernel_shape=[2**13] * 2, auto_pad="SAME_UPPER")),
    "long window": (RESULT, lambda: node("AveragePool", IMAGE, kernel_shape=[1, 2**14], auto_pad="SAME_UPPER")),
    "wide dilation": (RESULT, lambda: node("Conv", IMAGE, KERNEL, dilations=[500] * 2, auto_pad="SAME_UPPER")),
    "sparse phases": (RESULT, lambda: node("ConvTranspose", IMAGE[..., :1, :1], KERNEL, strides=[2**20] * 2)),
    "cropped phases": (RESULT, lambda: node(
        "ConvTranspose", IMAGE, KERNEL, dilations=[2**20] * 2, pads=[2**20] * 4)),
    "rank of a step": (LIMIT, lambda: node(
        "ConvTranspose", *[np.ones([1] * 16, np.float32)] * 2, strides=[2] + [1] * 13)),
    "run-time window": (RESULT, lambda: node("Conv", *[np.ones((1, 1, 100, 100), np.float32)] * 2, fed=2)),
    "antialiasing": (RESULT, lambda: node(
        "Resize", np.ones((1, 1, 1, 1000), np.float32), None, None, [1, 1, 1, 1], mode="cubic", antialias=1)),
    "resize in ten axes": (RESULT, lambda: node(
        "Resize", np.ones((1, 1, *[2] * 10), np.float32), None, None, [1, 1, *[3] * 10], mode="cubic")),
    "resize table": (LIMIT, lambda: node("Resize", IMAGE[:, :1, :1], None, None, [1, 1, 1, 2**26], mode="cubic")),
    "neighbours": (LIMIT, lambda: node(
        "GridSample", np.ones((1, 1, *[2] * 12), np.float32), np.ones((*[1] * 13, 12), np.float32), mode="cubic")),
    "prior boxes": (LIMIT, lambda: caffe(
        "PriorBox", "prior_box_param { min_size: 9 }", x=(1, 1, 9000, 9000), z=IMAGE.shape)),
    "classes": (LIMIT, lambda: caffe(
        "DetectionOutput", f"detection_output_param {{ num_classes: {2**30} }}", a=(1, 4), b=(1, 2**30), c=(1, 2, 4))),
    "grid": (LIMIT, lambda: model(
        "(float[1,1,2,2] x, float[1,1,1,99999999] g) => (float[] y) { y = GridSample(x, g) }")),
    "columns": (LIMIT, lambda: model(
        "(float[1,40000,1] x) => (float[] y) { y = Col2Im(x, k, k) }", k=[200, 200])),
    "mel table": (LIMIT, lambda: node("MelWeightMatrix", 30000, 60000, 8000, np.float32(0), np.float32(4000), fed=0)),
    "sequence": (LIMIT, lambda: model(
        "(float[999999] x) => (int64 y) { s = SplitToSequence(x) y = SequenceLength(s) }")),
    "many sizes": (LIMIT, lambda: model("(float[1] x, int64[999999999] s) => (float[] y) { y = Reshape(x, s) }")),
    "squared sizes": (RESULT, lambda: chain(
        "float[a,b,c] x | s = Shape(x) t = ReduceSum(s) v0 = Sub(t, k)", "{b} = Mul({a}, {a})", 30,
        "y = Cast<to=1>(v{last})", k=[5])),
    "nested sizes": (RESULT, lambda: chain(
        "float[n] x | s = Shape(x) v0 = Identity(s)", "{b}h = Div({a}, k) {b} = Add({b}h, s)",
        400, "y = Cast<to=1>(v{last})", k=[3])),
    "doubling sizes": (RESULT, lambda: chain(
        "float[n] x | v0 = Shape(x)", "{b}h = Div({a}, k) {b} = Sub({a}, {b}h)", 60, "y = Cast<to=1>(v{last})", k=[3])),
    "endless loop": (("endless", ""), lambda: model("""(float[1] x) => (float[1] y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c) w = Neg(v) }> }""", go=True)),
}  # fmt: skip


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_a_small_file_that_asks_for_much(name, backend, warm):
    (kind, words), make = CASES[name]
    if (name, backend) == ("rank of a step", "reference"):
        kind, words = RESULT
    seconds = 0.5 if kind == "endless" else 5
    ((_, ending),) = endings([(name, make(), {})], seconds, backends=[backend, "reference"][: 1 + (backend == "cpu")])
    assert ending.kind == kind and words in ending.detail, ending


def test_the_limit_follows_a_container(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/b/memory.max": "max",
        "sys/fs/cgroup/a/memory.max": "4096",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.memory_limit(tmp_path) == 4096


@pytest.mark.parametrize("backends", [["cpu"], ["reference"]])
def test_a_model_still_works_after_a_call_that_is_too_large(monkeypatch, backends):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2**20)
    g = Builder()
    compiled = strop.compile(g.build(g.add(g.input("x", ["n", 1]), g.input("y", ["m"]))), backends=backends)
    with pytest.raises(RunError, match="the limit is 1,048,576"):
        compiled(np.ones((600, 1)), np.ones(600))
    assert compiled(np.ones((2, 1)), np.ones(1)).tolist() == [[2], [2]]


def test_folding_stops_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr("strop.ops.assembler.memory_limit", lambda: 2**16)
    g = Builder()
    values = [g.constant([1.0])]
    for _ in range(16):
        values.append(g.concat([values[-1]] * 2, 0))
    assert 2**12 < sum(value.constant.nbytes for value in values if value.constant is not None) <= 2**14


def test_an_endless_loop_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr("strop.ops.loops.memory_limit", lambda: 8000)
    data = model(
        """(float[10] x) => (float[n, 10] y) { y = Loop("", go) <body = b (int64 i, bool c) => (bool d, float[10] row) {
            d = Identity(c) row = Neg(x) }> }""",
        go=True,
    )
    with pytest.raises(RunError, match=r"after 101 iterations.* 4,000 bytes"):
        strop.load(data, cache=False)(np.ones(10))


def test_layers_are_counted(monkeypatch):
    monkeypatch.setattr("strop.ops.assembler.MAX_LAYERS", 5)
    with pytest.raises(ModelError, match="limit of 5"):
        strop.read(chain("float[1] x | v0 = Neg(x)", "{b} = Neg({a})", 5))
