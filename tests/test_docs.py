"""The manual's Python blocks run, a page at a time, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

from tests.helpers import hub_file, shared

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Excerpts that cannot run by themselves are fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page))
    for address in set(re.findall(r'"(hf://[^"]+)"', code)):
        hub_file(address)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    if '"model.onnx"' in code or "mnist-12" in code:
        mnist = shared("zoo/mnist-12")
        shutil.copyfile(mnist / "model.onnx", "model.onnx")
        shutil.unpack_archive(
            shutil.make_archive("mnist-12", "gztar", mnist), "mnist-12", filter="data"
        )
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme]
