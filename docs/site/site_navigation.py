"""The site's navigation comes from the tables of docs/index.md, so that page can stay plain Markdown."""

import re

from sphinx.application import Sphinx


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """A group for each section whose table has rows that begin with a link."""
    if name != app.config.root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        rows = re.findall(r"^\| \[(.+?)\]\((.+?)\)", section, re.MULTILINE)
        entries = "".join(f"{title} <{path}>\n" for title, path in rows)
        if entries:
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{entries}```\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
