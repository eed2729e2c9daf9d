"""What a race measured, and the figures derived from it."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

KINDS = ("quantized", "float")


@dataclass
class Result:
    """One model at one thread count. `seconds` and `failures` are by engine."""

    model: str
    kind: str
    threads: int
    multiply_adds: float
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    # Relative RMS between Strop's and the home engine's outputs, the worst of them: a guard against timing nonsense.
    difference: float | None = None

    @property
    def fastest_peer(self) -> str | None:
        return min((name for name in self.seconds if name != "strop"), key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """How many times faster than the fastest peer Strop is."""
        if self.fastest_peer is None or "strop" not in self.seconds:
            return None
        return self.seconds[self.fastest_peer] / self.seconds["strop"]


@dataclass
class Race:
    """Results, with what is needed to repeat them. `peak` is one core's multiply-adds a second, by kind of model."""

    command: str
    cpu: str
    versions: dict[str, str]
    peak: dict[str, float]
    results: list[Result] = field(default_factory=list)

    @property
    def thread_counts(self) -> list[int]:
        return sorted({result.threads for result in self.results})

    def share_of_peak(self, result: Result, engine: str = "strop") -> float | None:
        """The part of the cores' multiply-add peak that an engine reached. Less arithmetic can take it past 1."""
        if engine not in result.seconds or result.kind not in self.peak:
            return None
        return result.multiply_adds / result.seconds[engine] / (self.peak[result.kind] * result.threads)

    def ratios(self, threads: int, kinds: Sequence[str] = KINDS) -> list[float]:
        chosen = (result for result in self.results if result.threads == threads and result.kind in kinds)
        return [result.ratio for result in chosen if result.ratio]

    def means(self, threads: int) -> dict[str, float]:
        """Geometric means of the ratio: over all models, and over each kind."""
        groups = {"all": self.ratios(threads)} | {kind: self.ratios(threads, [kind]) for kind in KINDS}
        return {name: statistics.geometric_mean(ratios) for name, ratios in groups.items() if ratios}

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Race":
        fields = json.loads(path.read_text(encoding="utf-8"))
        return cls(**{**fields, "results": [Result(**result) for result in fields["results"]]})


def milliseconds(seconds: float | None) -> str:
    """A time with three significant digits, or a dash."""
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:#.3g}".rstrip(".") if seconds < 0.9995 else f"{seconds * 1e3:.0f}"


def shown(value: float | None, form: str) -> str:
    """A figure in that format, or a dash."""
    return "-" if value is None else format(value, form)
