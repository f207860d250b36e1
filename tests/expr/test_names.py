"""Each name of FlyDSL 0.3.2 that is not AMD's own is where its programs look for it."""

import importlib
import inspect
import operator
import subprocess
import sys

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

NUMERIC = """
    Boolean Int4 Int8 Int16 Int32 Int64 Int128 Uint8 Uint16 Uint32 Uint64 Uint128 Float16 BFloat16 Float32 Float64
    Float8E5M2 Float8E4M3FN Float8E4M3FNUZ Float8E4M3B11FNUZ Float8E4M3 Float8E8M0FNU Float6E2M3FN Float6E3M2FN
    Float4E2M1FN Index Numeric Integer Float NumericMeta as_numeric
"""
PRIMITIVE = """
    const_expr range_constexpr printf static SwizzleType CoordSwizzleType PointerType AddressSpace CachePolicy AtomicOp
    GemmTraversalOrder MmaOperand Basis E make_int_tuple make_shape make_stride make_coord size cosize get_scalar rank
    depth get get_ get_leaves has_none take select group append prepend int_tuple_add int_tuple_sub int_tuple_mul
    int_tuple_div int_tuple_mod int_tuple_product int_tuple_product_each int_tuple_product_like ceil_div shape_div
    elem_less equal make_layout make_ordered_layout make_identity_layout make_layout_like get_shape get_stride make_tile
    crd2idx idx2crd get_flat_coord get_1d_coord slice dice coalesce composition complement right_inverse left_inverse
    logical_divide zipped_divide tiled_divide flat_divide logical_product zipped_product tiled_product flat_product
    blocked_product raked_product recast_layout tile_to_shape coshape coprofile make_composed_layout composed_get_inner
    composed_get_offset composed_get_outer add_offset ptr_load ptr_store recast_iter ptrtoint inttoptr apply_swizzle
    make_view get_iter get_layout memref_load memref_store memref_load_vec memref_store_vec make_fragment_layout_like
    make_fragment_like UniversalCopy UniversalCopy8b UniversalCopy16b UniversalCopy32b UniversalCopy64b
    UniversalCopy128b make_copy_atom atom_set_value copy_atom_call copy make_tiled_copy UniversalAtomic
    UniversalAtomicAdd UniversalAtomicMax UniversalAtomicMin UniversalAtomicAnd UniversalAtomicOr UniversalAtomicInc
    UniversalAtomicDec make_mma_atom UniversalFMA make_tiled_mma mma_atom_call gemm tiled_copy_partition_src
    tiled_copy_partition_dst tiled_copy_retile tiled_mma_partition tiled_mma_partition_shape mma_make_fragment
    get_dyn_shared IntTupleType BasisType TileType LayoutType ComposedLayoutType MemRefType CoordTensorType CopyAtomType
    MmaAtomType TiledCopyType TiledMmaType CopyOpUniversalCopyType CopyOpUniversalAtomicType MmaOpUniversalFMAType
"""
TYPING = """
    IntTuple Layout Tile Swizzle ComposedLayout Pointer Tensor CopyAtom TiledCopy TiledMma MmaAtom Vector Stream Tuple3D
    Constexpr Array T.i8 T.i16 T.i32 T.i64 T.i128 T.f16 T.bf16 T.f32 T.f64 T.index T.f32x4 T.vec as_ir_value
    as_dsl_value is_generic_address_space is_target_address_space full full_like zeros_like ones_like empty_like
    VectorAlias Float32x4 Int32x8 BFloat16x2 Int8x16 Float4E2M1FNx32 ReductionOp RoundingMode
"""
HOMES = {
    "numeric": NUMERIC,
    "primitive": PRIMITIVE,
    "typing": NUMERIC + PRIMITIVE + TYPING,
    "derived": """ThrCopy ThrMma make_rmem_tensor make_layout_tv make_tiled_copy_tv make_tiled_copy_A make_tiled_copy_B
        make_tiled_copy_C gather scatter""",
    "gpu": """thread_idx block_idx block_dim grid_dim barrier smem_space lane_id num_warp_threads known_block_size
        shuffle_xor shuffle_up shuffle_down shuffle_idx SharedAllocator""",
    "arith": """max min maxnumf maximumf minimumf shrui ceildiv cmpi cmpf CmpIPredicate.uge CmpFPredicate.UNE addf subf
        mulf divf negf constant FastMathFlags.afn fastmath""",
    "math": """absf ceil floor trunc round roundeven exp exp2 expm1 log log2 log10 log1p sqrt rsqrt cbrt sin cos tan
        asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sincos powf fpowi ipowi atan2 copysign fma clampf absi
        ctlz cttz ctpop isnan isinf isfinite isnormal""",
    "struct": """struct Struct union Union Storage Array Align Arena dsl_size_of dsl_align_of is_struct_type
        is_composite_type is_specializable_struct_type""",
    "enum": """SyncScope.System SyncScope.SingleThread RoundingMode.to_nearest_away CachePolicy.CacheGlobal
        AddressSpace.Register GemmTraversalOrder.NMK_Serpentine ReductionOp.MIN MmaOperand.D AtomicOp.Dec""",
}
EXTENSIONS = {
    "coop": """warp_reduce warp_inclusive_scan warp_exclusive_scan warp_scan warp_scan_with_aggregate BlockReduce
        BlockScan BlockReduceAlgorithm BlockScanAlgorithm""",
    "random": "randint randint4x rand rand4x randn randn4x",
}


@pytest.mark.parametrize("home", HOMES)
def test_a_name_is_the_same_in_its_module_and_in_fx(home):
    module = importlib.import_module(f"flydsl.expr.{home}")
    for name in HOMES[home].split():
        assert operator.attrgetter(name)(module) == operator.attrgetter(name)(fx), name
        assert name.partition(".")[0] in set(module.__all__) & set(fx.__all__), name
    assert {name for name in module.__all__ if getattr(fx, name) is not getattr(module, name)} <= {"select"}


@pytest.mark.parametrize("home", EXTENSIONS)
def test_extensions(home):
    module = importlib.import_module(f"flydsl.extension.{home}")
    assert getattr(fx, home) is module
    for name in EXTENSIONS[home].split():
        assert getattr(module, name) is getattr(module.universal, name)


def test_other_modules():
    for module, names in {
        "flydsl": "__version__",
        "flydsl.expr.extern": "ffi ExternFunction",
        "flydsl.compiler.extern_link": "link_extern",
        "flydsl.compiler.protocol": "Storable dsl_size_of dsl_align_of peek_from_ptr poke_into_ptr",
        "flydsl.runtime.device": "get_rocm_arch is_rdna_arch",
    }.items():
        assert set(names.split()) <= set(importlib.import_module(module).__all__)


def test_names_that_mean_two_things():
    assert len(fx.__all__) == len(set(fx.__all__))
    assert fx.select(fx.make_shape(2, 3, 4), [2, 0]).unpack() == (4, 2)
    assert fx.arith.select(False, 1, 2) == 2
    assert inspect.isfunction(fx.struct) and inspect.ismodule(fx.gpu) and inspect.ismodule(fx.math)


def test_the_language_loads_no_compiler():
    heavy = "torch", "llvmlite", "jaxlib", "flydsl.compiler", "flydsl.extension"
    program = f"import sys; sys.path = {sys.path}; import flydsl.expr; print(set({heavy}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_type_descriptors():
    layout = fx.static(fx.LayoutType.get(fx.IntTupleType.get((2, 3)), (3, 1)))
    assert layout == fx.make_layout((2, 3), (3, 1))
    assert isinstance(layout, fx.LayoutType) and not isinstance(layout, fx.TileType)
    coordinates = fx.make_view(0, layout)
    assert isinstance(coordinates, fx.CoordTensorType) and not isinstance(coordinates, fx.MemRefType)
    assert fx.make_copy_atom(fx.CopyOpUniversalCopyType.get(64), fx.Float16).layout_src_tv.shape.unpack() == (1, 4)


def test_unwrapping_and_deprecated_spellings(device):
    @flyc.kernel
    def kernel(out):
        one, [half, none] = fx.as_ir_value((1, [0.5, None]))
        assert repr((one, half, none)) == "(Int32(?), Float32(?), None)"
        assert repr(fx.as_ir_value([1, fx.Int8(2)], keep_static=True)) == "[1, Int8(?)]"
        column = fx.Vector.filled((2, 1), half, fx.Float32)
        wrapped = fx.as_dsl_value([3, one, column.reshape(2)], [None, fx.Uint32(0), column])
        assert repr(wrapped) == repr([fx.Int32(3), fx.Uint32(one), column])

        lane, extent = fx.thread_idx.x, fx.get(fx.make_shape(4, (5, 6)), [1, 1])
        assert repr(extent) == "Index(?)" and fx.get((7, 8), 1) == 8
        x = lane.to(fx.Float32)
        results = [x.maximumf(half), x.minimumf(half), x.addf(half, fastmath="fast"), x.exp2(), column.exp2()[0] > 1]
        out[lane, None] = fx.Vector.from_elements([*results, (-lane).shrui(28), x.shuffle_xor(1, 32), extent])

    @flyc.jit
    def host(out):
        kernel(out).launch(block=2)

    out = torch.full((2, 8), torch.nan, device=device)
    host(flyc.from_dlpack(out))
    assert out.tolist() == [[0.5, 0, 0.5, 1, 1, 0, 1, 6], [1, 0.5, 1.5, 2, 1, 15, 0, 6]]
