"""One process per engine. It is stopped outside its turn, since some engines' idle threads spin."""

import multiprocessing
import os
import signal
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES, Feeds, Options, outputs_of

ANSWER_SECONDS = 300


class EngineError(Exception):
    """An engine refused a model, crashed or hung."""


class _Session:
    """The worker's side: one loaded model at a time."""

    def __init__(self, engine: str) -> None:
        self.engine = ENGINES[engine]

    def load(self, path: Path, options: Options, samples: Sequence[Feeds]) -> list[np.ndarray]:
        """Load a model and run it once on each sample; return the first results."""
        self.calls = []
        bind = self.engine.load(path, options)
        self.calls = [bind(feeds) for feeds in samples]
        first = outputs_of(self.calls[0])
        for call in self.calls[1:]:
            call()
        return first

    def time(self, seconds: float) -> list[float]:
        """Seconds per call, for about that long. With several samples, each figure is the mean of one pass."""
        clock = time.perf_counter
        self.calls[-1]()  # Wakes the threads, and brings back the weights that other engines pushed out of the cache.
        times: list[float] = []
        deadline = clock() + seconds
        while not times or clock() < deadline:
            start = clock()
            for call in self.calls:
                call()
            times.append((clock() - start) / len(self.calls))
        return times


def _serve(engine: str, connection: Connection, verbose: bool) -> None:
    if not verbose:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    session = _Session(engine)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(getattr(session, method)(*arguments))
        except Exception as error:
            connection.send(EngineError(f"{type(error).__name__}: {' '.join(str(error).split())}"))


class Worker:
    """The parent's side. The process starts on first use, and again after a crash."""

    def __init__(self, engine: str, verbose: bool = False) -> None:
        self.engine = engine
        self.verbose = verbose
        self.process: Any = None

    def send(self, method: str, *arguments: Any) -> None:
        """Wake the process and start one of `_Session`'s methods."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(self.engine, theirs, self.verbose), daemon=True)
            self.process.start()
            theirs.close()
        os.kill(self.process.pid, signal.SIGCONT)
        self.connection.send((method, arguments))

    def receive(self) -> Any:
        """Wait for the result, then stop the process."""
        try:
            if not self.connection.poll(ANSWER_SECONDS):
                raise EOFError
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise EngineError("crashed or hung") from None
        os.kill(self.process.pid, signal.SIGSTOP)
        if isinstance(answer, EngineError):
            raise answer
        return answer

    def close(self) -> None:
        """End the process."""
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None
