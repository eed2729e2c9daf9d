import numpy as np
import pytest

import strop
from strop.graph import InputError
from tests.cli.support import strop_command, strop_json

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox", "great white shark, man-eater"]
# Each file's class, and the place in which its scores put that class.
PLACES = [(0, 1), (0, 2), (1, 1), (2, 5), (3, 6), (4, 1), (5, 1), (6, 1)]


@pytest.fixture(scope="module")
def echo():
    g = strop.Builder()
    return g.build(g.mul(g.input("x", [1, 7]), 2))


def fill(folder, subfolders):
    for index, (own, place) in enumerate(PLACES):
        scores = np.zeros(7, np.float32)
        scores[(own + np.arange(1, place)) % 7] = 2
        scores[own] = 1
        (folder / subfolders[own]).mkdir(exist_ok=True)
        np.save(folder / subfolders[own] / f"item {index}.npy", scores)


@pytest.mark.parametrize(
    ("subfolders", "labels"),
    [
        (["Ant", *NAMES[1:6], "great_white_shark"], NAMES),
        ("0123456", NAMES),
        ("0123456", None),
        ("abcdefg", None),
        ([f"n0000000{index}" for index in range(7)], NAMES),
        ("6543210", list("6543210")),
    ],
)
def test_subfolders_tell_the_classes(subfolders, labels, echo, tmp_path):
    fill(tmp_path, subfolders)
    result = strop.accuracy(echo, tmp_path, labels=labels, backends=["reference"])
    assert (result.count, result.top1, result.top(2), result.top5) == (8, 5 / 8, 6 / 8, 7 / 8)
    assert sorted(mistake.rank for mistake in result.mistakes) == [2, 5, 6]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{name}\n"),
        ("", "item {index}.npy {own}\n"),
        ("\ufefffile,label\r\n", '"item {index}.npy","{name}"\r\n'),
        ("sep=;\nMy set\n;file;class\n", ";item {index}.npy;{own};\n\n"),
        ("", "item {index}.npy\t{name}\n"),
    ],
)
def test_a_file_tells_the_classes(header, row, echo, tmp_path):
    fill(tmp_path, "." * 7)
    rows = (row.format(index=index, own=own, name=NAMES[own]) for index, (own, _) in enumerate(PLACES))
    (tmp_path / "truth.csv").write_bytes((header + "".join(rows)).encode())
    result = strop.accuracy(echo, tmp_path, labels=NAMES, truth=tmp_path / "truth.csv", backends=["reference"])
    assert (result.top1, result.top5) == (5 / 8, 7 / 8)


@pytest.mark.parametrize(
    ("subfolders", "labels", "message"),
    [
        ("." * 7, None, "has no class"),
        ("aabbccd", None, "give the model's labels"),
        (["aunt", *NAMES[1:]], NAMES, r"\['aunt'\] are: they are not among the labels"),
        ("1234567", None, "numbered from 0 to 6"),
        ("0123456", NAMES[:3], "3 labels"),
    ],
)
def test_unclear_classes_are_refused(subfolders, labels, message, echo, tmp_path):
    fill(tmp_path, subfolders)
    with pytest.raises(InputError, match=message):
        strop.accuracy(echo, tmp_path, labels=labels, backends=["reference"])


def test_command_reports_files_that_it_leaves_out(echo, tmp_path):
    fill(tmp_path, "0123456")
    strop.save(echo, tmp_path / "echo.onnx")
    assert strop_json("accuracy", tmp_path / "echo.onnx", tmp_path)["top5"] == 7 / 8
    (tmp_path / "0" / "cut.npy").write_bytes(b"\x93NUM")
    code, out, err = strop_command("accuracy", tmp_path / "echo.onnx", tmp_path, "--mistakes")
    assert code == 1 and "62.50%" in out and "item 4.npy" in out and "cut.npy" in err
