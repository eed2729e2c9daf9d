"""A profile as one HTML file. The data goes in as JSON, and the page's script shows it only as text."""

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any

_SCRIPTS = ("common.js", "graph.js", "charts.js", "main.js")


def _asset(name: str) -> str:
    return (resources.files("strop.tools.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def page(data: dict[str, Any]) -> str:
    """Its content security policy lets nothing load, and nothing run but its own script."""
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        style=style,
        style_digest=_digest(style),
        script=script,
        script_digest=_digest(script),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # So that no name can end the element.
    )
