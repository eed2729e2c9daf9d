"""Loading and calling models in a forked process, under caps on memory and time, and telling how each ended."""

import multiprocessing
import os
import resource
import signal
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import strop
from strop.ops.control import While
from tests.support import random_array

MEMORY_CAP = 2**29
"""Bytes of address space, beyond what the process has when it starts."""
SECONDS_CAP = 2.0
"""Of CPU time, so that a busy machine changes nothing. Then comes a Ctrl-C, and after as long again a kill."""
SOUND = ("result", "refused", "capped", "endless", "long")
"""A capped model was refused on reaching the memory cap.

The last two were still in their call at the cap, with or without a loop, and a Ctrl-C ended that.
"""
_BLOCKED_SECONDS = 300
_LARGEST_INPUT = 2**20


class Ending(NamedTuple):
    kind: str
    detail: str = ""


def _feeds(model, given):
    """The original's inputs where they still fit, and otherwise random ones. A huge input gets a wrong shape."""
    rng, feeds = np.random.default_rng(0), {}
    for info in model.inputs:
        old = np.asarray(given.get(info.name, ()))
        free = old.shape if old.ndim == len(info.shape) and info.name in given else (2,) * len(info.shape)
        shape = tuple(size if isinstance(size, int) else other for size, other in zip(info.shape, free, strict=True))
        shape = shape if np.prod(shape, dtype=float) <= _LARGEST_INPUT else (1,)
        is_fit = (old.shape, old.dtype) == (shape, info.dtype)
        feeds[info.name] = old if is_fit else random_array(rng, shape, info.dtype)
    return feeds


def _where(error):
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if f"{os.sep}strop{os.sep}" in frame.filename] or frames
    return " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in own[:-5:-1])


def attempt(data, given, **options):
    """Load a model and call it once."""
    model = None
    try:
        model = strop.load(data, cache=False, **options)
        model.run(_feeds(model, given))
    except strop.StropError as error:
        causes = (error.__context__, error.__context__ and error.__context__.__context__)
        if cause := next((cause for cause in causes if isinstance(cause, MemoryError)), None):
            return Ending("capped", f"{_where(cause)}: {cause}")
        return Ending("refused", str(error)[:300])
    except KeyboardInterrupt as error:
        frames = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        if model is None or "_compile" in frames:
            return Ending("hang", _where(error))
        has_loop = any(isinstance(node.op, While) for node in strop.read(data).walk())
        return Ending("endless" if has_loop or "drive" in frames else "long", _where(error))
    except Exception as error:
        return Ending("exception", f"{_where(error)}: {error!r:.200}")
    return Ending("result")


def _work(cases, first, pipe, seconds, options):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_CAP,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for case in cases[first:]:
        name, data, feeds = case() if callable(case) else case
        pipe.send(name)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds + 1)
        signal.alarm(_BLOCKED_SECONDS)
        ending = attempt(data, feeds, **options)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(ending)


def endings(cases, seconds=SECONDS_CAP, **options):
    """Each case's name and `Ending`. A case is `(name, data, feeds)`, or makes that. A dead worker is replaced."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(cases):
        reading, writing = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(cases, done, writing, seconds, options))
        worker.start()
        writing.close()
        name = None
        try:
            while done < len(cases):
                name = reading.recv()
                yield name, reading.recv()
                done += 1
        except EOFError:
            worker.join()
            cause = signal.Signals(-worker.exitcode).name if worker.exitcode < 0 else f"exit {worker.exitcode}"
            yield name, Ending("hang" if cause in ("SIGVTALRM", "SIGALRM") else "signal", cause)
            done += 1
        finally:
            worker.kill()
            worker.join()
            reading.close()
