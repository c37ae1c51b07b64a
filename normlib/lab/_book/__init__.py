"""The Sphinx extension that builds the book. Every hook into Jupyter Book is connected here."""

from typing import Any

from normlib.lab._book import _downloads, _execution, _pages


def setup(app: Any) -> dict[str, bool]:
    app.add_config_value("normlib_repository", _downloads.repository(), "env")
    app.connect("config-inited", _execution.choose_cache)
    app.connect("config-inited", _execution.choose_strictness)
    app.connect("config-inited", _execution.skip_chapters_without_models)
    app.connect("source-read", _pages.fill_placeholders)
    app.connect("html-page-context", _pages.add_repository_buttons, priority=900)
    app.connect("html-page-context", _pages.drop_thebe, priority=900)
    app.connect("html-page-context", _pages.survive_blocked_storage)
    app.connect("build-finished", _downloads.write)
    return {"parallel_read_safe": True}
