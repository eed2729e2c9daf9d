"""ExecuteNetwork and ArmnnConverter."""

import json
import re
import shlex

import numpy as np
import pytest

import strop
from strop.cli.armnn import converter, execute_network
from strop.examples import EXAMPLES
from strop.graph import Encoding, Quantization
from strop.ops import Builder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds a model with `total = a + b` in float and `codes = q * 2` in steps of 0.5."""
    monkeypatch.chdir(tmp_path)
    g, steps = Builder(), Quantization(0.5, 10)
    a, b, q = g.input("a", (1, 2)), g.input("b", (1, 2)), g.input("q", (2,), np.uint8, steps)
    strop.save(g.build({"total": g.add(a, b), "codes": g.add(q, q, out=Encoding(np.uint8, steps))}), "model.armnn")
    for name, text in {"a.raw": "1.5,\t-2\r\n", "b.txt": "\ufeff0.1:1e1", "q": "12 9", "reals": "1 -0.5"}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def call(capfd):
    def run(line, tool=execute_network):
        with pytest.raises(SystemExit) as outcome:
            tool.main(shlex.split(line))
        return outcome.value.code, *capfd.readouterr()

    return run


RUN = "-m model.armnn -d a.raw,b.txt,q"


def test_original_flags(call, folder):
    flags = "-c CpuAcc CpuRef -f armnn-binary -i a,b,q -o total,codes -y float,float,qasymm8 -z float,qasymm8"
    code, out, _ = call(f"{RUN} {flags} -s 1,2:1,2:2 -w total.txt,codes.npy -v -r 1000")
    assert (code, out.splitlines()[:2]) == (0, ["total: 1.600000 8.000000 ", "codes: 14 8 "])
    assert re.search(r"^Info: Inference time: \d+\.\d\d ms$", out, re.MULTILINE)
    assert (folder / "total.txt").read_text() == "1.6 8.0 "
    assert np.load("codes.npy").tolist() == [14, 8]
    assert (folder / "model.dot").exists()
    assert call(f"{RUN} -C total.txt,codes.npy -B CpuRef")[1].count("root mean square error: 0\n") == 4


def test_quantizing_and_dequantizing(call):
    assert "codes: 2.000000 -1.000000 \n" in call("-m model.armnn -i q -o codes -d reals -q -l")[1]


def test_iterations_and_profile(call):
    out = call("-m model.armnn -N -I 3 -e -h")[1]
    assert out.count("Inference time") == 3
    assert "total" not in out
    assert (
        len(json.loads(out[out.index("{") :])["ArmNN"]["inference_measurements_#1"]["Wall clock time_#1"]["raw"]) == 3
    )


@pytest.mark.slow
def test_cases_file(call, folder):
    (folder / "cases.csv").write_text('-m,model.armnn,-o,total,-d,"a.raw,a.raw"\n\n-m model.armnn -o codes -d q\n')
    code, out, _ = call("-t cases.csv -n")
    assert (code, re.findall("^[tc].*", out, re.MULTILINE)) == (0, ["total: 3.000000 -4.000000 ", "codes: 14 8 "])


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (f"{RUN} -a --tuning-level=2", 2, "-a has no meaning(.|\n)*--tuning-level has no meaning"),
        (f"{RUN} -T tflite", 2, "--tflite-executor"),
        (f"{RUN} -f caffe-binary", 1, "Arm NN's format"),
        (f"{RUN} -c EthosNAcc", 1, "EthosNAcc"),
        (f"{RUN} -y float,int,qasymm8", 1, "'int' does not fit 'b'"),
        (f"{RUN} -r 1e-9", 1, "threshold"),
        ("-m model.armnn -d a.raw", 1, "1 entries"),
        ("-m model.armnn -d a.raw,b.txt,reals", 1, "reals does not hold uint8"),
        ("-m model.armnn -o totl", 1, "similar are 'total'"),
    ],
)
def test_refusals(call, flags, code, message):
    outcome, _, errors = call(flags)
    assert outcome == code
    assert re.search(message, errors)
    assert "fault in Strop" not in errors


def test_converter(call):
    assert call("-f armnn-binary -m model.armnn -i a b -s 3,2 1,2 -o total -p part.bin", converter)[0] == 0
    assert strop.load("part.bin")(np.ones((3, 2), "f"), np.ones((1, 2), "f")).tolist() == [[2, 2]] * 3
    assert call("-m model.armnn -p model.armnn", converter)[0] == 1
    path = EXAMPLES["digits"].model
    assert call(f"-f onnx-binary -m {shlex.quote(str(path))} -p digits.armnn", converter)[0] == 0
    image = np.random.default_rng(0).random((copy := strop.load("digits.armnn")).inputs[0].shape, np.float32)
    np.testing.assert_allclose(copy(image), strop.load(path)(image), atol=1e-5)
