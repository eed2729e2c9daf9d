"""Real models come out of the optimizer in the form that the backends are fastest on."""

from collections import Counter

import pytest

from strop.formats import read
from strop.graph.verify import verify
from strop.passes import optimize

EXPECTED = {
    "resnet50_qdq.onnx": {"Transpose": 1, "Identity": 2, "Conv": 53, "Clip": 0},
    "squeezenet_fp16.onnx": {"Transpose": 1, "Identity": 2},
    "ppocr_cls_mobilenet_v3.onnx": {"Transpose": 1, "HardSwish": 18, "Mul": 9},
    "ultraface_rfb320_caffe.caffemodel": {"Transpose": 1, "Mul": 0},
    "minilm_l6_fp32.onnx": {"Transpose": 0, "Attention": 6, "Normalize": 13, "Gelu": 6, "MatMul": 24},
    "minilm_l6_dynint8.onnx": {"Transpose": 0, "Attention": 6, "MatMul": 24},
    "mobilenet_v1_0.25_128_features.pb": {"Conv": 27, "Mul": 0, "Add": 0},
}


@pytest.mark.zoo
@pytest.mark.parametrize("name", EXPECTED)
def test_operator_counts(name, zoo):
    graph = optimize(read(zoo(name)))
    verify(graph)
    counts = Counter(node.op.name for node in graph.walk())
    assert {operator: counts[operator] for operator in EXPECTED[name]} == EXPECTED[name]
