"""The whole package on an emulated AArch64 Python, and the counting of instructions."""

import shutil
import subprocess

import pytest

from benchmarks import emulated, instructions
from tests.cpu.runners import require_qemu
from tests.runtime.models import affine
from tests.support import require

SCRIPT = """
import os, pickle, sys
import numpy as np
import strop
from strop.backends.cpu.targets import choose_target
from strop.examples import EXAMPLES
from tests.export.test_export import quantized_network
from tests.runtime.models import affine, layered, layered_answer

rng = np.random.default_rng(0)
codes = rng.integers(-128, 128, (1, 9, 9, 8), np.int8)
native, expected = (strop.compile(quantized_network(), backends=[name])(codes) for name in ("cpu", "reference"))
assert all(map(np.array_equal, native, expected))

pictures = rng.random((3, 1, 8, 8), np.float32)
expected = strop.load(EXAMPLES["digits"].model, backends=["reference"])(pictures)
for compiled_or_cached in range(2):
    digits = strop.load(EXAMPLES["digits"].model)
    assert {step.backend for step in digits.explain()} == {"cpu"}
    np.testing.assert_allclose(digits(pictures), expected, atol=1e-4)

x = rng.random((256, 256), np.float32)
model = pickle.loads(pickle.dumps(strop.compile(layered(), threads=3)))
assert all(np.array_equal(model(x), layered_answer(x)) for _ in range(30))
assert (np.float32([1e-30]) * np.float32(1e-10)).all(), "denormals are still flushed after a call"
print(os.uname().machine, choose_target(None).name)
"""


@pytest.mark.qemu
@pytest.mark.slow
@pytest.mark.parametrize(("core", "target"), [("cortex-a53", "neon"), ("cortex-a76", "neon-dot")])
def test_the_package_compiles_caches_and_threads(core, target):
    require_qemu()
    require(shutil.which("apt-get"), "takes its AArch64 Python from Debian")
    command = [*emulated.python(emulated.system_root(), core), "-c", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
    assert done.stdout.split() == ["aarch64", target], done.stderr


@pytest.mark.qemu
@pytest.mark.slow
def test_the_count_is_of_one_inference(tmp_path):
    require_qemu()
    plugin, counts = instructions.build_plugin(tmp_path), []
    for size in (40_000, 80_000):
        counts.append(instructions.total(instructions.count_strop(affine([size]), "cortex-a53", plugin, tmp_path)))
    assert 40_000 / 4 < counts[0] < 40_000 * 3  # Each four elements take a few instructions.
    assert counts[1] == pytest.approx(2 * counts[0], rel=0.02)
