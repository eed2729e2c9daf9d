"""An AArch64 Python for qemu, made of Debian's arm64 packages and PyPI's wheels. Making it needs no privileges."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

import platformdirs

REPOSITORY = Path(__file__).parents[1]
# Each core's part number and features, as Linux shows them. The peers choose their kernels by these.
CORES = {
    "cortex-a53": ("0xd03", "fp asimd evtstrm crc32 cpuid"),
    "cortex-a76": ("0xd0b", "fp asimd evtstrm crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"),
    "max": ("0xd40", "fp asimd evtstrm crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp i8mm"),
}
_PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")


def _unpack_debian(packages: Sequence[str], root: Path) -> None:
    """The packages with all that they depend on, fetched by an apt that keeps its state apart from the system's."""
    with tempfile.TemporaryDirectory() as state:
        for folder in ("lists/partial", "archives/partial"):
            Path(state, folder).mkdir(parents=True)
        Path(state, "status").touch()
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures::": "arm64",
            "Dir::State": state,
            "Dir::State::status": f"{state}/status",
            "Dir::Cache": state,
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for archive in Path(state, "archives").glob("*.deb"):
            subprocess.run(["dpkg", "--extract", archive, root], check=True)


def _unpack_wheels(requirements: Sequence[str], root: Path) -> None:
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    options = ["--quiet", "--no-compile", "--no-warn-conflicts", "--only-binary=:all:", f"--python-version={version}"]
    options += [f"--target={root / 'wheels'}", *(f"--platform={platform}" for platform in _PLATFORMS)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirements], check=True)


def system_root(*, peers: bool = False) -> Path:
    """A folder with Python and Strop's dependencies, or else with Arm NN and LiteRT. It is made once and kept."""
    root = platformdirs.user_cache_path("strop-aarch64") / ("peers" if peers else "strop")
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=root.parent))
        try:
            if peers:
                _unpack_debian(["python3", "libstdc++6", "python3-pyarmnn", "libarmnn-cpuacc-backend22"], draft)
                _unpack_wheels(["ai-edge-litert"], draft)
            else:
                project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
                _unpack_debian(["python3", "libstdc++6"], draft)
                _unpack_wheels([*project["dependencies"], "hypothesis", "pytest"], draft)
            if not root.exists():  # Another process may have been quicker.
                draft.rename(root)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return root


def python(root: Path, core: str, *qemu_options: str) -> list[str]:
    """The command that starts that folder's Python on an emulated core. It sees this repository's packages."""
    part, features = CORES[core]
    described = {
        "proc/cpuinfo": f"processor\t: 0\nFeatures\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x0\nCPU part\t: {part}\nCPU revision\t: 1\n\n",
        **{f"sys/devices/system/cpu/{name}": "0\n" for name in ("possible", "present", "online", "kernel_max")},
    }
    # qemu looks for every absolute path under one folder first, so each core has a view of the root of its own.
    view = root.with_name(f"{root.name}-{core}")
    for name, text in described.items():
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        (view / name).write_text(text)
    for name in ("lib", "usr"):
        if not (view / name).exists():
            (view / name).symlink_to(root / name)
    path = os.pathsep.join(map(str, [root / "wheels", REPOSITORY / "src", REPOSITORY]))
    variables = [f"PYTHONPATH={path}", f"PYTHONHOME={root / 'usr'}", "OPENBLAS_NUM_THREADS=1", "PYTHONHASHSEED=0"]
    options = [word for variable in variables for word in ("-E", variable)]
    return ["qemu-aarch64", "-cpu", core, "-L", str(view), *options, *qemu_options, str(root / "usr/bin/python3")]
