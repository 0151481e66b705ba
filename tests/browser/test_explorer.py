"""Run All in JupyterLab, as a reader would, then use the explorer with the mouse."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import jupytext
import pytest
from playwright.sync_api import expect, sync_playwright
from torchvision.utils import save_image

from orderless.lab.data.drawn_birds import DrawnBirds

pytestmark = pytest.mark.browser
ROOT = Path(__file__).parents[2]
SHOTS = ROOT / "build/browser"
NAMES = ["red", "<i>blue & co", "$5 or $6", "weiß"]
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def address(tmp_path):
    birds = DrawnBirds(train=True, per_class=8, size=192)
    for index in range(len(birds)):
        image, label = birds[index]
        (folder := tmp_path / "birds" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        save_image(image[:, 12:-12], folder / f"{index}.png")
    notebook = jupytext.read(ROOT / "notebooks/13_your_images.py")
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags"))
    parameters.source += '\nfolder, output = "birds", "out"'
    jupytext.write(notebook, tmp_path / "yours.ipynb")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    private = {
        f"JUPYTERLAB_{name}_DIR": str(tmp_path / name) for name in ("SETTINGS", "WORKSPACES")
    }
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options, *offline],
        cwd=tmp_path,
        env=os.environ | private | {"JUPYTER_TOKEN": token},
    )
    for _ in range(120):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.5)
    yield f"http://127.0.0.1:{port}/doc/tree/yours.ipynb?token={token}"
    server.terminate()
    server.wait()


@pytest.fixture
def page(address):
    chromium = shutil.which("chromium") or pytest.fail("install chromium, and put it on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[*OFFLINE, "--disable-quic"]
        )
        page = browser.new_page(viewport={"width": 1400, "height": 1100})
        expect.set_options(timeout=60_000)
        page.goto(address)
        yield page
        page.screenshot(path=SHOTS / "last.png")
        browser.close()


def test_the_explorer_follows_the_mouse(page):
    expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menu").get_by_text("Run All Cells", exact=True).click()
    explorer = page.locator(
        ".jp-OutputArea-output.widget-vbox, .jp-OutputArea-output > .widget-vbox"
    )
    expect(explorer).to_contain_text("Click the image", timeout=300_000)
    explorer.scroll_into_view_if_needed()
    explorer.screenshot(path=SHOTS / "whole.png")

    explorer.get_by_label("Image").select_option(index=3)
    explorer.get_by_label("Class").select_option(label=NAMES[1])
    expect(explorer).to_contain_text(f"Evidence for {NAMES[1]}.")
    photo, first_match = explorer.locator("img").first, explorer.locator("img").nth(1)
    seen = set()
    for number, (x, y) in enumerate([(0.3, 0.3), (0.8, 0.7)]):
        before, box = explorer.locator(".widget-html").first.inner_text(), photo.bounding_box()
        page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])
        expect(explorer).not_to_contain_text(before)
        expect(explorer).to_contain_text("Evidence in the region")
        expect(explorer.locator("img")).to_have_count(6)
        seen.add(first_match.screenshot())
        explorer.screenshot(path=SHOTS / f"region-{number}.png")
    assert len(seen) == 2

    explorer.get_by_label("Class").select_option(label=NAMES[2])
    explorer.get_by_label("Evidence against").check()
    explorer.get_by_role("button", name="Whole image").click()
    expect(explorer).to_contain_text(f"Evidence against {NAMES[2]}.")
    explorer.screenshot(path=SHOTS / "against.png")
    assert not page.locator(".jp-OutputArea mjx-container, .jp-OutputArea td i").count()
