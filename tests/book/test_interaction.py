"""The figures with controls and the self-test, driven as a reader would."""

import re
import zlib

import numpy as np
import pytest

import normlib
from normlib import lab
from tests.book.cells import ROOT, cells

pytestmark = pytest.mark.slow


def slide(figure, name, label):
    """Move a slider by keyboard until it reads ``label``."""
    slider = figure.locator("label", has_text=re.compile(f"^{name}")).locator("input")
    slider.press("End")
    slider.press("Home")
    for _ in range(int(slider.get_attribute("max"))):
        if slider.get_attribute("aria-valuetext") != label:
            slider.press("ArrowRight")
    assert slider.locator("+ span").inner_text() == label


def shown(figure):
    (frame,) = figure.locator("[data-key]:visible").all()
    return frame


def numbers(frame):
    return [float(n) for n in re.findall(r"-?\d+\.?\d*", frame.inner_text())]


@pytest.mark.parametrize(("name", "x"), [("index", [-3, -1, 0, 4]), ("03-rms-norm", [1, 2, 3, 4])])
def test_shift_scale_and_eps(visit, name, x):
    figure = visit(f"chapters/{name}.html").locator(".playable")
    for scale, shift, eps in [(10, 100, 1e-5), (0.001, 0, 1e-5), (0.001, 0, 1e-12), (1, -10, 1)]:
        for control, value in {"scale": scale, "shift": shift, "eps": eps}.items():
            slide(figure, control, f"{value:g}")
        v = scale * np.array(x) + shift
        want = [v, normlib.layer_norm(v, eps=eps), normlib.rms_norm(v, eps=eps)]
        np.testing.assert_allclose(numbers(shown(figure)), np.ravel(want), atol=0.0051)


def test_picking_a_cell(visit):
    figure = visit("chapters/01-batch-norm.html").locator(".playable")

    def coloured():
        """The cells whose centres, on the screen, lie in the coloured shape."""
        script = """shape => [...document.querySelectorAll('[data-pick]')].filter(cell => {
            const box = cell.getBoundingClientRect();
            const centre = new DOMPoint(box.x + box.width / 2, box.y + box.height / 2);
            return shape.isPointInFill(centre.matrixTransform(shape.getScreenCTM().inverse()));
        }).map(cell => cell.dataset.pick)"""
        return set(shown(figure).locator(".shared").evaluate(script))

    figure.locator("[data-pick='2,1,3']").click()
    assert coloured() == {f"{b},{t},3" for b in range(3) for t in range(6)}
    figure.locator("select").press("ArrowDown")
    slide(figure, "position", "4")
    assert coloured() == {f"2,4,{j}" for j in range(4)}
    figure.locator("select").select_option(index=2)
    assert coloured() == {f"2,{t},{j}" for t in range(6) for j in range(4)}


def test_sliding_p(visit):
    figure = visit("chapters/04-partial-rms-norm.html").locator(".playable")
    opening = next(
        c.source for c in cells(ROOT / "chapters/04-partial-rms-norm.ipynb") if "20_000" in c.source
    )
    token = np.random.default_rng(zlib.crc32(f"{lab.seed()} {opening}".encode())).normal(size=64)
    for p, k in [(0.01, 1), (0.0625, 4), (1, 64)]:
        slide(figure, "p", f"{p:g}")
        ratio = np.sqrt(np.mean(token**2) / (np.mean(token[:k] ** 2) + 1e-5))
        assert numbers(shown(figure)) == pytest.approx([k, ratio], abs=0.0051)


def test_depth_and_placement(visit):
    page = visit("chapters/05-pre-post-norm.html")
    figure, printed = page.locator(".playable"), page.locator(".tag_claim-last-layer-gradient")
    for line in printed.locator(".cell_output").inner_text().strip().splitlines():
        figure.locator("select").select_option(label=line.split()[0])
        for depth, last in zip([6, 12, 24, 48], re.findall(r"\d\.\d*", line), strict=False):
            slide(figure, "depth", str(depth))
            assert numbers(shown(figure))[::2] == pytest.approx([depth, float(last)], abs=0.0056)


def mark(page, question, label):
    answer = page.locator("details:has(.self-test)").nth(question)
    answer.evaluate("e => e.open = true")
    answer.get_by_role("button", name=label).press("Enter")
    return answer


def test_marks_last_show_on_the_index_and_reset(visit):
    page = visit("chapters/02-layer-norm.html")
    for question, label in [(0, "I got it"), (1, "I got it"), (1, "I missed it")]:
        mark(page, question, label)
    page.reload()
    assert page.locator(".self-test-mark").all_inner_texts() == [" · got it", " · missed it", ""]

    scores = visit("chapters/index.html").locator(".self-test-score")
    assert scores.all_inner_texts()[:3] == ["", "1 got, 1 missed, of 3", ""]
    page.get_by_role("button", name="Reset my marks").click()
    page.reload()
    assert not any(scores.all_inner_texts())


BLOCK = """Object.defineProperty(window, 'localStorage',
    {get() { throw new DOMException('denied', 'SecurityError') }})"""


def test_the_page_works_where_storage_is_blocked(visit):
    visit.page.add_init_script(BLOCK)
    answer = mark(visit("chapters/02-layer-norm.html"), 0, "I got it")
    assert "got it" in answer.locator("summary").inner_text()
    assert "blocks storage" in answer.inner_text()
    visit("chapters/index.html").get_by_role("button", name="Reset my marks").click()


@pytest.mark.parametrize("junk", ["{", "null", '{"02-layer-norm": "<img src=x>"}'])
def test_damaged_marks_are_ignored(visit, junk):
    page = visit("chapters/index.html")
    page.evaluate("junk => localStorage.setItem('normlib-self-test:/chapters/', junk)", junk)
    mark(visit("chapters/02-layer-norm.html"), 2, "I got it")
    scores = visit("chapters/index.html").locator(".self-test-score")
    assert scores.nth(1).inner_text() == "1 got, 0 missed, of 3"
