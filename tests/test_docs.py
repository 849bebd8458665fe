"""The examples of the README and the manual run, and print what the text says they do."""

import re
from pathlib import Path

import pytest

import recurra as rc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8")],
    ids=lambda page: page.name,
)
def test_examples(page, capsys, monkeypatch, tmp_path):
    """A page's blocks share their names. A comment after a `print` is what it must print."""
    names = {}
    if page.name == "gpu.md":
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
        printed = capsys.readouterr().out.splitlines()
        promised = re.findall(r"^ *(?:print\(.*)?\)  # (.*)$", block, re.MULTILINE)
        assert [line for line in printed if line in promised] == promised


def test_every_public_name_is_in_the_manual():
    text = " ".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in rc.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
