"""Batches on Ray Data. Workers read and compute; only the process that started the job writes results."""

import logging
import os
import pickle
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any
from unittest import mock

from strop.graph import StropError, UnsupportedError
from strop.tools.batch import Job, Outcome, Runner

# Few enough that a lost worker loses little and large results fit in memory; enough to hide a task's overhead.
FILES_PER_TASK = 16


@contextmanager
def private_ray() -> Iterator[None]:
    """While this lasts, a Ray instance that this process starts listens on loopback and contacts no other host."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with usage reporting and the dashboard off, this server would ask clouds' metadata services where it is.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def _connected(address: str, cores: int | None) -> Iterator[None]:
    import ray

    if ray.is_initialized():  # The caller's own connection stays as it is.
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        local: dict[str, Any] = {}
        if address == "local":
            stack.enter_context(private_ray())
            local = {"include_dashboard": False, "num_cpus": cores}
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise StropError(f"cannot reach Ray at {address!r}: {error}") from error
        stack.callback(ray.shutdown)
        yield


@lru_cache(maxsize=1)
def _runner(pickled_job: bytes, run: uuid.UUID) -> Runner:
    """A worker process's copy of the model, loaded once for each run."""
    return Runner(pickle.loads(pickled_job), threads=1)


def _process(row: dict[str, bytes], pickled_job: bytes, run: uuid.UUID) -> dict[str, bytes]:
    # Names and outcomes travel pickled, because a file's name need not be UTF-8.
    return {"outcome": pickle.dumps(_runner(pickled_job, run)(pickle.loads(row["name"])))}


def run_on_ray(job: Job, names: Sequence[str], address: str) -> Generator[Outcome, None, None]:
    """Each name's outcome, in any order. Ray runs a lost worker's files again."""
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise UnsupportedError(f"Ray is not installed ({error}): pip install 'ray[data]'") from error

    with _connected(address, job.options.get("threads")):
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        tasks = -(-len(names) // FILES_PER_TASK)
        files = ray.data.from_items([{"name": pickle.dumps(name)} for name in names], override_num_blocks=tasks)
        process = partial(_process, pickled_job=pickle.dumps(job), run=uuid.uuid4())
        try:
            for row in files.map(process, num_cpus=1).iter_rows():
                yield pickle.loads(row["outcome"])
        except ray.exceptions.RayError as error:
            raise StropError(
                f"Ray stopped the job: {getattr(error, 'cause', None) or error}. Every node needs Strop, and the "
                "model and inputs at the same paths. The same command continues from here"
            ) from error
