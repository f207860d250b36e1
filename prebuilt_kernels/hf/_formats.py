"""Whether the ``quantization_config`` of a checkpoint declares MX weights, which its tensors alone may not tell."""

from __future__ import annotations

from typing import Any, NoReturn

from ..mx._formats import BLOCK

Json = dict[str, Any]


def refuse(what: str) -> NoReturn:
    raise ValueError(f"this checkpoint has {what}, but load_model reads only MXFP4, MXFP6 (E2M3) and MXFP8 (E4M3)")


def check_declared(declared: Json | None) -> str | None:
    """Raise for any other format. The result is a remark for the summary, if activations are to be quantised too."""
    if not declared:
        return None
    method = declared.get("quant_method")
    if method not in _METHODS:
        refuse(f"the quant_method {method!r}")
    try:
        formats = " and ".join(sorted(_METHODS[method](declared)))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the quantization_config in config.json is not as {method} writes it: {error!r}") from error
    return (
        f"The checkpoint declares {formats} activations. They stay as they are without a_dtype=." if formats else None
    )


def _compressed_tensors(declared: Json) -> set[str]:
    activations = set()
    if declared.get("transform_config"):
        refuse("a transform_config, which rotates its weights")
    for group in declared.get("config_groups", {}).values():
        form, weights = group.get("format") or declared.get("format"), group.get("weights") or {}
        if form not in ("mxfp4-pack-quantized", "mxfp6-pack-quantized", "mxfp8-quantized"):
            refuse(f"compressed-tensors' format {form!r}")
        if (weights.get("type"), weights.get("group_size")) != ("float", BLOCK):
            refuse(f"{weights.get('type')} weights in groups of {weights.get('group_size')}")
        if inputs := group.get("input_activations"):
            activations.add(f"{'fp' if inputs['type'] == 'float' else 'int'}{inputs['num_bits']}")
    return activations


def _torchao(declared: Json) -> set[str]:
    """Each tensor has its own description, which is checked as it is read."""
    config = declared.get("quant_type", {}).get("default", {})
    if not config.get("_type", "").startswith(("MX", "FqnToConfig", "ModuleFqnToConfig")):
        refuse(f"torchao's {config.get('_type')}")
    dtype = config.get("_data", {}).get("activation_dtype")
    return {dtype["_data"] if isinstance(dtype, dict) else dtype} if dtype else set()


def _quark(declared: Json) -> set[str]:
    activations = set()
    if (form := declared.get("export", {}).get("weight_format")) != "real_quantized":
        refuse(f"Quark's weight_format {form!r}")
    overrides = [
        each for key in ("layer", "layer_type") for each in (declared.get(f"{key}_quant_config") or {}).values()
    ]
    for layer in (declared["global_quant_config"], *overrides):
        weight, inputs = layer.get("weight"), layer.get("input_tensors")
        if isinstance(weight, list):
            refuse("Quark's weights with two levels of scales, such as NVFP4")
        if weight and weight["dtype"] not in ("fp4", "fp6_e2m3", "fp8_e4m3"):
            refuse(f"Quark's dtype {weight['dtype']!r}")
        if weight and (weight.get("group_size"), weight.get("scale_format")) != (BLOCK, "e8m0"):
            refuse(f"Quark's {weight.get('scale_format')} scales for groups of {weight.get('group_size')}")
        if inputs:
            activations.add((inputs[0] if isinstance(inputs, list) else inputs)["dtype"])
    return activations


_METHODS = {"mxfp4": lambda _: set(), "compressed-tensors": _compressed_tensors, "torchao": _torchao, "quark": _quark}
