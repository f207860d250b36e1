"""``python -m prebuilt_kernels.hf quantize MODEL OUT``: write an MX checkpoint, and say what that costs in quality."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, PreTrainedModel

from ..mx._api import ROUNDINGS
from ..mx._formats import FORMATS
from ._api import load_model, quantize_model

_CONTEXT = 2048  # a longer text is scored in pieces of so many tokens


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m prebuilt_kernels.hf")
    about = "write an MX checkpoint, and print its size and its perplexity before and after"
    command = parser.add_subparsers(required=True).add_parser("quantize", help=about, description=about)
    command.add_argument("model", help="a name on the hub, or a folder")
    command.add_argument("out", type=Path, help="a new or empty folder")
    command.add_argument("--weights", choices=FORMATS, default="fp4", help="default: fp4")
    command.add_argument("--rounding", choices=ROUNDINGS, default="floor", help="default: floor")
    command.add_argument("--skip", nargs="*", default=["lm_head"], help="modules to leave plain; default: lm_head")
    command.add_argument("--text", type=Path, help="a UTF-8 file to score; default: a part of Python's manual")
    command.add_argument(
        "--tokens", type=int, default=256, help="to score; default: 256. With 0 the plain model is never held whole"
    )
    command.add_argument("--device", help="default: the GPU, if there is one")
    return parser


def _text(path: Path | None) -> str:
    try:
        return path.read_text("utf-8-sig") if path else topics["execmodel"]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not in UTF-8: {error}") from None


@torch.no_grad()
def _perplexity(model: PreTrainedModel, tokens: torch.Tensor) -> float:
    context = min(_CONTEXT, getattr(model.config, "max_position_embeddings", _CONTEXT))
    losses = [
        torch.nn.functional.cross_entropy(model(inputs[None]).logits[0].float(), targets, reduction="none")
        for inputs, targets in zip(*(x.to(model.device).split(context) for x in (tokens[:-1], tokens[1:])), strict=True)
    ]
    return torch.cat(losses).mean().exp().item()


def _quantize(options: argparse.Namespace) -> None:
    if options.out.exists() and any(options.out.iterdir()):
        raise ValueError(f"{options.out} is not empty")
    tokenizer, recipe = (
        AutoTokenizer.from_pretrained(options.model),
        {"rounding": options.rounding, "skip": options.skip},
    )
    if options.tokens:
        tokens = torch.tensor(tokenizer.encode(_text(options.text), verbose=False)[: max(options.tokens, 0)])
        if len(tokens) < 2:
            raise ValueError(f"a perplexity needs two tokens or more, got {len(tokens)}")
        model = load_model(options.model, device=options.device, **recipe)
        size, before = model.get_memory_footprint(), _perplexity(model, tokens)
        print(f"Before: {size / 1e6:.1f} MB, and a perplexity of {before:.2f} on {len(tokens)} tokens.")
        score = f", and a perplexity of {_perplexity(quantize_model(model, options.weights, **recipe), tokens):.2f}"
    else:
        model, score = load_model(options.model, weights=options.weights, device=options.device, **recipe), ""
    model.save_pretrained(options.out, max_shard_size="5GB")
    tokenizer.save_pretrained(options.out)
    size = sum(path.stat().st_size for path in options.out.glob("*.safetensors"))
    print(f"After: {size / 1e6:.1f} MB in {options.out}{score}.")


def main(arguments: list[str] | None = None) -> None:
    try:
        _quantize(_parser().parse_args(arguments))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
