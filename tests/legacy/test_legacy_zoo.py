"""Real Caffe and TensorFlow models, against the answers stored with the zoo."""

import numpy as np
import pytest

import strop
from tests.support import relative_rms

FILES = [
    "lenet_mnist.caffemodel",
    "mtcnn_pnet.prototxt",
    "ultraface_rfb320_caffe.caffemodel",
    "wechat_qr_detect.caffemodel",
    "wechat_qr_sr.prototxt",
    "kws_ds_cnn_s.pb",
    "mobilenet_v1_0.25_128_features.pb",
    "simple_mnist.pb",
]


@pytest.mark.zoo
@pytest.mark.parametrize("backends", [("cpu", "reference"), ("reference",)], ids=lambda backends: backends[0])
@pytest.mark.parametrize("file", FILES)
def test_model_gives_the_stored_answers(zoo, file, backends):
    stored = np.load(zoo(f"expected/{file.rpartition('.')[0]}.npz"))
    feeds = {key.removeprefix("in:"): stored[key] for key in stored if key.startswith("in:")}
    results = strop.load(zoo(file), inputs=list(feeds), backends=backends).run(feeds)
    assert {f"out:{name}" for name in results} == {key for key in stored if key.startswith("out:")}
    for name, actual in results.items():
        assert relative_rms(actual, stored[f"out:{name}"]) < 1e-4
