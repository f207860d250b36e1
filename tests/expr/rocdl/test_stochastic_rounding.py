import torch

import flydsl.compiler as flyc
import flydsl.expr as fx


@flyc.kernel
def round_kernel(x, out):
    draw = fx.block_idx.x * 256 + fx.thread_idx.x
    for i in range(fx.size(x)):
        out[i, draw] = fx.rocdl.cdna4.cvt_sr_f32_to_bf16(x[i], draw << 16 | 0x1234)


@flyc.jit
def round_with_every_draw(x, out):
    round_kernel(x, out).launch(grid=256, block=256)


def test_the_mean_over_all_draws_is_the_value_and_each_is_a_neighbour(device):
    x = torch.tensor([1.2345678, -3.1415927e20, 1e-40, 1.9999999, 0.5, 0.0, -torch.inf, torch.nan], device=device)
    out = torch.full((len(x), 2**16), 7.0, dtype=torch.bfloat16, device=device)
    round_with_every_draw(x, out)
    torch.testing.assert_close(out.double().mean(1), x.double(), rtol=0, atol=0, equal_nan=True)
    steps = out.view(torch.int16).int() - (x.view(torch.int32) >> 16)[:, None]
    assert steps[:-1].unique().tolist() == [0, 1]
