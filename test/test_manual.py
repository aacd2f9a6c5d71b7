"""The manual's links lead somewhere, and its code is run."""

import re

import pytest

from distopt.cli import bandwidth
from manual import PAGES, ROOT, recipes

TOPICS = sorted(ROOT.glob("docs/*.md"))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links_of(page):
    """Each link's file and anchor, but for those to other sites."""
    for target in re.findall(r"\]\(([^)\s:]+)\)", prose_of(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *TOPICS], ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path)


def test_the_readme_leads_to_every_page():
    assert set(TOPICS) <= {path for path, _ in links_of(ROOT / "README.md")}


def test_some_test_runs_each_recipe():
    tests = "".join(path.read_text() for path in (ROOT / "test").rglob("test_*.py"))
    for page in PAGES:
        for number in range(len(recipes(page))):
            assert f'recipes("{page}")' in tests or f'recipe("{page}", {number})' in tests


def test_the_files_that_the_architecture_names_exist():
    folders = ("csrc", "distopt", "test")
    files = [f"/{path.relative_to(ROOT)}/" for top in folders for path in (ROOT / top).rglob("*")]
    text = prose_of(ROOT / "docs/architecture.md")
    for name in re.findall(r"`(\w[\w/]*(?:/|\.py|\.cpp|\.h))`", text):
        assert any(f"/{name.rstrip('/')}/" in file for file in files), name


def test_the_doctor_names_the_rows_of_the_table_of_links():
    table = re.findall(r"^\| ([^|]*bit/s[^|]*) \|", prose_of(ROOT / "docs/slow-links.md"), re.M)
    assert sorted(table) == sorted(bandwidth._LINKS)
