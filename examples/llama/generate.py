"""Generate text from a Hugging Face Llama with MX weights, on a GPU or slowly on the CPU. It needs transformers.

It then compares its logits with those of transformers' own model, in f32 and with the dequantised weights.
"""

import argparse
import sys
import time

import torch
import transformers
from model import Llama, Sizes

from prebuilt_kernels import quantize_mx

TOLERANCE = 0.05  # of the logits, norm-wise: the activations here are bf16


def convert(original, length, weight_dtype):
    """Our model for a bf16 ``LlamaForCausalLM``, with room for ``length`` tokens."""
    config = original.config
    if config.model_type != "llama" or config.hidden_act != "silu" or config.attention_bias or config.mlp_bias:
        raise ValueError(f"this takes Llamas with SiLU and no biases, which this {config.model_type} model is not")
    heads = config.num_attention_heads, config.num_key_value_heads
    sizes = Sizes(config.num_hidden_layers, *heads, config.head_dim, config.rms_norm_eps)
    positions = torch.arange(length, device=original.device)[None]
    cos, sin = original.model.rotary_emb(positions.float(), positions)
    return Llama(sizes, original.state_dict(), (cos[0], sin[0]), weight_dtype)


def generate(model, prompt, count):
    """Greedily: each of ``count`` new tokens, with the logits of the tokens that went in before it."""
    cache, tokens, seen = model.new_cache(1, len(prompt) + count), prompt, 0
    for _ in range(count):
        positions = torch.arange(seen, seen + len(tokens), dtype=torch.int32, device=tokens.device)
        logits = model(tokens, torch.zeros_like(positions), positions, cache)
        tokens, seen = logits[-1:].argmax(-1), seen + len(tokens)
        yield tokens, logits


def dequantize(original, weight_dtype):
    """Turn transformers' model into the reference."""
    for module in original.modules():
        if isinstance(module, torch.nn.Linear):  # a new parameter, so that an embedding that is tied to it stays
            module.weight = torch.nn.Parameter(quantize_mx(module.weight, weight_dtype).dequantize())
    return original.float()


def difference(reference, prompt, steps):
    """The norm-wise error in the logits of these steps of :func:`generate`."""
    tokens, logits = map(torch.cat, zip(*steps, strict=True))
    expected = reference(torch.cat([prompt, tokens[:-1]])[None]).logits[0]
    return ((logits - expected).norm() / expected.norm()).item()


def encode(tokenizer, text):
    if not tokenizer.chat_template:
        return tokenizer.encode(text)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
    return tokenizer.encode(chat, add_special_tokens=False)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--weights", choices=("fp4", "fp8"), default="fp4")
    parser.add_argument("--tokens", type=int, default=24, help="the most to generate")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    original = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    prompt = torch.tensor(encode(tokenizer, options.prompt), device=device)
    model = convert(original, len(prompt) + options.tokens, options.weights)

    steps, started = [], time.perf_counter()
    for token, logits in generate(model, prompt, options.tokens):
        steps.append((token, logits))
        if token.item() == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(token), end="", flush=True)
    print(f"\n\n{len(steps)} tokens on {device} in {time.perf_counter() - started:.0f} s, compiling included.")

    error = difference(dequantize(original, options.weights), prompt, steps)
    print(f"The logits are within {error:.1%} of transformers' in f32 with the same weights.")
    if not error < TOLERANCE:
        sys.exit(f"That is over {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
