"""The manual's links lead somewhere, and every block of Python in it runs."""

import re
import runpy

import numpy as np
import pytest

import wholeprog as wp
from tests import public_interface
from tests.support.toolkit import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "code", prose(page)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), link
        assert not anchor or anchor in anchors(linked), link


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def with_its_marks(page):
    """PyTorch and Triton are installed only for the long tests."""
    heavy = any(re.search(r"(?m)^(import|from) (torch|triton|transformers)", block) for block in blocks(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.long] * heavy)


@pytest.mark.parametrize("page", [with_its_marks(page) for page in PAGES if blocks(page)])
def test_every_block_of_python_runs(page, tmp_path, monkeypatch):
    """In order, in one namespace. They are run from a file, since Triton reads a kernel's source."""
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page)))
    runpy.run_path(str(script), {"np": np, "wp": wp})


def test_every_page_is_in_the_contents():
    listed = re.findall(r"(?m)- (\S+\.md)$", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(
        str(page.relative_to(ROOT / "docs")) for page in (ROOT / "docs").rglob("*.md")
    )
    assert {f"docs/{page.name}" for page in PAGES[1:] if page.name != "index.md"} <= set(links(README))


def test_the_reference_has_every_public_module():
    listed = re.findall(r"\[`([\w.]+)`\]\(reference/", (ROOT / "docs/reference.md").read_text())
    assert sorted(listed) == sorted(public_interface.MODULES)


def test_the_readmes_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)```python\n(.*?)```", README.read_text())[1], {})
    assert capsys.readouterr().out == "[6. 6. 6. ... 6. 6. 6.]\n"
