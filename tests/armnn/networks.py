"""One-layer networks, built through PyArmNN's API. `ann` is the real package or Strop's."""

import numpy as np

TYPES = {
    "float16": 0,
    "float32": 1,
    "uint8": 2,
    "int32": 3,
    "bool": 4,
    "int16": 5,
    "int8": 8,
    "bfloat16": 9,
    "int64": 10,
}


def info(ann, shape, dtype=np.float32, scale=0.125):
    dtype = np.dtype(dtype)
    is_quantized = dtype.kind in "iu" and dtype.itemsize <= 2
    numbers = (scale, {"uint8": 120, "int8": -3, "int16": 0}[dtype.name]) if is_quantized else ()
    return ann.TensorInfo(ann.TensorShape(tuple(shape)), TYPES[dtype.name], *numbers)


def described(ann, kind, **fields):
    descriptor = getattr(ann, f"{kind}Descriptor")()
    for name, value in fields.items():
        setattr(descriptor, f"m_{name}", value)
    return descriptor


def constant(ann, array):
    return ann.ConstTensor(info(ann, array.shape, array.dtype), array.copy())


def network_of(ann, kind, arguments, arrays, outputs):
    """`outputs` are tensor infos. Inputs and outputs are bound in order."""
    network = ann.INetwork()
    layer = getattr(network, f"Add{kind}Layer")(*arguments, "layer")
    for index, array in enumerate(arrays):
        slot = network.AddInputLayer(index).GetOutputSlot(0)
        slot.SetTensorInfo(info(ann, array.shape, array.dtype))
        slot.Connect(layer.GetInputSlot(index))
    for index, output in enumerate(outputs):
        layer.GetOutputSlot(index).SetTensorInfo(output)
        layer.GetOutputSlot(index).Connect(network.AddOutputLayer(index).GetInputSlot(0))
    return network


def run(ann, network, arrays, outputs, backend="CpuRef"):
    runtime = ann.IRuntime(ann.CreationOptions())
    optimized, _ = ann.Optimize(network, [ann.BackendId(backend)], runtime.GetDeviceSpec(), ann.OptimizerOptions())
    number, _ = runtime.LoadNetwork(optimized)
    bindings = [(index, info(ann, array.shape, array.dtype)) for index, array in enumerate(arrays)]
    tensors = ann.make_output_tensors(list(enumerate(outputs)))
    runtime.EnqueueWorkload(number, ann.make_input_tensors(bindings, [array.copy() for array in arrays]), tensors)
    return ann.workload_tensors_to_ndarray(tensors)
