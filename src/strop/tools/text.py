"""Names, sizes, times and tables as text for people."""

from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """Text with its control characters spelled out, so that it cannot steer the terminal."""
    if (text := str(text)).isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def table_text(header: Sequence[str] | None, rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Columns, with a line end after each row. `align` has a `<` or `>` for each; left is the default."""
    lines = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    specs = [f"{side}{width}" for side, width in zip(align.ljust(len(widths), "<"), widths, strict=False)]
    return "".join("  ".join(map(format, line, specs)).rstrip() + "\n" for line in lines)


def size_text(size: float) -> str:
    """A number of bytes, as in `3.6 MB`."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


def time_text(seconds: float) -> str:
    """A duration, as in `1.25 ms`."""
    for unit, factor in (("s", 1), ("ms", 1e-3)):
        if seconds >= factor:
            return f"{seconds / factor:.2f} {unit}"
    return f"{seconds / 1e-6:.2f} us"
