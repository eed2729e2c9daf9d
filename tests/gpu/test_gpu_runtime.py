"""The gpu backend as users meet it: fallback, shapes, state, devices, memory, the cache, tuning and forks."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest

import strop
from benchmarks import gpu as benchmark
from strop.backends import cache
from strop.backends.gpu import MALI_LIKE, GpuBackend, backend, driver, list_devices, tuning
from strop.graph import InputError, RunError, UnsupportedError
from strop.ops import Builder
from strop.ops.indexing import TopK
from tests.cli.support import strop_command, strop_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]

X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
PROLOGUE = """
import os, numpy as np, strop
g = strop.Builder()
graph, x = g.build(g.relu(g.input("x", (2,)))), np.float32([-1, 2])
"""


def _doubling(shape=X.shape):
    g = Builder()
    return g.build(g.mul(g.input("x", shape), 2))


def _with_device(**changes):
    chosen = GpuBackend()
    chosen.device = replace(chosen.device, **changes)
    return chosen


def _printed_by(script, **variables):
    arguments = [sys.executable, "-c", PROLOGUE + script]
    return subprocess.run(
        arguments, env=os.environ | variables, capture_output=True, text=True, check=True, timeout=120
    ).stdout


def test_a_declined_layer_runs_elsewhere_with_copies_only_at_its_borders():
    g = Builder()
    shares = g.softmax(g.matmul(g.input("x", X.shape), g.constant(X.T / 9)))
    graph = g.build(g.mul(g.apply_all(TopK(1, 2), [shares])[0], 3))
    model = strop.compile(graph, backends=("gpu", "cpu", "reference"))
    np.testing.assert_allclose(model(X), strop.compile(graph, backends="reference")(X), rtol=1e-5)
    before, after = (["copy to device", *kernels, "copy from device"] for kernels in (["MatMul", "Softmax"], ["Mul"]))
    assert [step.kernel for step in model.explain() if step.backend == "gpu"] == before + after
    (other,) = (step for step in model.explain() if step.backend != "gpu")
    assert other.declined.startswith("gpu: there is no kernel for TopK")


def test_every_step_is_timed():
    graph = _doubling((500, 400))
    executable = GpuBackend().compile(graph)
    seconds = np.zeros(len(executable.steps))
    executable.time([np.ones((500, 400), np.float32)], {}, seconds)
    assert len(seconds) == 3 and (seconds > 0).all()


def test_recent_shapes_are_compiled_once(monkeypatch):
    sources, build = [], driver.build
    monkeypatch.setattr(backend, "MOST_SHAPES", 2)
    monkeypatch.setattr(driver, "build", lambda device, source: sources.append(source) or build(device, source))
    model = strop.compile(_doubling(("n", 4)), backends="gpu")
    counts = []
    for rows in (3, 2, 3, 1, 3, 2):
        np.testing.assert_array_equal(model(X[:rows]), 2 * X[:rows])
        counts.append(len(sources))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_state_is_kept_for_each_stream():
    g = Builder()
    total = g.state(g.constant(np.zeros_like(X)))
    total.next = g.add(total.current, g.input("x", X.shape))
    model = strop.compile(g.build(g.mul(total.next, 2)), backends="gpu")
    first, second, apart = model(X), model(X), model.stream()(X)
    np.testing.assert_array_equal([first, second, apart], [2 * X, 4 * X, 2 * X])


def test_a_call_after_a_bad_index_is_right():
    g = Builder()
    model = strop.compile(g.build(g.gather(g.constant(X), g.input("at", (1,), np.int64))), backends="gpu")
    with pytest.raises(RunError, match="outside an axis of 3"):
        model(np.array([7]))
    np.testing.assert_array_equal(model(np.array([-1])), X[-1:])


def test_threads_and_pickles_share_a_model():
    model = pickle.loads(pickle.dumps(strop.compile(_doubling(), backends=[GpuBackend(record=MALI_LIKE)])))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, [X + offset for offset in range(50)]))
    np.testing.assert_array_equal(results, [2 * (X + offset) for offset in range(50)])


def test_devices_are_listed_and_chosen(device):
    assert device in list_devices()
    for wanted in (device.index, str(device.index), device.name[1:].upper()):
        assert strop.compile(_doubling(), backends="gpu", device=wanted).explain()[1].backend == "gpu"
    for wanted in (99, "no such thing"):
        with pytest.raises(InputError, match=f"there is no OpenCL device {wanted!r}.* 0: "):
            strop.compile(_doubling(), backends=("gpu", "reference"), device=wanted)
    assert [entry["name"] for entry in strop_json("devices") if entry["chosen"]] == [device.name]
    assert device.name in strop_command("devices")[1]


@pytest.mark.parametrize("missing", ["driver", "pyopencl"])
def test_without_opencl_the_next_backend_runs_or_the_error_says_why(missing, tmp_path):
    script = """
model = strop.compile(graph, backends=("gpu", "reference"))
print(model(x), model.explain()[0].declined)
try:
    strop.compile(graph, backends="gpu")
except strop.StropError as error:
    print(error)
"""
    if missing == "pyopencl":
        printed, reason = _printed_by("import sys; sys.modules['pyopencl'] = None" + script), "its 'gpu' extra"
    else:
        printed, reason = _printed_by(script, OCL_ICD_VENDORS=str(tmp_path)), "no OpenCL driver is installed"
    assert printed.startswith("[0. 2.] gpu: ") and printed.count(reason) == 2


def test_too_little_device_memory():
    model = strop.compile(_doubling(), backends=[_with_device(largest_buffer=40), "reference"])
    assert "larger than the device's largest buffer, 40 bytes" in model.explain()[0].declined
    with pytest.raises(UnsupportedError, match=r"needs \d+ bytes of device memory.* has 100,"):
        strop.compile(_doubling(), backends=[_with_device(memory=100)])
    model = strop.compile(_doubling(("n", 4)), backends=[_with_device(largest_buffer=1000)])
    with pytest.raises(UnsupportedError, match="use a smaller input"):
        model(np.zeros((100, 4), np.float32))
    np.testing.assert_array_equal(model(X), 2 * X)


def test_use_after_a_fork_is_an_error():
    script = """
model = strop.compile(graph, backends="gpu")
model(x)
if os.fork() == 0:
    for use in (lambda: model(x), lambda: strop.compile(graph, backends=("gpu", "reference"))):
        try:
            use()
        except strop.StropError as error:
            print(error)
else:
    os.wait()
    print(model(x))
"""
    printed = _printed_by(script)
    assert printed.count("before this process was forked") == 2 and printed.endswith("[0. 2.]\n")


def test_compiled_programs_are_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("STROP_CACHE", str(tmp_path))
    stored, store = [], cache.store
    monkeypatch.setattr(cache, "store", lambda key, binary: stored.append(key) or store(key, binary))

    def run():
        model = strop.compile(_doubling(), backends=[_with_device(platform="one without a cache of its own")])
        np.testing.assert_array_equal(model(X), 2 * X)
        return len(stored)

    assert [run(), run()] == [1, 1]
    store(stored[0], b"what another driver wrote")
    assert run() == 2


def test_tuning_keeps_the_fastest_record(device, monkeypatch, tmp_path):
    monkeypatch.setenv("STROP_CACHE", str(tmp_path))
    assert tuning._seconds(_doubling((500, 400)), device, MALI_LIKE) > 0
    best = {"width": 2, "rows": 4, "vectors": 3, "depth": 2, "group": 32, "chunk": 4}
    monkeypatch.setattr(tuning, "_seconds", lambda _, __, record: 1 + len(best.items() - asdict(record).items()))
    assert [entry["record"] for entry in strop_json("devices", "--tune") if entry["chosen"]] == [best]
    assert asdict(backend.record_for(device)) == best
    graph, x = tuning._sample_network(), np.random.default_rng(0).random((1, 48, 48, 96), np.float32)
    actual, expected = (strop.compile(graph, backends=name)(x) for name in ("gpu", "reference"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_bad_record_is_refused():
    with pytest.raises(InputError, match=r"width must be one of \(1, 2, 4, 8, 16\), got 3"):
        replace(MALI_LIKE, width=3)


def test_the_benchmark_measures_a_peak(device):
    assert all(1e8 < rate < 1e15 for rate in benchmark.device_peak(device).values())
