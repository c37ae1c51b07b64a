"""Every rendered page, in a real browser at a phone's width."""

import functools
import re
from pathlib import Path
from urllib.parse import unquote, urldefrag

import pytest

import normlib
from normlib import audit, nn

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = re.findall(r"(?:root|file): (\S+)", (ROOT / "_toc.yml").read_text(encoding="utf-8"))


@functools.cache
def anchors(path):
    return set(re.findall(r'id="([^"]+)"', path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("name", PAGES)
def test_page(visit, site, name):
    page = visit(f"{name}.html")
    page.evaluate("window.MathJax?.startup?.promise")
    page.evaluate("document.querySelectorAll('article details').forEach(d => d.open = true)")

    def each(selector, expression):
        return page.eval_on_selector_all(selector, f"all => all.map(e => {expression})")

    assert all(each("article .math", "!!e.querySelector('mjx-container')"))
    assert not each("mjx-merror", "e.textContent")
    for text in each("article p, article td, article li", "e.innerText"):
        assert not re.search(r"\$\S.*\S\$|\\frac|\]\(|\*\*|\{[\w:]+\}`", text)

    for alt, width in each("article img", "[e.alt, e.naturalWidth]"):
        assert width > 0 and len(alt) > 40 and ".png" not in alt
    assert all(len(label) > 40 for label in each(".playable", "e.ariaLabel"))

    assert not each(".cell_output .stderr, .cell_output .traceback", "e.textContent")
    for text in each(".cell_output", "e.textContent"):
        assert not re.search(r"Traceback|Warning\b", text)

    for link in set(each("a[href]", "e.href")):
        address, anchor = urldefrag(link)
        if address.startswith(site):
            path = ROOT / "_build/html" / unquote(address.removeprefix(site))
            assert path.is_file() and (not anchor or unquote(anchor) in anchors(path)), link

    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_api_page_documents_every_name_and_links_to_its_source(visit):
    page = visit("chapters/reference/api.html")
    for module in (normlib, nn, nn.functional, audit):
        for name in set(module.__all__) - {"functional"}:
            assert page.locator(f"[id='{module.__name__}.{name}'] .viewcode-link").count() == 1


def test_search_finds_partial_rms_norm(visit):
    page = visit("search.html?q=pRMSNorm")
    page.locator("#search-results a[href*='04-partial-rms-norm']").first.wait_for()
    assert page.locator("#search-results li").count() > 1


def test_a_downloaded_notebook_is_the_one_that_ci_runs(visit):
    page = visit("chapters/02-layer-norm.html")
    link = page.locator("a.btn-download-source-button").first.evaluate("e => e.href")
    assert page.request.get(link).body() == (ROOT / "chapters/02-layer-norm.ipynb").read_bytes()
