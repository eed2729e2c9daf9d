"""Writing small TFLite files, and comparing what Strop and LiteRT make of them."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import strop
from tests.support import random_array

BACKENDS = (("reference",), ("cpu", "reference"))


class File:
    """A model under construction. Tensors are their indices in the current subgraph."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.model = schema.ModelT()
        self.model.version = 3
        self.model.buffers, self.model.operatorCodes, self.model.subgraphs = [schema.BufferT()], [], []
        self.feeds = {}
        self.begin()

    def begin(self):
        """Start a subgraph, and give its index."""
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.model.subgraphs.append(self.graph)
        return len(self.model.subgraphs) - 1

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, rank, most=5):
        return [self.between(1, most) for _ in range(rank)]

    def tensor(self, shape, dtype, quantization=None, *, data=None, **fields):
        """`quantization` is (scale, zero point) or (scales, zero points, axis). `dtype` may be a schema name."""
        tensor = schema.TensorT()
        tensor.shape, tensor.name = list(shape), f"t{len(self.model.subgraphs) - 1}_{len(self.graph.tensors)}"
        tensor.type = getattr(schema.TensorType, dtype if str(dtype).isupper() else np.dtype(dtype).name.upper())
        if quantization:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(quantization[0]).astype(np.float32)
            tensor.quantization.zeroPoint = np.resize(quantization[1], np.size(quantization[0])).astype(np.int64)
            tensor.quantization.quantizedDimension = quantization[2] if len(quantization) > 2 else 0
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(data).tobytes(), np.uint8)
        vars(tensor).update(fields)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def given(self, data, dtype=None, quantization=None, **fields):
        """An input that is fed these contents."""
        data = np.asarray(data, dtype)
        self.graph.inputs.append(self.tensor(data.shape, data.dtype, quantization, **fields))
        if self.graph is self.model.subgraphs[0]:
            self.feeds[self.graph.tensors[-1].name] = data
        return self.graph.inputs[-1]

    def input(self, shape, dtype="float32", quantization=None, **fields):
        return self.given(random_array(self.rng, shape, dtype), None, quantization, **fields)

    def constant(self, data, dtype="int32", quantization=None):
        return self.tensor(np.shape(data), dtype, quantization, data=np.asarray(data, dtype))

    def sizes(self, data, dtype="int32"):
        """Integers that are a constant in some files and an input in others."""
        return self.pick(self.constant, self.given)(data, dtype)

    def weights(self, shape, dtype="float32", quantization=None):
        data = random_array(self.rng, shape, dtype)
        return self.constant(np.maximum(data, -127) if dtype == "int8" else data, dtype, quantization)

    def quantization(self, dtype, reach=4.0):
        """Random parameters that cover about -reach to reach; None for a type that is not quantized."""
        if dtype not in ("int8", "uint8", "int16"):
            return None
        zero = 0 if dtype == "int16" else self.between(-20, 20) + 128 * (dtype == "uint8")
        return reach * self.rng.uniform(0.7, 1.4) / (32768 if dtype == "int16" else 128), zero

    def output(self, dtype="float32", quantization=None, shape=(1,)):
        """Both engines work out the shape."""
        self.graph.outputs.append(self.tensor(shape, dtype, quantization))
        return self.graph.outputs[-1]

    def op(self, kind, inputs, outputs, table=None, *, custom=None, intermediates=None, version=1, **options):
        """`table` names the options without "Options". `custom` is the bytes of a custom operator's options."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind if custom is None else "CUSTOM")
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), version
        if custom is not None:
            code.customCode, operator.customOptions = kind, np.frombuffer(bytes(custom), np.uint8)
        operator.opcodeIndex, operator.inputs = len(self.model.operatorCodes), list(inputs)
        operator.outputs, operator.intermediates = np.ravel(outputs).astype(int).tolist(), intermediates
        if table:
            filled = getattr(schema, f"{table}OptionsT")()
            assert options.keys() <= vars(filled).keys()
            vars(filled).update(options)
            if number := getattr(schema.BuiltinOptions, f"{table}Options", None):
                operator.builtinOptionsType, operator.builtinOptions = number, filled
            else:
                operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{table}Options")
                operator.builtinOptions2 = filled
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs

    def signature(self, key, inputs, outputs):
        """Make the current subgraph an entry point."""

        def entries(tensors):
            return [schema.TensorMapT(name=name, tensorIndex=index) for name, index in tensors.items()]

        definition = schema.SignatureDefT(entries(inputs), entries(outputs), key, len(self.model.subgraphs) - 1)
        self.model.signatureDefs = [*(self.model.signatureDefs or []), definition]

    def __bytes__(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def litert_results(data, calls, *, delegated=True):
    """The outputs of each call. Without the delegate, LiteRT's built-in kernels run."""
    resolver = OpResolverType.AUTO if delegated else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    results = []
    for feeds in calls:
        pairs = list(zip(interpreter.get_input_details(), feeds.values(), strict=True))
        if not results or any(tuple(detail["shape"]) != array.shape for detail, array in pairs):
            for detail, array in pairs:
                interpreter.resize_tensor_input(detail["index"], array.shape)
            interpreter.allocate_tensors()
        for detail, array in pairs:
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        results.append([_fetch(interpreter, detail) for detail in interpreter.get_output_details()])
    return results


def _fetch(interpreter, detail):
    """LiteRT refuses to hand out an empty tensor."""
    return (
        np.zeros(detail["shape"], detail["dtype"]) if 0 in detail["shape"] else interpreter.get_tensor(detail["index"])
    )


def assert_agree(file, calls=None, *, steps=1, tolerance=1e-4, delegated=True):
    """Quantized outputs agree within `steps`, floats within `tolerance` of the largest, and the others exactly.

    The file runs on each backend, now and then with some of its input sizes left open.
    """
    main, calls = file.model.subgraphs[0], calls or [file.feeds]
    data = bytes(file)
    # LiteRT's default kernels take only layers whose outputs are declared with their real shapes.
    for index, array in zip(main.outputs, litert_results(data, calls[:1], delegated=delegated)[0], strict=True):
        main.tensors[index].shape = list(array.shape)
    expected = litert_results(bytes(file), calls, delegated=delegated)
    for tensor in (main.tensors[index] for index in main.inputs):
        tensor.shapeSignature = tensor.shapeSignature or [file.pick(size, -1) for size in tensor.shape]
    for backends in BACKENDS:
        model = strop.compile(strop.read(file.pick(data, data, bytes(file))), backends=backends, threads=1)
        for feeds, wanted in zip(calls, expected, strict=True):
            for index, actual, right in zip(main.outputs, model.run(feeds).values(), wanted, strict=True):
                assert (actual.shape, actual.dtype) == (right.shape, right.dtype), backends
                if actual.dtype.kind in "fc":
                    limit = tolerance * np.abs(right[np.isfinite(right)]).max(initial=1e-3)
                else:
                    limit = steps if main.tensors[index].quantization else 0
                wide = np.result_type(actual, np.float64)
                np.testing.assert_allclose(actual.astype(wide), right.astype(wide), 0, limit, err_msg=str(backends))


def cases(table):
    """Runs a test for every pair from {"KIND KIND": "dtype dtype"}."""
    pairs = [(kind, dtype) for kinds, dtypes in table.items() for kind in kinds.split() for dtype in dtypes.split()]
    return pytest.mark.parametrize(("kind", "dtype"), pairs)
