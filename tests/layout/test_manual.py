"""The examples of the manual's page on layouts."""

import doctest
import re
from pathlib import Path


def test_examples_print_what_the_page_says():
    page = Path(__file__).parents[2] / "docs" / "layouts.md"
    text = re.sub(r"^```.*$", "", page.read_text(), flags=re.MULTILINE)
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0
    assert failed == 0
