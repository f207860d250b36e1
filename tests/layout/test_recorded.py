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


def evaluate(text):
    return eval(text, {"fx": fx})


RIGHT_ORIGINS = {  # by the atom, the layout of atoms and the thread
    ("UniversalFMA(fx.Float32)", (2, 2, 1), 1): 0,
    ("UniversalFMA(fx.Float32)", (2, 2, 1), 2): 1,
    ("UniversalFMA(fx.Float32)", (2, 4, 1), 1): 0,
    ("MFMA(32, 32, 8, fx.Float16)", (2, 4, 1), 422): 13060,
    ("MFMA(16, 16, 16, fx.Float16)", (2, 2, 1), 142): 3840,
    ("MFMA(16, 16, 16, fx.Float16)", (2, 4, 1), 379): 5860,
}


def corrected(case):
    """FlyDSL's partition_B takes the atom's number modulo N for its place along N, whatever `atom_layout` says."""
    for (atom, layout, thread), right in RIGHT_ORIGINS.items():
        if f"{atom}), fx.make_layout({layout}, (1, 2, 0))).get_slice({thread}).partition_B" in case["expr"]:
            return f"Tensor<{right},{case['str'].partition(',')[2]}"
    return case["str"]


@pytest.mark.parametrize("kind", sorted(CASES.keys()))
def test_text_is_what_flydsl_prints(kind):
    results = {case["expr"]: str(evaluate(case["expr"])) for case in CASES[kind]}
    assert results == {case["expr"]: corrected(case) for case in CASES[kind]}


def test_the_recorded_b_partitions_that_we_correct_contradict_c():
    """A thread must multiply the row of B whose number is its column of C, or the product is wrong."""
    wrong = [case for case in CASES["tiled_fma"] + CASES["tiled_mfma"] if corrected(case) != case["str"]]
    assert len(wrong) == 6
    for case in wrong:
        thread, operand = (evaluate(text) for text in case["expr"].split(".partition_B"))
        _, column = thread.partition_C(fx.make_view((0, 0), fx.make_identity_layout((128, 128))))[0].unpack()
        _, k = thread.partition_A(fx.make_view((0, 0), fx.make_identity_layout((128, 128))))[0].unpack()
        assert thread.partition_B(operand)[0] == operand[column, k]
        assert not case["str"].startswith(f"Tensor<{int(operand[column, k])},")
