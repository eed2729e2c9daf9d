import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from strop.examples import EXAMPLES
from strop.graph import InputError
from strop.tools.batch import batch
from strop.tools.images import Preprocessing
from strop.tools.outputs import npz_pieces
from strop.tools.workers import in_parallel
from tests.cli.support import strop_command, strop_json
from tests.support import require

DIGITS = EXAMPLES["digits"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_inputs(count):
    arrays = np.random.default_rng(0).random((count, 1, 1, 8, 8), np.float32)
    for index, array in enumerate(arrays):
        os.makedirs(f"in/{index % 3}", exist_ok=True)
        np.save(f"in/{index % 3}/{index}.npy", array)
    return {f"{index % 3}/{index}.npy": array for index, array in enumerate(arrays)}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def python(code):
    return subprocess.run([sys.executable, "-c", code, DIGITS.model], capture_output=True, text=True, timeout=400)


def test_results_agree_with_onnx_runtime():
    inputs = make_inputs(20)
    results = dict(batch(DIGITS.model, "in", "out", threads=3).results())
    oracle = onnxruntime.InferenceSession(DIGITS.model)
    assert results.keys() == inputs.keys()
    for name, array in inputs.items():
        np.testing.assert_allclose(results[name]["probabilities"], oracle.run(None, {"picture": array})[0], atol=1e-5)


@pytest.mark.parametrize("comment", [b"", b"a remark"])
def test_numpy_reads_the_archives(comment):
    arrays = {"a/\xe9:0": np.arange(6).reshape(2, 3).T, "none": np.zeros((0, 2), bool), "file": np.array(1.5, ">f2")}
    Path("all.npz").write_bytes(b"".join(npz_pieces(arrays, comment)))
    with np.load("all.npz") as archive:
        assert (list(archive), archive.zip.comment, archive.zip.testzip()) == (list(arrays), comment, None)
        for name, array in arrays.items():
            np.testing.assert_array_equal(archive[name], array, strict=True)


def test_workers_keep_few_large_results_waiting_and_pass_on_their_errors():
    started = []
    results = in_parallel(lambda item: started.append(item) or item, range(40), 2, lambda _: 2**30)
    assert max(len(started) - taken for taken, _ in enumerate(results)) <= 8 and sorted(started) == list(range(40))
    with pytest.raises(ZeroDivisionError):
        list(in_parallel(lambda item: 1 / item, [1, 0, 2], 2, lambda _: 0))


def test_bad_files_are_reported_and_stop_nothing():
    make_inputs(3)
    Path("in/page.jpg").write_text("<html>")
    Path("in/gone.png").symlink_to("nowhere")
    Path(os.fsdecode(b"in/caf\xe9.png")).write_bytes(DIGITS.sample.read_bytes())
    np.save("in/wide.npy", np.zeros((1, 1, 8, 9), np.float32))
    code, out, err = strop_command("batch", "example:digits", "in", "-o", "out", "--top", 1, "--json")
    assert code == 1 and json.loads(out)["computed"] == 4
    assert all(f"failed: {name}" in err for name in ("page.jpg", "gone.png", "wide.npy"))
    lines = [json.loads(line) for line in Path("out/classes.jsonl").read_text().splitlines()]
    assert len(lines) == 4 and lines[-1]["classes"][0]["label"] == "seven"


def test_a_killed_run_resumes_with_nothing_lost_or_doubled():
    make_inputs(30)
    killed = python(
        "import os, sys; from strop.tools.batch import batch\n"
        "batch(sys.argv[1], 'in', 'out', progress=lambda done, total: done == 12 and os.kill(os.getpid(), 9))"
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    report = batch(DIGITS.model, "in", "out")
    assert (report.kept, report.computed) == (12, 18)
    batch(DIGITS.model, "in", "whole", threads=1)
    assert contents("out") == contents("whole")


def test_changed_inputs_and_damaged_results_are_computed_again():
    make_inputs(4)
    batch(DIGITS.model, "in", "in/out")
    np.save("in/0/0.npy", np.zeros((2, 1, 8, 8), np.float32))
    Path("in/out/1/1.npy.npz").write_bytes(b"")
    Path("in/2/2.npy").write_bytes(b"damaged")
    report = batch(DIGITS.model, "in", "in/out")
    assert (report.kept, report.computed, list(report.failed)) == (1, 2, ["2/2.npy"])
    assert len(np.load(report.path("0/0.npy"))["probabilities"]) == 2 and not report.path("2/2.npy").exists()


def test_other_results_and_files_are_never_overwritten():
    make_inputs(1)
    batch(DIGITS.model, "in", "out")
    before = contents(".")
    with pytest.raises(InputError, match="differs in its preprocessing"):
        batch(DIGITS.model, "in", "out", preprocessing=Preprocessing(fit="crop"))
    with pytest.raises(InputError, match="holds other files"):
        batch(DIGITS.model, "in", "in/0")
    with pytest.raises(InputError, match="holds the inputs"):
        batch(DIGITS.model, "in", "in")
    assert contents(".") == before


@pytest.mark.slow
def test_a_local_ray_instance_gives_the_same_files():
    require(find_spec("ray"), "Ray is not installed")
    make_inputs(40)
    Path("in/bad.png").touch()
    command = [sys.executable, "-m", "strop.cli", "batch", DIGITS.model, "in", "-o", "ray", "--ray", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 1 and list(json.loads(done.stdout)["failed"]) == ["bad.png"], done.stderr
    os.remove("in/bad.png")
    strop_json("batch", DIGITS.model, "in", "-o", "here")
    assert contents("ray") == contents("here")


# The head computes nothing, and the last input appears only once the worker is dead: its replacement must finish.
TWO_NODES = """
import os, sys
import ray
from ray.cluster_utils import Cluster
from strop.tools.batch import batch
from strop.tools.cluster import private_ray

small = {"object_store_memory": 100_000_000}
with private_ray():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    try:
        victim = cluster.add_node(num_cpus=1, **small)

        def kill_the_worker(done, total):
            if done == 1:
                cluster.remove_node(victim, allow_graceful=False)
                os.rename("withheld.npy", "late.npy")
                cluster.add_node(num_cpus=1, **small)
            if done == total:
                print(*sorted(str(node["Alive"]) for node in ray.nodes()))

        batch(sys.argv[1], "in", "ray", ray=cluster.address, progress=kill_the_worker)
    finally:
        cluster.shutdown()
"""


@pytest.mark.slow
def test_two_ray_nodes_with_a_worker_killed_midway_give_the_same_files():
    require(find_spec("ray"), "Ray is not installed")
    inputs = make_inputs(1000)
    np.save("withheld.npy", inputs["0/0.npy"])
    Path("in/last.npy").symlink_to("../late.npy")
    done = python(TWO_NODES)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-3:] == ["False", "True", "True"]
    assert batch(DIGITS.model, "in", "here").computed == 1001
    assert contents("ray") == contents("here")
