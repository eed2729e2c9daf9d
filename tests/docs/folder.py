"""A reader's folder: a file for each name that the manual's code mentions."""

import re
import wave

import numpy as np
from PIL import Image

import strop
from tests.docs.pages import ROOT

CLASSES = 1001
# Real models and label lists. Where a page only needs some model of a kind, a small one stands in.
FROM_ZOO = {
    "coco_labels.txt": "coco_labels.txt",
    "imagenet_labels_1001.txt": "imagenet_labels_1001.txt",
    "keywords.pb": "kws_ds_cnn_s.pb",
    "minilm.onnx": "minilm_l6_dynint8.onnx",
    "mnist.pb": "simple_mnist.pb",
    "mobilenet_v2.tflite": "mobilenet_v1_0.25_224_uint8.tflite",
    "mobilenet_v2_1.0_224_int8.tflite": "mobilenet_v2_1.0_224_int8.tflite",
    "mobilenet_v2_1.0_224_uint8.tflite": "mobilenet_v2_1.0_224_uint8.tflite",
    "model.tflite": "mobilenet_v1_0.25_224_uint8.tflite",
    "silero_vad.onnx": "silero_vad.onnx",
    "speech.tflite": "microwakeword_okay_nabu_int8.tflite",
    "ssd.tflite": "ssd_mobilenet_v1_uint8.tflite",
    "ssd_mobilenet_v1_uint8.tflite": "ssd_mobilenet_v1_uint8.tflite",
}


def file_names(code):
    return set(re.findall(r"[\w.]+", code))


def classifier(shape):
    """From "x", a channels-first picture, to scores "y"."""
    rng, g = np.random.default_rng(0), strop.Builder()
    x = g.move_axis(g.input("x", shape), 1, -1)
    with g.layer("features"):
        x = g.relu(g.conv(x, g.constant(rng.normal(0, 0.3, (8, 3, 3, 3)), np.float32), strides=2))
    with g.layer("classes"):
        x = g.matmul(g.reduce("mean", x, (1, 2)), g.constant(rng.normal(0, 0.3, (8, CLASSES)), np.float32))
    return g.build({"y": x})


def _picture(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)).save(path)


def furnish(folder, code, zoo):
    """`zoo` finds a real model, and is called only for those that the code names."""
    for name in file_names(code) & FROM_ZOO.keys():
        (folder / name).symlink_to(zoo(FROM_ZOO[name]).resolve())
    (folder / "examples").symlink_to(ROOT / "examples")
    strop.save(classifier(("batch", 3, 32, 32)), folder / "model.onnx")
    strop.save(classifier((1, 3, 32, 32)), folder / "model.armnn")
    photos = [f"photos/{label}/{number}.jpg" for label in (0, 1) for number in (1, 2)]
    for seed, name in enumerate(["cat.jpg", "street.jpg", "photo.jpg", *photos]):
        _picture(folder / name, seed)
    (folder / "validation").symlink_to("photos")
    (folder / "labels.txt").write_text("".join(f"class{number}\n" for number in range(CLASSES)))
    ones = np.ones((1, 8), np.int64)
    np.savez(folder / "tokens.npz", input_ids=101 * ones, attention_mask=ones, token_type_ids=0 * ones)
    (folder / "input.txt").write_text("0.5 " * (224 * 224 * 3))
    with wave.open(str(folder / "talk.wav"), "w") as recording:
        recording.setparams((1, 2, 16000, 0, "NONE", ""))
        recording.writeframes(bytes(16000))
