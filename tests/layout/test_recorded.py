"""Programs index results by mode, so they must be nested exactly as FlyDSL's are, and not only map alike."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

import flydsl.expr as fx

CASES = defaultdict(list)
for line in (Path(__file__).parents[1] / "data" / "layout-cases.jsonl").read_text().splitlines():
    case = json.loads(line)
    CASES[case["kind"]].append(case)


@pytest.mark.parametrize("kind", sorted(CASES.keys() - {"tiled_mfma"}))
def test_text_is_what_flydsl_prints(kind):
    results = {case["expr"]: str(eval(case["expr"], {"fx": fx})) for case in CASES[kind]}
    assert results == {case["expr"]: case["str"] for case in CASES[kind]}
