"""What the pictures say, read back from the SVG and from the table."""

import re
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import flydsl.expr as fx
from flydsl import LayoutError
from flydsl.viz import show

DOCS = Path(__file__).parents[2] / "docs"


def panels(picture):
    """Each grid of the SVG as rows of (label, fill), by where its cells stand."""
    found = []
    for group in ElementTree.fromstring(picture._repr_svg_()).findall("{*}g"):
        cells = {}
        for element in group:
            if element.tag.endswith("rect"):
                cell = cells.setdefault(int(element.get("y")), {})[int(element.get("x"))] = ["", element.get("fill")]
            elif cells:
                cell[0] += element.text
        found.append([[tuple(row[x]) for x in sorted(row)] for _, row in sorted(cells.items())])
    return found


def labels(panel):
    return [[label for label, _ in row] for row in panel]


@pytest.mark.parametrize("bits", [4, 16, 32, 128])
def test_offsets_and_banks(bits):
    tile, legend = panels(show("S<3,3,3>", bits=bits))
    banks = {fill: int(label) for row in legend for label, fill in row}
    offsets = [[64 * row + (column ^ 8 * row) for column in range(64)] for row in range(8)]
    assert len(banks) == 32
    assert [[(int(label), banks[fill]) for label, fill in row] for row in tile] == [
        [(offset, offset * bits // 8 % 128 // 4) for offset in row] for row in offsets
    ]


def test_other_ranks_and_coordinates():
    assert labels(panels(show("3:-2"))[0]) == [["0", "-2", "-4"]]
    assert labels(*panels(show("(2,2):(1E1,1E0)"))) == [["(0,0)", "(1,0)"], ["(0,1)", "(1,1)"]]
    table = show("(1,2,2,3):(0,1,10,100)").table()
    assert table.count("(:,:") == 6
    assert table.endswith("(:,:,1,2)\n      0   1\n0 | 210 211")


def test_mma_sync_is_as_the_ptx_manual_says():
    a, b, c = panels(show(fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float16))))

    def owner(row, column, value):
        return f"T{row % 8 * 4 + column % 8 // 2}V{column % 2 + 2 * value}"

    assert labels(a) == [[owner(m, k, m // 8 + k // 8 * 2) for k in range(16)] for m in range(16)]
    assert labels(b) == [[owner(n, k, k // 8) for k in range(16)] for n in range(8)]
    assert labels(c) == [[owner(m, n, m // 8) for n in range(8)] for m in range(16)]
    colors = {(label.split("V")[0], fill) for row in a + b + c for label, fill in row}
    assert len(colors) == len({fill for _, fill in colors}) == 32


def test_shared_and_unheld_elements():
    tiled = fx.make_tiled_mma(fx.make_mma_atom(fx.UniversalFMA(fx.Float32)), fx.make_layout((2, 2, 1), (2, 1, 0)))
    assert list(map(labels, panels(show(tiled)))) == [
        [["T0+V0"], ["T2+V0"]],
        [["T0+V0"], ["T1+V0"]],
        [["T0V0", "T1V0"], ["T2V0", "T3V0"]],
    ]
    assert labels(*panels(show("(2,2):(1,1)", tile=4))) == [["T0V0", "T0+V1", "T1V1", "."]]


def test_the_largest_wgmma_fits():
    table = show(fx.make_mma_atom(fx.nvvm.Wgmma(256, fx.Float8E4M3FN))).table()
    assert table.count("all") == (64 + 256) * 32
    assert table.endswith("T127V127")


def test_ldmatrix_has_two_sides():
    mma = fx.make_tiled_mma(fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float16)), fx.make_layout((1, 1, 1), (0, 0, 0)))
    source, destination = panels(show(fx.make_tiled_copy_A(fx.make_copy_atom(fx.nvvm.LdMatrix(4), fx.Float16), mma)))
    assert labels(source) == [[f"T{m + k // 8 * 16}V{k % 8}" for k in range(16)] for m in range(16)]
    assert destination == panels(show(mma))[0]


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ((4, 8), {}, TypeError, "show draws a layout"),
        ("4:1", {"bits": 0}, ValueError, "positive integer"),
        ("(2,2)", {"bits": 16, "tile": 4}, ValueError, "has none"),
        ("(2,2)", {"tile": 3}, LayoutError, "thread 1, value 1 to 3, outside"),
        ("(2,2)", {"tile": (-2, -2)}, LayoutError, "positive static extents"),
        ("4:1", {"tile": 4}, LayoutError, "two modes"),
        ("S<1,1,1>", {"tile": 4}, LayoutError, "plain thread-value layout"),
        ("(2,2)", {"tile": (512, 512)}, LayoutError, "too large"),
        ("(99999999999,2):(0,1)", {"tile": 2}, LayoutError, "too large"),
        ("(2048,2048):(1,1)", {"tile": 4096}, LayoutError, "too large"),
    ],
)
def test_refusals(x, options, error, message):
    with pytest.raises(error, match=message):
        show(x, **options)


def test_only_a_terminal_gets_colour_and_folding(monkeypatch):
    picture = show("(2,32):(32,1)")
    for name, value in {"COLUMNS": "60", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: False)
    assert str(picture) == picture.table()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    colored = str(picture)
    colors = {int(text): code for code, text in re.findall(r"48;5;(\d+)m *(\d+)", colored)}
    assert len(set(colors.values())) == 32
    assert all(colors[offset] == colors[offset + 32] for offset in range(32))
    monkeypatch.setenv("NO_COLOR", "1")
    plain = str(picture)
    assert "\x1b" not in plain + picture.table()
    assert re.sub("\x1b.*?m", "", colored).startswith(plain)
    assert max(map(len, plain.splitlines())) <= 60
    assert re.findall(r"\d+", "".join(re.findall(r"^1 \|(.*)", plain, re.M))) == list(map(str, range(32, 64)))


def test_the_manuals_spellings_are_read():
    page = (DOCS / "pictures.md").read_text()
    spellings = re.findall("`(.*?)`", page.partition("| From |")[2].partition("```")[0].replace("`print`", ""))
    assert len([show(text) for text in spellings]) > 10


def test_the_manuals_pictures_are_current():
    drawn = {name: picture.svg() for name, picture in runpy.run_path(DOCS / "pictures/draw.py")["PICTURES"].items()}
    saved = {path.stem: path.read_text() for path in DOCS.glob("pictures/*.svg")}
    stale = [name for name in drawn | saved if drawn.get(name) != saved.get(name)]
    assert not stale, "run docs/pictures/draw.py"
