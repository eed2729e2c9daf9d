"""A quantized model's layers, with the tensors that its home engine computes between them."""

from dataclasses import dataclass
from functools import cache

import flatbuffers
import numpy as np
import onnx
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter


@dataclass
class Trace:
    """`reads` lists what each computed tensor is made from. `tensors` holds the inputs and each layer's result.

    `dynamic` names the float results of layers that quantize their input at run time.
    """

    reads: dict[str, list[str]]
    tensors: dict[str, np.ndarray]
    dynamic: set[str]

    def cuts(self):
        """Sets of (inputs, outputs) that between them run every layer on the oracle's own input to it."""

        @cache
        def sources(name):
            found = ({read} if read in self.tensors else sources(read) for read in self.reads.get(name, ()))
            return frozenset().union(*found)

        cuts = []
        for name in self.reads:
            if name in self.tensors and sources(name):
                fitting = (cut for cut in cuts if name not in cut[0] and sources(name).isdisjoint(cut[1]))
                if (cut := next(fitting, None)) is None:
                    cuts.append(cut := (set(), set()))
                cut[0].update(sources(name))
                cut[1].add(name)
        return [(sorted(inputs), sorted(outputs)) for inputs, outputs in cuts]


def trace_tflite(path, feeds):
    """Each layer's result is made an output, so that LiteRT keeps it and still uses its default kernels."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    graph = model.subgraphs[0]
    reads, dynamic, ends = {}, set(), {}
    for op in graph.operators:
        operands = [graph.tensors[index] for index in (op.inputs if op.inputs is not None else ()) if index >= 0]
        names = [operand.name.decode() for operand in operands]
        for index in op.outputs if any(name in feeds or name in reads for name in names) else ():
            result = graph.tensors[index]
            name = result.name.decode()
            reads[name] = names
            is_quantized = result.quantization is not None and result.quantization.scale is not None
            if result.type == schema.TensorType.FLOAT32 or is_quantized:
                ends[name] = index
            if [operand.type for operand in operands[:2]] == [schema.TensorType.FLOAT32, schema.TensorType.INT8]:
                dynamic.add(name)
    graph.outputs = list(ends.values())
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()))
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], feeds[detail["name"]])
    interpreter.invoke()
    return Trace(reads, feeds | {name: interpreter.get_tensor(int(index)) for name, index in ends.items()}, dynamic)


def trace_onnx(path, feeds):
    """Layers end at each QuantizeLinear, before each DynamicQuantizeLinear, and at the outputs."""
    model = onnx.load(path)
    reads = {name: list(node.input) for node in model.graph.node for name in node.output}
    outputs = [output.name for output in model.graph.output]
    ends = [node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"]
    ends += [node.input[0] for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(ends) if name not in outputs)
    _make_weights_unsigned(model.graph)
    # Unoptimized, a QDQ layer runs as written, and not on integer kernels that saturate without VNNI.
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    tensors = dict(zip((output.name for output in model.graph.output), session.run(None, feeds), strict=True))
    return Trace(reads, feeds | tensors, {name for name, array in tensors.items() if array.dtype.kind == "f"})


def _make_weights_unsigned(graph):
    """Without VNNI, ONNX Runtime's uint8 by int8 product saturates. Its uint8 by uint8 one is exact."""
    names = {node.input[index] for node in graph.node if node.op_type == "MatMulInteger" for index in (1, 3)}
    for constant in graph.initializer:
        if constant.name in names and constant.data_type == onnx.TensorProto.INT8:
            shifted = (onnx.numpy_helper.to_array(constant).astype(np.int16) + 128).astype(np.uint8)
            constant.CopyFrom(onnx.numpy_helper.from_array(shifted, constant.name))


TRACERS = {"tflite": trace_tflite, "onnx": trace_onnx}
