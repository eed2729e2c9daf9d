"""Each generated test runs on a few seeded files; TFLITE_SEEDS asks for more."""

import os

import pytest

from tests.tflite.files import File


@pytest.fixture(params=range(int(os.environ.get("TFLITE_SEEDS", "1"))))
def f(request):
    return File([request.param, *request.node.name.encode()])
