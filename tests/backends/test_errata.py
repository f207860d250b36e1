"""Programs that NVIDIA's assembler gets wrong, unless their PTX is rewritten."""

import re

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

NARROWINGS = [
    (torch.bfloat16, fx.Uint16, torch.uint8),
    (torch.float16, fx.Uint16, torch.uint8),
    (torch.float32, fx.Uint32, torch.uint8),
    (torch.float32, fx.Uint32, torch.int16),
    (torch.float64, fx.Uint64, torch.uint8),
    (torch.float64, fx.Uint64, torch.int32),
]


@flyc.kernel
def low_bits_kernel(x, bits, low):
    i = fx.thread_idx.x
    low[i] = (x[i] * x[i]).bitcast(bits).to(low.dtype)


@flyc.jit
def low_bits(x, bits: fx.Constexpr, low):
    low_bits_kernel(x, bits, low).launch(block=32)


@flyc.kernel
def remainders_kernel(x, out):
    pair = (fx.get_iter(x).aligned(4) + 2 * fx.thread_idx.x).load(fx.T.vec(2, fx.Int16))
    lanes = pair % fx.Int16(3)
    out[fx.thread_idx.x, 0], out[fx.thread_idx.x, 1] = lanes[0], lanes[1]


@flyc.jit
def remainders(x, out):
    remainders_kernel(x, out).launch(block=32)


@pytest.mark.parametrize(("dtype", "bits", "narrow"), NARROWINGS, ids=str)
def test_the_low_bits_of_a_float_are_stored_as_they_are(dtype, bits, narrow, device):
    x, low = torch.linspace(1.1, 9.7, 32, dtype=dtype, device=device), torch.zeros(32, dtype=narrow, device=device)
    low_bits(x, bits, low)
    assert torch.equal(low, (x * x).view(narrow).view(32, -1)[:, 0])


def test_a_constant_is_added_to_each_half_of_a_pair(device):
    x = torch.arange(-32768, 32768, 1024, dtype=torch.int16, device=device)
    out = torch.full((32, 2), 9, dtype=torch.int16, device=device)
    remainders(x, out)
    assert torch.equal(out.flatten(), x % 3)


@pytest.mark.parametrize(("dtype", "bits", "narrow"), NARROWINGS, ids=str)
def test_no_store_is_left_to_truncate(dtype, bits, narrow, dumped):
    with flyc.compile_only("sm_90a"):
        low_bits(torch.empty(32, dtype=dtype), bits, torch.empty(32, dtype=narrow))
    mask = 2 ** (8 * narrow.itemsize) - 1
    assert re.search(rf"and\.b\d+ (%\w+), %\w+, {mask}; st\.global\.b\d+\s+\[.*\], \1;", dumped("low_bits_kernel"))


def test_no_paired_addition_is_left(dumped):
    with flyc.compile_only("sm_90a"):
        remainders(torch.empty(64, dtype=torch.int16), torch.empty(32, 2, dtype=torch.int16))
    assert "add.s16 %a1" in dumped("remainders_kernel")
    assert "add.s16x2" not in dumped("remainders_kernel")
