"""Stand-ins for traced integers and tensors, and generators of small layouts."""

import itertools
import math
import operator

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import flydsl.layout as fl
from flydsl.layout.tree import map_tree, unflatten

L = fl.make_layout

seeded = settings(
    max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)


class RunTimeCheckError(Exception):
    """A condition passed to ``require`` was false."""


class Condition:
    """A traced condition. Like the real one, it has no truth value while tracing."""

    def __init__(self, holds):
        self.holds = holds

    def __bool__(self):
        raise AssertionError("the algebra branched on a traced condition")

    def __and__(self, other):
        return Condition(self.holds and other.holds)

    def __or__(self, other):
        return Condition(self.holds or other.holds)

    def __xor__(self, other):
        return Condition(self.holds ^ other)

    def select(self, a, b):
        return Traced(value(a if self.holds else b))

    def require(self, message):
        if not self.holds:
            raise RunTimeCheckError(message)


class Traced(fl.Dynamic):
    """An integer whose value the algebra cannot see, but the test can."""

    def __init__(self, hidden, divisibility=1, width=32):
        self.hidden, self.divisibility, self.width = hidden, divisibility, width

    def is_static(self):
        return False

    def __bool__(self):
        raise AssertionError("the algebra branched on a traced integer")


def _arithmetic(op, *, reflected):
    def method(self, other):
        if not isinstance(other, int | Traced):
            return NotImplemented
        divisor = other.divisibility if isinstance(other, Traced) else max(abs(other), 1)
        result = op(value(other), self.hidden) if reflected else op(self.hidden, value(other))
        width = max(self.width, getattr(other, "width", 32))
        return Traced(result, self.divisibility * divisor if op is operator.mul else 1, width)

    return method


def _comparison(op):
    return lambda self, other: Condition(op(self.hidden, value(other)))


for _name in ["add", "sub", "mul", "floordiv", "mod", "xor", "and", "or", "lshift", "rshift"]:
    setattr(Traced, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), reflected=False))
    setattr(Traced, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(Traced, f"__{_name}__", _comparison(getattr(operator, _name)))


class Tensor(fl.View):
    """A view whose iterator is just an offset or a coordinate, and whose offsets are 64 bits wide."""

    def __init__(self, start, layout):
        self.start, self.layout = start, layout

    def _rebind(self, layout, offset=0):
        return Tensor(fl.add_coords(self.start, offset), layout)

    def _widen(self, leaf):
        return Traced(leaf.hidden, leaf.divisibility, 64)

    def __getitem__(self, coord):
        return value(fl.add_coords(self.start, fl.offset_of(coord, self.layout)))


def value(x):
    """``x`` with each traced leaf replaced by what it holds."""
    if isinstance(x, tuple):
        return tuple(map(value, x))
    if isinstance(x, Traced):
        return x.hidden
    if isinstance(x, Condition):
        return x.holds
    return x._map_leaves(value) if hasattr(x, "_map_leaves") else x


def at(layout, index):
    """``layout(index)`` for an integer index and integer strides, computed without the code under test."""
    extents, strides = fl.flatten(layout.shape_tree), fl.flatten(layout.stride_tree)
    total = 0
    for extent, stride in zip(extents[:-1], strides, strict=False):
        index, digit = divmod(index, extent)
        total += digit * stride
    return total + index * strides[-1]


def count(layout):
    return math.prod(fl.flatten(layout.shape_tree))


def image(layout):
    """The values of ``layout`` at every index, in order."""
    return [at(layout, index) for index in range(count(layout))]


def shapes(max_leaves=4):
    extents = st.sampled_from([2, 4, 3, 1, 6])
    return st.recursive(extents, lambda part: st.lists(part, min_size=1, max_size=3).map(tuple), max_leaves=max_leaves)


@st.composite
def layouts(draw, max_leaves=4):
    """Any layout: its modes may overlap, interleave or broadcast."""
    shape = draw(shapes(max_leaves))
    return L(shape, map_tree(lambda _: draw(st.sampled_from([1, 2, 4, 3, 0, 6, 8, 12, 5, 24])), shape))


@st.composite
def nested_layouts(draw, max_leaves=4, holes=(1, 1, 2, 3)):
    """An injective layout, each of whose strides is a multiple of the span of the modes below it."""
    shape = draw(shapes(max_leaves))
    extents = fl.flatten(shape)
    strides, span = [0] * len(extents), 1
    for mode in draw(st.permutations(range(len(extents)))):
        strides[mode] = span * draw(st.sampled_from(holes))
        span = strides[mode] * extents[mode]
    return L(shape, unflatten(strides, shape))


def compact_layouts(max_leaves=4):
    return nested_layouts(max_leaves, holes=(1,))


def tracings(tree):
    """``tree`` with each subset of its leaves traced."""
    leaves = fl.flatten(tree)
    for hide in itertools.product([False, True], repeat=len(leaves)):
        yield unflatten([Traced(leaf) if hidden else leaf for leaf, hidden in zip(leaves, hide, strict=True)], tree)
