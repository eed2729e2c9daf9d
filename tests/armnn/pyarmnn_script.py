"""A script written for PyArmNN: `python pyarmnn_script.py MODULE OUT.npz [MODEL.tflite]`.

It runs a network built layer by layer, or else the model, and saves what it saw.
"""

import sys
from importlib import import_module

import numpy as np


def run(ann, network, inputs, outputs, arrays):
    runtime = ann.IRuntime(ann.CreationOptions())
    backends = [ann.BackendId("CpuAcc"), ann.BackendId("CpuRef")]
    optimized, _ = ann.Optimize(network, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions())
    network_id, message = runtime.LoadNetwork(optimized)
    tensors = ann.make_output_tensors(outputs)
    runtime.EnqueueWorkload(network_id, ann.make_input_tensors(inputs, arrays), tensors)
    seen = {f"output_{index}": array for index, array in enumerate(ann.workload_tensors_to_ndarray(tensors))}
    infos = [
        f"{number} {runtime.GetOutputTensorInfo(network_id, number)} {info.GetShape()}" for number, info in outputs
    ]
    runtime.UnloadNetwork(network_id)
    return {
        **seen,
        "text": np.array([*infos, *(f"{number} {info}" for number, info in inputs), f"{network_id}{message}"]),
    }


def parsed(ann, path):
    parser = ann.ITfLiteParser()
    network = parser.CreateNetworkFromBinaryFile(path)
    graph = parser.GetSubgraphCount() - 1
    inputs = [parser.GetNetworkInputBindingInfo(graph, name) for name in parser.GetSubgraphInputTensorNames(graph)]
    outputs = [parser.GetNetworkOutputBindingInfo(graph, name) for name in parser.GetSubgraphOutputTensorNames(graph)]
    image = np.random.default_rng(0).uniform(-1, 1, tuple(inputs[0][1].GetShape())).astype(np.float32)
    return run(ann, network, inputs, outputs, [image])


def built(ann):
    network, rng = ann.INetwork(), np.random.default_rng(0)

    def info(*shape, kind=ann.DataType_Float32, scale=0.0, offset=0):
        return ann.TensorInfo(ann.TensorShape(shape), kind, scale, offset)

    def weights(*shape):
        return ann.ConstTensor(info(*shape), rng.uniform(0.1, 1, shape).astype(np.float32) / shape[-1])

    def described(kind, **fields):
        descriptor = getattr(ann, f"{kind}Descriptor")()
        for name, value in fields.items():
            setattr(descriptor, f"m_{name}", value)
        return descriptor

    def joined(layer, sources, *infos):
        for index, source in enumerate(sources):
            source.Connect(layer.GetInputSlot(index))
        for index, tensor in enumerate(infos):
            layer.GetOutputSlot(index).SetTensorInfo(tensor)
        slots = [layer.GetOutputSlot(index) for index in range(layer.GetNumOutputSlots())]
        return slots[0] if len(slots) == 1 else slots

    x = joined(network.AddInputLayer(3, "image"), [], info(1, 3, 9, 8))
    window = described("Convolution2d", StrideX=1, StrideY=2, PadLeft=1, PadRight=1, BiasEnabled=True)
    x = joined(network.AddConvolution2dLayer(window, weights(4, 3, 3, 3), weights(4), "conv"), [x], info(1, 4, 4, 8))
    norm = network.AddBatchNormalizationLayer(described("BatchNormalization"), *(weights(4) for _ in range(4)))
    x = joined(norm, [x], info(1, 4, 4, 8))
    bounded = described("Activation", Function=ann.ActivationFunction_BoundedReLu, A=1.5, B=-0.25)
    x = joined(network.AddActivationLayer(bounded, name="clip"), [x], info(1, 4, 4, 8))
    depthwise = described("DepthwiseConvolution2d", StrideX=1, StrideY=1)
    x = joined(network.AddDepthwiseConvolution2dLayer(depthwise, weights(2, 4, 1, 2)), [x], info(1, 8, 4, 7))
    x = joined(
        network.AddPermuteLayer(ann.PermuteDescriptor(ann.PermutationVector((0, 3, 1, 2)))), [x], info(1, 4, 7, 8)
    )
    pool = described(
        "Pooling2d", PoolType=ann.PoolingAlgorithm_Average, PoolWidth=2, PoolHeight=2, StrideX=2, StrideY=2
    )
    pool.m_OutputShapeRounding, pool.m_DataLayout = ann.OutputShapeRounding_Ceiling, ann.DataLayout_NHWC
    x = joined(network.AddPooling2dLayer(pool), [x], info(1, 2, 4, 8))
    views = ann.SplitterDescriptor(2, 4)
    for view in range(2):
        views.SetViewOriginCoord(view, 1, view)
        for axis, size in enumerate((1, 1, 4, 8)):
            views.SetViewSize(view, axis, size)
    top, bottom = joined(network.AddSplitterLayer(views), [x], info(1, 1, 4, 8), info(1, 1, 4, 8))
    exp = ann.ElementwiseUnaryDescriptor(ann.UnaryOperation_Exp)
    top = joined(network.AddElementwiseUnaryLayer(exp), [top], info(1, 1, 4, 8))
    gain = joined(network.AddConstantLayer(weights(1, 1, 1, 8)), [], info(1, 1, 1, 8))
    bottom = joined(network.AddDivisionLayer(), [bottom, gain], info(1, 1, 4, 8))
    origins = ann.CreateDescriptorForConcatenation([ann.TensorShape((1, 1, 4, 8))] * 2, 3)
    x = joined(network.AddConcatLayer(origins), [top, bottom], info(1, 1, 4, 16))
    x = joined(network.AddPadLayer(ann.PadDescriptor([(0, 0), (0, 1), (1, 0), (0, 0)], 0.5)), [x], info(1, 2, 5, 16))
    size = described("Resize", TargetHeight=3, TargetWidth=7, Method=ann.ResizeMethod_Bilinear)
    features = joined(network.AddResizeLayer(size), [x], info(1, 2, 3, 7))
    dense = network.AddFullyConnectedLayer(described("FullyConnected"), weights(42, 10), name="dense")
    scores = joined(
        network.AddSoftmaxLayer(described("Softmax")), [joined(dense, [features], info(1, 10))], info(1, 10)
    )
    codes = info(1, 2, 3, 7, kind=ann.DataType_QAsymmU8, scale=0.07, offset=100)
    best = info(1, kind=ann.DataType_Signed32)
    results = [
        (7, scores, info(1, 10)),
        (2, joined(network.AddQuantizeLayer(), [features], codes), codes),
        (5, joined(network.AddArgMinMaxLayer(described("ArgMinMax", Function=1)), [scores], best), best),
    ]
    for number, slot, _ in results:
        joined(network.AddOutputLayer(number), [slot])
    image = rng.standard_normal((1, 3, 9, 8)).astype(np.float32)
    seen = run(ann, network, [(3, info(1, 3, 9, 8))], [(number, tensor) for number, _, tensor in results], [image])
    halves = [ann.quantize(value, 1.0, 1, "int8") for value in (0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 1e9)]
    return {**seen, "scalars": np.array([*halves, ann.dequantize(3, 0.1, 7, "uint8")]), "api": np.array(surface(ann))}


def surface(ann):
    """The defaults of some descriptors, and what layers say about themselves."""
    lines = []
    for kind in ("Pooling2d", "Resize", "Lstm", "SpaceToBatchNd", "SpaceToDepth", "DetectionPostProcess", "Softmax"):
        descriptor = getattr(ann, f"{kind}Descriptor")()
        lines += [
            f"{name}={getattr(descriptor, name)}"
            for name in dir(descriptor)
            if name[:2] == "m_" and name != "m_TimeMajor"
        ]
    network = ann.INetwork()
    for layer in (network.AddSwitchLayer("a"), network.AddStandInLayer(ann.StandInDescriptor(3, 2), "b")):
        lines.append(f"{layer.GetName()} {layer.GetNumInputSlots()} {layer.GetNumOutputSlots()}")
    return [*lines, ann.GetVersion(), ann.GetMajorVersion(), str(ann.BackendId("CpuRef"))]


if __name__ == "__main__":
    module = import_module(sys.argv[1])
    np.savez(sys.argv[2], **(parsed(module, sys.argv[3]) if sys.argv[3:] else built(module)))
