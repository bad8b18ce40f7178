# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab report, as Chromium shows it."""

import shutil
from urllib.request import urlopen
from xml.etree import ElementTree

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from rig import group, lab
from rig.oracle import advance, start, take
from rig.vm import VM

pytestmark = pytest.mark.xdist_group("browser")

MARKUP = "<img src=x onerror=alert(1)><script>document.title='run'<script> $a_1$ &amp; é"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    def show(source):
        lab.run("report", source, "-o", tmp_path / "report.html")
        browser.get((tmp_path / "report.html").as_uri())
        assert not browser.get_log("browser")
        assert not browser.execute_script("return performance.getEntriesByType('resource')")
        return browser.find_element(By.TAG_NAME, "body").text

    return show


def captions(browser):
    return [element.text for element in browser.find_elements(By.TAG_NAME, "figcaption")]


@pytest.mark.parametrize("width", [500, 1400])
def test_a_simulation_has_every_plot_and_fits_the_window(browser, show, timeless, out, width):
    result = lab.simulate(timeless, out, "--plugin", "insn", "--to", 3)
    browser.set_window_size(width, 900)
    text = show(out)
    assert f"{result['instructions']:,}" in text
    assert "predicted overlap is" in text and "achieved one is" in text
    # No serial simulation was timed.
    assert "speed-up" not in text.lower()
    assert captions(browser) == [
        *("user-instructions", "kernel-instructions"),
        *("Timeline", "Overlap of the intervals"),
        *("Pause", "Dirty set, after the first checkpoint", "Size of the store"),
    ]
    for plot in browser.find_elements(By.CSS_SELECTOR, "figure > svg"):
        assert plot.rect["width"] > 400 and plot.rect["height"] > 150
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    assert not browser.find_elements(By.CSS_SELECTOR, "[role=alert]")


def test_a_sample_shows_rates_settings_and_weights_over_instructions(browser, show, store, out):
    lab.run("record", store, "--exact", "--interval", 300, "--", *lab.ticks_args())
    args = "--plugin", "cache,l3-size=8M", "--sample", "simpoint", "--slice", "10K"
    result = lab.simulate(store, out, *args)
    text = show(out)
    ratio = result["metrics"]["l1d-misses"] / result["metrics"]["l1d-accesses"]
    assert f"{100 * ratio:.3g}%" in text and "l3-size=8388608, l3-ways=16" in text
    assert all(f"{100 * each['weight']:.3g}%" in text for each in result["intervals"])
    figures = dict(
        zip(captions(browser), browser.find_elements(By.TAG_NAME, "figure"), strict=True)
    )
    for name in "l3-misses", "Weights":
        link = figures[name].find_element(By.LINK_TEXT, "Save as SVG")
        assert link.get_attribute("download") == f"{name.lower()}.svg"
        with urlopen(link.get_attribute("href")) as saved:
            svg = ElementTree.parse(saved).getroot()
        assert svg.tag == "{http://www.w3.org/2000/svg}svg"
        assert "Instructions" in svg.itertext() and "Checkpoint" not in svg.itertext()


def test_a_failure_comes_first_and_users_text_stays_text(browser, show, tmp_path, out):
    store = tmp_path / MARKUP
    with VM(lab.TIMELESS.args("tcg")) as vm:
        start(vm, store)
        for label in MARKUP, "b":
            advance(vm)
            take(vm, label=label)
    (tmp_path / "metrics.json").write_text(f'{{"{MARKUP}": 1}}')
    metrics = tmp_path / "metrics.json"
    command = f'cat {metrics}; cp {metrics} "$QEMU_CP_OUT"; exit $QEMU_CP_FROM'
    lab.simulate(store, out, "--exec", command, "--retries", 0, status=1)
    # In the heading, the totals, a caption, the labels and the error
    assert show(out).count(MARKUP) == 5
    assert not browser.find_elements(By.CSS_SELECTOR, "script, img")
    alert = browser.find_element(By.CSS_SELECTOR, "[role=alert]")
    assert "1 of 2 intervals failed" in alert.text and alert.rect["y"] < 500


def test_a_store_alone_has_its_plots(browser, show, timeless):
    assert "7 checkpoints" in show(timeless)
    assert len(captions(browser)) == 3


def test_a_simulation_outlives_its_store(show, timeless, store, out):
    lab.simulate(shutil.copytree(timeless, store), out, "--to", 1)
    shutil.rmtree(store)
    assert "The store cannot be shown" in show(out)


def test_a_group_shows_its_members(browser, show, tmp_path, store):
    vms = dict.fromkeys(["left", "right"], lab.TIMELESS.args("tcg"))
    with group.started(tmp_path, vms, "", "run", store, "--interval", 300, "--count", 4) as running:
        running.result()
    text = show(store)
    assert "Group of 2" in text and "left" in text and "right" in text
    assert captions(browser)[-1] == "From the first member's instant to the last's"
