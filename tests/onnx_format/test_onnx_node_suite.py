"""ONNX's own node tests, through `strop.onnx_backend`."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from strop import StropError, onnx_backend

PLAIN = {"FLOAT", "DOUBLE", "FLOAT16", "BOOL", *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))}
NATIVE = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention", "Resize", "Upsample", "Softmax", "LogSoftmax"),
    *(
        "MaxPool",
        "AveragePool",
        "LpPool",
        "GlobalAveragePool",
        "GlobalMaxPool",
        "GlobalLpPool",
        "ArgMax",
        "ArgMin",
        "LRN",
    ),
    *("NonZero", "Compress", "NonMaxSuppression", "TopK", "RoiAlign", "Scan", "Det", "BitCast", "ReverseSequence"),
}
LEAST_SHARE_PASSED = 0.98


def is_comparable(case):
    """The default domain and plain numeric tensors. The expected values of random operators are one arbitrary draw."""
    graph = case.model.graph
    types = {onnx.TensorProto.DataType.Name(info.type.tensor_type.elem_type) for info in (*graph.input, *graph.output)}
    return types <= PLAIN and not any(
        node.domain or node.op_type.startswith(("Random", "Bernoulli")) for node in graph.node
    )


def must_be_native(case):
    (node, *others), first = case.model.graph.node, case.model.graph.input[:1]
    is_listed = node.op_type in NATIVE or node.op_type.startswith("Reduce") or node.op_type.endswith("Normalization")
    asks_for_doubles = any(a.name == "softmax_precision" and a.i == onnx.TensorProto.DOUBLE for a in node.attribute)
    return (
        is_listed
        and not others
        and not asks_for_doubles
        and first[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    )


def as_arrays(items):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in items]


@pytest.mark.slow
def test_the_node_suite():
    with warnings.catch_warnings(action="ignore"):
        selected = list(filter(is_comparable, load_model_tests(kind="node")))
    refused, wrong, fallen_back = [], [], []
    for case in selected:
        try:
            prepared = onnx_backend.prepare(case.model)
            for inputs, outputs in case.data_sets:
                expected = as_arrays(outputs)
                if case.name.startswith(
                    "test_dft_inverse"
                ):  # Where the answer is exactly 0, ONNX stores 2e-7 of noise.
                    expected = [np.where(np.abs(array) < 1e-6, 0, array) for array in expected]
                Runner.assert_similar_outputs(expected, prepared.run(inputs), case.rtol, case.atol)
        except StropError:
            refused.append(case.name)
        except AssertionError:
            wrong.append(case.name)
        else:
            if must_be_native(case) and any(step.backend != "cpu" for step in prepared.model.explain()):
                fallen_back.append(case.name)
    assert (wrong, fallen_back) == ([], [])
    assert len(refused) <= (1 - LEAST_SHARE_PASSED) * len(selected), refused


def test_the_backend_interface():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    results = onnx_backend.run_node(node, [np.float32([1, 5]), np.float32(3)])
    np.testing.assert_array_equal(results["y"], [1, 3])
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:0")
