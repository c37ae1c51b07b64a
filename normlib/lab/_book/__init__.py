"""A Sphinx extension that keeps the book's cached outputs fresh and its pages self-contained."""

import hashlib
import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

_STAND_IN_STORAGE = """<script>
for (const name of ["localStorage", "sessionStorage"]) try { window[name].getItem("") } catch {
  const kept = new Map();
  Object.defineProperty(window, name, {value: {standIn: true, getItem: k => kept.get(k) ?? null,
    setItem: (k, v) => kept.set(k, `${v}`), removeItem: k => kept.delete(k)}});
}
</script>"""


def fingerprint(package: Path) -> str:
    """A hash of all that a chapter's outputs depend on, apart from its own code."""
    settings = [os.environ.get(name) for name in ("NORMLIB_DEVICE", "NORMLIB_SEED")]
    versions = [version(name) for name in ("numpy", "torch", "matplotlib", "numba", "transformers")]
    digest = hashlib.sha256(repr([settings, versions, sys.version]).encode())
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            digest.update(name.as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _choose_cache(app: Any, config: Any) -> None:
    # A new cache path also makes Sphinx read every page again.
    caches = Path(app.outdir).parent / ".jupyter_cache"
    current = caches / fingerprint(Path(__file__).parents[1])
    for stale in set(caches.glob("*/")) - {current}:
        shutil.rmtree(stale)
    config.nb_execution_cache_path = str(current)


def _skip_chapters_without_models(app: Any, config: Any) -> None:
    from sphinx.util.logging import getLogger

    from normlib.lab.checkpoints import reason_to_skip

    reasons = {}
    for path in sorted(Path(app.srcdir).glob("chapters/*.ipynb")):
        if reason := reason_to_skip(path):
            reasons[f"chapters/{path.stem}"] = reason
            config.nb_execution_excludepatterns = [*config.nb_execution_excludepatterns, path.name]
            getLogger(__name__).info(f"Not executing {path.name}: {reason}")

    def mark(app: Any, page: str, source: list[str]) -> None:
        if page in reasons:
            notebook = json.loads(source[0])
            note = f"**This chapter was not executed, so it shows no results.** {reasons[page]}"
            notebook["cells"][0]["source"].insert(1, f"\n> {note}\n")
            source[0] = json.dumps(notebook)

    app.connect("source-read", mark)


def _drop_thebe(app: Any, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    # The book has no live cells, and Jupyter Book declares Thebe's constants twice.
    context["script_files"][:] = [
        script
        for script in context["script_files"]
        if "thebe" not in f"{script.filename}{script.attributes}".lower()
    ]


def _survive_blocked_storage(app: Any, page: str, template: str, context: Any, tree: Any) -> None:
    # The theme reads localStorage before any script file loads, and stops if that throws.
    context["metatags"] = context.get("metatags", "") + _STAND_IN_STORAGE


def setup(app: Any) -> dict[str, bool]:
    app.connect("config-inited", _choose_cache)
    app.connect("config-inited", _skip_chapters_without_models)
    app.connect("html-page-context", _drop_thebe, priority=900)
    app.connect("html-page-context", _survive_blocked_storage)
    return {"parallel_read_safe": True}
