"""The notebooks in a real JupyterLab, started as ``make lab`` starts it, on loopback and in a small window."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from notebooks.execute import NOTEBOOKS, STILL, Runner
from sb3buf.course import write_course

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
PATIENCE = 240  # seconds; a limit for a hang, and no measure of speed
IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """What `sb3buf notebooks` writes, which is laid out as the checkout is. JupyterLab saves what it has open."""
    write_course(folder := tmp_path_factory.mktemp("checkout"))
    return folder


@pytest.fixture(scope="module")
def address(checkout, tmp_path_factory):
    """The server's address with a place for a path, and with its token."""
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex(16)
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    environment = {**os.environ, **{name: str(home / name) for name in folders}, "JUPYTER_TOKEN": token}
    recipe = re.search(r"jupyter lab (.*) \$\(LAB_FLAGS\)", (ROOT / "Makefile").read_text(encoding="utf-8"))
    options = [
        *shlex.split(recipe[1]),
        "--no-browser",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        # These three would otherwise reach for the internet.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=checkout, env=environment)
    try:
        deadline, port = time.monotonic() + PATIENCE, None
        while not port:
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.2)
            for file in (home / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json"):
                port = json.loads(file.read_text() or "{}").get("port")
        yield f"http://127.0.0.1:{port}/{{}}?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(60)
        finally:
            server.kill()


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs chromium on PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback, "--no-proxy-server"])
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(PATIENCE * 1000)
        yield page
        browser.close()


def show(cells, name, checkout, address, page):
    """Open some cells as a notebook, in a workspace of its own."""
    metadata = nbformat.read(NOTEBOOKS[0], as_version=4).metadata
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), checkout / "notebooks" / f"{name}.ipynb")
    page.goto(address.format(f"lab/workspaces/{name}/tree/notebooks/{name}.ipynb"))
    page.wait_for_function(IDLE)


def test_the_first_notebook_opens_and_leads_to_the_docs(address, page):
    page.goto(address.format(""))
    expect(page.locator(".jp-Notebook h1")).to_contain_text("1. What does a Doom agent see?")
    page.get_by_role("link", name="the reference").click()
    title = (ROOT / "docs" / "arguments.md").read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
    expect(page.locator(".jp-MarkdownViewer h1")).to_contain_text(title)


def test_the_longest_line_of_code_fits_beside_the_file_browser(checkout, address, page):
    lines = [line for path in NOTEBOOKS for cell in Runner(path).cells for line in cell.source.splitlines()]
    show([nbformat.v4.new_code_cell(max(lines, key=len))], "longest", checkout, address, page)
    expect(page.locator("#filebrowser")).to_be_visible()
    assert page.locator(".jp-CodeCell .cm-scroller").evaluate("it => it.scrollWidth <= it.clientWidth")


def test_a_still_picture_gives_way_to_sliders_that_change_the_output(checkout, address, page):
    choices, imports, *others = Runner(ROOT / "notebooks" / "02_codecs.ipynb").cells
    imports.outputs = []
    show(
        [choices, imports, next(it for it in others if "codec_explorer" in it.source)],
        "sliders",
        checkout,
        address,
        page,
    )
    caption = page.get_by_text(STILL.strip("*"))
    expect(caption).to_have_count(1)
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")

    def press(label, key):
        slider = page.locator(".widget-slider").filter(has=page.get_by_text(label, exact=True))
        slider.locator(".noUi-handle").press(key)

    facts, picture = page.locator(".widget-html-content table"), page.locator("img.widget-image")
    expect(facts).to_contain_text("len_type='uint16'")
    expect(caption).to_have_count(0)
    before = picture.get_attribute("src")
    press("length dtype", "ArrowLeft")
    expect(facts).to_contain_text("len_type='uint8'")
    press("codec", "ArrowRight")
    expect(facts).to_contain_text("edges()")
    expect(facts).to_contain_text("exact")
    press("dataset", "End")
    expect(facts).to_contain_text("1.0×")
    press("element dtype", "ArrowRight")
    expect(facts).to_contain_text("does not survive")
    expect(picture).not_to_have_attribute("src", before)
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
