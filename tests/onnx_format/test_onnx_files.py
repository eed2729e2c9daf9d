"""Files as users have them: external data, unknown operators, newer versions and damage."""

import contextlib
import tracemalloc

import numpy as np
import onnx
import pytest

import strop
from strop.graph import ModelError, StropError, UnsupportedError
from tests.onnx_format import cases
from tests.onnx_format.support import load, model, normal, one_node

WEIGHTS = normal(64, 32)
LAYERS = "(float[n,64] x) => (float[n,32] y) { product = MatMul(x, w) y = Relu(product) }"


@pytest.fixture
def split(tmp_path):
    """A model whose weights lie in a file beside it."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    proto = onnx.load_from_string(model(LAYERS, unused=WEIGHTS.T, w=WEIGHTS))
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_data(split):
    np.testing.assert_allclose(load(split)(normal(2, 64)), np.maximum(normal(2, 64) @ WEIGHTS, 0), atol=1e-5)
    with pytest.raises(ModelError, match=r"external data.*path rather than its bytes"):
        strop.read(split.read_bytes())


def test_external_data_that_is_cut_off_or_missing(split):
    weights = split.with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(ModelError, match=r"weights\.bin is cut off"):
        strop.read(split)
    weights.unlink()
    with pytest.raises(ModelError, match=r"external data.*'weights\.bin', which is missing"):
        strop.read(split)


@pytest.mark.parametrize("location", ["../outside.bin", "{outside}", "link.bin"])
def test_external_data_stays_in_the_folder(split, location):
    outside = split.with_name("weights.bin").rename(split.parent.parent / "outside.bin")
    split.with_name("link.bin").symlink_to(outside)
    proto = onnx.load(split, load_external_data=False)
    proto.graph.initializer[1].external_data[0].value = location.format(outside=outside)
    split.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        strop.read(split)


def test_reading_copies_no_weights():
    data = model("(float[1,2048] x) => (y) { y = Gemm <transB=1> (x, w) }", w=np.ones((1024, 2048), "f"))
    strop.read(data)
    tracemalloc.start()
    strop.read(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) / 8


def test_newer_versions_run():
    proto = onnx.load_from_string(model("(float[2] x) => (y) { y = Relu(x) }", onnx.defs.onnx_opset_version() + 1))
    proto.ir_version = onnx.IR_VERSION + 1
    np.testing.assert_array_equal(load(proto.SerializeToString())([-1, 2]), [0, 2])


def test_unknown_operators_are_named_together():
    text = """(float[2] x, bool flag) => (y) { odd = Frobnicate(x)
        y = If(flag) <then_branch = a () => (r) { r = local.Strange(odd) },
            else_branch = b () => (r) { r = Abs(x) }> }"""
    with pytest.raises(UnsupportedError, match=r"Frobnicate \(in 'odd'\); local\.Strange \(in 'r'\)"):
        strop.read(model(text))


def test_a_registered_operator():
    strop.register_op("local.Shifted", lambda x, by: x + by)
    data = model("(float[n] x) => (float[n] y) { y = local.Shifted <by=2.0> (x) }")
    np.testing.assert_array_equal(load(data)([1, 2]), [3, 4])


def test_cutting_at_a_tensor_whose_type_the_file_omits():
    tail = load(model(LAYERS, w=WEIGHTS), inputs="product")
    assert [(tensor.name, tensor.shape) for tensor in tail.inputs] == [("product", ("n", 32))]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu <leak=0.1> (x)", "attribute 'leak'"),
        ("y = Mish <leak=0.1> (x)", "attribute 'leak'"),
        ('y = Pad <mode="mirror"> (x, pads)', "mode 'mirror' is not one of"),
        ("y = Cast <to=17> (x)", "FLOAT8E4M3FN"),
        ("y = Add(x)", "lacks 'y'"),
        ("y = Add(x, y)", "its own output"),
        ('y = Concat <axis="last"> (x, x)', "must be int"),
        ("y = SequenceConstruct(x)", "sequence"),
        ("y = local.Forever(x)", "nested deeper"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(nodes, message):
    forever = '<domain: "local", opset_import: ["local": 1]> Forever (x) => (y) { y = local.Forever(x) }'
    with pytest.raises(StropError, match=message):
        strop.read(model(f"(float[2] x) => (y) {{ {nodes} }}", functions=forever, pads=[1, 1]))


def test_functions_that_multiply_are_refused_before_they_expand():
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    levels = [f"{header} F{n} (x) => (y) {{ a = local.F{n + 1}(x) y = local.F{n + 1}(a) }}" for n in range(25)]
    functions = " ".join([*levels, f"{header} F25 (x) => (y) {{ y = Neg(x) }}"])
    with pytest.raises(ModelError, match="the limit is"):
        strop.read(model("(float[2] x) => (y) { y = local.F0(x) }", functions=functions))


def test_damaged_files_give_a_result_or_a_strop_error():
    rng, survivors = np.random.default_rng(0), 0
    for kind, inputs, options in (cases.STANDARD + cases.MICROSOFT) * 3:
        data, feeds = one_node(kind, inputs, **options)
        damaged = bytearray(data)
        damaged[rng.integers(min(len(data), 200))] = rng.integers(16)
        with contextlib.suppress(StropError):
            survivors += bool(load(damaged).run(feeds))
    assert survivors
