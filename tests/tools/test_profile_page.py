"""The profile page, opened from a file in Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

import strop
from tests.support import require
from tests.tools.towers import HOSTILE_NAMES, tower

pytestmark = pytest.mark.slow

QUIET = ["disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    require(chromium and driver, "chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ["headless", "disable-sync", "window-size=1400,900", *QUIET, *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(report):
        report.save(tmp_path / "profile.html")
        browser.get((tmp_path / "profile.html").as_uri())
        return report

    yield show
    # Errors of the script, and anything that the page's policy had to block.
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)", selector
    )


def test_names_stay_text(browser, show):
    show(strop.profile(tower(HOSTILE_NAMES), calls=1, name=HOSTILE_NAMES[1]))
    assert texts(browser, ".layer .name") == ["x", *HOSTILE_NAMES, "output"]
    assert texts(browser, "h1") == [HOSTILE_NAMES[1]]
    for row, name in zip(find(browser, ".layer")[1:], HOSTILE_NAMES, strict=False):
        row.click()
        assert texts(browser, "#details dd")[0] == name
    assert len(find(browser, "script")) == 2 and not find(browser, "img")
    assert browser.execute_script("return window.hacked") is None


def test_every_panel_shows_the_chosen_step(browser, show):
    report = show(strop.profile(tower([f"block {index}" for index in range(6)], rows=256), calls=3))
    assert len(find(browser, "#arena .mark")) == len(report.memory[0].blocks)
    assert len(find(browser, "#roofline .mark")) == 6
    slowest = max(report.steps, key=lambda step: step.seconds)
    assert texts(browser, "#steps tbody td")[0] == texts(browser, "#steps .chosen td")[0] == str(slowest.index)
    find(browser, "#timeline .mark:not(.light)")[2].click()
    assert texts(browser, "#steps .chosen td")[0] == "2" and texts(browser, "#details dt")[0] == "step 2"
    assert texts(browser, ".layer.chosen .name") == list(report.steps[2].layers)
    ActionChains(browser).send_keys(Keys.ARROW_RIGHT).perform()
    assert texts(browser, "#details dt")[0] == "step 3"


def test_a_thousand_layers_can_be_searched_and_zoomed(browser, show):
    report = show(strop.profile(tower([f"encoder/block_{index}/dense" for index in range(1000)]), calls=1))
    assert len(find(browser, ".layer")) == 1002
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    find(browser, "#search")[0].send_keys("BLOCK_876/")
    (row,), (panel,) = find(browser, ".layer.chosen"), find(browser, "#graph")
    assert row.text.startswith("encoder/block_876/dense") and row.rect["height"] >= 20
    assert panel.rect["y"] <= row.rect["y"] <= panel.rect["y"] + panel.rect["height"]
    bars = "#timeline .mark:not(.light)"
    assert len(texts(browser, bars)) == len(report.steps)
    ActionChains(browser).drag_and_drop_by_offset(find(browser, "#arena")[0], 10, 0).perform()
    assert 0 < len(texts(browser, bars)) < len(report.steps) / 20
    find(browser, "#unzoom")[0].click()
    assert len(texts(browser, bars)) == len(report.steps)


@pytest.mark.parametrize("names", [[], ["only"]])
def test_a_model_with_no_native_steps_has_a_page(browser, show, names):
    report = show(strop.profile(tower(names), calls=1, backends=["reference"]))
    assert len(find(browser, "#steps tbody tr")) == len(report.steps)
    assert "No step" in texts(browser, "#roofline")[0]
