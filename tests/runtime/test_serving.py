"""Threads, fork, pickle, Ctrl-C, idling, and memory over time."""

import copy
import os
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import strop
from strop.backends import cache
from strop.backends.cpu.native import system
from strop.graph import ModelError, RunError
from tests.runtime.models import accumulator, affine, countdown, layered, layered_answer, run_script, write_onnx

RNG = np.random.default_rng(0)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("calls", [40, pytest.param(1250, marks=pytest.mark.slow)])
def test_eight_threads_get_every_result_right(calls):
    model = strop.compile(layered(192), threads=3)

    def serve(seed):
        x = np.random.default_rng(seed).random((192, 192), np.float32)
        expected = layered_answer(x)
        return all(np.array_equal(model(x), expected) for _ in range(calls))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(serve, range(8)))


def test_threads_may_use_different_shapes_at_once():
    model = strop.compile(affine(), threads=2)

    def serve(rows):
        x = np.full((rows, 64), rows, np.float32)
        return np.array_equal(model(x), 2 * x + 1)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, RNG.integers(1, 1500, 600).tolist()))


def test_calls_on_one_state_take_turns():
    model = strop.compile(accumulator())
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: int(model(np.ones(3, np.float32))[0]), range(500))
    assert sorted(totals) == list(range(1, 501))


@pytest.mark.parametrize("threads", [1, 4])
def test_a_bad_index_is_an_error_and_the_model_stays_usable(threads):
    g = strop.Builder()
    with g.layer("lookup"):
        rows = g.gather(g.constant(np.eye(3, 64, dtype=np.float32)), g.input("i", [20_000], np.int64))
    model, indices = strop.compile(g.build(rows), threads=threads), np.zeros(20_000, np.int64)
    for _ in range(2):
        with pytest.raises(RunError, match="lookup"):
            model(np.append(indices[1:], 1_000_000))
        assert model(indices).sum() == 20_000


def test_denormals_are_flushed_inside_a_call_only():
    g = strop.Builder()
    tiny = np.full(400_000, 1e-30, np.float32)
    assert not strop.compile(g.build(g.mul(g.input("x", tiny.shape), 1e-10)), threads=2)(tiny).any()
    assert (tiny * np.float32(1e-10)).all()


def test_the_entry_keeps_no_references():
    model, x = strop.compile(affine()), np.ones((1, 64), np.float32)
    watched = (x, x.dtype, model.inputs[0].name)
    model(x)
    before = [sys.getrefcount(thing) for thing in watched]
    results = [weakref.ref(call()) for call in [lambda: model(x), lambda: model.run({"x": x})["y"]] * 50]
    assert [sys.getrefcount(thing) for thing in watched] == before
    assert not any(result() for result in results)


def test_a_dropped_model_frees_its_code_at_once():
    model = strop.compile(affine())
    model(np.ones((1, 64), np.float32))
    executable = model._general.executable
    parts = [weakref.ref(part) for part in (executable._library, executable.parts.weights, *executable._free_arenas)]
    del model, executable
    assert [part() for part in parts] == [None] * 3


@pytest.mark.parametrize("backends", [["cpu"], ["reference"]])
def test_a_pickle_carries_the_state_and_shares_none(backends):
    model = strop.compile(accumulator(), backends=backends)
    model([1, 2, 3])
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        assert twin([1, 1, 1]).tolist() == [2, 3, 4]


def test_a_deep_graph_pickles():
    g = strop.Builder()
    x = g.input("x", [2])
    for _ in range(600):
        x = g.elementwise("sin", x)
    model = strop.compile(g.build(x), backends=["reference"])
    assert pickle.loads(pickle.dumps(model))([1, 2]).tolist() == model([1, 2]).tolist()


def test_a_pickle_is_compiled_again_on_another_cpu_without_its_file(tmp_path, monkeypatch):
    model = strop.load(write_onnx(tmp_path / "m.onnx", np.arange(3)))
    (tmp_path / "m.onnx").unlink()
    sent = pickle.dumps(model)
    monkeypatch.setattr(system, "cpu_identity", lambda: "another")
    entries = cache.usage().entries
    assert pickle.loads(sent)([[1, 1, 1]]).tolist() == [[1, 2, 3]]
    assert cache.usage().entries == entries + 1


def test_a_model_never_takes_on_the_new_contents_of_its_file(tmp_path):
    model = strop.load(write_onnx(tmp_path / "m.onnx", np.arange(3)), cache=False)
    write_onnx(tmp_path / "m.onnx", np.arange(3) + 5)
    assert pickle.loads(pickle.dumps(model))([[1, 1, 1]]).tolist() == [[1, 2, 3]]
    with pytest.raises(strop.StropError, match="has changed since it was opened"):
        model(np.zeros((0, 3)))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.onnx: no such file"):
        strop.load(tmp_path / "absent.onnx")


def test_a_native_loop_runs_to_its_end():
    model = strop.compile(countdown())
    assert {step.backend for step in model.explain()} == {"cpu"}
    assert model(300_000) == 0


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "5:memory:/\n3:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            4,
        ),
        ({f"sys/devices/system/cpu/cpu{n}/cpu_capacity": "1024" if n < 4 else "400" for n in range(64)}, 4),
    ],
)
def test_the_pool_fits_the_quota_and_the_fast_cores(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(system, "allowed_cpus", lambda: set(range(64)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.default_threads(tmp_path) == expected


@linux
def test_the_pool_fits_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert strop.compile(affine(), backends=["reference"]).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


@linux
def test_a_child_forked_during_a_call_or_a_compile_works_and_exits():
    run_script("""
        from tests.runtime.models import *
        model, stateful = strop.compile(layered(), threads=2), strop.compile(accumulator())
        x, done = np.random.rand(256, 256).astype(np.float32), False
        def repeat(action):
            while not done:
                action()
        actions = [lambda: model(x), lambda: stateful([0, 0, 0]), lambda: (strop.compile(affine()), time.sleep(0.001))]
        threads = [threading.Thread(target=repeat, args=[action]) for action in actions]
        for thread in threads:
            thread.start()
        statuses = []
        for _ in range(4):
            if not (child := os.fork()):
                signal.alarm(100)
                assert np.array_equal(model(x), layered_answer(x))
                assert len(os.listdir("/proc/self/task")) > 1, "the child has no worker"
                assert stateful([1, 2, 3]).tolist() == [1, 2, 3]
                assert strop.compile(affine([1]))([1]) == 3
                sys.exit(0)
            statuses.append(os.waitpid(child, 0)[1])
        done = True
        assert statuses == [0] * 4
    """)


def test_ctrl_c_ends_an_endless_call_and_leaves_the_model_usable():
    run_script("""
        from tests.runtime.models import countdown
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model, endless = strop.compile(countdown()), np.array(2**62)
        for _ in range(2):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                model(endless)
            except KeyboardInterrupt:
                assert model(5) == 0
    """)


@linux
def test_idle_workers_sleep():
    run_script("""
        from tests.runtime.models import layered
        model, x = strop.compile(layered(), threads=4), np.ones((256, 256), np.float32)
        others = set(os.listdir("/proc/self/task"))
        model(x)
        workers = set(os.listdir("/proc/self/task")) - others
        def is_asleep(worker):
            return open(f"/proc/self/task/{worker}/stat").read().rpartition(")")[2].split()[0] == "S"
        assert len(workers) == 3
        signal.alarm(100)
        while not all(map(is_asleep, workers)):
            time.sleep(0.01)
    """)


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "action"),
    [
        (1_000_000, "model.run({'x': rows[:1]})"),
        (1000, "model(rows[: 1 + turn * 7 % 1000])"),
        (300, "strop.load(sys.argv[1])(rows[:9])"),
        (300, "strop.load(sys.argv[1], cache=False)(rows[:9])"),
    ],
)
def test_memory_levels_off(tmp_path, count, action):
    script = f"""
        model, rows = strop.load(sys.argv[1]), np.ones((1000, 256), np.float32)
        for turn in range({count}):
            {action}
            if turn == {count} // 3:
                before, files = resident_megabytes(), os.listdir("/proc/self/fd")
        assert len(os.listdir("/proc/self/fd")) == len(files)
        print(resident_megabytes() - before)
    """
    assert float(run_script(script, write_onnx(tmp_path / "m.onnx", np.arange(256)))) < 2


@pytest.mark.parametrize("function", ["div", "remainder"])
def test_integer_division_cannot_kill_the_process(function):
    g = strop.Builder()
    graph = g.build(g.elementwise(function, g.input("a", [3], np.int32), g.input("b", [3], np.int32)))
    native, expected = (
        strop.compile(graph, backends=[name])([7, -(2**31), 7], [0, -1, 2]) for name in ("cpu", "reference")
    )
    assert native.tolist() == expected.tolist()
    assert native[2] == {"div": 3, "remainder": 1}[function]
