"""Installed away from the checkout, from a wheel and from a git URL, every command works."""

import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

from strop.cli import COMMANDS
from tests.docs.folder import furnish
from tests.docs.pages import ROOT

USES = """
strop run example:digits
strop bench example:digits --calls 2
strop inspect example:digits --steps
strop profile example:digits --calls 2 --html page.html --trace trace.json
strop verify model.onnx cat.jpg
strop convert model.armnn converted.onnx
strop quantize model.onnx photos -o small.onnx
strop accuracy model.onnx photos
strop export model.armnn -o library
strop batch model.onnx photos -o results
strop cache
strop devices
ExecuteNetwork -c CpuAcc -m model.armnn
ArmnnConverter -m model.onnx -p converted.armnn
ArmnnQuantizer -f model.armnn -d . -o small.armnn
ImageTensorGenerator -i cat.jpg -f tflite -o cat.raw --new-width 32 --new-height 32
ModelAccuracyTool -m model.armnn -f tflite -l NCHW -d photos/0 -p labels.txt -v truth.txt
"""
COMMAND_LINES = [shlex.split(line) for line in USES.strip().splitlines()]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
    return done.stdout


def test_every_command_is_tried():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert {line[0] for line in COMMAND_LINES} == scripts.keys()
    assert {line[1] for line in COMMAND_LINES if line[0] == "strop"} == COMMANDS.keys()


def test_the_help_imports_nothing_heavy():
    """That is what keeps it quick."""
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "strop.cli", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported and not imported & {"numpy", "llvmlite", "onnx", "rich", "PIL"}


@pytest.mark.slow
def test_every_command_works_with_only_the_required_packages(tmp_path):
    checkout, folder, programs = tmp_path / "checkout", tmp_path / "folder", tmp_path / "venv/bin"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__", "venv"))
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "A copy"]):
        run("git", *arguments, cwd=checkout)
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    pip = sys.executable, "-m", "pip", "--quiet"
    # pip installs from a git URL by building this same wheel.
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{checkout.as_uri()}")
    run(*pip, "--python", programs / "python", "install", "--no-compile", *tmp_path.glob("strop-*.whl"))
    shutil.rmtree(checkout)
    folder.mkdir()
    furnish(folder, "", None)
    (folder / "truth.txt").write_text("class0\nclass1\n")
    assert "site-packages" in run(programs / "python", "-c", "import strop; print(strop.__file__)", cwd=folder)
    for program, *arguments in COMMAND_LINES:
        if arguments == ["devices"]:  # It needs the gpu extra, and must say so.
            done = subprocess.run([programs / program, *arguments], capture_output=True, text=True)
            assert "pyopencl" in done.stdout + done.stderr and "Traceback" not in done.stderr
        else:
            run(programs / program, *arguments, cwd=folder)
    assert "drawRoofline" in (folder / "page.html").read_text()
