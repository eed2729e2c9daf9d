"""Whole files: control flow, variables, signatures, varying sizes, cuts, and what is refused."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import strop
from tests.tflite.files import BACKENDS, File, assert_agree


def feeds(f, *arrays):
    return {name: np.asarray(array, x.dtype) for (name, x), array in zip(f.feeds.items(), arrays, strict=True)}


def test_branches_of_different_sizes(f):
    inputs = [f.input([1], "bool"), f.input([3]), f.weights([3])]
    f.op("IF", inputs, f.output(), "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    f.begin()
    f.op("MUL", [f.input([3]), f.input([3])], f.output())
    f.begin()
    f.op("CONCATENATION", [f.input([3]), f.input([3])], f.output(), "Concatenation")
    assert_agree(f, [feeds(f, [choice], [1, 2, 3]) for choice in (True, False, True)])


def test_case(f):
    f.op(
        "STABLEHLO_CASE",
        [f.input([], "int32"), f.input([3])],
        f.output(),
        "StablehloCase",
        branchSubgraphIndices=[1, 2, 3],
    )
    for kind in ("NEG", "SQUARE", "EXP"):
        f.begin()
        f.op(kind, [f.input([3])], f.output())
    assert_agree(f, [feeds(f, index, [1, 2, 3]) for index in (0, 1, 2, -1)])


def counting_loop(f, operands, shapes):
    """Counts from 0 to an input. Leaves the body open, and gives its counter and its other inputs."""
    outputs = [f.tensor([], "int32"), f.tensor([], "int32"), *(f.output() for _ in operands)]
    f.op(
        "WHILE",
        [f.constant(0), f.given(3, "int32"), *operands],
        outputs,
        "While",
        condSubgraphIndex=1,
        bodySubgraphIndex=2,
    )
    f.begin()
    f.op("LESS", [f.input([], "int32"), f.input([], "int32"), *map(f.input, shapes)][:2], f.output("bool"))
    f.begin()
    counter, limit, *others = f.input([], "int32"), f.input([], "int32"), *map(f.input, shapes)
    f.op("ADD", [counter, f.constant(1)], f.output("int32", shape=[]))
    f.graph.outputs.append(limit)
    return counter, others


def test_a_loop_that_slices_by_its_counter_and_grows(f):
    shapes = [[1, 2], [4, 2], [2, 2]]
    counter, (seen, rows, w) = counting_loop(f, [f.input([1, 2]), f.input([4, 2]), f.weights([2, 2])], shapes)
    start = f.op("PACK", [counter, f.constant(0)], f.tensor([2], "int32"), "Pack", valuesCount=2)
    row = f.op("SLICE", [rows, start, f.constant([1, -1])], f.tensor([1, 2], "float32"))
    mixed = f.op("FULLY_CONNECTED", [row, w, -1], f.tensor([1, 2], "float32"), "FullyConnected")
    f.op("CONCATENATION", [seen, mixed], f.output(), "Concatenation")
    f.graph.outputs += [rows, w]
    assert_agree(f, [f.feeds | {list(f.feeds)[-1]: np.int32(count).reshape(())} for count in (3, 0, 4)])


def handle(f):
    return f.op("VAR_HANDLE", [], f.tensor([], "RESOURCE"), "VarHandle", sharedName="total")


def accumulate(f, x):
    variable = handle(f)
    total = f.op("ADD", [f.op("READ_VARIABLE", [variable], f.tensor([2], "float32")), x], f.output(shape=[2]))
    f.op("ASSIGN_VARIABLE", [variable, total], [])


def add_initializer(f):
    f.begin()
    f.op("ASSIGN_VARIABLE", [handle(f), f.constant([10, 20], "float32")], [])


def test_a_variable_keeps_its_value_until_a_reset(f):
    f.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    accumulate(f, f.input([2]))
    add_initializer(f)
    assert_agree(f, [f.feeds] * 3)
    model, ones = strop.load(bytes(f), cache=False), np.ones(2, "float32")
    assert [model(ones).tolist() for _ in range(2)] == [[11, 21], [12, 22]]
    model.reset()
    assert model(ones).tolist() == [11, 21]


def test_a_variable_changes_inside_a_loop(f):
    f.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=3)
    _, (x,) = counting_loop(f, [f.input([2])], [[2]])
    accumulate(f, x)
    add_initializer(f)
    assert_agree(f, [f.feeds] * 3)


def test_a_composite_runs_its_decomposition(f):
    f.op(
        "STABLEHLO_COMPOSITE",
        [f.input([3])],
        f.output(),
        "StableHLOComposite",
        name="x.twice",
        compositeAttributes=list(flexbuffers.Dumps({})),
        decompositionSubgraphIndex=1,
    )
    f.begin()
    x = f.input([3])
    f.op("ADD", [x, x], f.output(shape=[3]))
    assert_agree(f)


def test_sizes_that_vary_from_call_to_call(f):
    x = f.input([1, 4, 4, 3], shapeSignature=[-1, -1, -1, 3])
    inputs = [x, f.weights([5, 3, 3, 3]), f.weights([5])]
    y = f.op("CONV_2D", inputs, f.tensor([1], "float32"), "Conv2D", strideH=2, strideW=2)
    sizes = f.op("SHAPE", [y], f.tensor([4], "int32"), "Shape", outType=2)
    ends = [f.constant([number]) for number in (0, 1, 1)]
    batch = f.op("STRIDED_SLICE", [sizes, *ends], f.tensor([], "int32"), "StridedSlice", shrinkAxisMask=1)
    flat = f.op("PACK", [batch, f.constant(-1)], f.tensor([2], "int32"), "Pack", valuesCount=2)
    f.op("RESHAPE", [y, flat], f.output())
    assert_agree(f, [feeds(f, f.rng.standard_normal(shape)) for shape in ([1, 4, 4, 3], [3, 7, 10, 3], [2, 1, 1, 3])])
    assert not strop.read(bytes(f)).is_deferred


def test_signatures_name_inputs_and_outputs(f):
    for key, kind in (("negate", "NEG"), ("square", "SQUARE")):
        x = f.input([2])
        f.signature(key, {"x": x}, {"y": f.op(kind, [x], f.output())})
        f.begin()
    model = strop.load(bytes(f), signature="square", cache=False)
    assert model.run({"x": np.float32([2, 3])})["y"].tolist() == [4, 9]
    with pytest.raises(strop.StropError, match=r"'cube'.*'negate', 'square'"):
        strop.read(bytes(f), signature="cube")


def test_one_error_names_every_unknown_operator_and_a_cut_avoids_them(f):
    middle = f.op("FlexErf", [f.input([2])], f.tensor([2], "float32"), custom=b"")
    negated = f.op("NEG", [middle], f.tensor([2], "float32"))
    f.op("SKIP_GRAM", [negated], f.output())
    with pytest.raises(strop.StropError, match=r"FlexErf \(in 't0_1'\); SKIP_GRAM \(in 't0_3'\)"):
        strop.read(bytes(f))
    assert strop.load(bytes(f), inputs="t0_1", outputs="t0_2", cache=False)(np.float32([1, 2])).tolist() == [-1, -2]


def test_a_registered_operator_gets_its_options(f):
    f.op("TfliteScale", [f.input([2])], f.output(shape=[2]), custom=flexbuffers.Dumps({"factor": 3.0}))
    strop.register_op("TfliteScale", lambda x, factor: x * factor)
    assert strop.load(bytes(f), cache=False)(np.float32([1, 2])).tolist() == [3, 6]


@pytest.mark.parametrize("name", ["STRING", "VARIANT", "INT4", "FLOAT8_E5M2"])
def test_a_type_is_refused_by_name(f, name):
    f.graph.inputs.append(f.tensor([2], name))
    f.op("RESHAPE", [0, f.constant([2])], f.output(name))
    with pytest.raises(strop.StropError, match=name):
        strop.read(bytes(f))


def test_a_subgraph_that_runs_itself_is_refused(f):
    f.op("STABLEHLO_COMPOSITE", [f.input([3])], f.output(), "StableHLOComposite", decompositionSubgraphIndex=0)
    with pytest.raises(strop.StropError, match="nested deeper"):
        strop.read(bytes(f))


def test_damaged_files_are_read_or_refused(f):
    inputs = [f.input([1, 4, 4, 3], "int8", (0.1, 0)), f.weights([2, 1, 1, 3], "int8", ([0.1, 0.2], 0)), -1]
    f.op("CONV_2D", inputs, f.output("int8", (0.1, 0)), "Conv2D", strideH=1, strideW=1)
    data, refused = bytes(f), 0
    for _ in range(200):
        damaged = bytearray(data[: f.pick(len(data), len(data), f.between(8, len(data)))])
        damaged[f.between(0, len(damaged) - 1)] = f.between(0, 255)
        try:
            strop.read(bytes(damaged))
        except strop.StropError:
            refused += 1
    assert 50 < refused < 200


def run(f, backends):
    return strop.compile(strop.read(bytes(f)), backends=backends)(*f.feeds.values()).ravel().tolist()


def padded(f, image, fill=0):
    x = f.given(np.array(image)[None, ..., None], "float32")
    inputs = [x, f.constant([[0, 0], [1, 1], [1, 1], [0, 0]]), f.constant(fill, "float32")]
    return f.op("PADV2", inputs, f.tensor([1], "float32"))


def pool(f, kind, x, size, stride, out):
    f.op(kind, [x], out, "Pool2D", padding=1, strideH=stride, strideW=stride, filterHeight=size, filterWidth=size)


def convolve(f, x, w, out):
    f.op("CONV_2D", [x, w, -1], out, "Conv2D", padding=1, strideH=1, strideW=1)


def dilated_depthwise(f):
    inputs = [f.given(np.arange(25).reshape(1, 5, 5, 1), "float32"), f.constant(np.ones([1, 2, 2, 1]), "float32")]
    options = {"padding": 1, "strideH": 1, "strideW": 1, "dilationHFactor": 4, "dilationWFactor": 4}
    f.op("DEPTHWISE_CONV_2D", inputs, f.output(), "DepthwiseConv2D", **options)


def product(f, x, w):
    f.op("FULLY_CONNECTED", [x, w], f.output(), "FullyConnected")


def suppression(f):
    boxes = f.given([[0, 0, 1, 4], [0, 1, 1, 5], [0, 2, 1, 6]], "float32")
    inputs = [boxes, f.given([3, 2, 1], "float32"), f.constant(2), f.constant(0.5, "float32"), f.constant(0, "float32")]
    f.op("NON_MAX_SUPPRESSION_V4", inputs, [f.output("int32"), f.tensor([], "int32")])


# Faults that other engines have shipped: how to build each file, and its right value.
KNOWN_VALUES = {
    "pad before a max pool": (
        lambda f: pool(f, "MAX_POOL_2D", padded(f, [[-1, -2], [-3, -4]]), 2, 2, f.output()),
        [0] * 4,
    ),
    "pad before an average": (
        lambda f: pool(f, "AVERAGE_POOL_2D", padded(f, [[4, 8], [12, 16]]), 2, 2, f.output()),
        [1, 2, 3, 4],
    ),
    "pad with a value before a convolution": (
        lambda f: convolve(f, padded(f, [[1]], 5), f.constant(np.ones([1, 3, 3, 1]), "float32"), f.output()),
        [41],
    ),
    "sums past 16 bits": (
        lambda f: product(f, f.given([[255] * 64], "uint8", (1, 0)), f.constant([[127] * 64], "int8", (1, 0))),
        [2072640],
    ),
    "requantization ties": (
        lambda f: convolve(
            f,
            f.given(np.reshape([1, 2, 5, 10, -2, -10], (1, 1, 6, 1)), "int8", (1, 0)),
            f.constant([[[[1]]]], "int8", (1, 0)),
            f.output("int8", (4, 0)),
        ),
        [0, 0, 1, 2, 0, -2],
    ),
    "zero point after rounding": (
        lambda f: f.op("QUANTIZE", [f.given([1, 3, 5, -1, -3, 600], "float32")], f.output("int8", (2, 1))),
        [1, 3, 3, 1, -1, 127],
    ),
    "round to even": (lambda f: f.op("ROUND", [f.given([0.5, 1.5, 2.5, -2.5], "float32")], f.output()), [0, 2, 2, -2]),
    "half-pixel centres": (
        lambda f: f.op(
            "RESIZE_BILINEAR",
            [f.given([[[[0], [4]]]], "float32"), f.constant([1, 4])],
            f.output(),
            "ResizeBilinear",
            halfPixelCenters=True,
        ),
        [0, 1, 3, 4],
    ),
    "dilated depthwise": (dilated_depthwise, [48]),
    "a wide quantized average": (
        lambda f: pool(
            f,
            "AVERAGE_POOL_2D",
            f.given(np.full([1, 33, 33, 1], 255), "uint8", (1, 0)),
            33,
            1,
            f.output("uint8", (1, 0)),
        ),
        [255],
    ),
    "NaN through ReLU": (
        lambda f: f.op("RELU", [f.given([np.nan, np.inf, -np.inf, 1], "float32")], f.output()),
        [np.nan, np.inf, 0, 1],
    ),
    "max pool of -inf": (
        lambda f: pool(f, "MAX_POOL_2D", f.given(np.full([1, 2, 2, 1], -np.inf), "float32"), 2, 2, f.output()),
        [-np.inf],
    ),
    "full precision": (
        lambda f: product(f, f.given([[1 + 2**-12] * 64], "float32"), f.constant(np.ones([2, 64]), "float32")),
        [64.015625] * 2,
    ),
    "suppressed boxes suppress nothing": (suppression, [0, 2]),
    "integer division never traps": (
        lambda f: f.op("DIV", [f.given([7, -(2**31)], "int32"), f.given([0, -1], "int32")], f.output("int32")),
        [0, -(2**31)],
    ),
}


@pytest.mark.parametrize("backends", BACKENDS, ids=lambda backends: backends[0])
@pytest.mark.parametrize("name", KNOWN_VALUES)
def test_known_values(name, backends):
    f, (build, right) = File(), KNOWN_VALUES[name]
    build(f)
    np.testing.assert_array_equal(run(f, backends), right)


@pytest.mark.parametrize("backends", BACKENDS, ids=lambda backends: backends[0])
def test_an_index_out_of_range_names_its_layer(f, backends):
    f.op("GATHER", [f.input([3]), f.given([1_000_000], "int32")], f.output(), "Gather")
    with pytest.raises(strop.StropError, match="t0_2"):
        run(f, backends)
