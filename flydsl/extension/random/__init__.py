"""Stateless random numbers: each is a function of a seed and an offset, the same on every target."""

from . import universal
from .universal import rand, rand4x, randint, randint4x, randn, randn4x

__all__ = ["rand", "rand4x", "randint", "randint4x", "randn", "randn4x", "universal"]
