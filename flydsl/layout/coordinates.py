"""Between coordinates and offsets, on raw trees. A trace spends most of its layout time here."""

from collections.abc import Callable
from typing import TypeAlias

from flydsl.errors import LayoutError
from flydsl.layout.leaf import Int, choose, div, is_const, mod, mul
from flydsl.layout.tree import Basis, Tree, add_coords, coord_at, flatten, product, tree_text, unflatten, unwrap

Widen: TypeAlias = Callable[[Int], Int] | None
"""Applied to a traced factor of ``coordinate * stride`` before the multiplication."""


def inner_product(coord: Tree, shape: Tree, stride: Tree, widen: Widen = None) -> Tree:
    """``sum(coordinate * stride)`` over all leaves.

    An integer given for a nested mode is split with the first mode fastest. The last mode takes all that is left,
    so it is unbounded.
    """
    total: Tree = 0
    if type(coord) is tuple:
        _check_rank(coord, shape)
        for part, extent, step in zip(coord, shape, stride, strict=True):
            total = add_coords(total, inner_product(part, extent, step, widen))
        return total
    if coord is None or type(coord) is Basis:
        raise LayoutError(f"a coordinate must hold only integers, got {tree_text(coord)} for {tree_text(shape)}")
    if type(shape) is not tuple:
        return coord * stride if type(coord) is int and type(stride) is int else _term(coord, stride, widen)
    if not shape:
        return 0
    for mode in range(len(shape) - 1):
        extent = product(shape[mode])
        if type(extent) is int and type(coord) is int:
            coord, part = divmod(coord, extent or 1)
        else:
            extent = 1 if is_const(extent, 0) else extent
            coord, part = div(coord, extent), mod(coord, extent)
        total = add_coords(total, inner_product(part, shape[mode], stride[mode], widen))
    return add_coords(total, inner_product(coord, shape[-1], stride[-1], widen))


def _term(coord: Int, stride: Int, widen: Widen) -> Tree:
    if type(stride) is Basis:
        return coord_at(stride.path, _term(coord, stride.value, widen))
    if widen is not None and not is_const(coord, 0) and not is_const(stride, 0):
        if type(coord) is not int:
            coord = widen(coord)
        elif type(stride) is not int:
            stride = widen(stride)
    return mul(coord, stride)


def _check_rank(coord: tuple[Tree, ...], shape: Tree) -> None:
    if type(shape) is not tuple:
        raise LayoutError(f"the coordinate {tree_text(coord)} is nested more deeply than the shape {tree_text(shape)}")
    if len(coord) != len(shape):
        raise LayoutError(
            f"the coordinate {tree_text(coord)} has {len(coord)} modes, but the shape {tree_text(shape)} has"
            f" {len(shape)}"
        )


def parts_under(coord: Tree, tree: Tree, *, wildcard: bool) -> list[Tree]:
    """The parts of ``tree`` that lie under the wildcards of ``coord``, or else under its integers, in order."""
    if type(coord) is not tuple:
        return [tree] if (coord is None) == wildcard else []
    _check_rank(coord, tree)
    parts = []
    for component, mode in zip(coord, tree, strict=True):
        if type(component) is tuple:
            parts += parts_under(component, mode, wildcard=wildcard)
        elif (component is None) == wildcard:
            parts.append(mode)
    return parts


def slice_trees(coord: Tree, shape: Tree, stride: Tree, widen: Widen = None) -> tuple[Tree, Tree, Tree]:
    """The shape and the stride under the wildcards of ``coord``, and the offset of its integers."""
    shapes: list[Tree] = []
    strides: list[Tree] = []

    def visit(coord: Tree, shape: Tree, stride: Tree) -> Tree:
        if coord is None:
            shapes.append(shape)
            strides.append(stride)
            return 0
        if type(coord) is not tuple:
            return inner_product(coord, shape, stride, widen)
        _check_rank(coord, shape)
        total: Tree = 0
        for part, extent, step in zip(coord, shape, stride, strict=True):
            total = add_coords(total, visit(part, extent, step))
        return total

    offset = visit(coord, shape, stride)
    return (unwrap(shapes), unwrap(strides), offset) if shapes else (1, 0, offset)


def coord_of(index: Tree, shape: Tree, stride: Tree) -> Tree:
    """The coordinate, nested like ``shape``, whose leaves are ``(index // stride) % extent``."""

    def component(extent: Int, step: Int) -> Int:
        if is_const(extent, 1) or is_const(extent, 0) or is_const(step, 0):
            return 0
        value = index
        if type(step) is Basis:
            for mode in step.path:
                value = value[mode] if type(value) is tuple and mode < len(value) else _missing(value, step)
            step = step.value
        if type(value) is tuple or value is None or type(value) is Basis:
            raise LayoutError(f"the index for the stride {tree_text(step)} must be an integer, got {tree_text(value)}")
        if type(step) is int:
            return mod(div(value, step), extent) if step else 0
        broadcast = step == 0
        return choose(broadcast, 0, mod(div(value, choose(broadcast, 1, step)), extent))

    return unflatten(map(component, flatten(shape), flatten(stride)), shape)


def _missing(value: Tree, step: Basis) -> int:
    """The component of a coordinate that was left out, which is 0."""
    if type(value) is not tuple and not is_const(value, 0):
        raise LayoutError(f"the index for the stride {step} must be a coordinate, got {tree_text(value)}")
    return 0


def column_major(shape: Tree, first: Int = 1) -> Tree:
    """The strides that make ``shape`` compact with its first mode fastest, beginning at stride ``first``."""
    extents = flatten(shape)
    strides = [first]
    for extent in extents[:-1]:
        strides.append(mul(strides[-1], extent))
    return unflatten(strides, shape)
