"""Draws the manual's pictures into this folder. A test checks that they are current."""

from pathlib import Path

import flydsl.expr as fx
from flydsl.viz import show

PICTURES = {
    "nested": show("(3,(2,5)):(1,(15,3))"),
    "thread_value": show("((8,4),4):((16,1),4)", tile=(4, 32)),
    "plain": show("(8,8):(8,1)", bits=128),
    "swizzled": show("S<3,0,3> o 0 o (8,8):(8,1)", bits=128),
    "mma": show(fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float32))),
}

if __name__ == "__main__":
    for name, picture in PICTURES.items():
        picture.save(Path(__file__).with_name(f"{name}.svg"))
