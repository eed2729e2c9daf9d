"""Seeded random layers: `python random_layers.py MODULE OUT.npz` saves what that PyArmNN computes for them.

They keep clear of the known defects of release 20.08, and of what its CpuRef backend refuses.
"""

import sys
from importlib import import_module

import numpy as np

if __package__:
    from tests.armnn.networks import constant, described, info, network_of, run
else:
    from networks import constant, described, info, network_of, run

ROUNDS = 40


class Dice:
    def __init__(self, ann, seed):
        self.ann, self.rng = ann, np.random.default_rng(seed)
        self.dtype = np.dtype(self.pick("float32", "float32", "float16", "uint8", "int8", "int16"))
        self.layout = self.pick(ann.DataLayout_NCHW, ann.DataLayout_NHWC)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def numbers(self, low, high, count):
        return self.rng.integers(low, high, count, endpoint=True).tolist()

    def array(self, *shape):
        if self.dtype.kind == "f":
            return self.rng.standard_normal(shape).astype(self.dtype)
        return (self.rng.integers(-12, 12, shape) + 120 * (self.dtype == np.uint8)).astype(self.dtype)

    def image(self, n, h, w, c):
        return (n, c, h, w) if self.layout == self.ann.DataLayout_NCHW else (n, h, w, c)

    def described(self, kind, **fields):
        return described(self.ann, kind, DataLayout=self.layout, **fields)


def window_fields(pads, strides):
    return dict(zip(("PadTop", "PadBottom", "PadLeft", "PadRight", "StrideY", "StrideX"), pads + strides, strict=True))


def pooling(d):
    space, window, strides, ceiling = d.numbers(4, 8, 2), d.numbers(2, 4, 2), d.numbers(1, 3, 2), d.pick(0, 1)
    pads, out = d.numbers(0, window[0] - 1, 2) + d.numbers(0, window[1] - 1, 2), []
    for size, taps, stride, before, after in zip(space, window, strides, pads[::2], pads[1::2], strict=True):
        count = (size + before + after - taps + ceiling * (stride - 1)) // stride + 1
        out.append(count - ((count - 1) * stride >= size + before))
    fields = {"PoolType": d.pick(0, 1, 2), "PaddingMethod": d.pick(0, 1), "OutputShapeRounding": ceiling}
    fields |= {"PoolHeight": window[0], "PoolWidth": window[1], **window_fields(pads, strides)}
    return "Pooling2d", [d.described("Pooling2d", **fields)], [d.array(*d.image(2, *space, 3))], d.image(2, *out, 3)


def convolution(d):
    kind = d.pick("Convolution2d", "DepthwiseConvolution2d", "TransposeConvolution2d")
    space, window, strides, pads = d.numbers(5, 7, 2), d.numbers(1, 3, 2), d.numbers(1, 2, 2), d.numbers(0, 2, 4)
    gaps, fields, out = d.numbers(1, 2, 2), window_fields(pads, strides), []
    for size, taps, step, gap, a, b in zip(space, window, strides, gaps, pads[::2], pads[1::2], strict=True):
        plain = (size + a + b - gap * (taps - 1) - 1) // step + 1
        out.append(step * (size - 1) + taps - a - b if kind[0] == "T" else plain)
    fields |= {} if kind[0] == "T" else {"DilationY": gaps[0], "DilationX": gaps[1]}
    weights = d.array(*((2, 3, *window) if kind[0] == "D" else d.image(6, *window, 3)))
    is_float = d.dtype.kind == "f"
    bias_info = d.ann.TensorInfo(d.ann.TensorShape((6,)), d.ann.DataType_Signed32, 1 / 64, 0)
    bias = constant(d.ann, d.array(6)) if is_float else d.ann.ConstTensor(bias_info, d.array(6).astype(np.int32))
    if kind[0] == "T" and d.dtype == np.float16:  # Arm NN rounds the sum before it adds the bias.
        bias = constant(d.ann, np.zeros(6, d.dtype))
    arguments = [d.described(kind, BiasEnabled=True, **fields), constant(d.ann, weights), bias]
    batch = 1 if kind[0] == "T" else 2  # Arm NN infers the wrong channels for more.
    return kind, arguments, [d.array(*d.image(batch, *space, 3))], d.image(batch, *out, 6)


def resize(d):
    space, size, flag = d.numbers(1, 12, 2), d.numbers(1, 15, 2), d.pick(0, 1, 2)
    fields = {"Method": d.pick(0, 1), "AlignCorners": flag == 1, "HalfPixelCenters": flag == 2}
    descriptor = d.described("Resize", TargetHeight=size[0], TargetWidth=size[1], **fields)
    return "Resize", [descriptor], [d.array(*d.image(1, *space, 2))], d.image(1, *size, 2)


def normalization(d):
    kind, shape = d.pick("Normalization", "L2Normalization", "BatchNormalization"), d.image(2, 3, 2, 5)
    fields = {"NormSize": d.pick(1, 2, 3, 5), "Alpha": 0.3, "Beta": d.pick(0.5, 0.75, 0.3), "K": 1.5}
    arguments = [d.described(kind, **(fields if kind[0] == "N" else {"Eps": 0.01}))]
    if kind[0] == "B":
        vectors = [d.array(5), np.maximum(d.array(5), 121 if d.dtype == np.uint8 else 1), d.array(5), d.array(5)]
        arguments += [constant(d.ann, vector) for vector in vectors]
    return kind, arguments, [d.array(*shape)], shape


def strided_slice(d):
    x, steps, masks = d.array(4, 5, 3), [d.pick(1, 2, -1, -2) for _ in range(3)], d.numbers(0, 7, 2)
    begin, end = d.numbers(-3, 2, 3), d.numbers(-6, 6, 3)
    pairs = zip((begin, end), masks, strict=True)
    ends = [[None if mask >> at & 1 else given[at] for at in range(3)] for given, mask in pairs]
    if not (taken := x[tuple(map(slice, *ends, steps))]).size:
        return strided_slice(d)
    fields = {"Begin": begin, "End": end, "Stride": steps, "BeginMask": masks[0], "EndMask": masks[1]}
    d.dtype = x.dtype if x.dtype != np.float16 else np.dtype(np.float32)
    return "StridedSlice", [d.described("StridedSlice", **fields)], [x.astype(d.dtype)], taken.shape


def activation(d):
    function = d.pick(0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11)
    descriptor = described(d.ann, "Activation", Function=function, A=d.pick(0.7, 1.0, -0.5), B=d.pick(-0.3, 1.0, 0.0))
    return "Activation", [descriptor], [d.array(3, 7)], (3, 7)


def binary(d):
    kind = d.pick("Addition", "Subtraction", "Multiplication", "Maximum", "Minimum", "Prelu")
    return kind, [], [d.array(2, 1, 5), d.array(1, 3, 5)], (2, 3, 5)


def computed(ann, backend="CpuRef"):
    results = {}
    for family in (pooling, convolution, resize, normalization, strided_slice, activation, binary):
        for seed in range(ROUNDS):
            d = Dice(ann, seed)
            kind, arguments, inputs, shape = family(d)
            outputs = [info(ann, shape, d.dtype)]
            network = network_of(ann, kind, arguments, inputs, outputs)
            (results[f"{kind} {seed}"],) = run(ann, network, inputs, outputs, backend)
    return results


if __name__ == "__main__":
    np.savez(sys.argv[2], **computed(import_module(sys.argv[1])))
