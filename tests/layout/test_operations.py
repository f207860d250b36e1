"""Worked cases: the nesting of each result, and the corners where other implementations go wrong."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import flydsl.layout as fl
from tests.layout.support import L, Tensor, Traced, image

A = L((2, (3, 4), 5), (1, (2, 6), 24))
SWIZZLED = fl.make_composed_layout(fl.static(fl.SwizzleType.get(2, 3, 3)), L((8, 32), (32, 1)))
DIVIDES = [fl.logical_divide, fl.zipped_divide, fl.tiled_divide, fl.flat_divide]
PRODUCTS = [fl.logical_product, fl.zipped_product, fl.tiled_product, fl.flat_product]

CASES = {
    # Composition
    "fl.composition(L((4, 6, 8), (2, 3, 5)), L(2, 3))": "2:6",
    "fl.composition(L(1, 8), L(4, 1))": "4:8",
    "fl.composition(L((4, 6), (2, 30)), L(3, 5))": "3:32",
    "fl.composition(L((8, 8, 3), (8, 1, 64)), (None, L(2, 4)))": "(8,2,3):(8,4,64)",
    "fl.composition(fl.make_identity_layout((4, 8)), L(8, 2))": "(2,4):(2E0,1E1)",
    "fl.coalesce(L(((2, 2), (2, 3), (5, 2)), ((1, 2), (4, 8), (24, 120))), (1, 1))": "(4,6,(5,2)):(1,4,(24,120))",
    "fl.left_inverse(L((4, 8), (1, 5)))": "(5,8):(1,4)",
    # Tiling
    "fl.logical_divide(L((8, 6, 5), (1, 8, 48)), (4, 2))": "((4,2),(2,3),5):((1,4),(8,16),48)",
    "fl.zipped_divide(L((8, 6, 5), (1, 8, 48)), (4, 2))": "((4,2),(2,3,5)):((1,8),(4,16,48))",
    "fl.zipped_divide(L((8, 6), (1, 8)), (None, 2))": "((1,2),(8,3)):((0,8),(1,16))",
    "fl.zipped_divide(L(((4, 6), 8), ((1, 4), 24)), ((2, 3), 4))": "(((2,3),4),((2,2),2)):(((1,4),24),((2,12),96))",
    "fl.logical_product(L((2, 2), (1, 2)), (3, 4))": "((2,3),(2,(2,2))):((1,2),(2,(1,4)))",
    "fl.blocked_product(L((2, 2), (2, 1)), (3, 4))": "((2,3),(2,4)):((2,4),(1,12))",
    "fl.tile_to_shape(L((2, 4), (4, 1)), (5, 8, 2), (1, 0, 2))": "((2,3),(4,2),(1,2)):((4,16),(1,8),(0,48))",
    # Construction
    "fl.make_ordered_layout((2, (3, 4), 5), (2, 0, 1))": "(2,(3,4),5):(60,(1,3),12)",
    "fl.make_ordered_layout((2, 3, 4), (Traced(0), 1, 0))": "(2,3,4):(12,4,1)",
    "fl.make_layout_like(L((2, 3, 4), (Traced(1), 50, 2)))": "(2,3,4):(12,4,1)",
    "fl.make_fragment_layout_like(fl.make_identity_layout((2, 3, 4)))": "(2,3,4):(1,2,6)",
    "fl.recast_layout(L((4, 32), (32, 1)), 6, SimpleNamespace(width=8))": "(4,24):(24,1)",
    "fl.recast_layout(L((4, 8, 3), (2, 8, 0)), 8, 32)": "(2,8,3):(1,2,0)",
    # Modes
    "A[1, 0]": "3:2",
    "A(None, (1, None), 0)": "(2,4):(1,6)",
    "A(1, (2, 3), 4)": "119",
    "L(((2, 3),), ((3, 1),))((1, 2))": "5",
    "fl.dice(A, (None, (1, None), 0))": "(3,5):(2,24)",
    "fl.slice((2, (3, 4), 5), (0, None, 0))": "(3,4)",
    "fl.get_(A, [1, 1])": "4:6",
    "fl.take(A, 1, -1)": "((3,4),5):((2,6),24)",
    "fl.take(A, 1, 2)": "(3,4):(2,6)",
    "fl.select(A, [2, 0])": "(5,2):(24,1)",
    "fl.group((2, 3, 4), 0, 2)": "((2,3),4)",
    "fl.append(L(4, 1), L(1, 0), n=3)": "(4,1,1):(1,0,0)",
    "fl.prepend((2, 3), 7)": "(7,2,3)",
    "fl.get_flat_coord(119, A)": "(1,2,3,4)",
    "fl.coprofile(fl.make_identity_layout((3, (2, 5))))": "(0,(0,0))",
    "fl.size(fl.make_tile(4, L((2, 3), (3, 1))))": "24",
    # Tuples
    "fl.make_shape(8)": "(8)",
    "fl.make_coord(fl.make_int_tuple(8))": "8",
    "fl.make_coord(None, [np.int64(2), Traced(8, 8, 64)])": "(*,(2,?{i64 div=8}))",
    "fl.int_tuple_add((1, (2, 3)), (10, 20))": "(11,(22,23))",
    "fl.int_tuple_sub((5, 6), (1,))": "(4,6)",
    "fl.int_tuple_mul((2, 3), (4, fl.E(1)))": "(8,3E1)",
    "fl.int_tuple_product_each(((2, 3), 4))": "(6,4)",
    "fl.int_tuple_product_like(((2, 3), (4, (5, 6))), (1, (1, 1)))": "(6,(4,30))",
    "fl.ceil_div((10, 7, 3), (4, 2))": "(3,4,3)",
    "fl.ceil_div((4, 6), 8)": "(1,3)",
    "fl.shape_div(((3, 6), 2), 9)": "((1,2),2)",
    # Tiles and composed layouts
    "fl.make_tile(16, None, L((2, 2), (1, 4)))": "[16|*|(2,2):(1,4)]",
    "SWIZZLED(3, None)": "S<2,3,3> o 96 o 32:1",
    "fl.tiled_divide(SWIZZLED, (4, 8))": "S<2,3,3> o 0 o ((4,8),2,4):((32,1),128,8)",
    "fl.make_composed_layout(L((4, 4), (4, 1)), 1, L(4, 2))(2)": "5",
    "fl.make_composed_layout(fl.CoordSwizzleType.get(2, 0, 0, 1, 1), fl.make_identity_layout((4, 8)))(3, 4)": "(3,2)",
}


@pytest.mark.parametrize("expression", CASES)
def test_worked_case(expression):
    assert (
        eval(expression, globals(), {"np": np, "SimpleNamespace": SimpleNamespace, "Traced": Traced}).text
        == CASES[expression]
    )


@pytest.mark.parametrize("operation", [fl.composition, *DIVIDES, *PRODUCTS, fl.blocked_product, fl.raked_product])
def test_every_spelling_of_a_tiler_gives_the_same_result(operation):
    whole = [4, (4,), L(4, 1), fl.make_tile(4), fl.make_int_tuple(4), fl.make_shape(4)]
    assert len({operation(L(8, 2), tiler) for tiler in whole}) == 1
    by_mode = [(2, 4), [2, L(4, 1)], fl.make_tile(2, 4), fl.make_tile((2, 4)), fl.make_shape(2, 4)]
    assert len({operation(L((4, 8), (1, 4)), tiler) for tiler in by_mode}) == 1


@pytest.mark.parametrize("operation", [fl.composition, *DIVIDES, *PRODUCTS, fl.blocked_product, fl.raked_product])
def test_a_tensor_or_a_composed_layout_keeps_its_kind(operation):
    result = operation(Tensor(5, SWIZZLED), L(4, 1))
    assert result.start == 5
    assert result.layout == fl.make_composed_layout(SWIZZLED.inner, operation(SWIZZLED.outer, L(4, 1)))


def test_a_padded_block_repeats_without_overlap():
    offsets = image(fl.blocked_product(L((4, 8), (9, 1)), (2, 3)))
    assert len(set(offsets)) == len(offsets) == 192


def test_a_static_leaf_acts_as_an_int():
    n = fl.size(L((2, 4), (1, 2)))
    assert (n + 1, 20 - n, n * n, n // 3, 20 % n, -n, 1 << n, n / 16) == (9, 12, 64, 2, 4, -8, 256, 0.5)
    assert 7 < n <= 8
    assert list(range(n)) == list(range(8))
    assert {8: "found"}[n] == "found"
    assert n != (8,)
    assert n != "8"


def test_a_tuple_iterates_over_its_modes():
    first, second, third = A.shape
    assert (first, second, third) == (2, (3, 4), 5) == A.shape.unpack()
    assert (len(A.shape), fl.rank(A), fl.depth(A), fl.rank(8), fl.depth(8)) == (3, 3, 2, 1, 0)
    assert fl.concat(*A) == A
    assert fl.get_leaves(A.shape) == (2, 3, 4, 5)
    assert fl.get_scalar(A.shape[1, 1]) == 4


def test_bases():
    assert fl.E(0, 1) == fl.E([0, 1]) == fl.Basis(1, [0, 1]) != fl.E(1, 0)
    assert fl.E() == 1
    assert 4 * fl.E(1) == fl.E(1) * 4 == fl.Basis(4, 1)
    assert (fl.Basis(4, 1).value, fl.Basis(4, 1).modes) == (4, [1])
    assert fl.add_coords((1, (2, 3)), (10,)) == (11, (2, 3))


def test_comparisons_hold_at_every_leaf():
    assert fl.elem_less((1, (2, 3)), (2, (3, 4))) is True
    assert fl.elem_less((1, (2, 4)), (2, (3, 4))) is False
    assert fl.elem_less((1,), (2, 1)) is True
    assert fl.equal((1, (2, fl.E(0))), (1, (2, fl.E(0)))) is True
    assert fl.equal(8, (8,)) is False


@pytest.mark.parametrize("value", [A, A.shape, SWIZZLED, SWIZZLED.inner, fl.E(1), fl.make_tile(2, None, A)], ids=str)
def test_values_are_immutable_and_survive_copying(value):
    assert {pickle.loads(pickle.dumps(value)), copy.deepcopy(value), fl.static(value)} == {value}
    with pytest.raises(AttributeError, match="immutable"):
        value.tree = 3
