"""Check that each relative link in the documentation names an existing file and heading."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])


@cache
def parse_page(page):
    """Return the heading anchors of `page`, as GitHub generates them, and the URLs of its links and images."""
    anchors, urls = set(), []
    tokens = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            anchors.add(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
        urls += [url for child in token.children or () if (url := child.attrGet("href") or child.attrGet("src"))]
    return anchors, urls


def find_broken_links(page):
    """Return the relative URLs in `page` whose file or anchor does not exist."""
    broken_urls = []
    for url in parse_page(page)[1]:
        parts = urlsplit(url)
        if parts.scheme:
            continue
        target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
        if not target.exists() or (parts.fragment and unquote(parts.fragment) not in parse_page(target)[0]):
            broken_urls.append(url)
    return broken_urls


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_missing_files_and_anchors_are_reported(tmp_path):
    (tmp_path / "target.md").write_text("# Settling `unknown`, 1.1\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Title\n\n"
        "[a](target.md#settling-unknown-11) [b](#title) [c](https://example.com/#none) `[d](code.md)`\n"
        "[e](missing.md) ![f](missing.png) [g](#missing)\n\n"
        "| Column |\n|---|\n| [h](target.md#comment) |\n"
    )
    assert find_broken_links(page) == ["missing.md", "missing.png", "#missing", "target.md#comment"]
