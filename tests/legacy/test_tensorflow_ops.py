"""TensorFlow's operators, against OpenVINO's reader of the same file."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import strop
from tests.legacy.models import Frozen, run
from tests.support import require

RNG = np.random.default_rng(0)
FLOAT, INT = np.dtype(np.float32), np.dtype(np.int32)
X = RNG.uniform(-2, 2, (2, 7, 6, 4)).astype(np.float32)


def weights(*shape, low=-1.0):
    return RNG.uniform(low, 1, shape).astype(np.float32)


def one_node(op, inputs, attributes, x, batch=None):
    model = Frozen()
    model.placeholder("x", (batch, *x.shape[1:]) if batch else x.shape, x.dtype)
    model.add(op, "y", *inputs, **{"T": x.dtype} | attributes)
    return model


def openvino(folder, model, x):
    try:
        from openvino import Core
    except ImportError:
        require(False, "openvino is not installed")
    (folder / "model.pb").write_bytes(model.binary())
    compiled = Core().compile_model(folder / "model.pb", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(compiled(x).values())


def compare(folder, op, inputs, attributes=None, x=X):
    model = one_node(op, inputs, attributes or {}, x)
    expected = openvino(folder, model, x)
    for source in (model.binary(), model.text(), one_node(op, inputs, attributes or {}, x, batch=-1).binary()):
        for actual, wanted in zip(run(strop.read(source), x=x).values(), expected, strict=False):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, strict=True)


def window(stride, padding, **more):
    return {"strides": [1, stride, stride, 1], "padding": padding, **more}


NORM = ["x", weights(4), weights(4), weights(4), weights(4, low=0.1)]
UNARY = "Abs Ceil Cos Elu Erf Exp Floor LeakyRelu LogSoftmax Neg Relu Relu6 Round Selu Sigmoid Sign Sin Softmax "
UNARY += "Softplus Softsign Square Tanh ZerosLike OnesLike Shape Size Rank Identity StopGradient"
BINARY = "Add AddV2 Sub Mul RealDiv FloorDiv FloorMod Maximum Minimum SquaredDifference Equal Greater LessEqual BiasAdd"
CASES = [
    *((op, ["x"]) for op in UNARY.split()),
    *((op, ["x"], {}, abs(X)) for op in ("Log", "Log1p", "Reciprocal", "Rsqrt", "Sqrt")),
    *((op, ["x", weights(4)]) for op in BINARY.split()),
    *((op, ["x", [1, -1]], {"keep_dims": op == "Mean"}) for op in ("Max", "Mean", "Min", "Prod", "Sum")),
    ("AddN", ["x", "x", X], {"N": 3}),
    ("ArgMax", ["x", 2]),
    ("ArgMin", ["x", -1], {"output_type": INT}),
    ("AvgPool", ["x"], window(2, "SAME", ksize=[1, 3, 3, 1])),
    ("AvgPool", ["x"], {"ksize": [1, 1, 2, 3], "strides": [1, 1, 2, 1], "padding": "VALID", "data_format": "NCHW"}),
    ("BatchMatMulV2", ["x", weights(7, 5, 4)], {"adj_y": True}),
    ("BatchToSpaceND", ["x", [2, 1], [[1, 2], [0, 1]]]),
    ("BiasAdd", ["x", weights(7)], {"data_format": "NCHW"}),
    ("BroadcastTo", ["x", [3, 2, 7, 6, 4]]),
    ("Cast", ["x"], {"DstT": INT, "SrcT": FLOAT}),
    ("ClipByValue", ["x", -0.5, 1.0]),
    ("ConcatV2", ["x", "x", -2], {"N": 2}),
    ("Conv2D", ["x", weights(3, 2, 4, 5)], window(2, "SAME")),
    ("Conv2D", ["x", weights(3, 2, 2, 6)], window(1, "SAME", dilations=[1, 2, 3, 1])),
    ("Conv2D", ["x", weights(3, 2, 4, 5)], window(1, "EXPLICIT", explicit_paddings=[0, 0, 1, 2, 0, 3, 0, 0])),
    ("Conv2D", ["x", weights(3, 2, 7, 5)], {"strides": [1, 1, 2, 1], "padding": "SAME", "data_format": "NCHW"}),
    ("Conv2DBackpropInput", [[2, 13, 12, 3], weights(3, 3, 3, 4), "x"], window(2, "SAME")),
    ("Conv2DBackpropInput", [[2, 15, 13, 3], weights(3, 3, 3, 4), "x"], window(2, "VALID")),
    ("Conv3D", ["x", weights(2, 2, 2, 4, 3)], {"strides": [1, 1, 2, 1, 1], "padding": "SAME"}, X[None]),
    ("Cumsum", ["x", 1], {"exclusive": True, "reverse": True}),
    ("DepthToSpace", ["x"], {"block_size": 2}),
    ("DepthwiseConv2dNative", ["x", weights(3, 3, 4, 2)], window(2, "SAME")),
    ("DepthwiseConv2dNative", ["x", weights(2, 2, 4, 1)], window(1, "VALID", dilations=[1, 2, 2, 1])),
    ("ExpandDims", ["x", -1]),
    ("FakeQuantWithMinMaxVars", ["x", -1.3, 1.7], {"num_bits": 4, "narrow_range": False}),
    ("FusedBatchNorm", NORM, {"is_training": False, "epsilon": 0.01}),
    ("GatherNd", ["x", [[1, 2], [0, 6]]]),
    ("GatherV2", ["x", [[3, 0], [1, 1]], 2]),
    ("GatherV2", ["x", [[3, 0, 2], [1, 1, 5]], 2], {"batch_dims": 1}),
    ("MatMul", ["x", weights(5, 6)], {"transpose_a": True, "transpose_b": True}, X[0, 0]),
    ("MaxPool", ["x"], window(2, "SAME", ksize=[1, 3, 2, 1])),
    ("MaxPoolV2", ["x", [1, 2, 2, 1], [1, 2, 1, 1]], {"padding": "VALID"}),
    ("MirrorPad", ["x", [[0, 0], [1, 2], [2, 0], [0, 0]]], {"mode": "REFLECT"}),
    ("OneHot", ["x", 3, 5.0, -1.0], {"axis": 1, "T": FLOAT}, np.array([[0, 2], [3, 1]], np.int32)),
    ("Pack", ["x", "x"], {"axis": -2, "N": 2}),
    ("PadV2", ["x", [[0, 0], [1, 2], [2, 0], [0, 1]], 5.0]),
    ("Reshape", ["x", [-1, 6, 2]]),
    ("ResizeBilinear", ["x", [9, 4]]),
    ("ResizeBilinear", ["x", [9, 4]], {"align_corners": True}),
    ("ResizeBilinear", ["x", [9, 4]], {"half_pixel_centers": True}),
    ("ResizeNearestNeighbor", ["x", [14, 9]]),
    ("ReverseV2", ["x", [1]]),
    ("Select", [[True, False], "x", -X]),
    ("SelectV2", [[True, False, True, True], "x", 0.0]),
    ("Slice", ["x", [0, 1, 2, 0], [-1, 3, -1, 2]]),
    ("SpaceToBatchND", ["x", [2, 3], [[1, 0], [2, 1]]]),
    ("SpaceToDepth", ["x"], {"block_size": 2}, X[:, :6]),
    ("Split", [2, "x"], {"num_split": 3}),
    ("SplitV", ["x", [2, -1, 1], 1], {"num_split": 3}),
    ("Squeeze", ["x"], {}, X[:1, :, :1]),
    ("StridedSlice", ["x", [0, -1, 1], [0, 0, 2], [1, -2, 1]], {"ellipsis_mask": 1, "shrink_axis_mask": 4}),
    ("Tile", ["x", [1, 2, 1, 3]]),
    ("TopKV2", ["x", 2], {"sorted": True}),
    ("Transpose", ["x", [0, 3, 1, 2]]),
    ("Unpack", ["x"], {"axis": -1, "num": 4}),
    ("Where", ["x"], {}, X > 1),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_operator_matches_openvino(tmp_path, case):
    compare(tmp_path, *case)


@given(st.integers(1, 4), st.integers(1, 3), st.sampled_from(["SAME", "VALID"]), st.integers(4, 9))
def test_transposed_convolution_is_the_adjoint(taps, stride, padding, size):
    x, w = weights(1, size, size + 1, 2), weights(taps, taps, 2, 3)
    forward = run(strop.read(one_node("Conv2D", ["x", w], window(stride, padding), x).binary()), x=x)["y"]
    y = weights(*forward.shape)
    backward = one_node("Conv2DBackpropInput", [x.shape, w, "x"], window(stride, padding), y)
    assert np.vdot(run(strop.read(backward.binary()), x=y)["y"], x) == pytest.approx(np.vdot(forward, y), abs=1e-3)


CODES = np.array([0, 100, 255], np.uint8)
BOXES = np.array([[0, 0, 1, 1], [0, 0.3, 1, 1.3], [0, 0.6, 1, 1.6]], np.float32)
STANDARD = (X - X.mean((0, 1, 2))) / np.sqrt(X.var((0, 1, 2)) + 1e-4)
FORMULAS = [
    ("FusedBatchNormV3", [*NORM[:3], weights(0), weights(0)], {}, X, STANDARD * NORM[1] + NORM[2]),
    ("BatchNormWithGlobalNormalization", ["x", NORM[3], NORM[4], NORM[2], NORM[1]],
     {"variance_epsilon": 0.5, "scale_after_normalization": False}, X,
     (X - NORM[3]) / np.sqrt(NORM[4] + 0.5) + NORM[2]),
    ("Dequantize", ["x", -1.005, 1.545], {}, CODES, [-1.005, -0.005, 1.545]),
    ("Dequantize", ["x", -1.004, 1.546], {"mode": "MIN_FIRST"}, CODES, [-1, 0, 1.55]),
    ("Dequantize", ["x", 0.0, 2.55], {"mode": "SCALED"}, CODES, [0, 1, 2.55]),
    ("Fill", ["x", 2.0], {}, np.array([2, 1], np.int32), [[2], [2]]),
    ("LRN", ["x"], {"depth_radius": 1, "alpha": 0.3, "beta": 0.75, "bias": 2.0}, X,
     X / (2 + 0.3 * (X * X) @ (abs(np.arange(4) - np.c_[:4]) <= 1)) ** 0.75),
    ("NonMaxSuppressionV3", ["x", [0.9, 0.8, 0.7], 10, 0.4, 0.0], {}, BOXES, [0, 2]),
    ("Range", [9, "x", -3], {}, np.array(1, np.int32), [9, 6, 3]),
    ("Range", [0.5, "x", 0.5], {}, np.array(2, np.float32), [0.5, 1, 1.5]),
    ("Reshape", [[1, 2, 3, 4], "x"], {}, np.array([-1, 2], np.int32), [[1, 2], [3, 4]]),
]  # fmt: skip


@pytest.mark.parametrize(("op", "inputs", "attributes", "x", "expected"), FORMULAS, ids=[case[0] for case in FORMULAS])
def test_operator_matches_its_formula(op, inputs, attributes, x, expected):
    actual = run(strop.read(one_node(op, inputs, attributes, x).binary()), x=x)["y"]
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
