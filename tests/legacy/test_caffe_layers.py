"""Caffe's layers, against OpenCV's dnn where it follows Caffe, and against their formulas elsewhere."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import strop
from strop.graph import UnsupportedError
from tests.legacy.models import caffe_binary, caffe_inputs, caffe_layer, run, write_caffe
from tests.support import require

SHAPE = (2, 4, 7, 6)


def opencv(paths, feeds, outputs=1):
    try:
        import cv2
    except ImportError:
        require(False, "opencv-python-headless is not installed")
    net = cv2.dnn.readNetFromCaffe(*map(str, paths))
    for name, array in feeds.items():
        net.setInput(array, name)
    return [net.forward()] if outputs == 1 else net.forwardAndRetrieve(["y"])[0]


def compare(folder, kind, settings="", blobs=(), shapes=(SHAPE,), tops=1, low=-2):
    rng = np.random.default_rng(0)
    feeds = {f"x{index}": rng.uniform(low, 2, shape).astype(np.float32) for index, shape in enumerate(shapes)}
    text = caffe_inputs(**{name: array.shape for name, array in feeds.items()})
    text += caffe_layer(kind, settings, feeds, ["y", *(f"y{index}" for index in range(1, tops))])
    paths = write_caffe(folder, text, y=[rng.uniform(0.1 if kind == "BatchNorm" else -1, 1, shape) for shape in blobs])
    expected = opencv(paths, feeds, tops)
    for source in (paths[0], paths[1].read_bytes()):
        for actual, wanted in zip(run(strop.read(source), **feeds).values(), expected, strict=True):
            np.testing.assert_allclose(actual.squeeze(), wanted.squeeze(), rtol=1e-4, atol=1e-4, strict=True)


def conv(settings):
    return f"convolution_param {{ num_output: 6 {settings} }}"


CASES = [
    ("AbsVal",),
    ("BNLL",),
    ("BatchNorm", "batch_norm_param { eps: 0.01 }", [(4,), (4,), (1,)]),
    ("Concat", "concat_param { axis: -2 }", [], [SHAPE, (2, 4, 3, 6)]),
    ("Convolution", conv("kernel_size: 3 pad: 1 stride: 2"), [(6, 4, 3, 3), (6,)]),
    ("Convolution", conv("kernel_h: 2 kernel_w: 3 pad_h: 0 pad_w: 2 stride_h: 2 stride_w: 1"), [(6, 4, 2, 3), (6,)]),
    ("Convolution", conv("kernel_size: 3 kernel_size: 2 group: 2 dilation: 2 bias_term: false"), [(6, 2, 3, 2)]),
    ("Convolution", conv("kernel_size: 2 stride: 2 pad: 1 dilation: 1 " * 3),
     [(6, 3, 2, 2, 2), (6,)], [(1, 3, 4, 5, 6)]),
    ("Crop", "crop_param { axis: 2 offset: 1 offset: 2 }", [], [SHAPE, (2, 4, 3, 4)]),
    ("Deconvolution", conv("kernel_size: 3 stride: 2 pad: 1"), [(4, 6, 3, 3), (6,)]),
    ("Deconvolution", conv("kernel_h: 4 kernel_w: 2 stride: 2 group: 2"), [(4, 3, 4, 2), (6,)]),
    ("Dropout", "dropout_param { dropout_ratio: 0.3 }"),
    ("ELU", "elu_param { alpha: 0.5 }"),
    ("Eltwise", "eltwise_param { coeff: 2 coeff: -1 coeff: 1 }", [], [SHAPE] * 3),
    ("Eltwise", "eltwise_param { operation: PROD }", [], [SHAPE] * 2),
    ("Eltwise", "eltwise_param { operation: MAX }", [], [SHAPE] * 3),
    ("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    ("Flatten", "flatten_param { axis: 1 end_axis: 2 }"),
    ("InnerProduct", "inner_product_param { num_output: 5 }", [(5, 168), (5,)]),
    ("InnerProduct", "inner_product_param { num_output: 5 axis: 2 bias_term: false }", [(5, 42)]),
    ("Interp", "interp_param { height: 9 width: 4 }"),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.7 beta: 0.75 }"),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.7 beta: 0.6 norm_region: WITHIN_CHANNEL }"),
    ("MVN", "mvn_param { across_channels: true }"),
    ("MVN", "mvn_param { normalize_variance: false }"),
    ("Normalize", "norm_param { across_spatial: false channel_shared: false }", [(4,)]),
    ("Normalize", "norm_param { across_spatial: true }", [(1,)]),
    ("PReLU", "", [(4,)]),
    ("PReLU", "prelu_param { channel_shared: true }", [(1,)]),
    ("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }"),
    ("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    ("Pooling", "pooling_param { pool: MAX kernel_h: 2 kernel_w: 3 stride_h: 2 stride_w: 1 pad_h: 1 pad_w: 0 }"),
    ("Power", "power_param { power: 1.5 scale: 0.5 shift: 2 }"),
    ("PriorBox", "prior_box_param { min_size: 9 max_size: 20 aspect_ratio: 2 aspect_ratio: 3 clip: true "
     "variance: 0.1 variance: 0.1 variance: 0.2 variance: 0.2 }", [], [(1, 2, 3, 5), (1, 3, 30, 40)]),
    ("PriorBox", "prior_box_param { min_size: 9 aspect_ratio: 2 flip: false step: 8 offset: 0.25 variance: 0.3 "
     "clip: false }", [], [(1, 2, 3, 5), (1, 3, 30, 40)]),
    ("ReLU", "relu_param { negative_slope: 0.1 }"),
    ("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 3 } }"),
    ("Reshape", "reshape_param { shape { dim: 2 dim: 2 } axis: 1 num_axes: 1 }"),
    ("Scale", "scale_param { bias_term: true }", [(4,), (4,)]),
    ("Scale", "scale_param { axis: 0 }", [], [SHAPE, (2, 4)]),
    ("Sigmoid",),
    ("Slice", "slice_param { axis: 2 slice_point: 2 slice_point: 3 }", [], [SHAPE], 3),
    ("Slice", "slice_param { axis: 3 slice_point: 3 }", [], [SHAPE], 2),
    ("Softmax", "softmax_param { axis: 2 }"),
    ("Softmax",),
    ("TanH",),
]  # fmt: skip


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_layer_matches_opencv(tmp_path, case):
    compare(tmp_path, *case)


@given(st.sampled_from(["MAX", "AVE"]), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.integers(4, 9))
def test_pooling_matches_opencv(tmp_path, method, window, stride, pad, size):
    assume(pad < window >= stride)
    settings = f"pooling_param {{ pool: {method} kernel_size: {window} stride: {stride} pad: {pad} }}"
    compare(tmp_path, "Pooling", settings, shapes=[(1, 2, size, size + 1)])


@pytest.mark.parametrize(
    ("batch", "settings"),
    [
        (1, "code_type: CENTER_SIZE keep_top_k: 200 nms_param { nms_threshold: 0.4 top_k: 100 }"),
        (2, "code_type: CENTER_SIZE keep_top_k: 9 nms_param { nms_threshold: 0.3 top_k: 12 }"),
        (1, "code_type: CORNER keep_top_k: 20 nms_param { nms_threshold: 0.3 }"),
        (1, "code_type: CENTER_SIZE keep_top_k: 30 share_location: false nms_param { nms_threshold: 0.3 top_k: 40 }"),
    ],
)
def test_detections_match_opencv(tmp_path, batch, settings):
    rng, count, classes = np.random.default_rng(1), 50, 4
    is_shared = "share_location" not in settings
    corners = rng.uniform(0, 0.6, (count, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(0.2, 0.4, (count, 2))], 1)
    feeds = {
        "loc": rng.normal(0, 0.1, (batch, count * 4 * (1 if is_shared else classes))).astype(np.float32),
        "conf": rng.random((batch, count * classes), np.float32),
        "priors": np.stack([boxes.ravel(), np.tile([0.1, 0.1, 0.2, 0.2], count)], dtype=np.float32)[None],
    }
    settings += f" num_classes: {classes} background_label_id: 0 confidence_threshold: 0.4"
    settings += " share_location: true" if is_shared else ""
    text = caffe_inputs(**{name: array.shape for name, array in feeds.items()})
    paths = write_caffe(
        tmp_path, text + caffe_layer("DetectionOutput", f"detection_output_param {{{settings}}}", feeds)
    )
    (expected,) = opencv(paths, feeds)
    graph = strop.read(paths[0])
    np.testing.assert_allclose(run(graph, **feeds)["y"], expected[:, :, expected[0, 0, :, 2] > 0], atol=1e-5)
    assert run(graph, **feeds | {"conf": feeds["conf"] * 0})["y"].shape == (1, 1, 0, 7)


def one_layer(kind, settings, x, *blobs):
    model = caffe_binary(caffe_inputs(x=x.shape) + caffe_layer(kind, settings), y=blobs)
    return run(strop.read(model), x=x)["y"]


X = np.random.default_rng(2).uniform(0.5, 3, SHAPE).astype(np.float32)
TABLE = np.arange(6.0).reshape(3, 2)
FORMULAS = [
    ("ArgMax", "argmax_param { axis: 1 }", [], X.argmax(1, keepdims=True)),
    ("ArgMax", "argmax_param { axis: -1 top_k: 2 out_max_val: true }", [], -np.sort(-X)[..., :2]),
    ("ArgMax", "argmax_param { top_k: 3 }", [], np.argsort(-X.reshape(2, 1, -1))[..., :3, None]),
    ("Bias", "bias_param { axis: 2 num_axes: -1 }", [X[0, 0]], X + X[0, 0]),
    ("Clip", "clip_param { min: 1 max: 2 }", [], X.clip(1, 2)),
    ("Convolution", "convolution_param { num_output: 1 kernel_size: 7 kernel_size: 6 bias_term: false }",
     [X[:1]], (X * X[0]).sum((1, 2, 3), keepdims=True)),
    ("Embed", "embed_param { input_dim: 3 num_output: 2 }", [TABLE, [1, 2]], TABLE[X.astype(int)] + [1, 2]),
    ("InnerProduct", "inner_product_param { num_output: 7 axis: -1 transpose: true bias_term: false }",
     [X[0, 0].T], X @ X[0, 0].T),
    ("LRN", "lrn_param { local_size: 1 k: 2 alpha: 3 beta: 0.5 }", [], X / np.sqrt(2 + 3 * X * X)),
    ("Log", "log_param { base: 2 scale: 3 shift: 1 }", [], np.log2(3 * X + 1)),
    ("Pooling", "pooling_param { kernel_size: 2 stride: 2 round_mode: FLOOR }", [],
     X[:, :, :6].reshape(2, 4, 3, 2, 3, 2).max((3, 5))),
    ("Reduction", "reduction_param { operation: SUMSQ axis: 2 coeff: 2 }", [], 2 * (X * X).sum((2, 3))),
    ("SPP", "spp_param { pyramid_height: 1 }", [], X.max((2, 3), keepdims=True)),
    ("Scale", "scale_param { num_axes: 0 }", [np.float32(3)], 3 * X),
    ("ShuffleChannel", "shuffle_channel_param { group: 2 }", [], X[:, [0, 2, 1, 3]]),
    ("Swish", "swish_param { beta: 2 }", [], X / (1 + np.exp(-2 * X))),
    ("Threshold", "threshold_param { threshold: 1 }", [], X > 1),
    ("Tile", "tile_param { axis: 2 tiles: 2 }", [], np.tile(X, (1, 1, 2, 1))),
    ("Upsample", "upsample_param { scale: 2 }", [], X.repeat(2, 2).repeat(2, 3)),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "settings", "blobs", "expected"), FORMULAS, ids=[case[0] for case in FORMULAS])
def test_layer_matches_its_formula(kind, settings, blobs, expected):
    np.testing.assert_allclose(one_layer(kind, settings, X, *blobs), expected.astype("f"), rtol=1e-5, strict=True)


def test_axpy_scales_each_channel():
    text = caffe_inputs(a=SHAPE[:2], x=SHAPE) + caffe_layer("Axpy", bottoms="axx")
    np.testing.assert_allclose(run(strop.read(text.encode()), a=X[:, :, 0, 0], x=X)["y"], X[:, :, :1, :1] * X + X)


def test_a_slice_without_points_makes_equal_parts():
    text = caffe_inputs(x=SHAPE) + caffe_layer("Slice", tops=["y", "z"])
    np.testing.assert_array_equal(list(run(strop.read(text.encode()), x=X).values()), np.split(X, 2, 1))


def test_an_average_counts_padding_but_not_overhang():
    x = np.array([3, 6, 9, 12], np.float32).reshape(1, 1, 1, 4)
    settings = "pooling_param { pool: AVE kernel_h: 1 kernel_w: 3 stride: 2 pad_h: 0 pad_w: 1 }"
    assert one_layer("Pooling", settings, x).ravel().tolist() == [3, 9, 6]


def test_a_forks_setting_is_refused_by_name():
    text = caffe_inputs(x=SHAPE) + caffe_layer("Pooling", "pooling_param { kernel_size: 2 torch_pooling: true }")
    with pytest.raises(UnsupportedError, match=r"Pooling 'y'.*torch_pooling"):
        strop.read(text.encode())
