"""A Llama on the prebuilt GEMM, RMSNorm and decode attention. Rotary embeddings and the gate are left to torch."""

from typing import NamedTuple

import torch

from prebuilt_kernels import MXLinear, decode_attention, fused_add_rmsnorm, quantize_mx


class Sizes(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: MXLinear
    output: MXLinear
    mlp_norm: torch.Tensor
    gate_up: MXLinear
    down: MXLinear


class Llama:
    """``state`` has Hugging Face's names. ``rotary`` is the cosines and the sines, each ``[positions, head_dim]``."""

    def __init__(self, sizes, state, rotary, weight_dtype="fp4"):
        self.sizes, self.weight_dtype = sizes, weight_dtype
        self.embedding, self.last_norm = state["model.embed_tokens.weight"], state["model.norm.weight"]
        self.layers = [self._layer(state, f"model.layers.{i}") for i in range(sizes.layers)]
        self.head = self.linear(state["lm_head.weight"])
        self.cos, sin = (x.to(self.embedding) for x in rotary)
        self.sin = torch.cat([-sin[:, : sizes.head_dim // 2], sin[:, sizes.head_dim // 2 :]], -1)

    def _layer(self, state, prefix):
        def joined(*names):
            return self.linear(torch.cat([state[f"{prefix}.{name}_proj.weight"] for name in names]))

        return Layer(
            state[f"{prefix}.input_layernorm.weight"],
            joined("self_attn.q", "self_attn.k", "self_attn.v"),
            joined("self_attn.o"),
            state[f"{prefix}.post_attention_layernorm.weight"],
            joined("mlp.gate", "mlp.up"),
            joined("mlp.down"),
        )

    def linear(self, weight):
        return MXLinear.from_mx(quantize_mx(weight, self.weight_dtype))

    def add_and_normalize(self, x, residual, weight):
        return fused_add_rmsnorm(x, residual, weight, self.sizes.eps)

    def attend(self, q, keys, values, requests, lengths):
        """Each token is a request of its own, whose one page is its sequence's cache. So a prompt takes one call."""
        return decode_attention(q, keys, values, lengths, block_table=requests[:, None])

    def new_cache(self, batch, length):
        sizes = self.sizes
        return self.embedding.new_zeros(sizes.layers, 2, batch, length, sizes.kv_heads, sizes.head_dim)

    def __call__(self, tokens, requests, positions, cache):
        """The logits after each of ``tokens``. ``requests`` and ``positions``, both int32, say where they stand."""
        _, heads, kv_heads, head_dim, _ = self.sizes
        cos, sin, lengths = self.cos[positions, None], self.sin[positions, None], positions + 1
        slots = requests.long() * cache.shape[3] + positions
        x = self.embedding[tokens]
        residual = torch.zeros_like(x)
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            x, residual = self.add_and_normalize(x, residual, layer.attention_norm)
            qk, v = layer.qkv(x).unflatten(1, (-1, head_dim)).split([heads + kv_heads, kv_heads], 1)
            q, k = torch.addcmul(qk * cos, qk.roll(head_dim // 2, -1), sin).split([heads, kv_heads], 1)
            keys.flatten(0, 1).index_copy_(0, slots, k)
            values.flatten(0, 1).index_copy_(0, slots, v)
            x = layer.output(self.attend(q, keys, values, requests, lengths).flatten(1))
            x, residual = self.add_and_normalize(x, residual, layer.mlp_norm)
            gate, up = layer.gate_up(x).chunk(2, -1)
            x = layer.down(torch.nn.functional.silu(gate) * up)
        return self.head(self.add_and_normalize(x, residual, self.last_norm)[0])
