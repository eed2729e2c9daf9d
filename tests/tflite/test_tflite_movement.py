"""Generated one-operator files against LiteRT: shapes, indexing, detection and StableHLO."""

import pytest
from flatbuffers import flexbuffers

from tests.tflite.files import assert_agree


@pytest.fixture(params=["float32", "int8"])
def kind(request, f):
    """A dtype with its quantization."""
    return request.param, f.quantization(request.param)


def test_changes_of_shape(f, kind):
    x = f.input([2, 1, 3, 4], *kind)
    f.op("RESHAPE", [x, f.sizes(f.pick([4, -1], [6, 2, 2], [-1]))], f.output(*kind))
    f.op("RESHAPE", [x], f.output(*kind), "Reshape", newShape=[-1, 3])
    f.op("SQUEEZE", [x], f.output(*kind), "Squeeze", squeezeDims=f.pick([], [-3]))
    f.op("EXPAND_DIMS", [x, f.sizes(f.between(-5, 4))], f.output(*kind))
    f.op("TRANSPOSE", [x, f.sizes(f.rng.permutation(4))], f.output(*kind))
    f.op("REVERSE_V2", [x, f.constant([f.between(0, 3)])], f.output(*kind))
    f.op("TILE", [x, f.sizes(f.shape(4, 3))], f.output(*kind))
    f.op("BROADCAST_TO", [x, f.sizes([2, 2, 5, 3, 4])], f.output(*kind), version=2)
    assert_agree(f, steps=0)


def test_joining_and_splitting(f, kind):
    x, y, axis = f.input([6, 6, 6], *kind), f.input([6, 6, 6], *kind), f.between(-3, 2)
    f.op("CONCATENATION", [x, y, x], f.output(*kind), "Concatenation", axis=axis)
    f.op("PACK", [x, y], f.output(*kind), "Pack", axis=f.between(-4, 3), valuesCount=2)
    f.op("UNPACK", [x], [f.output(*kind) for _ in range(6)], "Unpack", axis=axis, num=6)
    f.op("SPLIT", [f.sizes(axis), x], [f.output(*kind) for _ in range(3)], "Split", numSplits=3)
    f.op(
        "SPLIT_V",
        [x, f.sizes([1, -1, 2]), f.constant(axis)],
        [f.output(*kind) for _ in range(3)],
        "SplitV",
        numSplits=3,
    )
    assert_agree(f, steps=0)


def test_concatenation_requantizes(f):
    parts = [f.input([2, size], "uint8", f.quantization("uint8")) for size in (3, 5)]
    f.op("CONCATENATION", parts, f.output("uint8", f.quantization("uint8")), "Concatenation", axis=1)
    assert_agree(f)


def test_padding(f, kind):
    x, pads = f.input([3, 4, 5], *kind), f.sizes(f.rng.integers(0, 3, (3, 2)))
    f.op("PAD", [x, pads], f.output(*kind))
    f.op("PADV2", [x, pads, f.pick(f.input, f.weights)([1], *kind)], f.output(*kind))
    f.op("MIRROR_PAD", [x, pads], f.output(*kind), "MirrorPad", mode=f.pick(0, 1))
    f.op("DILATE", [x, f.constant(f.shape(3, 3)), f.weights([], *kind)], f.output(*kind))
    assert_agree(f, steps=0)


def test_slices(f, kind):
    x = f.input([5, 6, 7], *kind)
    f.op("SLICE", [x, f.sizes([1, 2, 3]), f.sizes([f.pick(-1, 4), -1, 2])], f.output(*kind, [4, 4, 2]))
    for _ in range(4):
        masks = {name: f.between(0, 7) & f.between(0, 7) for name in ("beginMask", "endMask", "shrinkAxisMask")}
        masks["beginMask"] &= ~masks["shrinkAxisMask"]
        strides = [1 if masks["shrinkAxisMask"] >> axis & 1 else f.pick(1, 2, -1, -2) for axis in range(3)]
        begin, end = f.sizes(f.rng.integers(-4, 5, 3)), f.sizes(f.rng.integers(-9, 9, 3))
        f.op("STRIDED_SLICE", [x, begin, end, f.constant(strides)], f.output(*kind), "StridedSlice", **masks)
    ends = [f.constant(numbers) for numbers in ([0, 0, 1], [0, 0, 4], [1, 1, 2])]
    f.op("STRIDED_SLICE", [x, *ends], f.output(*kind), "StridedSlice", ellipsisMask=1, newAxisMask=2)
    ends = [f.constant(numbers) for numbers in ([1, 2, 3], [2, 2, 3], [1, 1, 1])]
    f.op("STRIDED_SLICE", [x, *ends], f.output(*kind), "StridedSlice", offset=True)
    assert_agree(f, steps=0, delegated=False)


def test_moves_between_space_depth_and_batch(f, kind):
    x, block = f.input([6, 6, 12, 36], *kind), f.pick(2, 3)
    f.op("SPACE_TO_DEPTH", [x], f.output(*kind), "SpaceToDepth", blockSize=block)
    f.op("DEPTH_TO_SPACE", [x], f.output(*kind), "DepthToSpace", blockSize=block)
    f.op("SPACE_TO_BATCH_ND", [x, f.constant([2, 3]), f.sizes([[1, 3], [2, 1]])], f.output(*kind))
    f.op("BATCH_TO_SPACE_ND", [x, f.constant([3, 2]), f.sizes(f.rng.integers(0, 4, (2, 2)))], f.output(*kind))
    f.op("BATCH_TO_SPACE_ND", [f.input([4, 3, 2], *kind), f.constant([2]), f.constant([[1, 0]])], f.output(*kind))
    assert_agree(f, steps=0)


def test_tensors_from_shapes(f):
    x = f.input([2, 3, 4])
    f.op("SHAPE", [x], f.output("int64"), "Shape", outType=4)
    f.op("RANK", [x], f.output("int32"))
    f.op("ZEROS_LIKE", [x], f.output())
    f.op("FILL", [f.sizes([2, 5]), f.input([])], f.output())
    f.op("BROADCAST_ARGS", [f.sizes([3, 1, 2]), f.sizes([4, 1])], f.output("int32"))
    for dtype, numbers in (("int32", (1, 11, 3)), ("int32", (7, -4, -2)), ("float32", (0.5, 3.1, 0.4))):
        f.op("RANGE", [f.sizes(number, dtype) for number in numbers], f.output(dtype))
    assert_agree(f)


def test_gathers(f, kind):
    x, batch = f.input([3, 4, 5, 4], *kind), f.between(0, 2)
    indices = f.sizes(f.rng.integers(0, 3, [3, 4, 2]), f.pick("int32", "int64"))
    f.op("GATHER", [x, indices], f.output(*kind), "Gather", axis=f.pick(-1, batch, batch + 1), batchDims=batch)
    f.op("GATHER_ND", [x, indices], f.output(*kind))
    f.op("TOPK_V2", [x, f.sizes(f.between(1, 4))], [f.output(*kind), f.output("int32")])
    assert_agree(f, steps=0)


@pytest.mark.parametrize("scales", [None, 0.1, [0.1, 0.2, 0.3, 0.4]])
def test_embedding_lookup(f, scales):
    table = f.weights([4, 6], "int8", (scales, 0)) if scales else f.weights([4, 6])
    f.op("EMBEDDING_LOOKUP", [f.given([3, 0, 3], "int32"), table], f.output())
    assert_agree(f)


def test_sparse_lookups(f):
    table = f.weights([4, 3])
    inputs = [f.given(data, "int32") for data in ([1, 3, 0], [[0, 0], [2, 0], [2, 1]], [3, 2])]
    inputs += [f.given([1, 2, 4], "float32"), table]
    f.op("EMBEDDING_LOOKUP_SPARSE", inputs, f.output(), "EmbeddingLookupSparse", combiner=f.between(0, 2))
    keys = [f.given([7, 2, -5], "int32"), f.constant([-5, 0, 7, 9])]
    f.op("HASHTABLE_LOOKUP", [*keys, table], [f.output(), f.output("uint8")])
    assert_agree(f)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_scatters_and_segments(f, dtype):
    x = f.input([4, 3], dtype)
    f.op("SCATTER_ND", [f.given([[1], [4], [1], [0]], "int32"), x, f.sizes([5, 3])], f.output(dtype))
    inputs = [f.given([[0, 1], [2, 2]], "int32"), f.sizes([3, 4]), f.input(f.pick([], [2]), dtype), f.input([], dtype)]
    f.op("SPARSE_TO_DENSE", inputs, f.output(dtype), "SparseToDense")
    f.op("SEGMENT_SUM", [x, f.sizes([0, 0, 1, 2])], f.output(dtype))
    for function in ("SUM", "PROD", "MAX", "MIN"):
        f.op(f"UNSORTED_SEGMENT_{function}", [x, f.sizes([2, -1, 0, 2]), f.sizes(4)], f.output(dtype))
    f.op("DYNAMIC_UPDATE_SLICE", [x, f.input([2, 2], dtype), f.sizes(f.rng.integers(-1, 5, 2))], f.output(dtype))
    assert_agree(f)


def test_rarer_indexing(f):
    x, numbers = f.input([2, 3, 4]), f.given(f.rng.integers(-1, 4, 9), "int32")
    f.op("MATRIX_DIAG", [x], f.output())
    f.op("MATRIX_SET_DIAG", [x, f.input([2, 3])], f.output())
    f.op("MATRIX_SET_DIAG", [f.input([4, 2]), f.input([2])], f.output())
    f.op("REVERSE_SEQUENCE", [x, f.given([2, 0, 1, 3], "int32")], f.output(), "ReverseSequence", seqDim=1, batchDim=2)
    f.op("ONE_HOT", [numbers, f.sizes(3), f.input([]), f.weights([])], f.output(), "OneHot", axis=f.pick(-1, 0, 1))
    f.op("UNIQUE", [numbers], [f.output("int32"), f.output("int32")], "Unique")
    f.op("WHERE", [f.input([3, 4], "bool")], f.output("int64"))
    assert_agree(f)


@pytest.mark.parametrize("sigma", [None, 0.0, 0.4])
def test_non_maximum_suppression(f, sigma):
    inputs = [f.given(f.rng.random((40, 4)), "float32"), f.given(f.rng.random(40), "float32"), f.sizes(f.pick(5, 50))]
    inputs += [f.given(number, "float32") for number in (0.3, 0.2, sigma) if number is not None]
    dtypes = ["int32", "int32"] if sigma is None else ["int32", "float32", "int32"]
    f.op(f"NON_MAX_SUPPRESSION_V{len(inputs) - 1}", inputs, [f.output(dtype) for dtype in dtypes])
    assert_agree(f)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(("regular", "classes_per_box"), [(False, 1), (False, 2), (True, 1)])
def test_detection_post_processing(f, dtype, regular, classes_per_box):
    options = {"max_detections": 6, "max_classes_per_detection": classes_per_box, "detections_per_class": 3}
    options |= {"use_regular_nms": regular, "nms_score_threshold": 0.3, "nms_iou_threshold": 0.4, "num_classes": 3}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    anchors, scores = f.rng.uniform(0.1, 0.9, (60, 4)), f.rng.permutation(240).reshape(1, 60, 4)
    if dtype == "uint8":
        inputs = [f.given(scores, dtype, (1 / 256, 0)), f.constant(anchors * 256, dtype, (1 / 256, 0))]
    else:
        inputs = [f.given(scores / 256, dtype), f.constant(anchors, dtype)]
    inputs.insert(0, f.input([1, 60, 4], dtype, f.quantization(dtype)))
    f.op("TFLite_Detection_PostProcess", inputs, [f.output() for _ in range(4)], custom=flexbuffers.Dumps(options))
    assert_agree(f)


def add_body(f, kind):
    f.begin()
    f.op(kind, [f.input([]), f.input([])], f.output(shape=[]))


def test_stablehlo_windows_and_padding(f):
    x, start = f.input([5, 7]), f.constant(0.0, "float32")
    f.op("STABLEHLO_MULTIPLY", [x, x], f.output())
    pads = {"edgePaddingLow": [1, -2], "edgePaddingHigh": [-1, 2], "interiorPadding": [f.between(0, 2), 1]}
    f.op("STABLEHLO_PAD", [x, f.input([1])], f.output(), "StablehloPad", **pads)
    geometry = [f.constant(f.shape(2, 2), "int64") for _ in range(3)]
    f.op("REDUCE_WINDOW", [x, start, *geometry], f.output(), "ReduceWindow", reduceFunction=f.between(1, 4))
    geometry = {
        name: f.shape(2, 2) for name in ("windowDimensions", "windowStrides", "baseDilations", "windowDilations")
    }
    f.op(
        "STABLEHLO_REDUCE_WINDOW",
        [x, start],
        f.output(),
        "StablehloReduceWindow",
        padding=[1, 0, -1, 2],
        bodySubgraphIndex=1,
        **geometry,
    )
    add_body(f, "STABLEHLO_ADD")
    assert_agree(f)


def test_stablehlo_gather_and_scatter(f):
    x, indices = f.input([3, 4, 2]), f.given(f.rng.integers(0, 3, (2, 3, 2)), "int64")
    layout = {"offsetDims": [2, 3], "collapsedSliceDims": [0], "startIndexMap": [1, 0], "sliceSizes": [1, 2, 2]}
    f.op("STABLEHLO_GATHER", [x, indices], f.output(shape=[2, 3, 2, 2]), "StablehloGather", indexVectorDim=2, **layout)
    layout = {"updateWindowDims": [2, 3], "insertedWindowDims": [0], "scatterDimsToOperandDims": [1, 0]}
    layout |= {"indexVectorDim": 2, "updateComputationSubgraphIndex": 1}
    f.op("STABLEHLO_SCATTER", [x, indices, f.input([2, 3, 2, 2])], f.output(), "StablehloScatter", **layout)
    add_body(f, "STABLEHLO_ADD")
    assert_agree(f)
