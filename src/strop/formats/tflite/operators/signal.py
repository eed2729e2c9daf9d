"""Fourier transforms, complex numbers and casts.

Complex tensors have a complex dtype where they meet other operators. Between the operators here they
stay pairs of floats, which every backend handles.
"""

from strop.formats.tflite.call import Call, codes, converts
from strop.graph import ModelError, Value
from strop.ops import Builder
from strop.ops.bitcast import Bitcast, bitcast
from strop.ops.movement import Reshape
from strop.ops.signal import fft


def _pairs(g: Builder, x: Value) -> Value:
    """Real and imaginary parts along a last axis."""
    if x.dtype.kind != "c":
        raise ModelError(f"it needs complex numbers, got {x.type}")
    part = f"float{x.dtype.itemsize * 4}"
    source = x
    while source.producer and isinstance(source.producer.op, Reshape | Bitcast):
        source = source.producer.inputs[0]
    return g.reshape(source, (*x.shape, 2)) if source.dtype == part else bitcast(g, x, part)


@converts("RFFT2D")
def rfft_2d(call: Call) -> Value:
    g, (rows, columns) = call.g, call.dims(1)
    spectrum = fft(g, g.unsqueeze(call[0], -1), -2, columns, onesided=True)
    if (rows, spectrum.shape[-3]) != (1, 1):
        spectrum = fft(g, spectrum, -3, rows)
    return bitcast(g, spectrum, call.out.dtype)


@converts("REAL", "IMAG")
def part(call: Call) -> Value:
    g = call.g
    return g.squeeze(g.narrow(_pairs(g, call[0]), -1, int(call.kind == "IMAG"), 1), -1)


@converts("COMPLEX_ABS")
def magnitude(call: Call) -> Value:
    g = call.g
    real, imaginary = (g.elementwise("square", g.squeeze(x, -1)) for x in g.split(_pairs(g, call[0]), -1, (1, 1)))
    return g.elementwise("sqrt", g.add(real, imaginary))


@converts("CAST")
def cast(call: Call) -> Value:
    """A complex number that becomes a real one keeps its real part."""
    x = part(call) if call[0].dtype.kind == "c" and call.out.dtype.kind != "c" else codes(call.g, call[0])
    return call.g.cast(x, call.out.dtype)


@converts("BITCAST")
def cast_bits(call: Call) -> Value:
    return bitcast(call.g, codes(call.g, call[0]), call.out.dtype)
