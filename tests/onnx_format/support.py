"""Small ONNX models from their text form, and ONNX Runtime as their oracle."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, parser

import strop
from tests.support import random_array


def model(text, opset=21, functions="", **constants):
    """A model's bytes. `text` is `(inputs) => (outputs) { nodes }`; `constants` become initializers."""
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    proto = parser.parse_model(f"<ir_version: 10, opset_import: {imports}> main {text} {functions}")
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return proto.SerializeToString()


def one_node(kind, inputs, outputs=1, version=21, fed=1, **attributes):
    """A model of one node, and its feeds: the first `fed` of `inputs`. The others are initializers, or None."""
    domain, _, name = kind.rpartition(".")
    arrays = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs) if x is not None}
    results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    feeds = {name: arrays[name] for name in names[:fed] if name}
    graph = helper.make_graph(
        [helper.make_node(name, names, results, "layer", domain=domain, **attributes)],
        "main",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString(), feeds


def oracle(data, feeds, optimized_path=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if optimized_path else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(optimized_path or "")
    return onnxruntime.InferenceSession(data, options).run(None, feeds)


def load(data, backends=("reference",), **options):
    return strop.load(data, cache=False, backends=backends, **options)


def assert_alike(actual, expected, steps=0):
    """`steps` is how far quantized codes may differ."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            tolerance = 2e-3 if wanted.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_allclose(got, wanted, rtol=0, atol=steps)


def check(data, *calls, steps=0):
    """One loaded model must agree with ONNX Runtime on each of these feeds."""
    loaded = load(data)
    for feeds in calls:
        assert_alike(loaded.run(feeds).values(), oracle(data, feeds), steps)


def normal(*shape, dtype=np.float32, seed=0):
    return random_array(np.random.default_rng([seed, *shape]), shape, dtype)


def f32(*numbers):
    return np.array(numbers[0] if len(numbers) == 1 else numbers, np.float32)
