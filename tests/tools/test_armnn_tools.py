"""ArmnnQuantizer, ImageTensorGenerator and ModelAccuracyTool."""

import numpy as np
import pytest
from PIL import Image

import strop
from strop.cli.armnn import accuracy_tool, image_tensor_generator, quantizer
from strop.tools.tensors import from_real, to_real
from tests.support import relative_rms
from tests.tools.networks import classifier, pictures

PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 15


def call(tool, *arguments):
    with pytest.raises(SystemExit) as stopped:
        tool.main([str(argument) for argument in arguments])
    return stopped.value.code or 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-f tflite", PIXELS / 127.5 - 1),
        ("-f tensorflow -z int", PIXELS.astype(int) - 128),
        ("-f tflite -z qasymm8 -l NCHW", PIXELS.transpose(2, 0, 1)),
        ("--model-format caffe --output-type float", PIXELS),
        ("-f caffe --new-height 1", PIXELS.mean(0)),
    ],
)
def test_image_tensor_generator(flags, expected, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "in.png")
    arguments = "-i", tmp_path / "in.png", "-o", tmp_path / "out.raw", *flags.split()
    assert call(image_tensor_generator, *arguments) == 0
    tolerance = 0.5 if "--new" in flags else 1e-6
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out.raw"), expected.ravel(), atol=tolerance)
    assert call(image_tensor_generator, *arguments) == 1


@pytest.fixture
def quantize(tmp_path):
    strop.save(classifier(), tmp_path / "float.armnn")
    for index, picture in enumerate(pictures(8)):
        np.savetxt(tmp_path / f"{index}.raw", picture.reshape(1, -1))
    (tmp_path / "list.csv").write_text("".join(f"{index}, 0, {index}.raw\n" for index in range(8)))
    return lambda *flags: call(quantizer, "-f", tmp_path / "float.armnn", "-d", tmp_path, "-o", "out", *flags)


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [("", np.uint8), ("-p", np.float32), ("-s QAsymmS8", np.int8), ("-s QSymmS8", np.int8), ("-s QSymm16", np.int16)],
)
def test_quantizer(flags, dtype, quantize, tmp_path):
    assert quantize("-c", tmp_path / "list.csv", *flags.split()) == 0
    model, x = strop.load(tmp_path / "out", backends=["reference"]), pictures(8)[:1]
    (given,), (taken,) = model.inputs, model.outputs
    assert given.dtype == taken.dtype == dtype
    if not flags:
        assert given.quantization.scale == pytest.approx(np.ptp(pictures(8)) / 255)
    if "QSymm" in flags:
        assert given.quantization.zero_point == 0
    expected = strop.compile(classifier(), backends=["reference"])(x)
    assert relative_rms(to_real(model(from_real(x, given)), taken), expected) < 0.02


def test_quantizer_guesses_ranges_without_a_list_and_overwrites_nothing(quantize, tmp_path, capsys):
    assert quantize() == 0
    assert "fixed guesses" in capsys.readouterr().err
    assert strop.read(tmp_path / "out").inputs["image"].quantization.scale == pytest.approx(30 / 255)
    assert quantize() == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [("0, 7, 0.raw", "binding id 7"), ("0, 0", "line 1"), ("0, 0, gone.raw", "gone.raw"), ("", "lists no files")],
)
def test_quantizer_refuses_a_bad_list(rows, message, quantize, tmp_path, capsys):
    (tmp_path / "list.csv").write_text(rows)
    assert quantize("-c", tmp_path / "list.csv") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("flags", "top1"), [("", "75"), ("-r 3:4", "50"), ("-r 2:0 -b skip.txt", "100")])
def test_accuracy_tool(flags, top1, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = strop.Builder()
    strop.save(g.build({"colour": g.reduce("mean", g.input("image", [1, 4, 4, 3]), (1, 2))}), "model.armnn")
    for index, colour in enumerate(["red", "lime", "blue", "#ff8000"]):
        Image.new("RGB", (9, 9), colour).save(f"{index}.PNG")
    (tmp_path / "labels.txt").write_text("0:red, scarlet\n1:green\n2:blue, azure\n")
    (tmp_path / "truth.txt").write_text("scarlet\ngreen\nblue\ngreen\n")
    (tmp_path / "skip.txt").write_text("4\n")
    fixed = "-m model.armnn -f tflite -i image -o colour -d . -p labels.txt -v truth.txt -c CpuAcc CpuRef"
    assert call(accuracy_tool, *fixed.split(), *flags.split()) == 0
    assert capsys.readouterr().out.splitlines()[:2] == [f"Top 1 Accuracy: {top1}%", "Top 2 Accuracy: 100%"]
