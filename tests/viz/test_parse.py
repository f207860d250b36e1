"""Layouts as people paste them."""

import random

import pytest

import flydsl.expr as fx
from flydsl import LayoutError
from flydsl.viz import show
from flydsl.viz.parse import parse

PLAIN = fx.make_layout((4, 8), (1, 4))
SWIZZLE = fx.Swizzle(3, 2, 4)
SWIZZLED = fx.make_composed_layout(SWIZZLE, PLAIN)
SPELLINGS = {
    " ( 4, 8 ) :\n(1 , 4,) ": PLAIN,
    "(_4,_8):(_1,_4)": PLAIN,
    "(4,8)": PLAIN,
    "Layout<Shape<_4,Int<8>>, Stride<_1,_4>>": PLAIN,
    "cute::Layout<cute::tuple<cute::C<4>, cute::C<8> > >": PLAIN,
    "_8:_-1": fx.make_layout(8, -1),
    "(4,8):(_1@1@0,_2@1)": fx.make_layout((4, 8), (fx.E(0, 1), 2 * fx.E(1))),
    "Sw<3,2,4>": SWIZZLE,
    "Sw<3,2,4> o _0 o (_4,_8):(_1,_4)": SWIZZLED,
    "S<3,2,4>o0o(4,8):(1,4)": SWIZZLED,
    "S<3,2,4> o (4,8):(1,4)": SWIZZLED,
    "ComposedLayout<Swizzle<3,2,4>, _0, Layout<Shape<_4,_8>>>": SWIZZLED,
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_spellings(text):
    assert parse(text) == SPELLINGS[text]


@pytest.mark.parametrize(
    "value",
    [
        fx.make_layout((3, (2, (5,))), (-1, (15, (0,)))),
        fx.make_identity_layout((2, (3, 4))),
        SWIZZLE,
        fx.make_composed_layout(SWIZZLE, 128, SWIZZLED),
        fx.make_composed_layout(SWIZZLED, 1, PLAIN),
        fx.make_composed_layout(fx.CoordSwizzle(2, 0, [0], 1, [1]), (1, 0), fx.make_identity_layout((4, 8))),
    ],
    ids=repr,
)
def test_what_is_printed_reads_back(value):
    assert parse(repr(value)) == value
    assert parse(value.text) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected an integer or '\\(', got the end"),
        ("(4,8):(1,4", "expected ',' or '\\)', got the end"),
        ("4 8", "expected the end, got '8'"),
        ("4.5:1", "got '.'"),
        ("2*4:1", "got '\\*'"),
        ("print(1)", "got 'print'"),
        ("(4,8):1", "nested alike"),
        ("(?,8):(1,4)", "run-time value"),
        ("Sw<3,4,3> o smem_ptr[16b](unset) o (8,64):(64,1)", "acts on bytes"),
        ("S<3,3,3> o 128", "expected 'o'"),
        ("S<3,3,3> o 0 o S<1,1,1>", "ends in a layout"),
        ("S<99999999999,0,1>", "from 0 to 64"),
        ("4:1E99999999999", "a mode from"),
        ("9" * 5000, "at most 19 digits"),
        ("(" * 5000, "levels of nesting"),
        ("[" * 5000, "levels of nesting"),
        ("S<1,1,1> o " * 5000 + "4:1", "levels of nesting"),
        ("(4,0):(1,4)", "no elements"),
        ("(4096,4096):(1,4096)", "too large to draw: it has 16,777,216 cells, and the limit is 32,768"),
        ("S<60,60,60>", "too large to draw"),
    ],
    ids=lambda text: text[:24],
)
def test_refusals(text, message):
    with pytest.raises(LayoutError, match=message):
        show(text)


def test_typos_are_drawn_or_refused():
    rng, drawn = random.Random(0), 0
    for _ in range(1500):
        text = list(rng.choice([*SPELLINGS, "CS<1,0,[0],0,[1]> o (0,0) o (2,2):(1E0,1E1)"]))
        text[rng.randrange(len(text))] = rng.choice(["", "E0", " o ", *"()<>[]:,_-@o01"])
        try:
            drawn += bool(show("".join(text)).table())
        except LayoutError:
            continue
    assert 50 < drawn < 1000
