"""`strop cache`: the disk cache of compiled models."""

from typing import Annotated, Literal

from typer import Argument, Option

from strop.backends import cache
from strop.cli.options import JsonOption
from strop.cli.output import print_json, print_table, size_text


def command(
    action: Annotated[Literal["show", "clear"], Argument(metavar="ACTION")] = "show",
    clear: Annotated[bool, Option("--clear", help="The same as the action clear.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the cache's folder and size, or clear it. STROP_CACHE moves it, and STROP_CACHE_MB limits it."""
    if clear or action == "clear":
        cache.clear()
    usage = cache.usage()
    if as_json:
        print_json(usage)
    else:
        size = f"{size_text(usage.bytes)} of {size_text(usage.limit)}"
        print_table(None, [("folder", usage.folder), ("entries", usage.entries), ("size", size)])
