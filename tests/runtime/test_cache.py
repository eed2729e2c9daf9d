"""The disk cache: what hits, what must not, and that nothing wrong with it costs more than time."""

import errno
import hashlib
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import strop
from benchmarks.zoo import MODELS
from strop.backends import cache
from strop.backends.cpu.native import system
from strop.runtime import compiler
from tests.runtime.models import run_script, write_onnx

WEIGHTS = np.arange(64.0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return write_onnx(tmp_path / "model.onnx", WEIGHTS)


@pytest.fixture
def compiles(monkeypatch):
    """Loads a model, checks its result, and tells whether it had to be compiled."""
    graphs, original = [], compiler.compile_graph
    monkeypatch.setattr(
        compiler, "compile_graph", lambda graph, settings: graphs.append(1) or original(graph, settings)
    )

    def load(source, weights=WEIGHTS, **options):
        graphs.clear()
        assert strop.load(source, **options)(np.zeros((1, 64))).tolist() == [weights.tolist()]
        return bool(graphs)

    return load


def test_the_key_is_the_content_and_the_options(path, tmp_path, compiles):
    assert compiles(path)
    assert not compiles(path)
    assert not compiles(shutil.copy(path, tmp_path / "copy.onnx"))
    assert not compiles(path.read_bytes())
    for options in ({"target": "generic"}, {"backends": ["reference"]}, {"shapes": {"x": (1, 64)}}, {"threads": 77}):
        assert compiles(path, **options)
        assert not compiles(path, **options)


def test_nothing_is_kept_without_the_cache(path, folder, compiles, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    assert compiles(path, cache=False)
    assert not folder.exists()


def test_a_file_that_changes_within_its_size_and_date_is_read_again(path, compiles):
    compiles(path)
    status = path.stat()
    write_onnx(path, -WEIGHTS)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compiles(path, -WEIGHTS)


def test_an_unchanged_file_is_not_hashed_again(path, compiles, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    compiles(path)
    monkeypatch.delattr(hashlib, "file_digest")
    assert not compiles(path)


def test_external_data_is_part_of_the_key(tmp_path, compiles):
    (tmp_path / "other").mkdir()
    first = write_onnx(tmp_path / "model.onnx", WEIGHTS, external=True)
    second = write_onnx(tmp_path / "other" / "model.onnx", -WEIGHTS, external=True)
    assert first.read_bytes() == second.read_bytes()
    assert [compiles(first), compiles(second, -WEIGHTS), compiles(first)] == [True, True, False]
    shutil.copy(tmp_path / "other" / "weights.bin", tmp_path)
    assert compiles(first, -WEIGHTS)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(strop.StropError, match=r"weights\.bin"):
        strop.load(first)


@pytest.mark.parametrize(("module", "function"), [(system, "cpu_identity"), (cache, "_code_digest")])
def test_an_entry_from_another_cpu_or_strop_is_not_executed(path, folder, compiles, monkeypatch, module, function):
    with monkeypatch.context() as patch:
        patch.setattr(module, function, lambda: "another")
        compiles(path)
    (foreign,) = folder.glob("*.entry")
    assert compiles(path)
    (own,) = set(folder.glob("*.entry")) - {foreign}
    foreign.replace(own)
    assert compiles(path)


def test_any_damage_is_noticed_or_harmless(folder):
    contents = {"code": b"\x90" * 50, "weights": np.arange(40, dtype=np.uint8)}
    key = cache.key_of("test")
    cache.store(key, contents)
    entry = folder / f"{key}.entry"
    whole = entry.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            found = cache.fetch(key)
            assert found is None or (found["code"], found["weights"].tolist()) == (contents["code"], [*range(40)])


def test_entries_are_private_and_others_are_not_trusted(path, folder, compiles, monkeypatch):
    compiles(path)
    (entry,) = folder.glob("*.entry")
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert compiles(path)
    assert not compiles(path)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert compiles(path)


def test_an_unusable_or_full_folder_costs_only_time(path, folder, compiles, monkeypatch):
    folder.write_text("a file in the way")
    assert compiles(path)
    folder.unlink()

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    assert compiles(path)
    assert not list(folder.iterdir())


def test_the_least_recently_used_go_first_and_strangers_stay(folder, monkeypatch):
    monkeypatch.setenv("STROP_CACHE_MB", "1")
    keys = [cache.key_of(number) for number in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.store(key, np.zeros(300_000, np.uint8))
        os.utime(folder / f"{key}.entry", (age, age))
    (folder / "notes.entry").write_text("mine")
    cache.fetch(keys[0])
    cache.store(keys[3], np.zeros(300_000, np.uint8))
    cache.store(cache.key_of("too large"), np.zeros(2**21, np.uint8))
    assert [cache.fetch(key) is not None for key in keys] == [True, False, True, True]
    cache.clear()
    assert [file.name for file in folder.iterdir()] == ["notes.entry"]


def test_a_loaded_model_outlives_its_entry(path):
    strop.load(path)
    model = strop.load(path)
    cache.clear()
    assert model(np.zeros((1, 64))).tolist() == [WEIGHTS.tolist()]


def test_a_warm_start_imports_no_reader_and_no_compiler(path):
    strop.load(path)
    script = "assert strop.load(sys.argv[1])(np.zeros((1, 64)))[0, 5] == 5; print(*sys.modules)"
    heavy = ("llvmlite", "onnx", "ml_dtypes", "google", "strop.ops", "strop.passes", "strop.backends.cpu.emit")
    assert not [name for name in run_script(script, path).split() if name.startswith(heavy)]


@pytest.mark.slow
def test_processes_may_fill_and_clear_it_at_once(path):
    script = """
        from strop.backends import cache
        for turn in range(15):
            assert strop.load(sys.argv[1])(np.zeros((1, 64)))[0, 5] == 5
            if turn % 3 == 0:
                cache.clear()
        print("right")
    """
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_script, [script] * 4, [path] * 4)) == ["right"] * 4


@pytest.mark.zoo
@pytest.mark.parametrize("name", ["silero_vad", "dtln_lstm_int8", "ssd_mobilenet_v1_uint8", "wechat_qr_detect"])
def test_real_models_are_the_same_from_the_cache_and_from_a_pickle(zoo, name):
    entry = MODELS[name]
    compiled = strop.load(zoo(entry.file))
    assert cache.usage().entries == 1
    models = [compiled, strop.load(zoo(entry.file)), pickle.loads(pickle.dumps(compiled))]
    for seed in range(2):
        expected, *others = (model.run(entry.feeds(seed)) for model in models)
        np.testing.assert_equal(others, [expected] * 2)
