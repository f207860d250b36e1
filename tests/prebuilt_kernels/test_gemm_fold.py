"""The fp8 tensor cores: what runs on them, what falls back to bf16, and the accuracy of both."""

import dataclasses

import pytest
import torch

from benchmarks import capture
from prebuilt_kernels import GemmConfig, explain_gemm, launch_gemm, preshuffle, quantize_mx
from tests.prebuilt_kernels.gemm_support import (
    assert_close,
    assert_within_bound,
    check,
    encode,
    exactly,
    normal,
    operands,
)
from tests.prebuilt_kernels.moe_support import GPT_OSS, check_grouped

SMALL = GemmConfig(tile_m=16, tile_n=64, warpgroups=1)
OUTPUTS = (torch.float32, torch.bfloat16)
K = 2048


def share(a, b, out_dtype=torch.float32, config=SMALL):
    """That of the product which folds, once its result has been checked."""
    assert_within_bound(check(a, b, out_dtype=out_dtype, config=config), exactly(a) @ exactly(b).mT)
    return explain_gemm(a, b, out_dtype=out_dtype, config=config).fp8_share


def by_block(x, exponents):
    powers = 2.0 ** torch.as_tensor(exponents, device=x.device)
    return x * powers.repeat(x.shape[-1] // 32 // len(exponents)).repeat_interleave(32)


def scaled(size, every):
    return lambda x: x * torch.where(torch.arange(K, device=x.device) % every == 0, size, 1)


def with_signs(x, of_rows=False):
    rows = normal(len(x), 1, device=x.device).sign() if of_rows else 1
    return by_block(x.abs() + 4, [0, 0, 0, -3]) * normal(1, K, device=x.device).sign() * rows


def same(x):
    return x


# For each kind of data: what makes a and b from normal values, and the share that folds. None allows any share.
DATA = {
    "normal": (same, same, 1),
    "tiny by huge": (lambda x: x * 2.0**-35, lambda w: w * 2.0**35, 1),
    "rows of any size": (lambda x: x * 3.0 ** torch.arange(len(x), device=x.device)[:, None], same, 1),
    "rows of zeros": (lambda x: x * (torch.arange(len(x), device=x.device) % 3 > 0)[:, None], same, 1),
    "positive activations": (torch.abs, same, 1),
    "blocks of zeros": (
        lambda x: x * (torch.arange(K, device=x.device) % 160 >= 64),
        lambda w: -w * (torch.arange(K, device=w.device) % 96 >= 32),
        1,
    ),
    "a slow drift over 8 binades": (
        lambda x: by_block(x, [i // 8 for i in range(64)]),
        lambda w: by_block(w, [-(i // 8) for i in range(64)]),
        None,
    ),
    "mild outliers": (scaled(8, 501), same, 1),
    "outliers in a": (scaled(200, 501), same, None),
    "large outliers that start each sum": (scaled(4000, 128), same, None),
    "outliers in b": (same, scaled(200, 501), 0),
    "outliers that meet zero weights": (scaled(2.0**20, 501), scaled(0, 501), 0),
    "outlying weights that meet zeros": (scaled(0, 501), scaled(2.0**20, 501), 0),
    "blocks far under the row's largest": (lambda x: by_block(x, [0] * 4 + [-20] * 60), same, 1),
    "the same, where only they count": (
        lambda x: by_block(x, [0] * 4 + [-16] * 60),
        lambda w: w * (torch.arange(K, device=w.device) >= 128),
        0,
    ),
    "the same, too small to square": (
        lambda x: by_block(x, [0] * 4 + [-100] * 60),
        lambda w: w * (torch.arange(K, device=w.device) >= 128),
        0,
    ),
    "same-signed": (torch.abs, torch.abs, 0),
    "same-signed steps": (
        lambda x: by_block(x.abs() + 4, [0, 0, 0, -2]),
        lambda w: by_block(w.abs() + 4, [0, 0, 0, -2]),
        0,
    ),
    "weights with a mean, under outliers": (lambda x: scaled(3000, 128)(x.abs()), lambda w: w + 0.3, 0),
    "terms of one sign, from columns of both": (with_signs, with_signs, 0),
    "the same, in rows of both": (with_signs, lambda w: with_signs(w, of_rows=True), 0),
    "40 binades in a": (lambda x: by_block(x, [i // 4 * 40 // 15 for i in range(64)]), same, 1),
    "40 binades that cancel": (
        lambda x: by_block(x, [i * 40 // 63 for i in range(64)]),
        lambda w: by_block(w, [-(i * 40 // 63) for i in range(64)]),
        0,
    ),
    "near the ends of f32": (lambda x: x * 2.0**-120, lambda w: w * 2.0**120, 0),
}


@pytest.mark.parametrize("formats", ["fp4 fp4", "fp6 fp4", "fp8 fp4", "fp8 fp8"])
@pytest.mark.parametrize("kind", DATA)
def test_the_fold_is_taken_only_where_it_is_accurate(hopper, formats, kind):
    """The GPU's layer is wide enough for the longest partial sums."""
    *shapes, expected = DATA[kind]
    sizes = (12, 200) if hopper == "cpu" else (12, 4100)
    a, b = (
        encode(shape(normal(rows, K, device=hopper)), format)
        for shape, rows, format in zip(shapes, sizes, formats.split(), strict=True)
    )
    for dtype in OUTPUTS:
        assert share(a, preshuffle(b), dtype) == expected or expected is None


def test_the_hostile_data_would_break_the_bound(hopper):
    """Or the test above would say little. Made-up statistics get these past the error model."""
    for kind in ("outliers that meet zero weights", "terms of one sign, from columns of both"):
        shape_a, shape_b, _ = DATA[kind]
        a = encode(shape_a(normal(12, K, device=hopper)), "fp8")
        b = preshuffle(encode(shape_b(normal(200, K, device=hopper)), "fp4"))
        b._tensors.columns.fill_(1)
        b._tensors.summary[:, 2:] = 1e9
        with pytest.raises(AssertionError):
            share(a, b)


@pytest.mark.parametrize("formats", ["fp4 fp4", "fp6 fp4", "fp4 fp8"])
def test_every_code_folds_exactly_down_to_the_end_of_the_span(hopper, formats):
    """Each group of 128 lies one binade lower, and meets the other operand's values in that group alone."""
    steps = torch.arange(12, device=hopper).repeat_interleave(128)
    codes = torch.linspace(-7.5, 7.5, 128, device=hopper).roll(1).view(32, 4).T.reshape(1, 128)
    ramps = exactly(encode(codes, formats[:3])).float().repeat(1, 12) * 2.0**-steps
    signs = normal(192, 1536, device=hopper).sign()
    windows = signs * (steps == torch.arange(192, device=hopper)[:, None] % 12)
    for x, w in [(ramps, windows)] + [(windows[:12], ramps * signs)] * (formats[:3] == "fp4"):
        a, b = map(encode, (x, w), formats.split())
        assert share(a, b) == 1
        assert torch.equal(check(a, b, config=SMALL).double(), exactly(a) @ exactly(b).T)


@pytest.mark.parametrize(
    "config",
    [
        GemmConfig(tile_m=256, tile_n=128),
        GemmConfig(tile_m=64, tile_n=128, stage_k=128, split_k=3),
        GemmConfig(tile_m=32, tile_n=64, warpgroups=1, stage_k=256),
        GemmConfig(tile_m=32, tile_n=256),
    ],
    ids=["two MMAs and two stages", "split-K", "two pairs in a stage", "two atoms"],
)
@pytest.mark.parametrize(("b", "n"), [("fp4", 4100), ("fp8", 300)])
def test_the_longest_and_the_shortest_partial_sums(hopper, config, b, n):
    """K ends in the first panel of a pair."""
    assert share(*operands(9, n, 544, "fp8", b, device=hopper), torch.bfloat16, config) == 1


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("k", [288, 32800])
def test_only_the_tiles_that_need_bf16_get_it(hopper, split_k, k):
    """Of three matrices, one has a hostile token and one nine hostile rows of weights. The long K is read in passes."""
    m, n = (40, 200) if k < 1000 or hopper == "cuda" else (20, 80)
    config = GemmConfig(tile_m=16, tile_n=64, warpgroups=1, split_k=split_k)
    x, w = normal(3, m, k, device=hopper).bfloat16(), normal(3, n, k, device=hopper)
    x[0, 17, 5], w[0, :, 5], w[2, 65:74, 7] = 2.0**20, 0, 2.0**20
    expected = torch.ones(3, m, n, dtype=torch.bool, device=hopper)
    expected[0, 16:32] = expected[2, :, 64:128] = False

    b, options = preshuffle(quantize_mx(w, "fp4")), {"out_dtype": torch.float32, "config": config}
    first = check(quantize_mx(x, "fp8"), b, config=config)
    assert torch.equal(first, launch_gemm(x, b, a_dtype="fp8", **options))
    found = explain_gemm(x, b, a_dtype="fp8", **options)
    assert found.fp8_share == expected.sum().item() / expected.numel()
    assert f"1 of {3 * m} rows of a (first in row 17 of matrix 0)" in found.reason
    assert f"9 of {3 * n} rows of b (first in row 65 of matrix 2)" in found.reason
    b._tensors.factors.mul_(1.5)  # which only the fp8 loop's results depend on
    assert torch.equal(launch_gemm(x, b, a_dtype="fp8", **options) != first, expected & (first != 0))


@pytest.mark.parametrize(("tokens", "rows"), [(0, 0), (1, 0), (0, 9), (1, 9)])
def test_a_small_product_decides_without_flags(hopper, tokens, rows):
    """Each of its four blocks has one tile, and so many of either operand's rows are hostile."""
    x, w = normal(30, 288, device=hopper), normal(120, 288, device=hopper, seed=1)
    x[17 : 17 + tokens, 0] = 2.0**80
    w[5 : 5 + rows, 7] = 2.0**20
    a, b = quantize_mx(x, "fp8"), preshuffle(quantize_mx(w, "fp4"))
    first = check(a, b, config=SMALL).clone()
    folded = torch.ones_like(first, dtype=torch.bool)
    folded[16 : 16 + 16 * tokens] = folded[:, : 64 * bool(rows)] = False
    assert explain_gemm(a, b, out_dtype=torch.float32, config=SMALL).fp8_share == folded.sum().item() / folded.numel()
    b._tensors.factors.mul_(1.5)
    assert torch.equal(launch_gemm(a, b, out_dtype=torch.float32, config=SMALL) != first, folded & (first != 0))


def test_a_hostile_token_among_more_than_the_flags_have_blocks_for(hopper):
    x, w = normal(2100, 64, device=hopper), normal(256, 64, device=hopper)
    x[2077, 5], w[:, 5] = 1e9, 0
    assert share(encode(x, "fp8"), encode(w, "fp4"), torch.bfloat16) == 2084 / 2100


@pytest.mark.parametrize(("rows", "unfolded"), [(8, 8), (9, 64)])
def test_rows_of_one_sign_take_only_themselves_or_their_tile_off_the_fp8_cores(hopper, rows, unfolded):
    x, w = by_block(normal(12, 1024, device=hopper).abs(), [0, 0, 0, -3]), normal(1024, 1024, device=hopper)
    w[:rows] = w[:rows].abs()
    assert share(encode(x, "fp8"), encode(w, "fp4")) == 1 - unfolded / 1024


OUTLIERS = [0, 8, 9, 63, 64, 77, 130, 199]  # both rows of one thread, either of them alone, and the tiles' edges


def with_outlier_rows(*batch, m, k, device, format="fp4"):
    """In the last matrix. Their large weights meet zeros, so folding would flush all the weights that count."""
    x, w = normal(*batch[:-1], m, k, device=device), normal(*batch, 200, k, device=device, seed=1)
    x[..., :32], w.view(-1, 200, k)[-1, OUTLIERS, 7] = 0, 2.0**20
    return x, preshuffle(quantize_mx(w, format))


@pytest.mark.parametrize(
    ("k", "format", "config"),
    [
        (288, "fp4", SMALL),
        (1056, "fp8", GemmConfig(tile_m=32, tile_n=256)),
        (544, "fp6", GemmConfig(tile_m=24, stage_k=128, split_k=3)),
        (160, "fp4", GemmConfig(tile_m=256)),
        (32800, "fp4", GemmConfig(tile_m=40)),
    ],
    ids=["persistent", "two atoms", "split-K", "the largest tile", "long K"],
)
def test_a_few_outlier_rows_are_multiplied_apart_in_f32(hopper, poisoned, k, format, config):
    x, b = with_outlier_rows(2, m=37 if k < 10000 else 3, k=k, device=hopper, format=format)
    a, bias = quantize_mx(torch.stack([x.flip(0), x]), "fp8"), normal(1, 200, device=hopper)[0]
    out, reference = check(a, b, bias=bias, config=config), exactly(a) @ exactly(b).mT + bias
    assert_close(out[1, :, OUTLIERS], reference[1, :, OUTLIERS], 2e-6)
    found = explain_gemm(a, b, out_dtype=torch.float32, config=config)
    assert found.fp8_share == 392 / 400 and "8 of 400 rows of b (first in row 0 of matrix 1)" in found.reason


def test_outlier_rows_of_an_expert_with_an_activation_and_a_hostile_token(hopper, poisoned):
    x, b = with_outlier_rows(3, m=100, k=288, device=hopper)
    offsets = torch.tensor([13, 21, 97], device=hopper)
    options = {"bias": normal(3, 200, device=hopper), "activation": GPT_OSS, "config": SMALL}
    check_grouped(quantize_mx(x / 16, "fp6"), b, offsets, **options)
    x[70, 40] = 2.0**80
    check_grouped(quantize_mx(x, "fp8"), b, offsets, config=SMALL)


@pytest.mark.parametrize(("tokens", "row", "unfolded"), [(-40, 90, 1), (-40, 120, 64), (40, -120, 1)])
def test_an_outlier_row_near_the_ends_of_f32(hopper, tokens, row, unfolded):
    """The sizes are powers of two. A product that would overflow in the token's units keeps its tile in bf16."""
    x, w = normal(12, 256, device=hopper) * 2.0**tokens, normal(256, 256, device=hopper)
    w[70] *= 2.0**row
    assert share(encode(x, "fp8"), encode(w, "fp4")) == 1 - unfolded / 256


def test_blocks_of_zeros_may_have_any_scale(hopper):
    for format in ("fp4", "fp8"):
        a, b = operands(12, 200, 256, format, format, device=hopper)
        for x in (a, b):
            x.data.view(*x.scales.shape, -1)[:, 2:4] = 0
            x.scales[:, 2], x.scales[:, 3] = 254, 1
        assert share(a, b) == 1


def test_weights_that_the_first_release_exported_run_in_bf16(hopper):
    """Their third tensor held something else, and they had no more."""
    a, b = operands(12, 200, 256, "fp8", device=hopper)
    tiles, factors, *_ = preshuffle(b)._tensors
    tensors = [tiles, torch.ones_like(factors), torch.ones(128, dtype=torch.uint8, device=hopper)]
    options = None, torch.float32, None, False, repr(dataclasses.astuple(SMALL))
    out = torch.ops.prebuilt_kernels.launch_gemm(a.data, a.scales, "fp8", tensors, "packed", b.shape, "fp4", *options)
    assert_within_bound(out, exactly(a) @ exactly(b).T)


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A machine with no network needs the result of `python -m benchmarks capture`."""
    pytest.importorskip("transformers")
    return capture.load(capture.PATH if capture.PATH.exists() else tmp_path_factory.mktemp("real") / "layers", "cpu")


def test_real_layers(hopper, layers):
    """On the CPU, only the first token and those with the largest outliers, and fewer formats."""
    assert len(layers) == 9
    for name, (x, w) in layers.items():
        if hopper == "cpu":
            x = x[[0, *(x.abs().amax(1) / x.abs().median(1).values).topk(15).indices.tolist()]]
        for a, b in [("fp8", "fp4")] + [("fp4", "fp4"), ("fp6", "fp4"), ("fp8", "fp8")] * (hopper == "cuda"):
            operands = quantize_mx(x.to(hopper), a), preshuffle(quantize_mx(w.to(hopper), b))
            _, bf16 = (share(*operands, dtype) for dtype in OUTPUTS)
            assert bf16 == 1 or name not in capture.KINDS


def test_real_layers_fold_whole_at_the_benchmarks_size(hopper, layers):
    for name in capture.KINDS:
        x, w = (
            t.to(hopper)
            for t in layers[name].stretched(*((512, 8192, 8192) if hopper == "cuda" else (512, 4096, 1536)))
        )
        b = preshuffle(quantize_mx(w, "fp4"))
        for format in ("fp4", "fp6", "fp8"):
            assert explain_gemm(x, b, a_dtype=format).fp8_share == 1
            if hopper == "cuda":
                assert [share(quantize_mx(x, format), b, dtype, None) for dtype in OUTPUTS] == [1, 1]
