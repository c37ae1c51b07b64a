"""Which chapters the build executes, when it does so again, and what makes it fail."""

import hashlib
import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any


def fingerprint(package: Path) -> str:
    """A hash of all that a chapter's outputs depend on, apart from its own code."""
    settings = [os.environ.get(name) for name in ("NORMLIB_DEVICE", "NORMLIB_SEED")]
    packages = "numpy", "torch", "matplotlib", "numba", "scikit-learn", "transformers"
    versions = [version(name) for name in packages]
    digest = hashlib.sha256(repr([settings, versions, sys.version]).encode())
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            digest.update(name.as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def choose_cache(app: Any, config: Any) -> None:
    # A new cache path also makes Sphinx read every page again.
    caches = Path(app.outdir).parent / ".jupyter_cache"
    current = caches / fingerprint(Path(__file__).parents[2])
    for stale in set(caches.glob("*/")) - {current}:
        shutil.rmtree(stale)
    config.nb_execution_cache_path = str(current)


def choose_strictness(app: Any, config: Any) -> None:
    # A driver's or a hub's notice on a reader's machine is no fault of the book.
    config.nb_output_stderr = "warn" if os.environ.get("NORMLIB_STRICT") else "remove"


def skip_chapters_without_models(app: Any, config: Any) -> None:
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
