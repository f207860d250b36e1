"""Run-time leaves give the static answer or fail a run-time check, and what is static stays static."""

import itertools

import pytest

import flydsl.layout as fl
from flydsl.errors import LayoutError
from tests.layout.support import L, RunTimeCheckError, Tensor, Traced, at, image, tracings, value


@pytest.mark.parametrize("shape", [(4, 6, 2), (6, 2, 3), (1, 4, 2)])
def test_composition_is_right_or_fails_a_check(shape):
    layout, answered = L(shape, (100, 1, 1000)), 0
    for extent, step in itertools.product([1, 2, 3, 4, 8, 12], [0, 1, 2, 3, 4, 8]):
        wanted = [at(layout, index) for index in image(L((extent, 2), (step, 1)))]
        for first, second, s, d in tracings((*shape[:2], extent, step)):
            try:
                result = fl.composition(L((first, second, shape[2]), layout.stride), L((s, 2), (d, 1)))
            except (LayoutError, RunTimeCheckError):
                continue
            assert image(value(result)) == wanted
            answered += 1
    assert answered > 100


@pytest.mark.parametrize("divisor", [2, 4, 8, 24, (3, 4), (8, 1), L(2, 2)], ids=str)
def test_divides_accept_whatever_leaves_are_traced(divisor):
    wanted = image(fl.zipped_divide(L((4, 6), (7, 1)), divisor))
    for shape, stride in tracings(((4, 6), (7, 1))):
        assert image(value(fl.zipped_divide(L(shape, stride), divisor))) == wanted


@pytest.mark.parametrize(
    ("operation", "shape", "stride"),
    [
        (lambda layout: fl.complement(layout, 100), (2, 3), (1, 4)),
        (fl.left_inverse, (2, 3), (1, 4)),
        (fl.make_layout_like, (2, 3, 4), (12, 1, 3)),
        (fl.coalesce, (2, 3, 4), (1, 2, 6)),
        (lambda layout: fl.blocked_product(layout, L((2, 2), (2, 1))), (2, 3), (1, 2)),
        (lambda layout: fl.raked_product(L((2, 2), (2, 1)), layout), (2, 3), (3, 1)),
        (lambda layout: fl.logical_divide(L(20, 3), layout), (2, 3), (1, 2)),
        (lambda layout: fl.recast_layout(layout, 8, 32), (6, 3), (1, 8)),
        (lambda layout: fl.tile_to_shape(L((2, 2), (2, 1)), layout.shape, (1, 0)), (4, 6), (1, 4)),
    ],
)
def test_traced_extents_give_the_static_function(operation, shape, stride):
    for extents in tracings(shape):
        assert image(value(operation(L(extents, stride)))) == image(operation(L(shape, stride)))


def test_indexing_gives_the_static_answer():
    layout = L((3, (2, 5)), (1, (15, 3)))
    for index, shape, stride in tracings((16, layout.shape_tree, layout.stride_tree)):
        assert value(fl.crd2idx(index, L(shape, stride))) == 22
        assert value(fl.idx2crd(index + 6, L(shape, stride))) == (1, (1, 2))


def test_tiles_of_a_traced_matrix_have_a_static_shape():
    matrix = L((Traced(100), Traced(64)), (Traced(64, width=64), 1))
    assert fl.zipped_divide(matrix, (16, 8)).text == "((16,8),(?,?)):((?{i64},1),(?{i64 div=16},8))"


def test_a_known_divisor_keeps_a_tile_static():
    assert fl.composition(L((Traced(32, 8), 4), (1, 100)), 8) == L(8, 1)
    assert fl.composition(L((4, 8), (1, 100)), Traced(12, 4)).text == "(4,?):(1,100)"


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
@pytest.mark.parametrize("divisor", [(4, 2), 5])
def test_an_empty_layout_has_no_tiles(shape, divisor):
    for extents in tracings(shape):
        assert value(fl.size(fl.zipped_divide(L(extents, (7, 1)), divisor)[1])) == 0


def test_what_cannot_be_decided_is_checked_at_run_time():
    with pytest.raises(RunTimeCheckError, match=r"its mode 6:1 does not cut the mode \?:1 evenly"):
        fl.composition(L((Traced(4), 8), (1, 10)), 6)
    with pytest.raises(RunTimeCheckError, match="interleave or overlap"):
        fl.complement(L((Traced(5), 2), (1, 4)))
    with pytest.raises(RunTimeCheckError, match="not a whole number"):
        fl.recast_layout(L((4, 8), (Traced(9), 1)), 8, 32)
    with pytest.raises(RunTimeCheckError, match="one side to divide the other"):
        fl.shape_div(Traced(6), 4)


def test_operations_that_must_see_a_leaf_say_so():
    with pytest.raises(LayoutError, match=r"complement of \(2,2\):\(1,\?\) needs static strides"):
        fl.complement(L((2, 2), (1, Traced(4))))
    with pytest.raises(LayoutError, match=r"needs a static shape, got \(\?,2\)"):
        fl.make_fragment_layout_like(L((Traced(2), 2), (1, 2)))
    with pytest.raises(LayoutError, match="needs static layouts"):
        fl.make_layout_tv(L(Traced(4), 1), L(2, 1))


def test_a_basis_keeps_its_factor_at_a_traced_coordinate():
    layout = L((4, 8), (2 * fl.E(1), fl.E(0, 1) * Traced(3)))
    assert layout.text == "(4,8):(2E1,?E0E1)"
    assert value(fl.crd2idx((Traced(3), Traced(5)), layout)) == ((0, 15), 6)


def test_trivial_arithmetic_is_folded():
    x = Traced(3)
    assert fl.offset_of((x, 0, Traced(9)), L((4, 4, 16), (1, Traced(4), 0))) is x
    assert fl.offset_of(0, L((x, x), (x, x))) == 0


@pytest.mark.parametrize(("coord", "stride"), [(Traced(3), 5), (3, Traced(5)), (Traced(3), Traced(5)), (Traced(15), 1)])
def test_a_view_widens_a_factor_of_each_offset(coord, stride):
    row = fl.slice(Tensor(0, L((16, 2), (stride, 1))), (coord, None))
    assert (row.start.hidden, row.start.width) == (15, 64)


def test_swizzles_take_traced_integers():
    assert value(fl.Swizzle(3, 3, 3)(Traced(200))) == fl.Swizzle(3, 3, 3)(200) == 208
    assert value(fl.CoordSwizzle(2, 0, [0], 1, [1])((Traced(3), 4))) == (3, 2)


def test_comparisons_are_traced_only_when_they_must_be():
    assert value(fl.elem_less((Traced(3), 1), (4, Traced(2)))) is True
    assert value(fl.elem_less((Traced(4), 1), (4, Traced(2)))) is False
    assert fl.elem_less((Traced(3), 2), (4, 2)) is False
    assert value(fl.equal((Traced(3), 2), (3, 2))) is True


@pytest.mark.parametrize(("a", "b", "quotient"), [(7, 2, 3), (-7, 2, -3), (7, -2, -3), (-1, 2, 0), (-6, 2, -3)])
def test_leafwise_division_truncates(a, b, quotient):
    for x, y in tracings((a, b)):
        assert value(fl.int_tuple_div(x, y)) == quotient
        assert value(fl.int_tuple_mod(x, y)) == a - quotient * b


def test_traced_leaves_hash_by_identity_and_compare_by_value():
    x = Traced(4)
    assert len({L((x, 2), (1, x)), L((x, 2), (1, x)), L((Traced(4), 2), (1, x))}) == 2
    assert fl.IntTuple(x) == x
    assert value(fl.IntTuple(x) == 4) is True
    assert value(fl.IntTuple(x) != 4) is False
    assert value(L((x, 2), (1, x)) == L((4, 2), (1, Traced(4)))) is True
    assert value(L((x, 2), (1, x)) != L((4, 2), (1, Traced(5)))) is True
    assert (L((x, 2), (1, x)) == L((4, 3), (1, x))) is False
    assert value(fl.IntTuple(x) * 2 + 1) == 9
    assert value(fl.IntTuple(x) < 5) is True


def test_map_leaves_visits_each_traced_leaf_in_order():
    a, b, c = Traced(1), Traced(2), Traced(3)
    layout = fl.make_composed_layout(fl.Swizzle(1, 0, 1), (a, 0), L((b, 4), (fl.E(0), c * fl.E(1))))
    seen = []
    assert layout._map_leaves(lambda leaf: seen.append(leaf.hidden) or leaf) == layout
    assert seen == [1, 2, 3]
    assert value(fl.make_tile(a, None, L(b, c))) == fl.make_tile(1, None, L(2, 3))


def test_a_scalar_that_is_static_becomes_an_int():
    class Folded(Traced):
        def is_static(self):
            return True

        def __int__(self):
            return self.hidden

    assert L((Folded(4), 2), (1, Folded(4))) == L((4, 2), (1, 4))
