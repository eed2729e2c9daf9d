"""Check that no model file kills or hangs the process. Run from the repository's root, on Linux.

    python -m scripts.fuzz corrupt                  # 2,000 seeded corruptions of each format, loaded and called
    python -m scripts.fuzz corrupt onnx --first 17 --count 1
    python -m scripts.fuzz read tflite --seconds 120   # coverage-guided, the reader only; needs atheris

The models to start from are kept in `--folder`, and so is each file that fails. Set STROP_ZOO to add real models.
"""

import argparse
import contextlib
import pickle
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

FORMATS = ("tflite", "onnx", "armnn", "tensorflow", "caffe")


def starting_models(kind: str, folder: Path) -> list:
    from tests.robustness.originals import from_zoo, onnx_suite, originals

    kept = folder / f"{kind}.pickle"
    if not kept.exists():
        suite = [model for model in onnx_suite() if len(model.data) < 20_000] if kind == "onnx" else []
        kept.write_bytes(pickle.dumps([*originals(kind), *suite, *from_zoo(kind)]))
    return pickle.loads(kept.read_bytes())


def run_corruptions(kind: str, seeds: range, folder: Path, backends: list[str]) -> bool:
    """Print each ending that is neither a result nor a refusal, and the counts. True if all are sound."""
    from tests.robustness.corruptions import corrupt
    from tests.robustness.trials import SOUND, attempt, endings

    models, counts = starting_models(kind, folder), Counter()
    attempt(models[0].data, models[0].feeds)  # Workers then start with the compiler imported.
    cases = [partial(corrupt, kind, models, seed) for seed in seeds]
    for seed, (name, ending) in zip(seeds, endings(cases, backends=backends), strict=True):
        counts[ending.kind] += 1
        if ending.kind not in ("result", "refused"):
            print(f"{kind} {seed}: {ending.kind}: {ending.detail}\n    {name}", flush=True)
            (folder / f"{seed}.{kind}").write_bytes(corrupt(kind, models, seed).data)
        if counts.total() % 250 == 0 or seed == seeds[-1]:
            print(f"{kind}: {counts.total()} corruptions of {len(models)} models: {dict(counts)}", flush=True)
    return counts.keys() <= set(SOUND)


def fuzz_reader(kind: str, seconds: int, folder: Path) -> None:
    """Ends the process, with a failure if a file gives anything but a graph or a `StropError`."""
    import atheris

    with atheris.instrument_imports(include=["strop"], enable_loader_override=False):
        import strop.formats

        __import__(f"strop.formats.{kind}")

    def read(data: bytes) -> None:
        with contextlib.suppress(strop.StropError), warnings.catch_warnings(action="ignore"):
            strop.formats.read(data)

    corpus = folder / f"{kind}-corpus"
    corpus.mkdir(exist_ok=True)
    for index, model in enumerate(starting_models(kind, folder)):
        (corpus / str(index)).write_bytes(model.data)
    limits = [f"-max_total_time={seconds}", "-timeout=30", "-rss_limit_mb=2048", "-max_len=8192", "-seed=1"]
    atheris.Setup([sys.argv[0], str(corpus), *limits, f"-artifact_prefix={folder}/{kind}-"], read)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"))
    commands = parser.add_subparsers(dest="command", required=True)
    corrupt = commands.add_parser("corrupt")
    corrupt.add_argument("format", nargs="?", choices=FORMATS)
    corrupt.add_argument("--first", type=int, default=0, help="the first seed")
    corrupt.add_argument("--count", type=int, default=2000)
    corrupt.add_argument("--backends", nargs="+", default=["cpu", "reference"])
    read = commands.add_parser("read")
    read.add_argument("format", choices=FORMATS)
    read.add_argument("--seconds", type=int, default=120)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if given.command == "read":
        fuzz_reader(given.format, given.seconds, given.folder)
    seeds, kinds = range(given.first, given.first + given.count), [given.format] if given.format else FORMATS
    verdicts = [run_corruptions(kind, seeds, given.folder, given.backends) for kind in kinds]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
