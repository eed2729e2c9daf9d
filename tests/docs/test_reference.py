"""The manual's links lead somewhere, and its reference pages match the code."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest

import strop
from tests.docs.pages import PAGES, ROOT, prose, text_of


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {link.partition("#")[0] for link in links("README.md")} == {"README.md"}


def test_the_page_of_operators_is_current():
    # In a process of its own, since other tests register operators.
    script = "from scripts.operators_page import page; print(page(), end='')"
    written = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert text_of("docs/operators.md") == written.stdout, "run: python -m scripts.operators_page"


def signature(function):
    """As the reference writes it: without types or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
    return re.sub(r"<class 'numpy\.(\w+)'>", r"np.\1", str(bare))


def test_the_api_page_has_every_name_with_its_signature():
    wanted = [f"`{name}" for name in strop.__all__]
    wanted += [
        f"`{name}{signature(getattr(strop, name))}`" for name in ("load", "read", "compile", "save", "register_op")
    ]
    for prefix, kind in (("g", strop.Builder), ("model", strop.Model)):
        methods = inspect.getmembers(kind, inspect.isfunction)
        wanted += [f"`{prefix}.{name}{signature(method)}`" for name, method in methods if not name.startswith("_")]
    assert [text for text in wanted if text not in text_of("docs/api.md")] == []


def test_the_api_page_names_only_what_modules_have():
    rows = re.findall(r"^\| `(strop\.[a-z_.]+)` \|(.*)", text_of("docs/api.md"), re.MULTILINE)
    names = [(module, name) for module, cell in rows for name in re.findall(r"`(\w+)`", cell)]
    assert names and [pair for pair in names if not hasattr(importlib.import_module(pair[0]), pair[1])] == []
