"""How a Caffe model's files are paired, and how its layers are wired."""

import numpy as np
import pytest

import strop
from strop.graph import ModelError, UnsupportedError
from tests.legacy.models import caffe_binary, caffe_inputs, caffe_layer, run, write_caffe

X = np.array([[1, -2]], np.float32)
WEIGHTS = [np.array([[1, 1], [3, 0], [0, 1]]), np.array([0, 1, 0])]
DENSE = caffe_layer("InnerProduct", "inner_product_param { num_output: 3 }", name="fc")
DEPLOY = caffe_inputs(x=(1, 2)) + DENSE + caffe_layer("ReLU", bottoms="y", name="relu")
OLD = """input: "x" input_dim: 1 input_dim: 2 input_dim: 1 input_dim: 1
layers { name: "fc" type: INNER_PRODUCT bottom: "x" top: "y" blobs_lr: 1 inner_product_param { num_output: 3 } }
layers { name: "relu" type: RELU bottom: "y" top: "y" }"""
TRAINING = (
    caffe_layer("Data", "include { phase: TRAIN }", (), ("x", "label"))
    + DENSE
    + caffe_layer("Split", "", "y", ("y_0", "y_1"), name="y_fc_0_split")
    + caffe_layer("Accuracy", "", ("y_0", "label"), ("accuracy",))
    + caffe_layer("SoftmaxWithLoss", "", ("y_1", "label"), ("loss",))
)


def result(source, x=X, **options):
    return {name: array.ravel().tolist() for name, array in run(strop.read(source, **options), x=x).items()}


@pytest.mark.parametrize(
    "names",
    [("a.prototxt", "a.caffemodel"), ("deploy.prototxt", "b.caffemodel"), ("c_deploy.prototxt", "c.caffemodel")],
)
def test_either_file_names_the_model(tmp_path, names):
    text, weights = (tmp_path / name for name in names)
    text.write_text(DEPLOY)
    weights.write_bytes(caffe_binary(TRAINING, fc=WEIGHTS))
    (tmp_path / "solver.prototxt").write_text("base_lr: 0.1")
    for given, other in ((text, weights), (weights, text)):
        assert result(given) == {"y": [0, 4, 0]}
        assert strop.read(given).metadata["files"] == [str(other)]


def test_another_models_description_is_not_used(tmp_path):
    (tmp_path / "other.prototxt").write_text(DEPLOY.replace('"fc"', '"dense"'))
    (tmp_path / "net.caffemodel").write_bytes(caffe_binary(TRAINING, fc=WEIGHTS))
    assert result(tmp_path / "net.caffemodel") == {"y": [-1, 4, -2]}
    with pytest.raises(ModelError, match=r"'dense'.*blobs"):
        strop.read(tmp_path / "other.prototxt")


def test_a_description_without_weights_says_so(tmp_path):
    (tmp_path / "net.prototxt").write_text(DEPLOY)
    with pytest.raises(ModelError, match=r"no weights for 'fc'.*net\.caffemodel"):
        strop.read(tmp_path / "net.prototxt")
    (tmp_path / "net.caffemodel").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"net\.caffemodel is a Git LFS pointer"):
        strop.read(tmp_path / "net.prototxt")


@pytest.mark.parametrize("trained", [OLD, DEPLOY])
@pytest.mark.parametrize("described", [OLD, DEPLOY])
def test_old_and_new_forms_mix(tmp_path, described, trained):
    text, weights = write_caffe(tmp_path, trained, fc=WEIGHTS)
    text.write_text(described)
    assert result(text, X.reshape(1, 2, 1, 1) if described is OLD else X) == {"y": [0, 4, 0]}
    assert result(weights.read_bytes(), X.reshape(1, 2, 1, 1) if trained is OLD else X) == {"y": [0, 4, 0]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_as_editors_save_it(tmp_path, encoding):
    text, _ = write_caffe(tmp_path, DEPLOY, fc=WEIGHTS)
    text.write_bytes(f"# réseau: node {{\n\n{DEPLOY}# end".replace("\n", "\r\n").encode(encoding))
    assert result(text) == {"y": [0, 4, 0]}


def test_a_layers_name_reaches_the_blob_before_an_in_place_layer():
    model = caffe_binary(DEPLOY, fc=WEIGHTS)
    assert result(model, outputs=["fc", "y"]) == {"fc": [-1, 4, -2], "y": [0, 4, 0]}
    tail = strop.read(model, inputs=["fc"])
    assert {name: value.shape for name, value in tail.inputs.items()} == {"fc": (1, 3)}


def test_rules_leave_out_training_layers():
    text = caffe_inputs(x=(1, 2)) + caffe_layer("AbsVal", "exclude { phase: TRAIN }")
    text += caffe_layer("Noise", "include { phase: TRAIN }", "y") + caffe_layer("Noise", 'include { stage: "a" }', "y")
    assert result(text.encode()) == {"y": [1, 2]}


def test_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(ModelError, match=r"'fc'.*\[3, 2\], got 6 as \[2, 3\]"):
        strop.read(caffe_binary(DEPLOY, fc=[WEIGHTS[0].T, WEIGHTS[1]]))


def test_an_unknown_layer_runs_once_registered():
    text = caffe_inputs(x=(1, 2)) + caffe_layer("Stretch", "stretch_param { by: 2.5 shift: [1, 2] mode: UP }")
    with pytest.raises(UnsupportedError, match=r"Stretch \(in 'y'\)"):
        strop.read(text.encode())
    strop.register_op("Stretch", lambda x, by, shift, mode: x * by + shift if mode == "UP" else x)
    assert result(text.encode()) == {"y": [3.5, -3]}
