import os
from pathlib import Path

import onnx
import pytest
from support import package, program

import onnxkiln

HOSTILE = '</script><img src=x onerror="document.title=1">'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --window-size=1280,900"
)
COLOURS = """
    const done = arguments[0], canvas = document.getElementById("graph");
    requestAnimationFrame(() => requestAnimationFrame(() => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        done(new Set(new Uint32Array(data.buffer)).size);
    }));
"""


@pytest.fixture
def browser(tmp_path):
    package("selenium")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * as_root):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


def test_the_page_searches_folds_and_keeps_names_as_text(browser, tmp_path):
    from selenium.webdriver import ActionChains

    def part(name):
        return browser.find_element("id", name)

    def search(text):
        part("search").clear()
        part("search").send_keys(text)

    proto = onnx.load(Path(__file__).parents[2] / "benchmarks/models/loop_if.onnx")
    next(node for node in proto.graph.node if node.op_type == "Loop").name = HOSTILE
    found = onnxkiln.inspect(proto)
    (path := tmp_path / "page.html").write_text(found.to_html(), "utf-8")
    browser.get(path.as_uri())
    assert part("status").text.startswith("11 of 15")
    assert "assuming batch=1" in part("memory").text
    assert browser.execute_async_script(COLOURS) > 20

    part("fold").click()
    assert part("status").text.startswith("1 of 15")
    search("sigmoid")
    assert part("status").text.startswith("11 of 15")
    assert part("panel").text.startswith("Sigmoid") and "[batch, 32]" in part("panel").text

    search("<img")
    assert HOSTILE in part("panel").text and HOSTILE in part("matches").text
    ActionChains(browser).double_click(part("graph")).perform()  # the search put the Loop in the middle
    assert part("status").text.startswith("1 of 15")
    part("toggle").click()
    assert part("status").text.startswith("11 of 15")
    ActionChains(browser).drag_and_drop_by_offset(part("graph"), 0, 200).click(part("graph")).perform()
    assert part("panel").text.startswith("model")
    assert browser.title == "model" and not browser.find_elements("tag name", "img")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []

    path.write_text(found._repr_html_(), "utf-8")
    browser.refresh()
    browser.switch_to.frame(0)
    assert part("status").get_attribute("textContent").startswith("11 of 15")
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
