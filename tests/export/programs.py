"""Building and running exported models, natively or under qemu."""

import shutil
import subprocess

import numpy as np

from strop.backends.cpu.targets.host import host_architecture
from tests.cpu.runners import CROSS_COMPILER, QEMU, QEMU_CPUS, require_qemu
from tests.support import require

STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")


def build(exported, *files, cpu=None):
    """The command that runs the example program, or one made of other files."""
    is_native = exported.triple.startswith(host_architecture()) and cpu is None
    require(shutil.which("cc"), "needs a C compiler") if is_native else require_qemu()
    folder = exported.files[0].parent
    files = files or (folder / "main.c", exported.files[0])
    subprocess.run(["cc" if is_native else CROSS_COMPILER, *STRICT, *files, "-o", folder / "program"], check=True)
    return [*(() if is_native else (*QEMU, "-cpu", cpu or QEMU_CPUS[exported.target])), folder / "program"]


def run(command, inputs, like, *options):
    """The example's outputs, with the shapes and dtypes of `like`."""
    paths = [command[-1].with_name(f"{index}.raw") for index in range(len(inputs) + len(like))]
    for array, path in zip(inputs, paths, strict=False):
        array.tofile(path)
    subprocess.run([*command, *options, *paths], check=True, capture_output=True, timeout=600)
    return [np.fromfile(path, x.dtype).reshape(x.shape) for path, x in zip(paths[len(inputs) :], like, strict=True)]
