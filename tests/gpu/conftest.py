"""These tests run on the default OpenCL device: a GPU if there is one, and otherwise PoCL."""

import os

import pytest

from strop.backends.gpu.devices import NoDeviceError, choose_device
from tests.support import require

os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", "2")
os.environ.setdefault("POCL_CPU_MAX_CU_COUNT", "2")
os.environ["POCL_SIGFPE_HANDLER"] = "0"  # It would hide a division fault, anywhere in the process.


@pytest.fixture(scope="session")
def device():
    try:
        return choose_device()
    except NoDeviceError as error:
        return require(False, str(error))
