"""Trials fork from the test's process and cap themselves in ways that only Linux has."""

import sys

import numpy as np
import pytest

import strop
from tests.onnx_format.support import one_node


@pytest.fixture(scope="session")
def warm():
    """Workers start with the compiler imported, so that its loading does not count against their caps."""
    if sys.platform != "linux":
        pytest.skip("the caps on memory and time need Linux")
    strop.load(one_node("Relu", [np.ones(2, np.float32)])[0], cache=False)
