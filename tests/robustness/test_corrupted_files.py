"""A seeded sample of what `scripts/fuzz.py` runs in full, and the proof that its runner sees each kind of failure."""

import os
import signal
from functools import partial

import pytest

from tests.robustness import trials
from tests.robustness.corruptions import corrupt
from tests.robustness.originals import FORMATS, originals
from tests.robustness.trials import SOUND, endings


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=len)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_corrupted_file_gives_a_result_or_an_error(kind, seeds, warm):
    models = originals(kind)
    found = list(endings([partial(corrupt, kind, models, seed) for seed in seeds], seconds=5))
    assert [(name, ending) for name, ending in found if ending.kind not in SOUND] == []
    assert {"result", "refused"} <= {ending.kind for _, ending in found}


def test_the_runner_tells_failures_apart(monkeypatch, warm):
    def spin():
        while True:
            pass

    faults = {"signal": lambda: os.kill(os.getpid(), signal.SIGKILL), "hang": spin, "exception": lambda: 1 // 0}
    monkeypatch.setattr(trials.strop, "load", lambda fault, **options: faults[fault]())
    found = endings([(fault, fault, {}) for fault in faults], seconds=0.1)
    assert {name: ending.kind for name, ending in found} == {fault: fault for fault in faults}
