"""Turn a race's JSON into a Markdown table, printed, and an SVG chart."""

import argparse
import math
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from benchmarks.engines import ENGINES
from benchmarks.results import KINDS, Race, Result, milliseconds, shown

WIDTH, LABELS_WIDTH, ROW_HEIGHT, TOP, GAP = 820, 230, 19, 78, 36
COLOURS = {"quantized": "#0b6fb8", "float": "#e08214"}


def threads_text(threads: int) -> str:
    return f"{threads} thread{'s' * (threads != 1)}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def markdown(race: Race) -> str:
    """The conditions, the geometric means, and a table of models for each thread count."""
    versions = ", ".join(f"{ENGINES[name].title} {version}" for name, version in race.versions.items())
    peaks = " and ".join(f"{2e-9 * rate:.0f} GOP/s {kind}" for kind, rate in race.peak.items())
    parts = [f"`{race.command}` on {race.cpu}, with {versions}." + (f" One core's peak is {peaks}." if peaks else "")]
    summary = [
        [
            threads_text(threads),
            *(shown(race.means(threads).get(group), ".2f") for group in ("all", *KINDS)),
            shown(min(race.ratios(threads), default=None), ".2f"),
        ]
        for threads in race.thread_counts
    ]
    parts.append(table(["Ratio to the fastest peer", "All models", "Quantized", "Float", "Worst model"], summary))
    for threads in race.thread_counts:
        rows = [
            [
                result.model,
                *(milliseconds(result.seconds.get(name)) for name in race.versions),
                shown(result.ratio, ".2f"),
                shown(race.share_of_peak(result), ".0%"),
            ]
            for result in race.results
            if result.threads == threads
        ]
        titles = [ENGINES[name].title for name in race.versions]
        parts.append(table([f"{threads_text(threads)}, ms a call", *titles, "Ratio", "Share of peak"], rows))
    return "\n\n".join(parts)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def panel(results: Sequence[Result], rows: Sequence[str], left: float, width: float, span: range) -> Iterator[str]:
    """Bars that grow from a ratio of 1 on a logarithmic axis, which covers the powers of two in `span`."""

    def position(ratio: float) -> float:
        return left + width * (math.log2(ratio) - span[0]) / (span[-1] - span[0])

    bottom = TOP + len(rows) * ROW_HEIGHT
    for power in span:
        x, colour = position(2.0**power), "#333" if power == 0 else "#ddd"
        yield f'<path d="M{x:.1f} {TOP}V{bottom}" stroke="{colour}"/>'
        yield text(x, bottom + 16, f"{2.0**power:g}x", 'text-anchor="middle" fill="#555"')
    for result in results:
        y = TOP + rows.index(result.model) * ROW_HEIGHT
        start, end = sorted([position(1), position(result.ratio)])
        size = f'width="{end - start:.1f}" height="{ROW_HEIGHT - 6}"'
        yield f'<rect x="{start:.1f}" y="{y + 3}" {size} fill="{COLOURS[result.kind]}"/>'
        yield text(end + 4, y + 14, f"{result.ratio:.2f}", 'font-size="11"')


def chart(race: Race) -> str:
    """Each model's ratio, in one panel for each thread count."""
    raced = sorted((result for result in race.results if result.ratio), key=lambda r: (r.threads, -r.ratio))
    if not raced:
        raise SystemExit("no model was run by both Strop and a peer, so there is nothing to chart")
    rows = list(dict.fromkeys(result.model for result in raced))
    powers = [math.log2(result.ratio) for result in raced]
    span = range(min(math.floor(min(powers)), 0), max(math.ceil(max(powers)), 1) + 1)
    height = TOP + len(rows) * ROW_HEIGHT + 28
    shapes = [
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        text(12, 24, "Strop's speed over the fastest peer on each model", 'font-size="16" font-weight="bold"'),
        text(12, 43, race.cpu, 'fill="#555"'),
    ]
    for index, (kind, colour) in enumerate(COLOURS.items()):
        x = WIDTH - 180 + 100 * index
        shapes += [f'<rect x="{x}" y="13" width="12" height="12" fill="{colour}"/>', text(x + 17, 23, kind)]
    for index, name in enumerate(rows):
        shapes.append(text(LABELS_WIDTH - 12, TOP + index * ROW_HEIGHT + 14, name, 'text-anchor="end"'))
    pitch = (WIDTH - LABELS_WIDTH) / len(race.thread_counts)
    for index, threads in enumerate(race.thread_counts):
        left = LABELS_WIDTH + index * pitch
        title = f"{threads_text(threads)}: geometric mean {shown(race.means(threads).get('all'), '.2f')}x"
        shapes.append(text(left, TOP - 9, title, 'font-weight="bold"'))
        shapes += panel([result for result in raced if result.threads == threads], rows, left, pitch - GAP, span)
    frame = f'viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="12" fill="#111"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="as written by benchmarks.race --json")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="where to write the chart")
    arguments = parser.parse_args()
    race = Race.load(arguments.json)
    print(markdown(race))
    if arguments.svg:
        arguments.svg.write_text(chart(race), encoding="utf-8")


if __name__ == "__main__":
    main()
