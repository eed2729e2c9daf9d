"""Arrays as users have them, and the errors for those that do not fit."""

import pickle
import re
from collections import OrderedDict

import numpy as np
import pytest

import strop
from strop.graph import InputError, ModelError, RunError
from tests.runtime.models import accumulator, affine

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def model(request):
    model = strop.compile(affine(("n", 3)), backends=[request.param])
    model(X)  # The native entry now knows this shape, and must tell the others apart by itself.
    return model


class OnlyDlpack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


@pytest.mark.parametrize(
    "given",
    [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        np.frombuffer(X.tobytes(), np.float32).reshape(2, 3),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        X.astype(">f4"),
        X.astype(">f8"),
        X.astype(np.float64),
        X.astype(np.float16),
        X.view(np.recarray),
        pickle.loads(pickle.dumps(X)),
        X.tolist(),
        [[0, 1, 2], [3, 4, 5]],
        memoryview(X),
        OnlyDlpack(),
    ],
)
def test_every_form_of_an_array_gives_the_same_result(model, given):
    for result in (model(given), model.run({"x": given})["y"], model.run(OrderedDict(x=given))["y"]):
        assert (result.dtype, result.tolist()) == (np.float32, (2 * X + 1).tolist())


def test_a_batch_of_zero_gives_an_empty_result(model):
    assert model(X[:0]).shape == (0, 3)


def test_a_result_belongs_to_the_caller(model):
    first = model(X)
    model(-X)
    assert first.tolist() == (2 * X + 1).tolist()
    assert first.flags.writeable


def test_out_takes_any_writable_buffer_even_the_input(model):
    x, strided = X.copy(), np.zeros((2, 6), np.float32)[:, ::2]
    assert model.run({"x": x}, out={"y": strided})["y"] is strided
    assert model.run({"x": x}, out={"y": x})["y"] is x
    assert strided.tolist() == x.tolist() == (2 * X + 1).tolist()


@pytest.mark.parametrize("starts", [(0, 6, 12), (0, 0, 6), (3, 0, 12), (0, 12, 5), (6, 0, None), (6, None, 0)])
def test_out_is_right_wherever_the_buffers_lie(starts):
    g = strop.Builder()
    x = g.input("x", [6])
    flipped = g.gather(x, g.constant(np.arange(6)[::-1]))
    model = strop.compile(g.build({"flipped": flipped, "sum": g.add(flipped, x)}))
    for _ in range(2):  # The second call knows the shapes.
        memory = np.arange(18, dtype=np.float32) ** 2
        given, *buffers = (None if start is None else memory[start : start + 6] for start in starts)
        out = {name: buffer for name, buffer in zip(("flipped", "sum"), buffers, strict=True) if buffer is not None}
        expected = {"flipped": given[::-1].tolist(), "sum": (given[::-1] + given).tolist()}
        results = model.run({"x": given}, out=out)
        assert {name: array.tolist() for name, array in results.items()} == expected
        assert all(results[name] is out[name] for name in out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(), "takes 1 input(s) ('x' float32[n, 3]), got 0"),
        (lambda model: model(X, X), "got 2"),
        (lambda model: model({"x": X}), "Model.run"),
        (lambda model: model(None), "got NoneType"),
        (lambda model: model([[1, 2, 3], [4]]), "cannot be read as an array"),
        (lambda model: model(X.astype(np.uint8)), "takes float32, got uint8"),
        (lambda model: model(X.astype(np.complex64)), "got complex64"),
        (lambda model: model(X.T.copy()), "takes shape [n, 3], got [3, 2]"),
        (lambda model: model(X[0]), "batch axis is missing: try x[None]"),
        (lambda model: model.run(X), "got ndarray"),
        (lambda model: model.run({"z": X}), "('x' float32[n, 3]), got ['z']"),
        (lambda model: model.run({"x": X, "z": X}), "got ['x', 'z']"),
        (lambda model: model.run({"x": X}, out={"z": X}), "outputs ['y'], got ['z']"),
        (lambda model: model.run({"x": X}, out={"y": X[0]}), "must be float32[2, 3], got float32[3]"),
        (lambda model: model.run({"x": X}, out={"y": np.broadcast_to(X, X.shape)}), "read-only"),
    ],
)
def test_an_error_names_what_was_received_and_what_would_work(model, call, message):
    for _ in range(2):  # The second time, the shortcuts know the right shapes.
        with pytest.raises(InputError, match=re.escape(message)):
            call(model)
        model(X)


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (3, 4, 5)])
def test_the_hint_for_a_swapped_layout_works(shape):
    model, x = strop.compile(affine((1, 4, 5, 3)), backends=["reference"]), np.zeros(shape, np.float32)
    with pytest.raises(InputError, match="channels last") as error:
        model(x)
    assert model(eval(str(error.value).partition("try ")[2], {"np": np, "x": x})).shape == (1, 4, 5, 3)


def test_the_advice_on_quantizing_works():
    model = strop.compile(affine((2, 3), np.int8, strop.Quantization(0.5, -3)), backends=["reference"])
    with pytest.raises(InputError, match="takes quantized int8, got float32") as error:
        model(X)
    codes = eval(str(error.value).partition("values with ")[2], {"np": np, "x": X})
    assert model(codes).tolist() == model(codes.tolist()).tolist() == (2 * X + 1).tolist()
    with pytest.raises(InputError, match="got uint8"):
        model(X.astype(np.uint8))


def test_integers_are_converted_only_if_they_fit():
    model = strop.compile(affine((2,), np.int32))
    assert model(np.array([1, 2], np.int64)).tolist() == [3, 5]
    with pytest.raises(InputError, match="cannot hold values from 1 to 4294967296"):
        model([1, 2**32])
    with pytest.raises(InputError, match="got float64"):
        model([1.5, 2])
    assert strop.compile(affine((2,), np.int64))(np.array([1, 2], np.longlong)).tolist() == [3, 5]


def test_a_wrong_buffer_does_not_advance_the_state():
    model = strop.compile(accumulator())
    with pytest.raises(InputError):
        model.run({"x": X[1]}, out={"y": X.copy()})
    assert model(X[1]).tolist() == X[1].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"threads": "2"},
        {"precision": "int4"},
        {"backends": ["tpu"]},
        {"backends": []},
        {"target": "z80"},
    ],
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(InputError):
        strop.compile(affine(), **options)


def spread(width):
    g = strop.Builder()
    x = g.input("x", [width, 1])
    return g.build([g.add(x, g.transpose(g.add(x, shift), (1, 0))) for shift in range(1, 9)])


def test_tensors_that_are_too_large_together_are_refused_before_allocation():
    with pytest.raises(ModelError, match="bytes at once; the limit is"):
        strop.compile(spread(40_000))
    with pytest.raises(RunError, match="bytes at once; the limit is"):
        strop.compile(spread("n"))(np.zeros((40_000, 1), np.float32))


def test_a_failed_call_leaves_the_buffers_as_they_were():
    g = strop.Builder()
    indices = g.input("indices", (100,), np.int64)
    model = strop.compile(g.build({"y": g.gather(g.constant(np.arange(5, dtype=np.float32)), indices)}))
    out = {"y": np.zeros(100, np.float32)}
    for _ in range(2):  # The second call knows its shapes.
        model.run({"indices": np.full(100, 1)}, out=out)
    with pytest.raises(strop.StropError, match="outside an axis"):
        model.run({"indices": np.array([2] * 99 + [5])}, out=out)
    assert (out["y"] == 1).all()
