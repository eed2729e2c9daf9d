"""Running the `strop` command inside a test."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

import pytest

from strop.cli import main


def strop_command(*arguments):
    """The exit code, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code or 0, out.getvalue(), err.getvalue()


def strop_json(*arguments):
    """What a command that must succeed prints with --json."""
    code, out, err = strop_command(*arguments, "--json")
    assert code == 0, err
    return json.loads(out, parse_constant=pytest.fail)
