"""Read a notebook in `make lab`, in a copy of the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect

ROOT = Path(__file__).parents[2]


def test_reading_and_saving_leave_git_clean_and_links_land(tmp_path, serve, browser):
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    for name in ("Makefile", "pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    for command in (["init", "-q"], ["add", "-A"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    make = ["make", "lab", "VENV=", f"PYTHON={sys.executable}"]
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    expect.set_options(timeout=60_000)
    page.goto(serve(tmp_path, make, "notebooks/18_which_pooling.ipynb"))
    expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible()

    folded = page.locator(".jp-InputPlaceholder .jp-Placeholder-content").first
    folded.click()
    expect(page.get_by_text("from lab.runs.study import Study")).to_be_visible()

    page.locator(".jp-Notebook a[href$='#What-to-use']").first.click()
    expect(page.get_by_role("heading", name="What to use")).to_be_in_viewport()

    with page.expect_response(
        lambda response: response.request.method == "PUT" and "contents" in response.url
    ):
        page.keyboard.press("Control+s")  # as the autosave does after two minutes
    assert (tmp_path / "yours/13_your_images.ipynb").exists()
    untracked = ["git", "ls-files", "--others", "--exclude-standard"]
    for command in (["git", "diff"], untracked):
        assert not subprocess.check_output(command, cwd=tmp_path, text=True)
