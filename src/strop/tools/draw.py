"""Detections drawn on their picture."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from strop.graph import InputError
from strop.tools.detections import Detection
from strop.tools.images import SUFFIXES, open_picture

# Dark enough for white text, and distinct to the colour-blind.
_COLOURS = ("#0072b2", "#d55e00", "#007a5a", "#a8447f", "#8a6100", "#5b3fa8")


def draw(picture: str | PathLike[str], detections: Sequence[Detection], destination: str | PathLike[str]) -> None:
    """Save a copy of the picture with a labelled box, given in its pixels, for each detection."""
    from PIL import ImageDraw, ImageFont

    destination = Path(destination)
    if destination.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot draw into {destination}: name a picture file, such as .png or .jpg")
    if destination.exists() and destination.samefile(picture):
        raise InputError(f"{destination} is the input picture: name another file to draw into")
    canvas = open_picture(picture)
    pen = ImageDraw.Draw(canvas)
    stroke = max(round(max(canvas.size) / 300), 1)
    font = ImageFont.load_default(max(7 * stroke, 11))
    for detection in reversed(detections):  # The best one ends up on top.
        colour = _COLOURS[detection.index % len(_COLOURS)]
        pen.rectangle(detection.box, outline=colour, width=stroke)
        caption = f"{' '.join(detection.label.split())} {detection.score:.2f}"
        _, _, width, height = pen.textbbox((2 * stroke, 2 * stroke), caption, font)
        left, top = max(min(detection.box[0], canvas.width - width), 0), max(detection.box[1] - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left + stroke, top + stroke // 2), caption, "white", font)
    canvas.save(destination)
