"""Equality, searches and rounding, where Python would otherwise look at the traced object and not its value."""

import flydsl.expr as fx


def test_sequences_compare_item_by_item(same):
    def tuples(x):
        return ((x % 2, x % 3) == (1, 0)) + 2 * ([x // 4, (1, x % 2)] != [1, (1, 0)]) + 4 * ((x,) == (x, 1))

    def members(x):
        return (x % 2, x % 3) in [(0, 1), (1, 2), None]

    same(tuples, members)


def test_shapes_and_layouts_compare_by_value(same):
    def compared(x):
        shape, other = fx.make_shape(x % 3 + 1, 4), fx.make_shape(x % 2 + 1, 4)
        layouts = fx.make_layout(shape, (4, 1)), fx.make_layout(other, (4, 1))
        answers = shape == other, shape[0] == other[0], layouts[0] == layouts[1], 1 - (shape != other)
        return sum(answers) + 10 * (shape == (2, 4)) + 100 * (fx.size(shape) != 8.0) + 1000 * (shape in [(3, 4)])

    same(compared, expected=lambda x: 4 * (x % 3 == x % 2) + (100, 10, 1100)[x % 3])


def test_any_and_all(same):
    def of_collections(x):
        return any([x > 9, x % 2, 0]) + 2 * all((x, x < 5, True)) + 4 * any(()) + 8 * all([])

    def of_generators(x):
        pairs = zip((x, x // 2, 3), (9, 0, 4), strict=True)
        return any(x % d == 0 for d in range(2, 5)) + 2 * all(a < b for a, b in pairs if b) + 4 * all(a for a in ())

    def stops_early(x):
        calls = 0

        def test(d):
            nonlocal calls
            calls += 1
            return 12 // (x - d + 1) < 0 if d == 4 else x == d  # would divide by zero after x == 3

        return any(test(d) for d in range(6)) + 2 * calls

    def many(x):
        return all(x != 2 * i for i in range(64))

    same(of_collections, of_generators, stops_early, many)


def test_searching_a_vector(same):
    def searched(x):
        lanes = fx.Vector.from_elements([x, x % 4, 7])
        return any(lanes > 9) + 2 * all(lanes) + 4 * (3 in lanes)

    same(searched, expected=lambda x: (x > 9) + 2 * (x % 4 != 0) + 4 * (x % 4 == 3))


def test_round(same):
    def rounded(x):
        return round(x / 4) * 100 + round(x)

    same(rounded)
