import hashlib
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import report, work, zoo
from benchmarks.results import Race, Result
from strop.examples import EXAMPLES


@pytest.fixture
def empty_zoo(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_ZOO", str(tmp_path))
    monkeypatch.setitem(zoo._SOURCES, "test", lambda text: text.encode())
    for name, text in (("good.bin", "weights"), ("bad.bin", "<html>")):
        fields = {"source": {"kind": "test", "text": text}, "sha256": hashlib.sha256(b"weights").hexdigest()}
        monkeypatch.setitem(zoo.FILES, name, fields)
    return tmp_path


def test_only_a_download_with_the_right_checksum_is_kept(empty_zoo):
    assert zoo.fetch("good.bin").read_bytes() == b"weights"
    with pytest.raises(zoo.UnavailableError, match="SHA-256"):
        zoo.fetch("bad.bin")
    assert [path.name for path in empty_zoo.iterdir()] == ["good.bin"]


def test_every_model_has_a_source_a_licence_and_inputs():
    for entry in zoo.MODELS.values():
        for fields in (zoo.FILES[name] for name in (entry.file, *entry.needs)):
            assert fields["licence"] and ("sha256" in fields or fields["source"]["kind"] in ("resnet", "quantized"))
        assert [array.shape for array in entry.feeds().values()] == [tuple(spec.shape) for spec in entry.inputs]


def test_a_length_input_follows_its_sequence():
    feeds = zoo.MODELS["piper_ljspeech_medium"].feeds(length=9)
    assert feeds["input"].shape == (1, 9) and feeds["input_lengths"].tolist() == [9]


def test_multiply_adds_of_the_example():
    counted = work.multiply_adds(EXAMPLES["digits"].model, {"picture": np.zeros((2, 1, 8, 8), np.float32)})
    assert counted == 2 * (64 * 16 * 9 + 16 * 32 * 9 * 16 + 512 * 10)


def test_figures_table_and_chart(tmp_path):
    results = [
        Result("a<b", "float", 2, 1e6, {"strop": 0.002, "litert": 0.001, "openvino": 0.004}),
        Result("c", "quantized", 2, 1e6, {"strop": 0.001, "litert": 0.008}, {"openvino": "refused"}),
        Result("d", "float", 2, 1e6, {"litert": 0.001}, {"strop": "refused"}),
    ]
    versions = dict.fromkeys(["strop", "litert", "openvino"], "1")
    Race("race", "cpu", versions, {"float": 1e9, "quantized": 2e9}, results).save(tmp_path / "race.json")
    race = Race.load(tmp_path / "race.json")
    assert race.means(2) == pytest.approx({"all": 2, "quantized": 8, "float": 0.5})
    assert "| c | 1.00 | 8.00 | - | 8.00 | 25% |" in report.markdown(race)
    assert {"a<b", "0.50", "8.00"} <= set(ElementTree.fromstring(report.chart(race)).itertext())


@pytest.mark.zoo
def test_a_short_race(zoo, tmp_path):
    options = ["--engines", "strop", "onnxruntime", "--vary", "--rounds", "1", "--json", tmp_path / "race.json"]
    command = [sys.executable, "-m", "benchmarks.race", zoo("ppocr_cls_mobilenet_v3.onnx").name, *options]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    (result,) = Race.load(tmp_path / "race.json").results
    assert result.ratio > 0 and result.difference < 1e-4
