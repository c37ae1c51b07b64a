import pytest

from normlib import lab
from normlib.lab import diagrams
from normlib.lab._book import fingerprint


def test_exercise_waits_passes_or_fails(capsys):
    @lab.exercise
    def check(answer):
        assert answer() == 1

    def untouched():
        raise NotImplementedError

    check(untouched)
    assert "waiting" in capsys.readouterr().out
    check(lambda: 1)
    assert capsys.readouterr().out == "<lambda> is correct.\n"
    with pytest.raises(AssertionError):
        check(lambda: 2)


@pytest.mark.parametrize(("name", "value"), [("NORMLIB_DEVICE", "gpu"), ("NORMLIB_SEED", "one")])
def test_bad_settings_are_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be.*got '{value}'"):
        lab.start()


def test_slider_text_stays_text():
    page = diagrams.sliders(lambda **_: {"<b>": [1, 2]}, '"><b>', **{"<b>": [1, 2, 3]}).data
    assert "<b>" not in page and "&lt;b&gt;" in page
    assert page.count("data-key=") == 3 and page.count(" hidden>") == 2


def test_cache_key_follows_the_package_and_the_settings(tmp_path, monkeypatch):
    (tmp_path / "core.py").write_text("a = 1")
    first = fingerprint(tmp_path)
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__/core.pyc").write_text("noise")
    assert fingerprint(tmp_path) == first
    (tmp_path / "core.py").write_text("a = 2")
    second = fingerprint(tmp_path)
    monkeypatch.setenv("NORMLIB_DEVICE", "another")
    assert len({first, second, fingerprint(tmp_path)}) == 3


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (None, "returned None"),
        ([1, 2], r"shape \(3,\), not \(2,\)"),
        ([1, float("nan"), 3], "NaN"),
        ([2, 4, 6], "is 2 times"),
        ([3, 2, 1], "^backwards$"),
        ([1, 2.5, 3], r"entry \[1\] is 2.5, and should be 2"),
    ],
)
def test_a_wrong_answer_is_told_what_is_wrong(got, words):
    with pytest.raises(AssertionError, match=words):
        lab.expect(got, [1, 2, 3], {"backwards": [3, 2, 1]})


def test_a_typical_mistake_must_be_rejected_for_its_reason(capsys):
    check = lab.exercise(lambda answer: lab.expect(answer, 1))
    lab.rejected(check, 3, "3 times")
    assert capsys.readouterr().out.startswith("Not yet: the result is 3 times")
    for answer, words in [(1, "accepted"), (2, "should say")]:
        with pytest.raises(AssertionError, match=words):
            lab.rejected(check, answer, "3 times")
