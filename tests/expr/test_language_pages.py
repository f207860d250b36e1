"""The examples of the manual's pages on structs, the extensions and RMSNorm."""

import doctest
import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["structs.md", "extensions.md", "rmsnorm.md"])
def test_examples_print_what_the_page_says(name):
    page = Path(__file__).parents[2] / "docs" / name
    text = re.sub(r"^```.*$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    failed, attempted = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, name, str(page), 0))
    assert attempted > 0
    assert failed == 0
