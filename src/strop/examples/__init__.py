"""Small models that ship with Strop, each with a sample input. The command line calls them `example:NAME`.

`digits` reads a handwritten digit, and its sample is a 7. scripts/train_digits.py makes both from "Optical Recognition
of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998), licensed CC BY 4.0.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Example:
    """A model's file, a sample input for it, and its labels and normalization."""

    model: Path
    sample: Path
    metadata: dict[str, Any]


_FOLDER = Path(__file__).parent
_DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

EXAMPLES = {
    "digits": Example(_FOLDER / "digits.onnx", _FOLDER / "digits.png", {"labels": _DIGITS, "mean": [0], "std": [255]}),
}
