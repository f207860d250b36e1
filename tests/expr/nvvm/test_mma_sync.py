"""``mma.sync`` in each type."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from tests.expr.atom_support import BF16, E4M3, E5M2, F16, TF32, needs_sm, poison, product, run


@pytest.mark.parametrize(
    ("a_type", "b_type"), [(F16, F16), (BF16, BF16), (TF32, TF32), (E4M3, E4M3), (E5M2, E5M2), (E4M3, E5M2)], ids=str
)
def test_product(device, a_type, b_type):
    needs_sm(device, 89 if a_type.itemsize == 1 else 80)

    @flyc.kernel
    def multiply(a, b, c, d):
        atom = fx.make_mma_atom(nvvm.MmaSync(a.dtype, b.dtype))
        mma = fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1), (0, 0, 0))).get_slice(fx.thread_idx.x)
        rA, rB = mma.make_fragment_A(a), mma.make_fragment_B(b)
        rA.store(mma.partition_A(a).load())
        rB.store(mma.partition_B(b).load())
        fx.gemm(mma, mma.partition_C(d), rA, rB, mma.partition_C(c))

    torch.manual_seed(0)
    k = 64 // a_type.itemsize
    a, b, c = torch.randn(16, k).to(a_type), torch.randn(16, k).to(b_type), torch.randn(16, 16)
    d = poison((16, 16), device)
    run(multiply, a.to(device), b.to(device), c.to(device), d, block=32)
    if a_type is TF32:  # the low 13 bits are ignored, not rounded
        a, b = ((x.view(torch.int32) & -(1 << 13)).view(TF32) for x in (a, b))
    bits = 10 if a_type.itemsize == 1 and device == "cuda" else 20  # Ada's fp8 adder is narrow
    bound = (product(a.float().abs(), b.float().abs()) + c.abs()) * 2.0**-bits
    assert ((d.cpu() - product(a, b) - c).abs() <= bound).all()


def test_types_that_do_not_mix():
    with pytest.raises(TypeError, match="only the two fp8 types can be mixed"):
        nvvm.MmaSync(fx.Float16, fx.BFloat16)
    with pytest.raises(TypeError, match="tensor cores take"):
        nvvm.MmaSync(fx.Float64)
