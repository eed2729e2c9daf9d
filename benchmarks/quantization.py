"""How close quantized models stay to their float originals: Strop's quantizer against ONNX Runtime's.

    python -m benchmarks.quantization [MODEL ...]

Both get the same calibration crops, and both results run in ONNX Runtime on crops of other photos. The photos ship with
scikit-image and scikit-learn.
"""

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import strop
from benchmarks import resnet, zoo
from strop.tools.closeness import Closeness

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CALIBRATION_PHOTOS = ("astronaut.png", "coffee.png", "china.jpg", "ihc.png", "camera.png", "gravel.png")
TEST_PHOTOS = ("chelsea.png", "rocket.jpg", "flower.jpg", "motorcycle_left.png", "coins.png", "hubble_deep_field.jpg")
# Each model's file, and the tensor that holds its logits if that is not its output.
MODELS = {
    "resnet18": ("resnet18_fp32.onnx", None),
    "resnet50": ("resnet50_fp32.onnx", None),
    "mobilenet_v1": ("mobilenet_v1_0.25_224_fp32.tflite", "MobilenetV1/Logits/SpatialSqueeze"),
}


def crops(photos: Sequence[str], count: int) -> Iterator[np.ndarray]:
    """Seeded squares of 40% to 100% of a photo's shorter side, as 224 x 224 pixels."""
    folders = files("skimage") / "data", files("sklearn") / "datasets" / "images"
    paths = [next(folder / name for folder in folders if (folder / name).is_file()) for name in photos]
    pictures = [Image.open(path).convert("RGB") for path in paths]
    rng = np.random.default_rng(0)
    for index in range(count):
        picture = pictures[index % len(pictures)]
        side = min(picture.size) * rng.uniform(0.4, 1)
        left, top = (rng.uniform(0, extent - side) for extent in picture.size)
        yield np.asarray(picture.resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))


def prepared(model: str, pixels: np.ndarray) -> np.ndarray:
    if model.startswith("resnet"):
        return np.ascontiguousarray(((pixels / 255 - resnet.MEAN) / resnet.STD).transpose(2, 0, 1)[None], np.float32)
    return (pixels / 127.5 - 1).astype(np.float32)[None]


def float_model(model: str, folder: Path) -> Path:
    """An ONNX file that ends in logits."""
    file, logits = MODELS[model]
    if logits is None:
        return zoo.fetch(file)
    strop.save(strop.read(zoo.fetch(file), outputs=logits), folder / "float.onnx")
    return folder / "float.onnx"


def quantize_with_onnx_runtime(original: Path, samples: Sequence[np.ndarray], result: Path, method: str) -> None:
    """Its recommended steps: fold batch normalizations, then QDQ with per-channel int8 weights."""
    from onnxruntime import quantization

    folded = result.with_suffix(".folded.onnx")
    quantization.quant_pre_process(original, folded, skip_symbolic_shape=True)
    name = onnx.load(folded).graph.input[0].name
    feeds = ({name: sample} for sample in samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    quantization.quantize_static(
        folded,
        result,
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        calibrate_method=quantization.CalibrationMethod[method],
    )


def logits_of(path: Path, samples: Iterable[np.ndarray]) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # Exact sums on CPUs without VNNI too.
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([session.run(None, {session.get_inputs()[0].name: sample})[0] for sample in samples])


def compare(
    model: str, calibration: int, tests: int, ours: Sequence[str], theirs: Sequence[str]
) -> Iterator[tuple[str, float, float]]:
    """Each quantizer's name, signal-to-noise ratio in decibels, and share of crops with the float model's class."""
    samples = [prepared(model, crop) for crop in crops(CALIBRATION_PHOTOS, calibration)]
    unseen = [prepared(model, crop) for crop in crops(TEST_PHOTOS, tests)]
    with tempfile.TemporaryDirectory() as scratch:
        original, result = float_model(model, Path(scratch)), Path(scratch, "quantized.onnx")
        expected = logits_of(original, unseen)

        def scores() -> tuple[float, float]:
            actual = logits_of(result, unseen)
            return Closeness().add(actual, expected).decibels, float(np.mean(actual.argmax(1) == expected.argmax(1)))

        for method in ours:
            strop.quantize(original, samples, result, ranges=method)
            yield f"Strop, {method}", *scores()
        for method in theirs:
            quantize_with_onnx_runtime(original, samples, result, method)
            yield f"ONNX Runtime, {method}", *scores()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}; all by default")
    parser.add_argument("--calibration", type=int, default=48, help="crops to calibrate on")
    parser.add_argument("--tests", type=int, default=240, help="crops to compare on")
    parser.add_argument("--ours", nargs="*", default=["least-error"], help="Strop's ranges")
    parser.add_argument("--theirs", nargs="*", default=["MinMax"], choices=["MinMax", "Percentile", "Entropy"])
    asked = parser.parse_args()
    if unknown := set(asked.models) - MODELS.keys():
        parser.error(f"{sorted(unknown)} are not among {list(MODELS)}")
    logging.disable(logging.WARNING)
    print("| Model | Quantizer | Signal to noise | Same top class |\n|---|---|---|---|")
    for model in asked.models or MODELS:
        for name, decibels, top1 in compare(model, asked.calibration, asked.tests, asked.ours, asked.theirs):
            print(f"| {model} | {name} | {decibels:.1f} dB | {top1:.1%} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
