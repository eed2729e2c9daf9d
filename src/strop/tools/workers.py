"""Mapping a function over items on several threads, for items that may take only microseconds each."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Waking a thread takes longer than a small model runs, so the consumer comes by itself, and takes all that is ready.
_SECONDS_BETWEEN_VISITS = 0.005
_WAITING_BYTES = 2**22


def in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, size_of: Callable[[Result], int]
) -> Generator[Result, None, None]:
    """Each item's result, in any order. Workers pause while each has two results waiting, and those are large."""
    pending, ready = deque(items), deque[Result]()
    has_news, has_room = threading.Event(), threading.Event()
    running = list(range(workers))

    def work() -> None:
        try:
            while pending:
                try:
                    item = pending.popleft()
                except IndexError:  # Another worker took the last.
                    return
                ready.append(result := function(item))
                if len(ready) * size_of(result) > _WAITING_BYTES:
                    has_news.set()
                    while pending and len(ready) >= 2 * workers:
                        has_room.clear()
                        has_room.wait(_SECONDS_BETWEEN_VISITS)
        except BaseException:
            pending.clear()
            raise
        finally:
            running.pop()
            has_news.set()

    with ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(work) for _ in range(workers)]
            while running or ready:
                has_news.wait(_SECONDS_BETWEEN_VISITS)
                has_news.clear()
                while ready:
                    yield ready.popleft()
                    has_room.set()
        finally:
            pending.clear()
    for future in futures:
        future.result()
