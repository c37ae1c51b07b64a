"""What a rendered page has, or leaves out, beyond its source."""

import re
from typing import Any

from normlib.lab._book import _downloads

_STAND_IN_STORAGE = """<script>
for (const name of ["localStorage", "sessionStorage"]) try { window[name].getItem("") } catch {
  const kept = new Map();
  Object.defineProperty(window, name, {value: {standIn: true, getItem: k => kept.get(k) ?? null,
    setItem: (k, v) => kept.set(k, `${v}`), removeItem: k => kept.delete(k)}});
}
</script>"""


def anchor(heading: str) -> str:
    """A heading's anchor as JupyterLab spells it, so that one link serves both readers."""
    return heading.replace(" ", "-")


def fill_placeholders(app: Any, page: str, source: list[str]) -> None:
    """Expand the comments that stand for what JupyterLab would show raw, or as a dead link."""
    directive = r"```{eval-rst}\n.. automodule:: \1\n   :members:\n```"
    source[0] = re.sub(r"^<!-- members of ([\w.]+) -->$", directive, source[0], flags=re.MULTILINE)
    if "<!-- downloads -->" in source[0]:
        links = _downloads.links(root="../" * page.count("/"))
        source[0] = source[0].replace("<!-- downloads -->", links)


def add_repository_buttons(app: Any, page: str, template: str, context: Any, tree: Any) -> None:
    # The theme's own buttons would send Colab to the source's branch, which installs nothing.
    repository, suffix = app.config.normlib_repository, context.get("page_source_suffix")
    if not repository or not suffix:
        return
    source = f"https://github.com/{repository}/blob/main/{page}{suffix}"
    buttons = [{"url": source, "icon": "fab fa-github", "label": "source", "tooltip": "Source"}]
    if suffix == ".ipynb":
        colab = f"https://colab.research.google.com/github/{repository}/blob/colab/{page}{suffix}"
        buttons.append(
            {"url": colab, "icon": "fas fa-rocket", "label": "colab", "tooltip": "Open in Colab"}
        )
    context["header_buttons"][:0] = [{"type": "link", **button} for button in buttons]


def drop_thebe(app: Any, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    # The book has no live cells, and Jupyter Book declares Thebe's constants twice.
    context["script_files"][:] = [
        script
        for script in context["script_files"]
        if "thebe" not in f"{script.filename}{script.attributes}".lower()
    ]


def survive_blocked_storage(app: Any, page: str, template: str, context: Any, tree: Any) -> None:
    # The theme reads localStorage before any script file loads, and stops if that throws.
    context["metatags"] = context.get("metatags", "") + _STAND_IN_STORAGE
