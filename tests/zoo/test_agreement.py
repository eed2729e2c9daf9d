"""Every TFLite and ONNX model of the zoo, on the default backends, against its format's home engine."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import strop
from benchmarks.engines import ENGINES, HOME, Options, outputs_of
from benchmarks.zoo import MODELS, PHOTOS, select
from tests.cli.support import strop_json
from tests.support import relative_rms
from tests.zoo.layerwise import TRACERS

pytestmark = pytest.mark.zoo

ALL = select()
FLOAT = [entry for entry in ALL if entry.kind == "float"]
QUANTIZED = [entry for entry in ALL if entry.kind == "quantized"]
INTEGER = [entry for entry in QUANTIZED if entry.format == "tflite" and entry.inputs[0].dtype != "float32"]
FREE_SIZED = [entry for entry in FLOAT if entry.free_axes]
OTHER_EXTENTS = {"batch": 2, "height": 96, "width": 160, "length": 19}
# These steps return to Python, because buffers must be placed for the sizes that they find.
SIZED_BY_DATA = {"NonZero", "BindSizes"}


def for_each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def feeds_for(entry, seed=0, **extents):
    """Typical inputs. The text detector gets text: on noise it gives only the rounding of a saturated sigmoid."""
    feeds = entry.feeds(seed, **extents)
    if entry.task == "OCR text detection":
        (noise,) = feeds.values()
        page = Image.new("L", noise.shape[:1:-1], "white")
        ImageDraw.Draw(page).text((8, 8), "Words to find\non two lines", "black", font_size=22)
        noise[...] = 0.1 * noise + np.asarray(page) / 255 * 1.8 - 0.9
    return feeds


def assert_floats_agree(path, entry, calls):
    ours, theirs = (ENGINES[name].load(path, Options(threads=2)) for name in ("strop", HOME[entry.format]))
    for feeds in calls:
        for actual, expected in zip(outputs_of(ours(feeds)), outputs_of(theirs(feeds)), strict=True):
            assert actual.dtype == expected.dtype
            assert relative_rms(actual, expected) <= (2e-3 if expected.dtype == np.float16 else 1e-4)


@for_each(FLOAT)
def test_float_model_agrees(zoo, entry):
    # A second call shows whether state is kept as the home engine keeps it.
    assert_floats_agree(zoo(entry.file), entry, [feeds_for(entry, seed) for seed in range(2)])


@for_each(FREE_SIZED)
def test_float_model_agrees_at_another_size(zoo, entry):
    assert_floats_agree(zoo(entry.file), entry, [feeds_for(entry, **OTHER_EXTENTS)])


@for_each(QUANTIZED)
def test_each_quantized_layer_is_within_a_step(zoo, entry):
    path = zoo(entry.file)
    trace = TRACERS[entry.format](path, entry.feeds())
    steps = {}
    for inputs, outputs in trace.cuts():
        shapes = {name: trace.tensors[name].shape for name in inputs}
        model = strop.load(path, inputs=inputs, outputs=outputs, shapes=shapes, cache=False)
        for name, actual in model.run({name: trace.tensors[name] for name in inputs}).items():
            expected = trace.tensors[name]
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
            worst = np.abs(actual.astype(float) - expected).max(initial=0)
            if expected.dtype.kind != "f":
                steps[name] = worst
            elif name in trace.dynamic:
                steps[name] = worst / (np.ptp(expected) / 255)
            else:
                assert relative_rms(actual, expected) <= 1e-4, name
    far = {name: float(step) for name, step in steps.items() if not step <= 1}
    assert steps and not far, far


@for_each(INTEGER)
def test_fusion_keeps_a_whole_integer_model_on_the_reference_result(zoo, entry):
    fast, plain = (strop.load(zoo(entry.file), **options) for options in ({}, {"backends": ["reference"]}))
    for seed in range(2):
        actual, expected = fast.run(entry.feeds(seed)), plain.run(entry.feeds(seed))
        for name, array in expected.items():
            # Only a final softmax or box decoding, computed in floats, may round otherwise.
            np.testing.assert_allclose(actual[name], array, rtol=0, atol=1e-4 if array.dtype.kind == "f" else 1)


@for_each(ALL)
def test_no_unexpected_layer_runs_on_the_reference_backend(zoo, entry):
    model = strop.load(zoo(entry.file))
    model.run(entry.feeds())
    slow = {step.kernel: step.declined for step in model.explain() if step.backend != "cpu"}
    assert slow.keys() <= SIZED_BY_DATA, slow


@pytest.mark.parametrize("photo", PHOTOS)
@pytest.mark.parametrize("name", ["mobilenet_v2_1.0_224_uint8", "mobilenet_v2_1.0_224_int8"])
def test_mobilenet_v2_gets_the_photos_right(zoo, name, photo):
    report = strop_json("run", zoo(MODELS[name].file), zoo(photo), "--labels", zoo("imagenet_labels_1001.txt"))
    assert report["classes"][0][0]["label"].split(",")[0] in PHOTOS[photo]


@pytest.mark.parametrize("name", ["resnet18_fp32", "resnet50_fp32", "resnet50_qdq"])
def test_resnet_sees_espresso_with_default_preprocessing(zoo, name):
    espresso = 967
    assert strop_json("run", zoo(MODELS[name].file), zoo("images/espresso.png"))["classes"][0][0]["index"] == espresso


def test_ssd_finds_the_cat(zoo):
    labels = zoo("coco_labels.txt")
    report = strop_json("run", zoo("ssd_mobilenet_v1_uint8.tflite"), zoo("images/cat.png"), "--labels", labels)
    assert report["detections"][0]["label"] == "cat"
