"""Layouts are ordinary values: this needs no kernel, no compiler and no GPU."""

import flydsl.expr as fx

matrix = fx.make_layout((4, 8), (8, 1))
print("a row-major matrix:     ", matrix)
assert matrix(2, 3) == 19

tiles = fx.zipped_divide(matrix, (2, 4))
print("cut into 2 x 4 tiles:   ", tiles)
assert tiles((0, 3), (1, 0)) == matrix(2, 3)  # element (0, 3) of tile (1, 0)

transposed = fx.composition(matrix, fx.make_layout((8, 4), (4, 1)))
print("composed to transpose:  ", transposed)
assert transposed(3, 2) == matrix(2, 3)

inverse = fx.right_inverse(matrix)
print("from offset to position:", inverse)
assert all(matrix(inverse(offset)) == offset for offset in range(32))

swizzled = fx.make_composed_layout(fx.static(fx.SwizzleType.get(2, 1, 2)), matrix)
column = [int(swizzled(row, 0)) for row in range(4)]
print("column 0 when swizzled: ", column)
assert len({offset % 8 for offset in column}) == 4  # each in a bank of its own
