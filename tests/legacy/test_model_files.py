"""The shared front: telling formats, naming what is not a model, finding other files, and saving."""

import contextlib
import gzip
import io
import tarfile
import zipfile

import numpy as np
import pytest

import strop
from strop.formats import Source, replace_file
from strop.graph import InputError, ModelError
from tests.legacy.models import Frozen, caffe_binary, caffe_inputs, caffe_layer, run
from tests.support import relative_rms

IMAGE = np.ones((1, 4, 4, 4), np.float32)


def frozen():
    model = Frozen()
    model.placeholder("x", IMAGE.shape)
    model.add("Conv2D", "conv", "x", IMAGE[0, :2, None], strides=[1, 1, 1, 1], padding="SAME")
    model.add("MaxPool", "pool", "conv", ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID")
    model.add("Softmax", "y", model.add("Reshape", "flat", "pool", [1, -1]))
    return model


def caffe():
    text = caffe_inputs(x=IMAGE.shape) + caffe_layer(
        "Convolution", "convolution_param { num_output: 1 kernel_size: 2 }"
    )
    text += caffe_layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "y", "z")
    return caffe_binary(text + caffe_layer("Softmax", "", "z", "z", "soft"), y=[IMAGE[:, :, :2, :2], [1]])


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model.pb", frozen().binary())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>", "HTML"),
        (zipped(), "zip archive"),
        (gzip.compress(b"model"), "gzip archive"),
        (tarfile.TarInfo("model.pb").tobuf(), "tar archive"),
        (frozen().binary()[:-20], "cut-off TensorFlow"),
        (frozen().text()[:-20], "cut off"),
        (caffe()[:-5], "cut-off Caffe"),
        (b"Entry not found", "starts with b'Entry not found'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=rf"model\.onnx .*{message}"):
        strop.read(tmp_path / "model.onnx")


def test_missing_files_and_folders_are_named(tmp_path):
    for path, message in ((tmp_path / "absent.pb", "no such file"), (tmp_path, "is a folder")):
        with pytest.raises(ModelError, match=message):
            strop.read(path)
    with pytest.raises(InputError, match="path or as bytes"):
        strop.read(3)


def test_content_decides_the_format(tmp_path):
    for data, kind in ((frozen().binary(), "tensorflow"), (frozen().text(), "tensorflow"), (caffe(), "caffe")):
        (tmp_path / "model.tflite").write_bytes(data)
        assert strop.read(tmp_path / "model.tflite").metadata["format"] == kind


def test_other_files_stay_inside_the_models_folder(tmp_path):
    (home := tmp_path / "home").mkdir()
    for path in (home / "model", home / "weights", tmp_path / "outside"):
        path.write_text("data")
    (home / "link").symlink_to(tmp_path / "outside")
    source = Source.open(home / "model")
    for name in ("../outside", str(tmp_path / "outside"), "link"):
        with pytest.raises(ModelError, match="outside the model's folder"):
            source.beside(name)
    assert [source.beside("weights")] == source.files == [home / "weights"]


def test_hub_addresses_fetch_the_model_and_its_other_file(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    from huggingface_hub.errors import EntryNotFoundError

    def download(repository, file, revision):
        assert (repository, revision) == ("owner/repo", "v1")
        if not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        return str(tmp_path / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    (tmp_path / "net.caffemodel").write_bytes(caffe())
    assert list(strop.read("hf://owner/repo@v1/net.caffemodel").outputs) == ["z"]
    (tmp_path / "deploy.prototxt").write_text(caffe_inputs(x=(1,)) + caffe_layer("ReLU"))
    assert strop.read("hf://owner/repo@v1/net.caffemodel").metadata["files"] == [str(tmp_path / "deploy.prototxt")]
    with pytest.raises(ModelError, match="cannot be downloaded"):
        strop.read("hf://owner/repo@v1/absent.onnx")
    with pytest.raises(InputError, match="hf://owner/repo/file"):
        strop.read("hf://owner/repo")


@pytest.mark.parametrize("data", [frozen().binary(), frozen().text(), caffe()], ids=["pb", "pbtxt", "caffemodel"])
def test_a_corrupted_file_gives_a_graph_or_an_error_of_ours(data):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(150):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        refused += 1
        with contextlib.suppress(strop.StropError):
            strop.read(damaged.tobytes())
            refused -= 1
    assert refused > 30


def test_a_file_is_replaced_only_by_a_complete_one(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    path.chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fail)
        with pytest.raises(InputError, match="No space left"):
            replace_file(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    replace_file(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize("name", ["model.onnx", "model.armnn"])
def test_a_saved_graph_reads_back(tmp_path, name):
    x = np.random.default_rng(0).random(IMAGE.shape, np.float32)
    for graph in map(strop.read, (frozen().binary(), caffe())):
        strop.save(graph, tmp_path / name)
        (actual,), (expected,) = (run(version, x=x).values() for version in (strop.read(tmp_path / name), graph))
        assert relative_rms(actual, expected) < 1e-5
    with pytest.raises(InputError, match=r"\.onnx or \.armnn"):
        strop.save(graph, tmp_path / "model.pb")
