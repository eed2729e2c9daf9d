import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strop.graph import InputError
from strop.runtime import TensorInfo
from strop.tools.inputs import InputReader, list_samples, read_numbers
from strop.tools.labels import match_labels, read_labels, top_classes
from strop.tools.tensors import random_feeds

A = TensorInfo("a", ("n", 3), np.dtype(np.float32), None)
B = TensorInfo("b:0", (1, 2), np.dtype(np.int64), None)
VALUES = {"a": np.array([[1, 2, 3]], np.float32), "b:0": np.array([[4, 2**62 + 1]])}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, content):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    "text",
    [
        "cat\nsea lion\ndog\n",
        "\ufeffcat\r\nsea lion\r\ndog",
        "cat\rsea lion\rdog\r",
        "\ncat  \n\n sea lion\n\t\ndog\n\n",
        "cat, sea lion, dog\n",
        "cat;sea lion;dog;",
        "cat\tsea lion\tdog",
        '"cat"\n"sea lion"\n"dog"',
        "0 cat\n1  sea lion\n2\tdog",
        "2: dog\n0: cat\n1: sea lion",
        '0,cat\n1,"sea lion"\n2,dog',
    ],
)
def test_label_files_read_the_same_however_saved(text):
    assert read_labels(written("labels.txt", text)) == ["cat", "sea lion", "dog"]


@pytest.mark.parametrize("text", ['["a", "b"]', '{"1": "b", "0": "a"}', '{"id2label": {"0": "a", "1": "b"}}'])
def test_json_labels(text):
    assert read_labels(written("labels.json", text)) == ["a", "b"]


@pytest.mark.parametrize(
    "names", [["1 euro", "2 euro"], ["0", "1"], ["tench, Tinca tinca", "goldfish"], ["5 a", "6 b"]]
)
def test_numbers_and_commas_inside_names_stay(names):
    assert read_labels(written("labels.txt", "\n".join(names))) == names


def test_gaps_in_class_numbers_keep_later_names_in_place():
    assert read_labels(written("labels.txt", "0 a\n3 b")) == ["a", "1", "2", "b"]


def test_labels_must_match_the_classes_but_for_a_background():
    names = [f"class {index}" for index in range(1000)]
    assert match_labels(["background", *names], 1000) == names
    assert match_labels(names, 1001)[1:] == names
    with pytest.raises(InputError, match="3 labels, but the model scores 2"):
        match_labels(["a", "b", "c"], 2)


def test_top_classes_of_unsigned_scores():
    best = top_classes(np.array([0, 200, 7, 200], np.uint8), list("abcd"), 3)
    assert [(one.label, one.score) for one in best] == [("b", 200), ("d", 200), ("c", 7)]


@given(
    st.lists(st.floats(width=32, allow_nan=False), max_size=9),
    st.sampled_from([" ", ",", ", ", ";", "\t", "\r\n", "\n\n", ":"]),
    st.sampled_from(["", "\ufeff"]),
)
def test_numbers_read_the_same_however_saved(values, separator, mark):
    text = mark + separator.join(map(repr, values)) + separator
    assert read_numbers(written("x.txt", text), np.float32).tolist() == values


@pytest.mark.parametrize(
    ("content", "dtype", "message"),
    [
        ("1 2.5", np.uint8, "2.5 is not a whole number"),
        ("1 300", np.uint8, "300"),
        ("1 two", np.float32, "two"),
        ('"1,000.5",2', np.float32, "one number or two"),
        ("1,5;2,5", np.float32, "decimals with a point"),
        ("1 2".encode("utf-16"), np.float32, "UTF-8"),
    ],
)
def test_numbers_that_would_change_meaning_are_refused(content, dtype, message):
    with pytest.raises(InputError, match=message):
        read_numbers(written("x.txt", content), dtype)


@pytest.mark.parametrize(
    "sources",
    [("a.npy", "b.txt"), ("b:0=b.txt", "a.raw"), ("both.npz",), ("unnamed.npz",), ("b:0=both.npz", "a=item.npy")],
)
def test_every_way_to_give_inputs(sources):
    np.save("a.npy", VALUES["a"])
    np.save("item.npy", VALUES["a"][0])
    VALUES["a"].tofile("a.raw")
    written("b.txt", f"4.0 {2**62 + 1}")
    np.savez("both.npz", expected=np.zeros(1), **VALUES)
    np.savez("unnamed.npz", *VALUES.values())
    feeds = InputReader([A, B]).read(*sources)
    assert list(feeds) == list(VALUES)
    for name, array in feeds.items():
        np.testing.assert_array_equal(array, VALUES[name], strict=True)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (("a.npy",), "no value for input 'b:0'"),
        (("a.npy",) * 3, "one file too many"),
        (("c=a.npy",), "'c' is not among the inputs"),
        (("missing.npy",), "No such file"),
        (("short.txt",), "holds 2 values.*a multiple of 3"),
        (("other.npz",), r"holds \['c', 'd'\]"),
        (("objects.npy",), "cannot read"),
        (("cut.npz",), "cannot read"),
    ],
)
def test_bad_inputs_are_named(sources, message):
    np.save("a.npy", VALUES["a"])
    np.save("objects.npy", np.array([{}]))
    np.savez("other.npz", c=1, d=2)
    written("short.txt", "1 2")
    written("cut.npz", b"PK\3\4")
    with pytest.raises(InputError, match=message):
        InputReader([A, B]).read(*sources)


def test_samples_are_listed_in_order_without_clutter(tmp_path):
    for name in ("b/2.JPG", "b/._2.JPG", "a.npy", "notes.txt", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [path.as_posix() for path in list_samples(".")] == ["a.npy", "b/2.JPG"]
    with pytest.raises(InputError, match="cannot list"):
        list_samples("missing")


def test_stand_in_values_settle_a_batch_but_ask_for_other_sizes():
    assert random_feeds([A, B])["a"].shape == (1, 3)
    with pytest.raises(InputError, match="--shape ids=1,N"):
        random_feeds([TensorInfo("ids", ("n", "length"), np.dtype(np.int64), None)])
