import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import umbel
import umbel.batched
import umbel.estimators
import umbel.stock

ROOT = Path(__file__).parents[1]
API = (ROOT / "docs/api.md").read_text(encoding="utf-8")
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def test_api_page_lists_the_public_names_and_no_others():
    modules = umbel, umbel.batched, umbel.stock, umbel.estimators
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert set(re.findall(r"`(umbel\.[\w.]+)", API)) == public
    assert set(umbel.__all__) <= set(dir(umbel))


def test_api_page_gives_each_functions_first_arguments():
    for name, arguments in re.findall(r"`(umbel\.[\w.]+)\((.+?)\)`", API):
        listed = arguments.split(", ")
        assert list(inspect.signature(resolve_name(name)).parameters)[: len(listed)] == listed


def anchor_of(heading):
    """The anchor that GitHub gives a heading. Of a link in the heading, only its text counts."""
    text = re.sub(r"\]\([^)]*\)", "", heading)
    return re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_an_existing_file_and_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / (target or page.name)
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in map(anchor_of, headings)


def test_readme_links_to_every_page_of_the_manual():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", readme))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
