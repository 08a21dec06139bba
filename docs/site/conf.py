"""Sphinx's settings. The source folder is the whole checkout, so a link means on the site what it means in Markdown."""

import sys
from pathlib import Path

import sb3buf

sys.path.insert(0, str(Path(__file__).parent))

project, author, release = "sb3buf", "The sb3buf authors", sb3buf.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "site_navigation", "site_api"]

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "data/README.md", "docs/*.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]  # so that virtual environments are not even searched
nitpicky = True

myst_heading_anchors = 4
nb_execution_mode = "off"
nb_merge_streams = True

autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"sb3buf {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_extra_path = ["index.html"]
html_search_scorer = str(Path(__file__).with_name("scorer.js"))
html_show_search_summary = False  # a browser may not fetch them when the site is opened as files
html_copy_source = html_show_copyright = False
