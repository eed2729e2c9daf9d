"""Small, sound models of each format for corruptions to start from. They are those that the formats' tests build."""

import inspect
import itertools
import os
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from strop import StropError

FORMATS = ("tflite", "onnx", "armnn", "tensorflow", "caffe")
_LARGEST_FILE = 60_000
_SMALL_SIZES = (1, 2, 3, 4, 5, 8, 9, 17)
_ZOO = {
    "tflite": ("mnist_lstm_fp32.tflite", "mlperf_kws_int8.tflite"),
    "armnn": ("pyarmnn_mock_model.armnn", "armnn-layers/*.armnn"),
    "tensorflow": ("simple_mnist.pb",),
    "caffe": ("mtcnn_pnet.caffemodel",),
}


class Original(NamedTuple):
    name: str
    data: bytes
    feeds: dict


def _parameters(test):
    """The first and the last set of arguments that pytest gives a test for each value of its first parameter."""
    tables = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, rows = mark.args
            is_single = isinstance(names, str)
            tables.append([{names: row} if is_single else dict(zip(names, row, strict=True)) for row in rows])
    groups = {}
    for parts in itertools.product(*tables):
        arguments = {name: value for part in parts for name, value in part.items()}
        groups.setdefault(repr(next(iter(arguments.values()), None)), []).append(arguments)
    return [arguments for group in groups.values() for arguments in (group[:1] + group[1:][-1:])]


class _Built(Exception):
    """Ends a test at the point where it would compare its file."""


def _tflite():
    from tests.tflite.files import File

    for area in ("layers", "movement", "programs", "recurrent", "arithmetic"):
        module = import_module(f"tests.tflite.test_tflite_{area}")
        for name, test in vars(module).items():
            if name.startswith("test_") and "assert_agree" in test.__code__.co_names:
                for seed, arguments in enumerate(_parameters(test)):
                    if arguments.keys() | {"f"} == inspect.signature(test).parameters.keys():
                        file = File(seed)
                        with mock.patch.object(module, "assert_agree", side_effect=_Built), suppress(_Built):
                            test(f=file, **arguments)
                        yield Original(f"{name[5:]} {list(arguments.values())}", bytes(file), file.feeds)


def _written(kind):
    """The CPU backend's generated graphs, through one of Strop's writers."""
    from tests.cpu import kernel_cases, layer_cases

    write = import_module(f"strop.formats.{kind}.writer").write
    drawn = [(f, kernel_cases.draw(f, seed, _SMALL_SIZES)) for f in kernel_cases.FAMILIES for seed in range(3)]
    drawn += [(family, layer_cases.draw(family, seed)) for family in layer_cases.FAMILIES for seed in range(5)]
    for family, (graph, arrays, *_) in drawn:
        with suppress(StropError):
            yield Original(f"written {family}", write(graph), dict(zip(graph.inputs, arrays, strict=False)))


def _onnx():
    from tests.onnx_format import cases
    from tests.onnx_format.support import one_node

    for kind, inputs, options in cases.STANDARD + cases.MICROSOFT:
        yield Original(kind, *one_node(kind, inputs, **options))
    yield from _written("onnx")


def onnx_suite():
    """Up to two of ONNX's own node tests per operator. In the second, inputs past the first are constants."""
    from onnx import numpy_helper
    from onnx.backend.test.loader import load_model_tests

    from tests.onnx_format.test_onnx_node_suite import as_arrays, is_comparable

    groups = {}
    with warnings.catch_warnings(action="ignore"):
        for case in filter(is_comparable, load_model_tests(kind="node")):
            if "expanded" not in case.name:
                groups.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    for group in groups.values():
        for case, fed in ((group[0], None), (group[-1], 1)):
            model = type(case.model).FromString(case.model.SerializeToString())
            pairs = list(zip([x.name for x in model.graph.input], as_arrays(case.data_sets[0][0]), strict=False))
            if fed and len(pairs) > 1:
                model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in pairs[fed:])
                del model.graph.input[fed:]
            yield Original(case.name, model.SerializeToString(), dict(pairs[:fed]))


def _tensorflow():
    from tests.legacy import test_tensorflow_ops as ops

    for case in ops.CASES + ops.FORMULAS:
        op, inputs, attributes, x = (*case, *({}, ops.X)[len(case) - 2 :])[:4]
        # Those with operands or attributes come twice, since they have more to corrupt.
        for batch in (None, -1) if x.ndim and (attributes or len(inputs) > 1) else (None,):
            yield Original(op, ops.one_node(op, inputs, attributes, x, batch).binary(), {"x": x})


def _caffe():
    from tests.legacy import test_caffe_layers as layers
    from tests.legacy.models import caffe_binary, caffe_inputs, caffe_layer

    def original(kind, settings="", blobs=(), shapes=(layers.SHAPE,), tops=1):
        inputs = {f"x{index}": shape for index, shape in enumerate(shapes)}
        text = caffe_inputs(**inputs) + caffe_layer(kind, settings, inputs, [f"y{index}" for index in range(tops)])
        return Original(kind, caffe_binary(text, y0=[np.ones(shape) for shape in blobs]), {})

    yield from (original(*case) for case in layers.CASES)
    yield from (original(kind, text, list(map(np.shape, blobs))) for kind, text, blobs, _ in layers.FORMULAS)
    for settings in ("code_type: CENTER_SIZE keep_top_k: 9", "code_type: CORNER confidence_threshold: 0.1"):
        settings = f"detection_output_param {{ {settings} num_classes: 3 nms_param {{ top_k: 4 }} }}"
        yield original("DetectionOutput", settings, shapes=[(1, 20), (1, 15), (1, 2, 20)])


def originals(kind):
    """The generated models of one format."""
    makers = {"tflite": _tflite, "onnx": _onnx, "tensorflow": _tensorflow, "caffe": _caffe}
    found = makers[kind]() if kind in makers else _written(kind)
    return [original for original in found if len(original.data) < _LARGEST_FILE]


def from_zoo(kind):
    """The smallest real models of one format, if `STROP_ZOO` is set."""
    patterns = _ZOO.get(kind, ()) if "STROP_ZOO" in os.environ else ()
    paths = [path for pattern in patterns for path in sorted(Path(os.environ["STROP_ZOO"]).glob(pattern))]
    return [Original(path.name, path.read_bytes(), {}) for path in paths]
