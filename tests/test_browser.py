"""The codec explorer in a real JupyterLab, on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.browser

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "02_codecs.ipynb"
PATIENCE = 240  # seconds; a limit for a hang, and no measure of speed


@pytest.fixture
def lab_url(tmp_path):
    """JupyterLab with folders of its own, serving the notebook's imports and its explorer cell."""
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells = [code[0], next(cell for cell in code if "codec_explorer" in cell.source)]
    notebook.cells = [nbformat.v4.new_code_cell(cell.source) for cell in cells]
    nbformat.write(notebook, tmp_path / NOTEBOOK.name)

    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    token = secrets.token_hex(16)
    environment = {**os.environ, **{name: str(tmp_path / name) for name in folders}, "JUPYTER_TOKEN": token}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        # These three would otherwise reach for the internet.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment)
    try:
        deadline, port = time.monotonic() + PATIENCE, None
        while not port:
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.2)
            for file in (tmp_path / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json"):
                port = json.loads(file.read_text() or "{}").get("port")
        yield f"http://127.0.0.1:{port}/lab/tree/{NOTEBOOK.name}?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(60)
        finally:
            server.kill()


def test_moving_a_slider_changes_the_output(lab_url):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs chromium on PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback, "--no-proxy-server"])
        page = browser.new_page(viewport={"width": 1400, "height": 1400})
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(lab_url)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")

        def press(label, key):
            slider = page.locator(".widget-slider").filter(has=page.get_by_text(label, exact=True))
            slider.locator(".noUi-handle").press(key)

        facts, picture = page.locator(".widget-html-content table"), page.locator("img.widget-image")
        expect(facts).to_contain_text("len_type='uint16'")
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
        browser.close()
