import tracemalloc

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import strop
from strop.graph import InputError, UnsupportedError
from strop.ops.contraction import Contraction
from strop.tools.quantize.ranges import Histogram
from strop.tools.quantize.recipe import Recipe
from tests.cli.support import strop_command, strop_json
from tests.support import relative_rms
from tests.tools.networks import classifier, pictures, weights

QUICK = {"backends": ["reference"]}


def run(graph, *arrays):
    return strop.compile(graph, **QUICK)(*arrays)


def in_onnx_runtime(path, x):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def dense(*matrices, bias=None):
    g = strop.Builder()
    x = g.input("x", ["batch", len(matrices[0])])
    for index, matrix in enumerate(matrices):
        with g.layer(f"dense{index}"):
            x = g.elementwise("abs", x) if index else x
            x = g.matmul(x, g.constant(matrix, np.float32), None if bias is None else g.constant(bias, np.float32))
    return g.build(x)


@pytest.mark.parametrize("scheme", ["int8", "uint8", "int16", "dynamic"])
def test_written_model_keeps_free_sizes_and_is_close_in_onnx_runtime(scheme, tmp_path):
    graph, path = classifier("batch", "size"), tmp_path / "small.onnx"
    result = strop.quantize(graph, pictures(32), path, scheme=scheme, **QUICK)
    assert len(result.integer_layers) == 7 and result.agreement.samples == 32
    assert result.size.after < result.size.before / 2
    unseen = pictures(3, size=12, seed=2)
    assert strop.load(path, **QUICK).inputs[0].shape == ("batch", "size", "size", 3)
    assert relative_rms(in_onnx_runtime(path, unseen), run(graph, unseen)) < 0.02
    assert relative_rms(in_onnx_runtime(path, unseen), run(result.graph, unseen)) < 0.005


@pytest.mark.parametrize("suffix", [".onnx", ".armnn"])
def test_written_model_runs_as_integer_kernels(suffix, tmp_path):
    result = strop.quantize(classifier(), pictures(16), tmp_path / f"small{suffix}", **QUICK)
    model = strop.load(result.path)
    products = [step for step in model.explain() if step.multiply_adds]
    assert products and all(step.is_integer for step in products)
    assert {step.backend for step in model.explain()} == {"cpu"}
    assert relative_rms(model(pictures(1)), run(result.graph, pictures(1))) < 0.005


def test_reported_error_is_that_of_the_samples():
    graph, samples = classifier("batch"), pictures(8)
    result = strop.quantize(graph, samples, **QUICK)
    actual, expected = run(result.graph, samples), run(graph, samples)
    assert result.agreement.error == pytest.approx(relative_rms(actual, expected), rel=1e-3)
    assert result.agreement.top1 == np.mean(actual.argmax(1) == expected.argmax(1))


def test_samples_mean_the_same_in_every_form(tmp_path):
    graph, stack = classifier(), pictures(4)
    for index, picture in enumerate(stack):
        np.save(tmp_path / f"{index}.npy", picture)
    np.savez(tmp_path / ".all.npz", image=stack)
    forms = stack, tmp_path, tmp_path / ".all.npz", iter(stack), [{"image": x[None]} for x in stack], {"image": stack}
    (only,) = {strop.quantize(graph, form, **QUICK).agreement.error for form in forms}
    assert 0 < only < 0.02


def test_bias_correction_removes_the_shift_of_rounded_weights():
    matrix = np.full((64, 4), 0.4)
    matrix[0] = 127  # The others all round to nothing.
    samples = [x[None] for x in np.random.default_rng(0).uniform(0.9, 1.1, (20, 64))]
    plain, corrected = (strop.quantize(dense(matrix), samples, bias_correction=on, **QUICK) for on in (False, True))
    assert plain.agreement.error > 0.15 and corrected.agreement.error < 0.005


@pytest.mark.parametrize("scheme", ["int8", "uint8", "int16", "dynamic"])
def test_dead_channels_keep_their_bias(scheme):
    graph = dense(np.array([[1e-20, 0, 1]] * 4), bias=[5, -3, 0])
    result = strop.quantize(graph, [np.ones((1, 4))], scheme=scheme, **QUICK)
    np.testing.assert_allclose(run(result.graph, np.ones((1, 4))), [[5, -3, 4]], rtol=1e-2)


def test_max_error_keeps_just_the_sensitive_layer_in_float():
    rng = np.random.default_rng(0)
    # The first layer blows one channel up and the second shrinks it, which no one scale between them can hold.
    gains = np.array([1000, *[1] * 15])
    graph = dense(weights(rng, 16, 16), weights(rng, 16, 16) * gains, weights(rng, 16, 16) / gains[:, None], np.eye(16))
    samples = rng.normal(size=(32, 16))
    assert strop.quantize(graph, samples, **QUICK).agreement.error > 0.3
    result = strop.quantize(graph, samples, max_error=0.05, **QUICK)
    assert result.float_layers == ["dense2"]
    assert relative_rms(run(result.graph, samples), run(graph, samples)) <= 0.05
    with pytest.raises(InputError, match="no layer can be quantized within"):
        strop.quantize(graph, samples, max_error=1e-6, **QUICK)


def test_named_layers_stay_float():
    result = strop.quantize(classifier(), pictures(4), keep_float=["stem", "he*"], **QUICK)
    floats = [n.layers[0] for n in result.graph.nodes if isinstance(n.op, Contraction) and not n.op.is_integer(n)]
    assert floats == result.float_layers == ["stem", "head"]


def test_embedding_tables_shrink():
    rng, g = np.random.default_rng(0), strop.Builder()
    table = weights(rng, 2048, 32) * rng.uniform(0.01, 10, (2048, 1)).astype(np.float32)
    graph = g.build(g.gather(g.constant(table), g.input("ids", [1, "length"], np.int64)))
    result = strop.quantize(graph, [[[1, 2, 3]]], **QUICK)
    assert result.size.after < result.size.before / 3
    assert relative_rms(run(result.graph, [[7]]), table[None, [7]]) < 0.01


def test_state_is_kept():
    g = strop.Builder()
    state = g.state(g.constant(np.zeros((1, 4), np.float32)))
    state.next = g.matmul(g.add(g.input("x", [1, 4]), state.current), g.constant(np.eye(4) / 2, np.float32))
    model = strop.compile(strop.quantize(g.build(state.next), np.ones((8, 4)), **QUICK).graph, **QUICK)
    np.testing.assert_allclose([model(np.ones((1, 4)))[0, 0] for _ in range(3)], [0.5, 0.75, 0.875], rtol=0.01)


def test_memory_does_not_grow_with_the_samples():
    graph = dense(np.ones((4096, 2)))

    def peak(count):
        tracemalloc.start()
        strop.quantize(graph, (np.full((4, 4096), index, np.float32) for index in range(count)), **QUICK)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(2)
    assert peak(60) < peak(6) + 4 * 4 * 4096 * 4


@given(st.integers(0, 1000), st.floats(-30, 30))
def test_histogram_ignores_order_and_finds_percentiles(seed, exponent):
    rng = np.random.default_rng(seed)
    parts = [(rng.normal(size=500) * 10**exponent * 3**power).astype(np.float32) for power in range(3)]
    forwards, backwards = Histogram(), Histogram()
    for early, late in zip(parts, parts[::-1], strict=True):
        forwards.add(early)
        backwards.add(late)
    np.testing.assert_array_equal(forwards.counts, backwards.counts)
    values = np.concatenate(parts)
    low, high = forwards.percentile(99)
    assert 0.007 < np.mean(values > high) <= 0.01 and 0.007 < np.mean(values < low) <= 0.01


def test_least_error_ranges_beat_the_extremes_on_long_tails():
    values = np.random.default_rng(0).laplace(size=400_000).astype(np.float32)
    seen = Histogram()
    seen.add(values)

    def error(method):
        encoding = Recipe(ranges=method).activations(*Recipe(ranges=method).range_of(seen))
        return relative_rms(encoding.decode(encoding.encode(values)), values)

    assert error("least-error") < 0.95 * error("min-max")


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "no samples"),
        ([np.zeros((5, 5))], {}, "sample 0: input 'image' takes shape"),
        ([pictures(1), pictures(1) * np.nan], {}, "sample 1: 'image' has no range"),
        (pictures(1), {"scheme": "int4"}, "scheme must be one of"),
        (pictures(1), {"percentile": 0.999}, "above 50"),
        (pictures(1), {"max_error": 0}, "above 0"),
        (pictures(1), {"keep_float": ["tail"]}, "no layer with weights is named 'tail'"),
        (pictures(1), {"output": "small.tflite"}, "must end in"),
        (pictures(1), {"output": "small.armnn", "scheme": "dynamic"}, "no dynamic-range"),
    ],
)
def test_refusals(samples, options, message):
    with pytest.raises(InputError, match=message):
        strop.quantize(classifier(), samples, **options, **QUICK)


def test_models_that_cannot_be_quantized_are_refused(tmp_path):
    with pytest.raises(InputError, match="quantized already"):
        strop.quantize(strop.quantize(classifier(), pictures(1), **QUICK).graph, pictures(1))
    with pytest.raises(UnsupportedError, match="fixed shapes"):
        strop.quantize(classifier("batch"), pictures(1), tmp_path / "small.armnn")


def test_command(tmp_path):
    model = tmp_path / "float.onnx"
    strop.save(classifier(), model)
    for index, picture in enumerate(pictures(6)):
        Image.fromarray(np.uint8(picture * 127 + 128)).save(tmp_path / f"{index}.png")
    code, out, err = strop_command("quantize", model, tmp_path, "-o", tmp_path / "a.onnx", "--backends", "reference")
    assert code == 0 and "7 of 7 layers" in out and "resize to height 8" in err
    report = strop_json("quantize", model, tmp_path, "-o", tmp_path / "a.armnn", "--integer-io", "--percentile", 99.99)
    assert report["size"] == {"before": model.stat().st_size, "after": (tmp_path / "a.armnn").stat().st_size}
    assert report["agreement"]["error"] < 0.02
    assert strop.load(tmp_path / "a.armnn", **QUICK).inputs[0].dtype == np.int8
    before = model.read_bytes()
    code, _, err = strop_command("quantize", model, tmp_path, "-o", model)
    assert code == 1 and "the model itself" in err and model.read_bytes() == before


@pytest.mark.zoo
def test_mobilenet_is_closer_than_with_onnx_runtimes_quantizer(zoo):
    pytest.importorskip("skimage")
    pytest.importorskip("sklearn")
    from benchmarks.quantization import MODELS, compare

    zoo(MODELS["mobilenet_v1"][0])
    (_, *ours), (_, *theirs) = compare("mobilenet_v1", 24, 200, ["least-error"], ["MinMax"])
    assert ours[0] >= theirs[0] and ours[1] >= theirs[1]
