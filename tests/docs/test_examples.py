"""The scripts in examples/ give the right answers."""

import runpy
import sys
import wave

import numpy as np
import onnxruntime
import pytest

import strop
from tests.docs.pages import ROOT


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_the_built_network_finds_an_edge(example, tmp_path):
    assert example("build_network.py", tmp_path / "edges.onnx")[0] == "[[0. 0. 1. 1. 0. 0.]"
    slope = np.fromfunction(lambda n, y, x, c: 3 * y + 4 * x, (1, 4, 6, 1), dtype=np.float32)
    (edges,) = onnxruntime.InferenceSession(tmp_path / "edges.onnx").run(None, {"picture": slope})
    np.testing.assert_allclose(edges, np.full((1, 2, 4), 10))


def test_classify_reads_the_shipped_digit(example):
    assert example("classify.py")[0].endswith("  7")


@pytest.mark.zoo
def test_classify_knows_espresso(example, zoo):
    model, labels = zoo("mobilenet_v2_1.0_224_uint8.tflite"), zoo("imagenet_labels_1001.txt")
    assert example("classify.py", model, zoo("images/espresso.png"), "--labels", labels)[0].endswith("espresso")


@pytest.mark.zoo
def test_detect_finds_a_person(example, zoo, tmp_path):
    model, picture = zoo("ssd_mobilenet_v1_uint8.tflite"), zoo("images/grace_hopper.jpg")
    lines = example("detect.py", model, picture, tmp_path / "boxes.png", "--labels", zoo("coco_labels.txt"))
    assert "person" in [line.split()[1] for line in lines] and (tmp_path / "boxes.png").exists()


@pytest.mark.zoo
def test_embed_text_ranks_by_meaning(example, zoo):
    sentences = "The train leaves at noon.", "Knead the dough and let it rise.", "Stocks fell sharply."
    lines = example("embed_text.py", "How do I bake bread?", *sentences, "--model", zoo("minilm_l6_fp32.onnx"))
    assert lines[0].endswith(sentences[1])


@pytest.mark.zoo
def test_streamed_audio_agrees_with_onnx_runtime(zoo, tmp_path):
    script = runpy.run_path(str(ROOT / "examples/stream_audio.py"))
    time = np.arange(20 * 512) / 16000
    buzz = (sum(np.sin(2 * np.pi * k * (120 + 90 * time) * time) / k for k in range(1, 20)) * 6000).astype(np.int16)
    with wave.open(str(tmp_path / "buzz.wav"), "w") as recording:
        recording.setparams((2, 2, 16000, 0, "NONE", ""))
        recording.writeframes(buzz.repeat(2).tobytes())
    session, state, expected = onnxruntime.InferenceSession(zoo("silero_vad.onnx")), np.zeros((2, 1, 128), "f4"), []
    padded = np.pad(buzz / np.float32(32768), (64, 0))
    for start in range(0, len(buzz), 512):
        feeds = {"input": padded[None, start : start + 576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feeds)
        expected.append(probability.item())
    audio = script["chunks"](str(tmp_path / "buzz.wav"))
    found = list(script["speech_probabilities"](strop.load(zoo("silero_vad.onnx")), audio))
    np.testing.assert_allclose(found, expected, atol=1e-4)
