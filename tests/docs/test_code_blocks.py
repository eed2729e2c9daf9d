"""Every command and every block of Python in the manual runs as it is written."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest

from tests.docs.folder import FROM_ZOO, file_names, furnish
from tests.docs.pages import PAGES, ROOT, blocks

# Commands that would change this machine, need another one, or run the tests again.
NOT_RUN = re.compile(r"(pip|sudo|scp|pytest|\.ci/run|\S+=\S+ pytest)\b|cd net$|cc |\./net ")
# Commands that take minutes or need something installed first. They must at least be understood.
ONLY_PARSED = re.compile(r"python -m benchmarks|strop .*(--ray|--backends example)")
# A block's lines that only show a form, with an address that does not exist.
FORMS = re.compile(r"^.*hf://owner/.*$", re.MULTILINE)

# What the pages take for granted.
PRELUDE = """
import numpy as np
import strop

x = np.zeros((1, 3, 32, 32), np.float32)
image = np.zeros((1, 224, 224, 3), np.uint8)
"""
PRELUDES = {
    "docs/formats.md": "data = open('model.onnx', 'rb').read()",
    "docs/from-armnn.md": "image = x",
    "docs/onnx.md": "import onnx; model_proto = onnx.load('model.onnx')",
    "docs/optimizer.md": "from strop.passes.patterns import Constant, Match, rule",
    "docs/serving.md": "chunk, buffer = x, np.zeros((1, 1001), np.float32)",
}


def code_of(page, language):
    return "\n".join(code for kind, code in blocks(page) if kind == language)


def cases(language):
    for page in PAGES:
        if code := code_of(page, language):
            mark = pytest.mark.zoo if file_names(code) & FROM_ZOO.keys() else pytest.mark.slow
            yield pytest.param(page, marks=mark)


def run(command, folder):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    done = subprocess.run(command, cwd=folder, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"


@pytest.fixture
def folder_for(tmp_path, request):
    def prepare(code):
        furnish(tmp_path, code, lambda name: request.getfixturevalue("zoo")(name))
        return tmp_path

    return prepare


@pytest.mark.parametrize("page", PAGES)
def test_every_block_says_its_language(page):
    """Or it would escape the tests below."""
    assert {language for language, _ in blocks(page)} <= {"sh", "python", "text", "c", "toml", "json"}


@pytest.mark.parametrize("page", list(cases("python")))
def test_python(page, folder_for):
    code = FORMS.sub("", code_of(page, "python"))
    folder = folder_for(code)
    (folder / "page.py").write_text("\n".join([PRELUDE, PRELUDES.get(page, ""), code]), encoding="utf-8")
    run([sys.executable, "page.py"], folder)


@pytest.mark.parametrize("page", list(cases("sh")))
def test_commands(page, folder_for):
    code = code_of(page, "sh").replace("\\\n", " ")
    folder = folder_for(code)
    for line in code.splitlines():
        for command in filter(None, map(str.strip, re.sub(r"(^|\s)#.*", "", line).split("&&"))):
            if ONLY_PARSED.match(command):
                run(["bash", "-c", f"{command} --help"], ROOT)
            elif not NOT_RUN.match(command):
                run(["bash", "-c", command], folder)
