"""Exported libraries, linked by the system's compiler and compared with `Model.run`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import strop
from strop.backends.cpu.targets import TARGETS
from strop.backends.cpu.targets.catalog import runs_here
from strop.backends.cpu.targets.host import host_architecture
from strop.graph import InputError, UnsupportedError
from strop.ops.custom import custom
from tests.cpu.runners import QEMU_CPUS
from tests.export.programs import build, run
from tests.runtime.models import accumulator, affine, countdown, layered, layered_answer
from tests.support import random_array, relative_rms

RNG = np.random.default_rng(0)
X = RNG.random((256, 256), np.float32)
NEON = [pytest.param(name, marks=pytest.mark.qemu) for name in QEMU_CPUS]


def quantized_network():
    g, codes = strop.Builder(), strop.Quantization(0.05, 3)
    x = g.input("x", [1, 9, 9, 8], np.int8, codes)
    weights = g.constant(
        random_array(np.random.default_rng(1), (16, 3, 3, 8), np.int8), quantization=strop.Quantization(0.001)
    )
    y = g.conv(x, weights, padding="same", out=x.encoding)
    return g.build([y, g.pool("max", y, 2, out=x.encoding)])


@pytest.mark.parametrize("target", [None, "generic", *NEON])
def test_a_quantized_model_gives_the_same_bits(tmp_path, target):
    graph, x = quantized_network(), random_array(RNG, (1, 9, 9, 8), np.int8)
    expected = strop.compile(graph, backends=["reference"])(x)
    results = run(build(strop.export(graph, tmp_path, target=target)), [x], expected)
    assert [result.tolist() for result in results] == [array.tolist() for array in expected]


@pytest.mark.parametrize("target", [None, NEON[0]])
def test_the_callers_threads_share_the_work(tmp_path, target):
    command = build(strop.export(layered(), tmp_path, target=target, threads=3))
    for threads in "123":
        assert np.array_equal(run(command, [X], [X], "-n", "20", "-t", threads)[0], layered_answer(X))


def test_state_and_loops_are_exported(tmp_path):
    x, n = np.float32([1, 2, 3]), np.array(100_000)
    assert run(build(strop.export(accumulator(), tmp_path)), [x], [x], "-n", "4")[0].tolist() == [4, 8, 12]
    assert run(build(strop.export(countdown(), tmp_path)), [n], [n])[0] == 0


def test_two_models_link_into_one_program_and_need_only_libc(tmp_path):
    first, second = (
        strop.export(affine([3]), tmp_path, name="first"),
        strop.export(accumulator(), tmp_path, name="second"),
    )
    (tmp_path / "both.c").write_text("""
        #include "first.h"
        #include "second.h"
        static char arena[FIRST_ARENA_BYTES + SECOND_ARENA_BYTES + 1], state[SECOND_STATE_BYTES];
        int main(void) {
            float x[3] = {1, 2, 3}, y[3], z[3];
            const void *inputs[] = {x, y};
            void *outputs[] = {y, z};
            second_reset(state);
            if (first_run(arena + 1, NULL, inputs, outputs, NULL)) return 1;
            if (second_run(arena, state, inputs + 1, outputs + 1, NULL)) return 1;
            return (int)z[2];
        }
    """)
    assert subprocess.run(build(first, tmp_path / "both.c", first.files[0], second.files[0])).returncode == 7
    undefined = subprocess.run(["nm", "-u", "-j", second.files[0]], capture_output=True, text=True, check=True)
    assert set(undefined.stdout.split()) <= {"memcpy", "memmove", "memset", "getauxval"}


def test_names_stay_text_and_errors_name_their_layer(tmp_path):
    g, name = strop.Builder(), '*/ "%n\\ ??/\n#error é'
    with g.layer(name):
        rows = g.gather(g.constant([1.0, 2.0]), g.input(name, [1], np.int32))
    command = build(strop.export(g.build({name: rows}), tmp_path))
    assert subprocess.run(command, capture_output=True, check=True).stdout.decode() == f"{name}: 1 (largest at 0)\n"
    with pytest.raises(subprocess.CalledProcessError) as error:
        run(command, [np.int32([9])], [])
    assert name in error.value.stderr.decode()


@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.architecture == "x86_64"])
@pytest.mark.skipif(host_architecture() != "x86_64", reason="links x86-64 code")
def test_an_x86_library_knows_whether_it_can_run(tmp_path, target):
    done = subprocess.run(build(strop.export(affine([64]), tmp_path, target=target)), capture_output=True, text=True)
    assert (done.returncode, "lacks" in done.stderr) == ((0, False) if runs_here(TARGETS[target]) else (1, True))


@pytest.mark.qemu
@pytest.mark.parametrize(("target", "cpu"), [("neon-dot", "cortex-a53"), ("neon-i8mm", "cortex-a76")])
def test_an_older_arm_core_is_reported_not_crashed(tmp_path, target, cpu):
    done = subprocess.run(
        build(strop.export(quantized_network(), tmp_path, target=target), cpu=cpu), capture_output=True
    )
    assert (done.returncode, done.stderr) == (1, f"model: this processor lacks the instructions of {target}\n".encode())


@pytest.mark.parametrize(
    ("target", "triple", "magic"),
    [
        ("neon-dot", "arm64-apple-macosx", b"\xcf\xfa\xed\xfe"),
        ("avx2", "x86_64-apple-darwin", b"\xcf\xfa\xed\xfe"),
        ("neon-i8mm", "aarch64-linux-android24", b"\x7fELF"),
        ("generic", "aarch64-none-elf", b"\x7fELF"),
    ],
)
def test_a_triple_picks_the_system(tmp_path, target, triple, magic):
    assert strop.export(accumulator(), tmp_path, target=target, triple=triple).files[0].read_bytes().startswith(magic)


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(tmp_path):
    g = strop.Builder()
    x = g.input("x", [2])
    for layer in ("first", "second"):
        with g.layer(layer):
            (x,) = custom(g, "Mystery", [x], {}, [x.type])
    with pytest.raises(UnsupportedError, match=r"'first'.*'second'"):
        strop.export(g.build(x), tmp_path / "out")
    with pytest.raises(InputError, match=r"--shape.*'x' float32\[n, 64\]"):
        strop.export(affine(), tmp_path / "out")
    for options in (
        {"target": "z80"},
        {"name": "a b"},
        {"target": "neon", "triple": "x86_64-linux-gnu"},
        {"triple": "?"},
    ):
        with pytest.raises(InputError):
            strop.export(accumulator(), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_users_own_files_are_never_replaced(tmp_path):
    main = tmp_path / "main.c"
    assert main in strop.export(accumulator(), tmp_path).files
    assert main in strop.export(affine([3]), tmp_path).files
    main.write_text(edited := main.read_text() + "/* mine */")
    assert strop.export(accumulator(), tmp_path).kept == [main]
    (tmp_path / "model.h").write_text("mine")
    with pytest.raises(InputError, match=r"model\.h"):
        strop.export(accumulator(), tmp_path)
    assert (main.read_text(), (tmp_path / "model.h").read_text()) == (edited, "mine")


def test_the_command_writes_three_files(tmp_path):
    options = ["example:digits", "--shape", "picture=1,1,8,8", "--target", "neon", "-o", tmp_path, "--json"]
    done = subprocess.run([sys.executable, "-m", "strop.cli", "export", *options], capture_output=True, check=True)
    assert [Path(path).name for path in json.loads(done.stdout)["files"]] == ["digits.o", "digits.h", "main.c"]


@pytest.mark.zoo
@pytest.mark.parametrize("target", [None, NEON[1]])
@pytest.mark.parametrize(
    "name", ["mobilenet_v2_1.0_224_uint8.tflite", "mlperf_resnet8_float.tflite", "dtln_lstm_int8.tflite"]
)
def test_real_models_match(tmp_path, zoo, name, target):
    exported, model = strop.export(zoo(name), tmp_path, target=target), strop.load(zoo(name))
    shapes = model.metadata["default_shapes"]
    feeds = {spec.name: random_array(RNG, shapes[spec.name], spec.dtype) for spec in model.inputs}
    expected = list(model.run(feeds).values())
    for result, array in zip(run(build(exported), list(feeds.values()), expected), expected, strict=True):
        assert np.array_equal(result, array) if array.dtype.kind != "f" else relative_rms(result, array) < 1e-4
    assert exported.code_bytes < 300_000
