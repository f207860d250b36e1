"""topk_softmax, fused_moe and MXExperts."""

import copy
import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from prebuilt_kernels import (
    GeGLU,
    GemmConfig,
    MXExperts,
    fused_moe,
    grouped_gemm,
    launch_gemm,
    preshuffle,
    topk_softmax,
)
from prebuilt_kernels._operator import DIRECT, forget_replays
from prebuilt_kernels.gemm import _parts, _product
from prebuilt_kernels.moe import _api
from prebuilt_kernels.moe._permute import permute
from tests.prebuilt_kernels.gemm_support import assert_close, normal
from tests.prebuilt_kernels.moe_support import GPT_OSS, check_layer, layer_reference, make_layer, random_routing
from tests.prebuilt_kernels.test_operators import compiled

E, H, INNER, T, K = 6, 96, 64, 7, 2


def tokens(count=T, device="cpu"):
    return normal(count, H, device=device).bfloat16()


def prepared(device="cpu"):
    layer = make_layer(E, H, INNER, device)
    return layer | {name: preshuffle(layer[name]) for name in ("gate_up", "down")}


def run(x, layer, ids, weights, **options):
    return fused_moe(x, topk_ids=ids, topk_weights=weights, activation=GPT_OSS, **layer, **options)


# The router


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (32, 4), (130, 8), (70, 70)])
def test_topk_softmax_with_many_ties(experts, k, renormalize, device):
    logits = (normal(experts, 9, device=device) * 2).round().bfloat16().T * 30  # strided, and with zeros of both signs
    weights, ids = topk_softmax(logits, k, renormalize=renormalize)
    values, order = (x[:, :k] for x in logits.double().sort(dim=1, descending=True, stable=True))
    assert torch.equal(ids, order.int())
    expected = values.softmax(1) if renormalize else logits.double().softmax(1).gather(1, order)
    torch.testing.assert_close(weights, expected.float(), rtol=1e-5, atol=1e-30)


def test_topk_softmax_of_logits_that_are_not_finite(device):
    logits = torch.tensor([[1, -torch.nan, 2], [-torch.inf, 1, -torch.inf], [0.5, -3, 1]], device=device).bfloat16()
    weights, ids = topk_softmax(logits.T.contiguous().T, 2)
    assert ids.tolist() == [[1, 2], [1, 0], [2, 0]]
    torch.testing.assert_close(weights, logits.float().gather(1, ids.long()).softmax(1), equal_nan=True)
    assert topk_softmax(logits[:0], 2)[1].shape == (0, 2)


# The layer


@pytest.mark.parametrize(("count", "experts", "k"), [(2, 1, 1), (171, 300, 3), (256, 2, 4), (2100, 5, 4)])
def test_the_sort_is_stable_and_skips_foreign_ids(count, experts, k, device):
    torch.manual_seed(0)
    ids = torch.randint(-1, experts + 1, (count, k), device=device)
    ids[0, 0], x = 2**32, torch.arange(count, device=device).float()[:, None].repeat(1, 4)
    rows, _, positions, groups = permute(x, ids, experts, True, DIRECT)
    is_ours = (ids >= 0) & (ids < experts)
    order = ids.where(is_ours, experts).flatten().argsort(stable=True)
    assert torch.equal(positions.long(), order.argsort().view(count, k).where(is_ours, -1))
    assert torch.equal(groups._index.long(), ids[is_ours].bincount(minlength=experts).cumsum(0))
    assert torch.equal(rows[: is_ours.sum()], x[order[: is_ours.sum()] // k])
    sources = permute(x, ids, experts, False, DIRECT).sources
    assert torch.equal(sources[: is_ours.sum()], order[: is_ours.sum()] // k)


ROUTINGS = {
    "random": lambda ids: ids,
    "all on one expert, twice": lambda ids: ids * 0 + 3,
    "skipped ids": lambda ids: ids * 3 - 4,
    "all skipped": lambda ids: ids + E,
}


@pytest.mark.parametrize("count", [1, T])
@pytest.mark.parametrize("change", ROUTINGS.values(), ids=ROUTINGS)
def test_a_layer(count, change, device):
    ids, weights = random_routing(count, E, K, device)
    ids = change(ids)
    check_layer(tokens(count, device), prepared(device), ids, weights.where((ids >= 0) & (ids < E), torch.nan))


def test_a_replay_follows_the_routing(device):
    x, layer = tokens(device=device), prepared(device)
    for seed in range(3):
        ids, weights = random_routing(T, E, K, device, seed)
        assert_close(run(x, layer, ids, weights), layer_reference(x, layer, ids, weights, GPT_OSS), 2e-3)


def test_quantised_inputs_plain_weights_and_a_strided_output_in_parts(device, monkeypatch):
    monkeypatch.setattr(_api, "ROWS_BYTES", 3 * K * (H + INNER) * 4)  # the last part has one token
    (ids, weights), x = random_routing(T, E, K, device), normal(H, T, device=device).T
    layer = make_layer(E, H, INNER, device, bias=False)
    check_layer(x, layer, ids.int(), weights.bfloat16(), activation=GeGLU(), a_dtype="fp8", bound=5e-4, pad=1)


@pytest.mark.parametrize("fold", [False, True])
def test_the_pass_that_quantises_gathers_as_a_copy_would(fold, hopper, monkeypatch):
    """With skipped ids, a token that does not fold, and a product that is cut in parts."""
    monkeypatch.setattr(_product, "choose", lambda *_: GemmConfig(tile_m=8, fold=fold))
    monkeypatch.setattr(_parts, "ACTIVATION_BYTES", 40 * 3 * 256)
    x, layer = normal(40, 256, device=hopper).bfloat16(), make_layer(3, 256, 128, hopper)
    (ids, weights), x[7, 0] = random_routing(40, 4, K, hopper), 2.0**60
    gathered = check_layer(x, layer, ids, weights, a_dtype="fp8", bound=2e-2)
    monkeypatch.setattr(_product.Gemm, "can_gather", lambda _: False)
    forget_replays()
    assert torch.equal(check_layer(x, layer, ids, weights, a_dtype="fp8", bound=2e-2), gathered)


def test_a_nan_stays_in_its_row(device):
    x, layer, routing = tokens(device=device), prepared(device), random_routing(T, E, K, device)
    expected = run(x, layer, *routing)
    x[2, 5], expected[2] = torch.nan, torch.nan
    torch.testing.assert_close(run(x, layer, *routing), expected, rtol=0, atol=0, equal_nan=True)


def test_no_tokens_and_no_slots():
    ids, weights = random_routing(T, E, K)
    assert run(tokens()[:0], prepared(), ids[:0], weights[:0]).shape == (0, H)
    assert not run(tokens(), prepared(), ids[:, :0], weights[:, :0], out=tokens()).any()


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "a_dtype"), [(1, None), (16, None), (1024, None), (1024, "fp8")])
def test_one_graph_serves_any_routing_of_a_gpt_oss_layer(count, a_dtype):
    layer, x = make_layer(32, 2880, 2880, "cuda"), normal(count, 2880, device="cuda").bfloat16()
    ready = layer | {name: preshuffle(layer[name]) for name in ("gate_up", "down")}
    logits, graph = normal(count, 32, device="cuda"), torch.cuda.CUDAGraph()
    run(x, ready, *reversed(topk_softmax(logits, 4)), a_dtype=a_dtype)
    with torch.cuda.graph(graph):
        weights, ids = topk_softmax(logits, 4)
        out = run(x, ready, ids, weights, a_dtype=a_dtype)
    for seed in (1, 2):
        logits.copy_(normal(count, 32, device="cuda", seed=seed))[:, 5] += 2 * seed
        graph.replay()
        assert_close(out, layer_reference(x, layer, ids, weights, GPT_OSS, a_dtype), 1e-2 if a_dtype else 2e-3)


# As operators


def test_they_compile_and_count_their_flops(device):
    torch.compiler.reset()
    layer, offsets = prepared(device), torch.arange(1, E + 1, device=device)

    def model(x):
        weights, ids = topk_softmax(x[:, :E], K)
        grouped = grouped_gemm(x, layer["gate_up"], offsets, bias=layer["gate_up_bias"], activation=GPT_OSS)
        return run(x, layer, ids, weights), grouped

    x = tokens(device=device)
    torch.testing.assert_close(compiled(model, device)(x), model(x), rtol=0, atol=0)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() == T * H * INNER * (6 * K + 4)


def test_vmap_joins_the_tokens():
    x, layer, routing = tokens(6), prepared(), random_routing(6, E, K)
    mapped = torch.vmap(lambda *rows: run(rows[0], layer, *rows[1:]))(*(y.unflatten(0, (2, 3)) for y in (x, *routing)))
    assert torch.equal(mapped.flatten(0, 1), run(x, layer, *routing))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, layer: run(x, layer, *random_routing(T, E, K)), "fused_moe has no gradient"),
        (lambda x, layer: topk_softmax(x, K)[0], "topk_softmax has no gradient"),
        (
            lambda x, layer: grouped_gemm(x, layer["gate_up"], torch.arange(E), activation=GPT_OSS),
            "grouped_gemm has no",
        ),
        (lambda x, layer: launch_gemm(x, layer["gate_up"], activation=GPT_OSS), "no gradient with an activation"),
    ],
)
def test_a_backward_pass_raises(call, message):
    x = tokens().requires_grad_()
    with pytest.raises(RuntimeError, match=message):
        (call(x, prepared()).sum() + x.sum()).backward()


# The module


def test_the_module_has_the_state_of_gpt_oss(device):
    layer, x, routing = make_layer(E, H, INNER, device), tokens(device=device), random_routing(T, E, K, device)
    module = MXExperts.from_mx(**layer, activation=GPT_OSS)
    expected = {}
    for name, blocks in (("gate_up", H // 32), ("down", INNER // 32)):
        parts = layer[name].data.unflatten(2, (blocks, 16)), layer[name].scales, layer[f"{name}_bias"]
        expected |= dict(zip((f"{name}_proj_{key}" for key in ("blocks", "scales", "bias")), parts, strict=True))
    torch.testing.assert_close(dict(module.state_dict()), expected, rtol=0, atol=0)

    fresh, meta = (MXExperts(E, H, INNER, device=place, activation=GPT_OSS) for place in (device, "meta"))
    assert not fresh(x, *routing).any()
    fresh.load_state_dict(expected)
    meta.load_state_dict(expected, assign=True)
    for each in (module, fresh, meta, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(each(x, *routing), run(x, prepared(device), *routing))
    assert module(x.float(), *routing).dtype == torch.float32


@pytest.mark.parametrize("activation", [GPT_OSS, GeGLU()])
def test_the_module_has_gradients(device, activation):
    layer, x = make_layer(E, H, INNER, device), tokens(device=device)
    ids, weights = random_routing(T, E, K, device)
    ids[0, 0], ids[1, 1] = -1, E
    module = MXExperts.from_mx(**layer, activation=activation).requires_grad_()
    inputs = x.requires_grad_(), weights.requires_grad_(), module.gate_up_proj_bias, module.down_proj_bias
    y, dy = module(x, ids, weights), normal(T, H, seed=3, device=device).bfloat16()
    assert_close(y.detach(), layer_reference(x.detach(), layer, ids, weights.detach(), activation), 4e-3)

    gate_up = torch.einsum("th,enh->ten", x.double(), layer["gate_up"].dequantize(torch.float64)) + inputs[2]
    gate, up = gate_up[..., ::2], gate_up[..., 1::2]
    h = torch.nn.functional.gelu(gate, approximate="tanh") * up
    if activation is GPT_OSS:
        h = gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)
    each = torch.einsum("tei,ehi->teh", h, layer["down"].dequantize(torch.float64)) + inputs[3]
    shares = ((ids[..., None] == torch.arange(E, device=device)) * weights[..., None]).sum(1)
    expected = torch.autograd.grad((shares[..., None] * each).sum(1), inputs, dy.double())
    for got, wanted in zip(torch.autograd.grad(y, inputs, dy), expected, strict=True):
        assert (got - wanted).norm() < 0.01 * wanted.norm()


def test_the_module_pads_sizes_that_are_no_multiples_of_32(device):
    """It equals a layer of the padded sizes whose further rows are zeros."""
    (hidden, inner), routing = (H - 20, INNER - 9), random_routing(T, E, K, device)
    whole = MXExperts.from_mx(**make_layer(E, H, INNER, device), activation=GPT_OSS)
    state = {key: x.clone() for key, x in whole.state_dict().items()}
    rows = {key: 2 * inner if key.startswith("gate_up") else hidden for key in state}
    for key, x in state.items():
        x[:, rows[key] :] = 0
    whole.load_state_dict(state)
    module, state = (
        MXExperts(E, hidden, inner, device=device, activation=GPT_OSS),
        {k: state[k][:, : rows[k]] for k in rows},
    )
    module.load_state_dict(state)
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)
    x = tokens(device=device)
    x[:, hidden:] = 0
    assert torch.equal(copy.deepcopy(module)(x[:, :hidden], *routing), whole(x, *routing)[:, :hidden])


def call(**changes):
    ids, weights = random_routing(T, E, K)
    return fused_moe(**{"x": tokens(), "topk_ids": ids, "topk_weights": weights} | make_layer(E, H, INNER) | changes)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: topk_softmax(tokens(), H + 1), ValueError, "k must be from 1 to the 96 experts"),
        (lambda: topk_softmax(tokens(), 2.0), TypeError, "k must be an int"),
        (lambda: topk_softmax(tokens()[None], 2), ValueError, r"logits must be \[T, E\]"),
        (lambda: call(x=tokens().float()), TypeError, "x, with no a_dtype, must be of"),
        (lambda: call(x=tokens()[:, :64]), ValueError, r"x must be \[T, H\] and gate_up"),
        (lambda: call(down=make_layer(E, H, 32)["down"]), ValueError, r"down must be \[6, 96, 64\]"),
        (lambda: call(down=torch.ones(3)), TypeError, "down must be an MXTensor"),
        (lambda: call(topk_ids=torch.ones(T, K)), TypeError, "topk_ids must be of"),
        (lambda: call(topk_weights=torch.ones(T, 3)), ValueError, "topk_weights must have the shape"),
        (lambda: call(down_bias=torch.ones(H)), ValueError, "down_bias must have the shape"),
        (lambda: call(activation=None), TypeError, "activation must be"),
        (lambda: call(x=(x := tokens()), out=x), ValueError, "out must not share memory"),
        (lambda: MXExperts(E, 40, 32, device="meta")(tokens(), None, None), ValueError, r"x must be \[T, 40\]"),
        (
            lambda: MXExperts.from_mx(*[make_layer(E, H, INNER)["down"]] * 2),
            ValueError,
            r"gate_up must be \[E, 2I, H\]",
        ),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
