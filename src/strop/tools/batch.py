"""One model over a folder of inputs, with an .npz of results for each.

A result appears whole or not at all, and records which state of its input it came from. So the output folder is its
own journal: a run that is killed and started again computes exactly what is missing.
"""

import hashlib
import json
import os
import shutil
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import strop
from strop.backends.cpu.native.system import default_threads
from strop.formats.source import is_hub_address, locate
from strop.graph import InputError, StropError
from strop.tools.images import Preprocessing
from strop.tools.inputs import InputReader, sample_paths
from strop.tools.outputs import Pieces, npz_pieces
from strop.tools.workers import in_parallel

JOB_FILE = "job.json"
PARTIAL_FOLDER = ".partial"
# Options that change how fast the results come, and not what they are.
_SPEED_ONLY = ("cache", "threads")
_LARGEST_JOINED = 2**16


@dataclass(frozen=True)
class Job:
    """What every worker needs to know. `options` are those of `strop.load`."""

    model: str
    folder: Path
    preprocessing: Preprocessing
    metadata: Mapping[str, Any]
    options: Mapping[str, Any]

    def identity(self, other_files: Sequence[str]) -> dict[str, Any]:
        """All that decides a result, besides its input. `other_files` are the rest of the model, such as weights."""
        digests = []
        for path in (locate(self.model), *map(Path, other_files)):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        options = {key: value for key, value in self.options.items() if value is not None and key not in _SPEED_ONLY}
        described = {"model": digests, "preprocessing": asdict(self.preprocessing), "options": options}
        return json.loads(json.dumps(described, default=str))


class Outcome(NamedTuple):
    """One input's results, with the state of the file that they came from, or why there are none."""

    name: str
    results: Mapping[str, np.ndarray]
    stamp: bytes = b""
    error: str = ""

    def size(self) -> int:
        return sum([array.nbytes for array in self.results.values()])


@dataclass
class BatchReport:
    """What a run did. Names are relative to the input folder; `failed` gives each one's reason."""

    output: Path
    names: list[str]
    computed: int = 0
    kept: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    preprocessing: dict[str, str] = field(default_factory=dict)

    def path(self, name: str) -> Path:
        """Where an input's results are."""
        return self.output / f"{name}.npz"

    def results(self) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """Each good input's name and results, read back one at a time."""
        for name in self.names:
            if name not in self.failed:
                with np.load(self.path(name)) as archive:
                    yield name, dict(archive)


def _stamp(path: str) -> bytes:
    status = os.stat(path)
    return b"input of %d bytes, modified at %d" % (status.st_size, status.st_mtime_ns)


class Runner:
    """A loaded model that turns input files into outcomes, for any number of threads at once."""

    def __init__(self, job: Job, threads: int) -> None:
        self.folder = str(job.folder)
        self.model = strop.load(job.model, **{**job.options, "threads": threads})
        self.reader = InputReader(self.model.inputs, job.preprocessing, {**self.model.metadata, **job.metadata})
        self.own = threading.local()

    def __call__(self, name: str) -> Outcome:
        if not hasattr(self.own, "stream"):
            self.own.stream = self.model.stream()
        stream, path = self.own.stream, f"{self.folder}/{name}"
        stream.reset()  # No file's results may depend on which came before it.
        try:
            stamp = _stamp(path)
            return Outcome(name, stream.run(self.reader.read(Path(path))), stamp)
        except (StropError, OSError, MemoryError) as error:
            return Outcome(name, {}, error=str(error) or "out of memory")


def _write(output: str, name: str, pieces: Pieces) -> None:
    """A file appears whole or not at all. This uses the fewest system calls, since they outlast a small model."""
    partial, path = f"{output}/{PARTIAL_FOLDER}/{os.getpid()}-{threading.get_ident()}", f"{output}/{name}"
    try:
        file = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(partial), exist_ok=True)
        file = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        for piece in pieces if sum(map(len, pieces)) > _LARGEST_JOINED else [b"".join(pieces)]:
            while piece:
                piece = piece[os.write(file, piece) :]
    finally:
        os.close(file)
    try:
        os.replace(partial, path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.replace(partial, path)


def _claim(output: Path, identity: Mapping[str, Any]) -> None:
    """Make sure that the folder is new, or holds this same job's results and so may be added to."""
    record = output / JOB_FILE
    if not record.exists():
        if output.exists() and any(path.name != PARTIAL_FOLDER for path in output.iterdir()):
            raise InputError(f"{output} holds other files: name a new or empty folder for the results")
        _write(str(output), JOB_FILE, [json.dumps(identity, indent=1).encode()])
        return
    try:
        earlier = dict(json.loads(record.read_bytes()))
    except (ValueError, TypeError):
        earlier = {}
    if changed := [key for key in identity if earlier.get(key) != identity[key]]:
        raise InputError(
            f"{output} holds results of a job that differs in its {' and '.join(changed)} (see {JOB_FILE} there): "
            "repeat that job, or name another folder"
        )


def _is_done(source: str, result: str) -> bool:
    if not os.access(result, os.F_OK):  # Several times as quick as failing to open it.
        return False
    try:
        with zipfile.ZipFile(result) as archive:
            return archive.comment == _stamp(source)
    except (OSError, zipfile.BadZipFile):
        return False


def batch(
    model: str | PathLike[str],
    samples: str | PathLike[str],
    output: str | PathLike[str],
    *,
    preprocessing: Preprocessing | None = None,
    metadata: Mapping[str, Any] | None = None,
    ray: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> BatchReport:
    """Run a model on each picture, .npy and .npz in and below `samples`; `a/b.jpg` gives `output/a/b.jpg.npz`.

    `ray` is "local" or a cluster's address, to run on Ray Data. `metadata` adds to the model's own, and `options` go
    to `strop.load`. A bad file is recorded in the report and stops nothing.
    """
    samples, output = Path(samples).resolve(), Path(output)
    folder = samples.parent if samples.is_file() else samples
    resolved = output.resolve()
    if folder.is_relative_to(resolved):
        raise InputError(f"{output} holds the inputs: name a folder of its own for the results")
    inside, own = os.path.join(folder, ""), os.path.join(resolved, "")
    names = [path.removeprefix(inside) for path in sample_paths(samples) if not path.startswith(own)]
    address = str(model) if is_hub_address(str(model)) else str(locate(model))
    job = Job(address, folder, preprocessing or Preprocessing(), metadata or {}, options)
    threads = options.get("threads") or default_threads()
    workers = min(threads, max(len(names), 1))
    runner = Runner(job, threads // workers)  # With Ray too: a bad model is refused before anything starts.
    _claim(output, job.identity(runner.model.metadata.get("files", ())))

    report = BatchReport(output, names)
    pending = [name for name in names if not _is_done(inside + name, f"{own}{name}.npz")]
    report.kept = len(names) - len(pending)
    progress(report.kept, len(names))
    if ray and pending:
        from strop.tools.cluster import run_on_ray

        outcomes = run_on_ray(job, pending, ray)
    else:
        # Each worker decodes and runs a file of its own, which scales better than sharing one among them.
        outcomes = in_parallel(runner, pending, workers, Outcome.size)
    with closing(outcomes):
        for outcome in outcomes:
            if outcome.error:
                report.failed[outcome.name] = outcome.error
                report.path(outcome.name).unlink(missing_ok=True)  # It would be from an earlier state of the file.
            else:
                _write(own, f"{outcome.name}.npz", npz_pieces(outcome.results, outcome.stamp))
                report.computed += 1
            progress(report.kept + report.computed + len(report.failed), len(names))
    shutil.rmtree(output / PARTIAL_FOLDER, ignore_errors=True)
    report.preprocessing = runner.reader.applied()
    return report
