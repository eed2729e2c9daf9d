"""One-node models for what ONNX's own suite leaves out: old opsets, rare attributes and ONNX Runtime's operators."""

import ml_dtypes
import numpy as np

from tests.onnx_format.support import f32, normal

IMAGE, ROWS = normal(2, 4, 7, 6), normal(2, 5, 8)
CODES = normal(2, 4, 7, 6, dtype=np.uint8)
Q, OUT = (f32(0.05), np.uint8(120)), (f32(0.11), np.uint8(131))
# Weights stay within 7 bits, since ONNX Runtime's 8-bit products saturate on CPUs without VNNI.
MATRIX, KERNEL = normal(6, 9, dtype=np.int8) // 2, normal(6, 2, 3, 3, dtype=np.int8) // 2
COLUMN_SCALES, ZERO = np.linspace(0.001, 0.003, 9, dtype=np.float32), np.int8(0)
GAIN, SHIFT, QKV = normal(8), normal(8, seed=1), (normal(8, 24) / 3, normal(24))
LENGTHS, MASK = np.int32([5, 3]), np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
SEQUENCE, STEPS = normal(4, 3, 5), np.int32([4, 1, 3])
REGIONS = f32([0.4, 1, 4.2, 5.5], [-2, -1, 3, 9])


def case(kind, *inputs, **options):
    return kind, inputs, options


def microsoft(kind, *inputs, **options):
    return case(f"com.microsoft.{kind}", *inputs, **options)


def recurrent(kind, gates, directions, *more, **options):
    weights = [normal(directions, *shape) / 2 for shape in ((gates * 6, 5), (gates * 6, 6), (gates * 12,))]
    return case(kind, SEQUENCE, *weights, *more, hidden_size=6, outputs=3 if kind == "LSTM" else 2, **options)


STANDARD = [
    case("Clip", IMAGE, min=-0.5, version=7),
    case("Slice", IMAGE, starts=[1, -3], ends=[100, -1], axes=[1, 3], version=9),
    case("Slice", IMAGE, [-1, 9], [-100, 1], [2, 3], [-2, -1]),
    case("Pad", IMAGE, pads=[0, 0, 1, -1, 0, 0, 2, 2], value=1.5, version=7),
    case("Pad", IMAGE, [0, 0, 2, 1, 0, 0, 0, 3], mode="reflect"),
    case("Split", IMAGE, split=[1, 3], axis=1, outputs=2, version=11),
    case("Squeeze", IMAGE[:1, :, :1], version=7),
    case("TopK", IMAGE, k=3, axis=2, outputs=2, version=9),
    case("Softmax", IMAGE, version=11),
    case("LogSoftmax", IMAGE, axis=2, version=7),
    case("Hardmax", IMAGE, version=11),
    case("ReduceLogSumExp", IMAGE * 100, axes=[1, -1], keepdims=0, version=11),
    case("ReduceMean", np.int32(IMAGE * 50), axes=[2], version=13),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], mode="linear", version=7),
    case("Upsample", IMAGE, f32(1, 1, 1.5, 2), version=9),
    case("Resize", IMAGE, f32(1, 1, 0.6, 0.5), version=10),
    case("Resize", IMAGE, f32(1, 1, 2, 0.5), version=10),
    case("Resize", IMAGE, None, f32(1, 2, 1.7, 1), mode="linear"),
    case("Resize", IMAGE, None, None, [2, 4, 9, 4], mode="cubic", coordinate_transformation_mode="align_corners"),
    case("BatchNormalization", ROWS, *[np.abs(normal(5, 8, seed=at)) for at in range(4)], spatial=0, version=7),
    case("GroupNormalization", IMAGE, normal(4), normal(4, seed=1), num_groups=2),
    case("LRN", IMAGE, size=3, alpha=0.3),
    case("Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, auto_pad="SAME_LOWER", strides=[2, 1]),
    case("Conv", IMAGE.astype("f2"), normal(3, 4, 3, 3).astype("f2"), pads=[1, 0, 2, 1], dilations=[2, 1]),
    case("ConvTranspose", IMAGE, normal(4, 3, 3, 2), normal(6), group=2, strides=[2, 3], output_padding=[1, 2]),
    case("ConvTranspose", IMAGE, normal(4, 1, 3, 4), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", IMAGE, normal(4, 1, 3, 4), strides=[2, 2], output_shape=[14, 11]),
    case("ConvInteger", CODES, KERNEL.view("u1") // 2, np.uint8(7), np.uint8(3), group=2, pads=[1, 1, 1, 1]),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1, outputs=2),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1),
    case("MaxRoiPool", IMAGE, np.hstack([f32([1], [0]), REGIONS]), pooled_shape=[2, 3]),
    case("RoiAlign", IMAGE, REGIONS, [1, 0], output_height=2, output_width=3),
    case("RoiAlign", IMAGE, REGIONS, [1, 0], output_height=2, mode="max", sampling_ratio=2, version=10),
    case("GridSample", IMAGE, normal(2, 3, 4, 2) * 2, mode="cubic", padding_mode="reflection"),
    case("GridSample", IMAGE, normal(2, 3, 4, 2), padding_mode="border", align_corners=1),
    case("Einsum", IMAGE, normal(2, 6, 3), normal(3, 4), equation="bchw,bwk,kc->hb", fed=3),
    case("Einsum", normal(2, 3, 3), normal(1, 3, 4), equation="...ii,...ij", fed=2),
    case("Gemm", ROWS[0], normal(3, 5), normal(8, 1), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("ScatterND", IMAGE, [[1, 2], [1, -2]], normal(2, 7, 6), reduction="add"),
    case("Unique", np.int64(ROWS[0] > 1), axis=0, sorted=0, outputs=4),
    case("NonMaxSuppression", normal(2, 30, 4), normal(2, 3, 30), [4], f32([0.1]), f32([0.5]), fed=2),
    case("DFT", normal(2, 6, 1), np.int64(8), onesided=1, version=17),
    case("QLinearConv", CODES, *Q, KERNEL, COLUMN_SCALES[:6], ZERO, *OUT, np.int32(normal(6) * 900), group=2),
    case("QLinearMatMul", CODES, *Q, MATRIX, COLUMN_SCALES, np.zeros(9, "i1"), *OUT),
    recurrent("RNN", 1, 2, STEPS, direction="bidirectional", activations=["Relu", "LeakyRelu"], activation_alpha=[0.2]),
    recurrent("GRU", 3, 2, STEPS, normal(2, 3, 6), direction="bidirectional", linear_before_reset=1),
    recurrent("GRU", 3, 1, direction="reverse", linear_before_reset=1),
    recurrent("LSTM", 4, 2, None, normal(2, 3, 6), normal(2, 3, 6, seed=1), direction="bidirectional"),
    recurrent("LSTM", 4, 1, STEPS, None, None, normal(1, 18), direction="reverse", clip=0.7),
    recurrent("LSTM", 4, 1, input_forget=1),
]

MICROSOFT = [
    *(microsoft(kind, ROWS) for kind in ("Gelu", "FastGelu", "QuickGelu")),
    *(microsoft(kind, ROWS, GAIN) for kind in ("BiasGelu", "FastGelu")),
    microsoft(
        "FusedConv", IMAGE, normal(4, 4, 1, 1), normal(4), IMAGE, activation="Clip", activation_params=[0.0, 1.0]
    ),
    microsoft("FusedGemm", ROWS[0], *QKV, activation="LeakyRelu", activation_alpha=0.3),
    microsoft("FusedMatMul", normal(3, 2, 4), normal(2, 3, 5), transA=1, transBatchA=1, alpha=0.3, fed=2),
    microsoft("SkipLayerNormalization", ROWS, ROWS[:1], GAIN, SHIFT, GAIN, outputs=["y", "", "", "sum"], fed=2),
    microsoft("SkipSimplifiedLayerNormalization", ROWS, ROWS, GAIN, epsilon=0.1),
    microsoft(
        "EmbedLayerNormalization", MASK * 2, MASK, *(normal(n, 8) for n in (3, 9, 2)), GAIN, SHIFT, MASK, outputs=2
    ),
    *(microsoft("Attention", ROWS, *QKV, mask, num_heads=2) for mask in (None, LENGTHS, MASK, np.int32([5, 4, 1, 2]))),
    microsoft("Attention", ROWS, *QKV, None, None, normal(1, 2, 5, 5), num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    microsoft("Attention", ROWS, *QKV, None, normal(2, 2, 2, 3, 4), num_heads=2, unidirectional=1, outputs=2),
    microsoft("MultiHeadAttention", ROWS[:, :3], ROWS, -ROWS, QKV[1], MASK, num_heads=4, scale=0.3, fed=3),
    microsoft("MultiHeadAttention", ROWS, *[normal(2, 2, 3, 4)] * 2, num_heads=2, fed=3),
    microsoft(
        "MultiHeadAttention",
        *[ROWS] * 3,
        *[None] * 3,
        *[normal(2, 2, 3, 4)] * 2,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    microsoft("QAttention", CODES[0], MATRIX, normal(9), Q[0], f32(0.002), None, Q[1], ZERO, num_heads=1),
    microsoft(
        "QEmbedLayerNormalization",
        *(MASK * 2, MASK, *(normal(*n, 8, dtype="u1") for n in ((3,), (9,), (2,), (), ())), MASK),
        *(*[Q[0]] * 5, *[Q[1]] * 5),
        outputs=2,
    ),
    microsoft("DynamicQuantizeMatMul", IMAGE, MATRIX, COLUMN_SCALES, np.ones(9, "i1"), normal(9)),
    microsoft("MatMulIntegerToFloat", CODES, MATRIX, Q[0], COLUMN_SCALES, Q[1], None, normal(9)),
    microsoft(
        "MatMulNBits",
        normal(2, 40),
        normal(3, 3, 8, dtype="u1"),
        normal(9),
        normal(6, dtype="u1"),
        K=40,
        N=3,
        block_size=16,
    ),
    microsoft(
        "MatMulNBits",
        normal(5, 64),
        normal(7, 2, 16, dtype="u1"),
        normal(7, 2),
        K=64,
        N=7,
        block_size=32,
        accuracy_level=4,
    ),
    *(
        microsoft("GatherBlockQuantized", table, np.array([[4, 0, -1]]), normal(5, 3), *zeros, block_size=16, fed=0)
        for table, *zeros in (
            (normal(5, 24, dtype="u1"),),
            (normal(5, 24, dtype="u1"), normal(5, 2, dtype="u1")),
            ((normal(5, 40, dtype="i1") >> 4).astype(ml_dtypes.int4),),
            [(normal(5, width, dtype="u1") >> 4).astype(ml_dtypes.uint4) for width in (40, 3)],
        )
    ),
    *(
        microsoft("RotaryEmbedding", x, positions, normal(9, 4), normal(9, 4, seed=1), **attributes)
        for x, positions, attributes in (
            (normal(2, 3, 16), np.array([2]), {}),
            (normal(2, 4, 3, 8), np.array([[0, 5, 2], [8, 1, 1]]), {"interleaved": 1}),
            (normal(2, 3, 24), np.array([1]), {"num_heads": 2, "rotary_embedding_dim": 8}),
        )
    ),
    microsoft("QGemm", CODES[0, 0], *Q, MATRIX.T, COLUMN_SCALES, np.zeros(9, "i1"), np.arange(9, dtype="i4"), transB=1),
    microsoft("QGemm", CODES[0, 0], *Q, MATRIX, f32(0.01), ZERO, np.arange(9, dtype="i4") * 99, *OUT, alpha=0.5),
    *(microsoft(kind, CODES, *Q, CODES[0], *OUT, *OUT) for kind in ("QLinearAdd", "QLinearMul")),
    microsoft("QLinearConcat", *OUT, CODES, *Q, CODES, *OUT, axis=1, fed=0),
    microsoft("QLinearWhere", IMAGE > 0, CODES, *Q, CODES, *OUT, *OUT),
    microsoft("QLinearSigmoid", CODES, *Q, f32(1 / 256), np.uint8(0)),
    microsoft("QLinearLeakyRelu", CODES, *Q, *OUT, alpha=0.2),
    microsoft("QLinearSoftmax", CODES, *Q, f32(1 / 256), np.uint8(0), axis=-1, opset=13),
    microsoft("QLinearGlobalAveragePool", CODES, *Q, *OUT, channels_last=1),
    microsoft("QLinearAveragePool", CODES, *Q, *OUT, kernel_shape=[3, 3], pads=[1] * 4),
]
