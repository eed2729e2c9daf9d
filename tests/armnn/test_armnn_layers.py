"""Layers that release 20.08 lacks or gets wrong, against NumPy and the documented values."""

import math

import ml_dtypes
import numpy as np
import pytest

import strop
import strop.pyarmnn as ann
from strop.formats.armnn.file import encode_network
from strop.formats.armnn.network import Info, Record, Slot
from strop.formats.armnn.schema import LAYERS
from strop.formats.armnn.tables import encode
from strop.graph import FLOAT32, ModelError, UnsupportedError
from strop.pyarmnn.network import blueprint_of
from tests.armnn.networks import constant, described, info, network_of, run

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def floats(values):
    return np.array(values, np.float32)


def ints(values):
    return np.array(values, np.int32)


X, Y, IMAGE, VOLUME, SQUARES = normal(2, 3, 4), normal(3, 1), normal(1, 3, 4, 6), normal(1, 2, 4, 4, 2), normal(2, 3, 3)
FILTER, ROW = normal(1, 1, 1, 2, 3), floats([[[[-1, -2, -3, -4]]]])
ROW_POOL = {"PoolWidth": 3, "PoolHeight": 1, "StrideX": 2, "StrideY": 1, "PadLeft": 1, "PadRight": 1}
STEP = {"StrideX": 1, "StrideY": 1}
NHWC = {"DataLayout": ann.DataLayout_NHWC}
CUBES = {"PoolWidth": 2, "PoolHeight": 2, "PoolDepth": 2, "StrideX": 2, "StrideY": 2, "StrideZ": 2}
WITHIN = np.pad(IMAGE**2, [(0, 0), (1, 1), (1, 1), (0, 0)])

# kind, descriptor fields, inputs, outputs
CASES = [
    ("Activation", {"Function": 12}, [X], [X / 2 * (1 + np.vectorize(math.erf)(X / 2**0.5)).astype("f")]),
    ("Activation", {"Function": 5}, [X], [np.log1p(np.exp(X))]),
    ("Addition", None, [X, Y], [X + Y]),
    ("Addition", None, [X.astype(ml_dtypes.bfloat16)] * 2, [X.astype(ml_dtypes.bfloat16) * 2]),
    ("ArgMinMax", {"Function": 1, "Axis": 1}, [X], [X.argmax(1)]),
    ("BatchMatMul", {"TransposeX": True}, [X, X], [X.swapaxes(1, 2) @ X]),
    (
        "BatchMatMul",
        {"TransposeY": True, "DataLayoutX": 2, "DataLayoutY": 2},
        [IMAGE, IMAGE],
        [np.einsum("nikc,njkc->nijc", IMAGE, IMAGE)],
    ),
    (
        "BatchMatMul",
        {"AdjointX": True},
        [SQUARES, X],
        [np.linalg.inv(SQUARES) * np.linalg.det(SQUARES)[:, None, None] @ X],
    ),
    ("BroadcastTo", {"BroadcastToShape": (2, 3, 5)}, [Y], [np.broadcast_to(Y, (2, 3, 5))]),
    ("Cast", None, [X * 4], [(X * 4).astype(np.int32)]),
    ("Cast", None, [ints([1, -2])], [np.array([1, -2], np.float16)]),
    ("ChannelShuffle", {"NumGroups": 2, "Axis": 3}, [IMAGE], [IMAGE[..., [0, 3, 1, 4, 2, 5]]]),
    ("Comparison", {"Operation": 5}, [floats([1, 2]), floats([2])], [np.array([True, False])]),
    ("Convolution2d", STEP | NHWC, [IMAGE, IMAGE[:, :1, :1]], [IMAGE @ IMAGE[0, 0, :1].T]),
    (
        "Convolution3d",
        STEP | {"StrideZ": 1, "PadFront": 1, "BiasEnabled": True},
        [VOLUME, FILTER, Y[:, 0]],
        [np.pad(VOLUME, [(0, 0), (1, 0), (0, 0), (0, 0), (0, 0)]) @ FILTER[0, 0, 0] + Y[:, 0]],
    ),
    (
        "DepthwiseConvolution2d",
        STEP | NHWC,
        [IMAGE[..., :3], IMAGE[:, :1, :1]],
        [IMAGE[..., :3].repeat(2, -1) * IMAGE[0, 0, 0]],
    ),
    ("Division", None, [ints([-7, 7]), ints([2, 0])], [ints([-3, 0])]),
    ("ElementwiseBinary", {"Operation": 6}, [X, Y], [(X - Y) ** 2]),
    ("ElementwiseBinary", {"Operation": 7}, [abs(X), Y], [abs(X) ** Y]),
    ("ElementwiseBinary", {"Operation": 8}, [ints([-7, 7]), ints([2])], [ints([-4, 3])]),
    ("ElementwiseUnary", {"Operation": 5}, [X > 0], [X <= 0]),
    ("ElementwiseUnary", {"Operation": 6}, [abs(X)], [np.log(abs(X))]),
    ("ElementwiseUnary", {"Operation": 7}, [X], [np.sin(X)]),
    ("ElementwiseUnary", {"Operation": 8}, [X], [np.ceil(X)]),
    ("FakeQuantization", {"Min": -1, "Max": 1.55}, [floats([-2, 0.1, 9])], [floats([0, 110, 255])]),
    ("FullyConnected", {"TransposeWeightMatrix": True}, [X, X[0]], [X @ X[0].T]),
    ("Gather", {"Axis": -1}, [X, ints([[3, 0]])], [X[..., [[3, 0]]]]),
    ("GatherNd", None, [X, ints([[1, 2], [0, 1]])], [X[[1, 0], [2, 1]]]),
    ("LogicalBinary", {"Operation": 1}, [X > 0, Y > 0], [(X > 0) | (Y > 0)]),
    ("Merge", None, [X, -X], [X]),
    (
        "Normalization",
        NHWC | {"NormChannelType": 1, "NormSize": 3, "Alpha": 0.5, "Beta": 0.6, "K": 2},
        [IMAGE],
        [IMAGE * (2 + sum(WITHIN[:, y : y + 3, x : x + 4] for y in range(3) for x in range(3)) / 2) ** -0.6],
    ),
    ("Pad", {"PadList": [(2, 1), (0, 0)], "PaddingMode": 1}, [Y], [np.pad(Y, [(2, 1), (0, 0)], "reflect")]),
    ("Pad", {"PadList": [(2, 1), (0, 1)], "PaddingMode": 2}, [Y], [np.pad(Y, [(2, 1), (0, 1)], "symmetric")]),
    ("Pooling2d", ROW_POOL | {"OutputShapeRounding": 1}, [ROW], [floats([[[[-1, -2, -4]]]])]),
    ("Pooling2d", ROW_POOL | {"OutputShapeRounding": 1, "PoolType": 1}, [ROW], [floats([[[[-1.5, -3, -4]]]])]),
    (
        "Pooling2d",
        STEP | {"PoolWidth": 1, "PoolHeight": 1, "PadLeft": 1, "PadRight": 3},
        [ROW],
        [floats([[[[0, -1, -2, -3, -4, 0, 0]]]])],
    ),
    ("Pooling3d", CUBES | {"DataLayout": 3}, [VOLUME], [VOLUME.reshape(1, 1, 2, 2, 2, 2, 2, 2).max((2, 4, 6))]),
    ("Pooling3d", CUBES | {"PoolType": 1}, [VOLUME], [VOLUME.reshape(1, 2, 2, 2, 2, 2, 1, 2).mean((3, 5, 7))]),
    ("Reduce", {"vAxis": [0, 2], "ReduceOperation": 4}, [X], [X.prod((0, 2))]),
    ("Reduce", {"KeepDims": True, "ReduceOperation": 3}, [X], [X.min(keepdims=True)]),
    ("ReverseV2", None, [X, ints([0, -1])], [X[::-1, :, ::-1]]),
    ("ScatterNd", {"Function": 2}, [floats([1, 2, 3]), ints([[2], [2]]), floats([4, 5])], [floats([1, 2, -6])]),
    ("ScatterNd", {"InputEnabled": False}, [ints([3]), ints([[1]]), floats([4])], [floats([0, 4, 0])]),
    ("Shape", None, [X], [ints([2, 3, 4])]),
    (
        "StridedSlice",
        {"Begin": [0, 0, 1], "End": [0, 0, 3], "Stride": [1, 1, 1], "EllipsisMask": 1, "NewAxisMask": 2},
        [X],
        [X[..., None, 1:3]],
    ),
    ("Switch", None, [X, floats([1])], [X * 0, X]),
    ("Tile", {"Multiples": [2, 3]}, [Y], [np.tile(Y, (2, 3))]),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
@pytest.mark.parametrize("backend", ["CpuRef", "CpuAcc"])
def test_layer(case, backend):
    kind, fields, inputs, expected = case
    infos = [info(ann, array.shape, array.dtype) for array in expected]
    network = network_of(ann, kind, [] if fields is None else [described(ann, kind, **fields)], inputs, infos)
    for actual, wanted in zip(run(ann, network, inputs, infos, backend), expected, strict=True):
        np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=1e-4, atol=1e-5)


def lstm_parameters(table, gates, weights, biases):
    parameters = table()
    for index, gate in enumerate(gates):
        setattr(parameters, f"m_InputTo{gate}Weights", weights[0][index])
        setattr(parameters, f"m_RecurrentTo{gate}Weights", weights[1][index])
        setattr(parameters, "m_CellBias" if gate == "Cell" else f"m_{gate}GateBias", biases[index])
    return parameters


def lstm_step(x, hidden, cell, w, r, b):
    admit, forget, candidate, output = x @ w.swapaxes(1, 2) + hidden @ r.swapaxes(1, 2) + b[:, None]
    cell = cell / (1 + np.exp(-forget)) + np.tanh(candidate) / (1 + np.exp(-admit))
    return np.tanh(cell) / (1 + np.exp(-output)), cell


GATES = ("Input", "Forget", "Cell", "Output")


def test_sequence_lstm():
    w, r, b, hidden, cell = normal(4, 5, 4), normal(4, 5, 5), normal(4, 5), normal(2, 5), normal(2, 5)
    held = [[constant(ann, part) for part in array] for array in (w, r, b)]
    arguments = [
        described(ann, "UnidirectionalSequenceLstm", ActivationFunc=4, CifgEnabled=False),
        lstm_parameters(ann.LstmInputParams, GATES, held[:2], held[2]),
    ]
    inputs, infos = [X, hidden, cell], [info(ann, (2, 5)), info(ann, (2, 5)), info(ann, (2, 3, 5))]
    results = run(ann, network_of(ann, "UnidirectionalSequenceLstm", arguments, inputs, infos), inputs, infos)
    for time in range(3):
        hidden, cell = lstm_step(X[:, time], hidden, cell, w, r, b)
        np.testing.assert_allclose(results[2][:, time], hidden, atol=1e-5)
    np.testing.assert_allclose(results[:2], [hidden, cell], atol=1e-5)


def test_quantized_lstm():
    w, r, x, hidden = (_rng.integers(112, 128, shape, np.uint8) for shape in ((4, 3, 2), (4, 3, 3), (1, 2), (1, 3)))
    b, cell = _rng.integers(-64, 64, (4, 3), np.int32), np.array([[-8, 0, 20]], np.int16)
    held = [[constant(ann, part) for part in array] for array in (w, r, b)]
    arguments = [lstm_parameters(ann.QuantizedLstmInputParams, GATES, held[:2], held[2])]
    inputs, infos = [x, cell, hidden], [info(ann, (1, 3), np.int16), info(ann, (1, 3), np.uint8)]
    results = run(ann, network_of(ann, "QuantizedLstm", arguments, inputs, infos), inputs, infos)
    x, hidden, w, r = ((codes - 120.0) / 8 for codes in (x, hidden, w, r))
    hidden, cell = lstm_step(x, hidden, cell / 8, w, r, b / 64)
    np.testing.assert_allclose(results, [cell * 8, hidden * 8 + 120], atol=1)


def record(kind, inputs=(), outputs=1, shape=(2,), **fields):
    return Record(kind, fields.pop("name", ""), [Slot(*s) for s in inputs], [Info(shape, FLOAT32)] * outputs, **fields)


def test_merge_takes_the_branch_that_switch_chose():
    data = encode_network(
        [
            record("Input"),
            record("Input", shape=(1,), binding_id=1),
            record("Switch", [(0,), (1,)], outputs=2),
            record("Floor", [(2, 0)]),
            record("Abs", [(2, 1)]),
            record("Merge", [(3,), (4,)]),
            record("Output", [(5,)], outputs=0),
        ]
    )
    model = strop.load(data)
    assert model(floats([-1.5, 2.5]), floats([0])).tolist() == [-2, 2]
    assert model(floats([-1.5, 2.5]), floats([1])).tolist() == [1.5, 2.5]


def test_recent_file_with_weights_on_a_slot_and_an_overridden_input():
    def tensor(*shape, **more):
        return {"dimensions": shape, "dataType": "Float32", "specificity": [True] * len(shape), **more}

    def layer(kind, index, inputs, outputs, **fields):
        slots = [{"index": at, "connection": (source, 0), **more} for at, (source, more) in enumerate(inputs)]
        base = {"index": index, "inputSlots": slots, "outputSlots": [{"info": info} for info in outputs]}
        base = {"base": base} if kind in ("Input", "Output") else base
        return {"tag": list(LAYERS).index(kind) + 1, "layer": (f"{kind}Layer", {"base": base, **fields})}

    filters = tensor(1, 1, 2, 4, dataType="QSymmS8", scales=[1, 2, 3, 4], quantizationDim=3, isConstant=True)
    weights = {"info": filters, "tag": 1, "data": ("Data1", {"data": np.arange(8, dtype=np.int8)})}
    as_image = {"isOverridden": True, "overriddenInfo": tensor(1, 1, 2, 2)}
    layers = [
        layer("Output", 0, [(30, {})], []),
        layer(
            "DepthwiseConvolution2d",
            30,
            [(7, as_image), (4, {})],
            [tensor(dimensionality=0)],
            descriptor=STEP | {"DataLayout": "NHWC"},
        ),
        layer("Constant", 4, [], [filters], Input=weights),
        layer("Input", 7, [], [tensor(4)]),
    ]
    versions = {"bindingIdsScheme": 1, "weightsLayoutScheme": 1, "constantTensorsAsInputs": 1}
    model = strop.load(encode("SerializedGraph", {"layers": layers, "versions": versions}))
    assert model(floats([1, 2, 3, 4])).tolist() == [[[[12, 32, 84, 136]]]]


def test_stand_in_runs_once_registered():
    data = encode_network([record("Input"), record("StandIn", [(0,)], name="doubler"), record("Output", [(1,)], 0)])
    graph = strop.read(data)
    assert [node.op.name for node in graph.nodes] == ["StandIn"]
    with pytest.raises(UnsupportedError, match="doubler"):
        strop.compile(graph)(floats([1, 2]))
    strop.register_op("doubler", lambda x: 2 * x)
    assert strop.compile(graph)(floats([1, 2])).tolist() == [2, 4]


def test_other_input_shapes_and_cuts():
    layers = [record("Input", name="x"), record("Floor", [(0,)], name="low"), record("Abs", [(1,)])]
    data = encode_network([*layers, record("Output", [(2,)], 0)])
    assert strop.load(data, shapes={"x": ["n"]})(floats([-1.5, 2.5, 0])).tolist() == [2, 2, 0]
    assert strop.load(data, outputs=["low"])(floats([-1.5, 2.5])).tolist() == [-2, 2]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (record("Floor", [(0,)], shape=(3,)), r"gives the shape \[2\], but declares \[3\]"),
        (record("Floor", [(7,)]), "not connected"),
        (record("Floor", [(0, 1)]), "nothing computes"),
        (record("Floor", [(1,)]), "depends on its own output"),
        (record("Addition", [(0,)]), "takes 2 inputs"),
        (record("FullyConnected", [(0,)]), "lacks its Weights"),
    ],
)
def test_inconsistent_files_are_refused(layer, message):
    with pytest.raises(ModelError, match=message):
        strop.read(encode_network([record("Input"), layer, record("Output", [(1,)], 0)]))


def test_damaged_files_raise_only_strop_errors(tmp_path):
    arguments = [described(ann, "Convolution2d", **STEP, **NHWC), constant(ann, normal(2, 2, 2, 6))]
    network = network_of(ann, "Convolution2d", arguments, [IMAGE], [info(ann, (1, 2, 3, 2))])
    strop.save(blueprint_of(network).graph, tmp_path / "model.armnn")
    data, refused = (tmp_path / "model.armnn").read_bytes(), 0
    for place in range(0, len(data), 3):
        for damaged in (data[:place], data[:place] + b"\xf7" + data[place + 1 :]):
            try:
                strop.read(damaged)
            except strop.StropError:
                refused += 1
    assert refused > len(data) // 3
