"""``load_model`` and ``quantize_model``."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence

import torch
from torch.types import Device
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from .._tensors import check_device
from . import _attention
from ._decoder import forward
from ._formats import check_declared
from ._graph import get_compiled_call
from ._joined import GATE_UP, QKV, join
from ._layers import Method, Recipe, convert, replace
from ._quantizer import MXConfig, MXQuantizer
from ._saving import declare
from ._summary import summary

_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_REFUSED = {
    "device_map": "the model goes to one device, which is device=",
    "distributed_config": "the model goes to one device, which is device=",
    "tp_plan": "the model goes to one device, which is device=",
    "quantization_config": "the format is the checkpoint's, or weights=",
    "gguf_file": "GGUF is not among the formats that it reads",
    "output_loading_info": "it raises if a tensor is missing",
}


def load_model(
    name_or_path: str | os.PathLike[str],
    *,
    weights: str | None = None,
    a_dtype: str | None = None,
    device: Device = None,
    rounding: str = "floor",
    skip: Sequence[str] = ("lm_head",),
    **from_pretrained_keywords: object,
) -> PreTrainedModel:
    """A causal language model on the prebuilt kernels, loaded a layer at a time. It prints what it replaced.

    The bytes of an MX checkpoint are taken as they are: gpt-oss's, compressed-tensors', torchao's or Quark's.

    Args:
        name_or_path: a name on the hub, or a folder.
        weights: ``"fp4"``, ``"fp6"`` or ``"fp8"``, for the weights that are not quantised yet. By default they stay so.
        a_dtype, rounding, skip: as in :func:`quantize_model`.
        device: by default the current GPU, or the CPU if there is none.
        from_pretrained_keywords: for transformers, such as ``dtype``, ``revision`` or ``token``. An
            ``attn_implementation`` takes the place of our attention.

    Returns:
        A model of transformers' own class, on ``device``.

    Raises:
        ValueError: naming a format that is not MX, a tensor that is missing or misshapen, or a file that is cut off.
        TypeError: if ``skip`` is not a sequence of names.
        OSError: if there is no such model, or one of its files is missing.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> tiny = LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> LlamaForCausalLM(tiny).save_pretrained("tiny")
        >>> model = load_model("tiny", weights="fp4", device="cpu")  # or a name, such as "Qwen/Qwen3-8B"
        On prebuilt_kernels:
          7 MXLinear in fp4: ...
    """
    recipe, keywords = Recipe.checked(weights, a_dtype, rounding, skip), from_pretrained_keywords
    for name in keywords.keys() & _REFUSED:
        raise ValueError(f"load_model does not take {name}: {_REFUSED[name]}")
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    check_device("the model", device)

    hub = {name: keywords.pop(name) for name in _HUB if name in keywords}
    ours = {name: keywords.pop(name) for name in ("dtype", "attn_implementation") if name in keywords}
    config = keywords.pop("config", None)
    if config is None:
        config, keywords = AutoConfig.from_pretrained(name_or_path, return_unused_kwargs=True, **hub, **keywords)
        keywords.pop("name_or_path", None)
    config = copy.deepcopy(config)
    note = check_declared(vars(config).pop("quantization_config", None))
    model, report = AutoModelForCausalLM.from_pretrained(
        name_or_path,
        config=config,
        quantization_config=MXConfig(recipe),
        output_loading_info=True,
        **({"use_kernels": False} | hub | ours | keywords),
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name_or_path} lacks {', '.join(missing)}")
    model.hf_quantizer.load_layers(model, device)
    return _finish(model.to(device), recipe, "attn_implementation" not in ours, None if a_dtype else note)


def quantize_model(
    model: PreTrainedModel,
    weights: str = "fp4",
    *,
    a_dtype: str | None = None,
    rounding: str = "floor",
    skip: Sequence[str] = ("lm_head",),
) -> PreTrainedModel:
    """Put a model's Linear layers, experts, norms and attention on the prebuilt kernels, in place.

    It prints what it replaced, and what it left to transformers.

    Args:
        model: a model from transformers.
        weights: ``"fp4"``, ``"fp6"`` or ``"fp8"``.
        a_dtype: the format to quantise the inputs of the MX layers to, as in :func:`~prebuilt_kernels.launch_gemm`.
        rounding: as in :func:`~prebuilt_kernels.quantize_mx`.
        skip: modules whose weights stay as they are. Each is a part of a name between dots, such as ``"lm_head"``,
            ``"self_attn"`` or ``"layers.0.mlp"``, and may hold a ``*``.

    Returns:
        ``model`` itself.

    Raises:
        TypeError, ValueError: naming the argument, before the model is changed.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> tiny = LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> model = quantize_model(LlamaForCausalLM(tiny), "fp4", skip=("lm_head", "self_attn"))
        On prebuilt_kernels:
          3 MXLinear in fp4: gate_proj, up_proj, down_proj
        ...
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    recipe = Recipe.checked(weights, a_dtype, rounding, skip)
    recipe.check_skip(model)
    if not isinstance(getattr(model, "hf_quantizer", None), MXQuantizer | None):
        raise ValueError("model is quantised by another library: read an MX checkpoint with load_model")
    if hasattr(model, "peft_config"):
        raise ValueError("model has adapters: quantise it first, and then add them")
    if any(x.is_meta for x in model.parameters()):
        raise ValueError("model has weights on the meta device: load_model quantises while it loads")
    model.hf_quantizer = MXQuantizer(MXConfig(recipe))
    return _finish(model, recipe, True, None)


def _finish(model: PreTrainedModel, recipe: Recipe, attention: bool, note: str | None) -> PreTrainedModel:
    for name in dict.fromkeys(key.rpartition(".")[0] for key, _ in model.named_parameters(remove_duplicate=False)):
        if (layer := convert(name, model.get_submodule(name), recipe)) is not None:
            replace(model, name, layer)
    why_not = _attention.obstacle(model) if attention else "attn_implementation was given"
    if why_not is None:
        model.set_attn_implementation(_attention.NAME)
        _fuse(model)
    declare(model)
    print(summary(model, recipe, why_not, note))
    return model


def _fuse(model: PreTrainedModel) -> None:
    decoder = model.base_model
    for layer in decoder.layers:
        join(layer.self_attn, QKV)
        join(layer.mlp, GATE_UP)
    vars(decoder).setdefault("forward", Method(forward, decoder))
    model.get_compiled_call = Method(get_compiled_call, model)
