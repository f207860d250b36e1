"""An argument of the wrong kind gets a ``TypeError`` that names it, and not an ``AttributeError`` from further in."""

import pytest

import flydsl.expr as fx
from flydsl.extension.epilogue import store_masked
from flydsl.extension.schedulers import PersistentScheduler
from flydsl.extension.softmax import OnlineSoftmax, SoftmaxState
from tests.expr.one_kernel import launch

A = fx.MmaOperand.A
LAYOUT = fx.make_layout(4)


def atom():
    return fx.make_copy_atom(fx.UniversalCopy32b(), fx.Float32)


def mma():
    return fx.make_tiled_mma(fx.make_mma_atom(fx.UniversalFMA(fx.Float32)), fx.make_layout((1, 1, 1)))


CASES = {
    r"full_like\(a=.* a vector or a tensor": lambda t: fx.full_like(4, 1),
    r"zeros_like\(a=.* a vector or a tensor": lambda t: fx.zeros_like(t[0]),
    r"ones_like\(a=.* a vector or a tensor": lambda t: fx.ones_like(LAYOUT),
    r"empty_like\(a=.* a vector or a tensor": lambda t: fx.empty_like((2, 2), fx.Int32),
    r"filled_like\(template=.* a vector": lambda t: fx.Vector.filled_like(4, 1),
    r"zeros_like\(template=.* a vector": lambda t: fx.Vector.zeros_like(4),
    r"load\(memref=.* a tensor": lambda t: fx.Vector.load(fx.Float32x2, fx.get_iter(t), [0]),
    r"store\(memref=.* a tensor": lambda t: t.load().store(fx.get_iter(t), [0]),
    r"copy_A\(tiled_mma=.* a TiledMma": lambda t: fx.make_tiled_copy_A(atom(), mma().mma_atom),
    r"copy_B\(tiled_mma=.* a TiledMma": lambda t: fx.make_tiled_copy_B(mma(), atom()),
    r"copy_C\(tiled_mma=.* a TiledMma": lambda t: fx.make_tiled_copy_C(atom(), LAYOUT),
    r"partition_src\(tiled_copy=.* a TiledCopy": lambda t: fx.tiled_copy_partition_src(atom(), t, 0),
    r"partition_dst\(tiled_copy=.* a TiledCopy": lambda t: fx.tiled_copy_partition_dst(atom(), t, 0),
    r"retile\(tiled_copy=.* a TiledCopy": lambda t: fx.tiled_copy_retile(atom(), t),
    r"partition\(tiled_mma=.* a TiledMma": lambda t: fx.tiled_mma_partition(A, t, t, 0),
    r"partition_shape\(tiled_mma=.* a TiledMma": lambda t: fx.tiled_mma_partition_shape(A, t, (2, 2)),
    r"make_fragment\(tiled_mma=.* a TiledMma": lambda t: fx.mma_make_fragment(A, t, t),
    r"as_operand_A\(source=.* a TiledMma": lambda t: mma().as_operand_A(t, t),
    r"reduce_lanes\(value=.* a typed scalar": lambda t: mma().reduce_lanes(1.0, "add", 1),
    r"atom_set_value\(atom=.* a CopyAtom": lambda t: fx.atom_set_value(t, "soffset", 0),
    r"alloca\(memref_type=.* MemRefType.get": lambda t: fx.memref_alloca(fx.Float32, LAYOUT),
    r"alloca\(layout=.* a layout": lambda t: fx.memref_alloca(fx.MemRefType.get(fx.Float32, LAYOUT), 4),
    r"syncscope needs one of fx.SyncScope": lambda t: fx.fence(syncscope=1),
    r"cluster_load\(pointer=.* a pointer": lambda t: fx.nvvm.cluster_load(0, 1),
    r"an i64; got 64 for res": lambda t: fx.rocdl.ballot(64, True),
    r"in Float32, got 'f32' for elem_ty_acc": lambda t: fx.rocdl.MFMA(16, 16, 16, fx.Float16, "f32"),
    r"store_masked\(out=.* a tensor": lambda t: store_masked(t.load(), fx.get_iter(t), t),
    r"OnlineSoftmax\(qk=.* a TiledMma": lambda t: OnlineSoftmax(mma().mma_atom, mma(), 1),
    r"OnlineSoftmax\(pv=.* a TiledMma": lambda t: OnlineSoftmax(mma(), None, 1),
    r"update\(scores=.* a tensor": lambda t: OnlineSoftmax(mma(), mma(), 1).update([t]),
    r"OnlineSoftmax's acc needs a tensor": lambda t: OnlineSoftmax(mma(), mma(), 1).finalize(t.load()),
    r"merge\(other=.* a SoftmaxState": lambda t: SoftmaxState.empty().merge((0.0, 1.0)),
    r"wait\(state=.* a PipelineState": lambda t: fx.nvvm.Pipeline(2, 1).wait(0),
    r"next\(work=.* a Work": lambda t: PersistentScheduler(2, 2).next(0),
}


@pytest.mark.parametrize(("message", "call"), CASES.items(), ids=range(len(CASES)))
def test_the_error_names_the_argument_and_what_it_needs(message, call):
    with pytest.raises(TypeError, match=message):

        @launch(0)
        def kernel(_):
            call(fx.make_rmem_tensor(4, fx.Float32))
