"""The examples of the manual's pages on values, tensors, threads and AMD."""

import doctest
import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_prompt_prints_what_the_page_says():
    examples = doctest.DocTestParser().get_doctest(first_block("values.md", "pycon"), {}, "values.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


@pytest.mark.parametrize("page", ["tensors.md", "threads.md"])
def test_the_self_checking_script_passes(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(first_block(page, "python"))
    assert "\nassert " in script.read_text()
    runpy.run_path(str(script))


def test_the_script_for_amd_passes(amd, tmp_path):
    test_the_self_checking_script_passes("amd.md", tmp_path)
