"""Sphinx's settings."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[1]))

import flydsl

project, release = "flydsl", flydsl.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "api_directive"]
exclude_patterns = ["_build"]
nitpicky = True
html_theme = "furo"
html_static_path, html_css_files = ["static"], ["wide.css"]
html_show_copyright = False
myst_heading_anchors = 3
add_module_names = False
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    # Each of many types would repeat the first two. The rest are for the layers above, and not for users.
    "exclude-members": "numpy_dtype, ir_type, text, shape_tree, with_outer",
}
autodoc_typehints = "none"
napoleon_custom_sections = [("Attributes", "params_style")]  # a list, so as not to clash with documented members
