"""Sphinx's settings for `make docs`. The pages are plain Markdown, so index.md's lists give the site its menu."""

import re
import shutil
from pathlib import Path

project = "Orchestrate"
extensions = ["myst_parser"]
html_theme = "furo"
html_title = "Orchestrate"
html_show_copyright = False
myst_heading_anchors = 3
highlight_language = "text"

_DOCS = Path(__file__).parent


def _add_menu(_, page, source):
    if page == "index":
        for section in re.split(r"(?m)^## ", source[0])[1:]:
            pages = re.findall(r"(?m)^- \[.*?\]\((\w[\w/-]*)\.md\)", section)
            source[0] += "\n".join(
                ["\n```{toctree}", ":hidden:", f":caption: {section.splitlines()[0]}", *pages, "```\n"]
            )


def _write_llms_txt(app, error):
    """index.md has the form that llms.txt asks for. Its links lead to the pages' own Markdown, which goes beside it."""
    if error is None:
        shutil.copyfile(_DOCS / "index.md", Path(app.outdir, "llms.txt"))
        for page in app.env.found_docs:
            shutil.copyfile(_DOCS / f"{page}.md", Path(app.outdir, f"{page}.md"))


def setup(app):
    app.connect("source-read", _add_menu)
    app.connect("build-finished", _write_llms_txt)
