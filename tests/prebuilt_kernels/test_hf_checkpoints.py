"""Reading and writing MX checkpoints. The libraries themselves wrote those in tests/data/mx-checkpoints."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from prebuilt_kernels import MXExperts, MXLinear, hf
from prebuilt_kernels.hf.__main__ import main
from tests.prebuilt_kernels.hf_support import VOCABULARY, assert_logits_match, batch, check_forward, dequantised, tiny

DATA = Path(__file__).parents[1] / "data" / "mx-checkpoints"
INPUTS = batch("xxxxxxxx", "...xxxxx")
Q = "model.layers.0.self_attn.q_proj"


def load(folder, **options):
    return hf.load_model(folder, device="cpu", **options)


def assert_same_state(got, expected):
    torch.testing.assert_close(dict(got.state_dict()), dict(expected.state_dict()), rtol=0, atol=0)


def edit(folder, tensors=lambda _: None, config=lambda _: None):
    with safetensors.safe_open(path := folder / "model.safetensors", "pt") as file:
        state, metadata = {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118
    tensors(state)
    safetensors.torch.save_file(state, path, metadata)
    settings = json.loads((folder / "config.json").read_text())
    config(settings.get("quantization_config"))
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("name", sorted(path.name for path in DATA.glob("*-fp?")))
def test_the_weights_are_those_that_the_library_means(name):
    folder, dtype = DATA / name, name[-3:]
    layers = [x for x in load(folder).modules() if isinstance(x, MXLinear)]
    assert [layer.weight_dtype for layer in layers] == [dtype] * 7
    values = torch.cat([layer.weight.unshuffle().dequantize().flatten() + 0.0 for layer in layers])
    assert hashlib.sha256(values.numpy().tobytes()).hexdigest() == (folder / "digest.txt").read_text().strip()


def test_mxfp8_as_quark_declares_it(tmp_path):
    """Quark 0.13 exports no MXFP8. These tensors have the names and the types that its other formats imply."""
    quark = json.loads((DATA / "quark-fp4" / "config.json").read_text())["quantization_config"]
    quark["global_quant_config"]["weight"]["dtype"] = "fp8_e4m3"
    folder = shutil.copytree(source := DATA / "compressed-tensors-fp8", tmp_path / "quark")
    edit(folder, config=lambda config: (config.clear(), config.update(quark)))
    assert_same_state(load(folder), load(source))
    edit(folder, config=lambda config: config["global_quant_config"]["weight"].update(dtype="fp8_e5m2"))
    with pytest.raises(ValueError, match="fp8_e5m2"):
        load(folder)


def test_declared_activations_are_mentioned_and_not_applied(capsys):
    assert load(DATA / "compressed-tensors-fp4").get_submodule(Q).a_dtype is None
    assert "declares fp4 activations" in capsys.readouterr().out
    assert load(DATA / "compressed-tensors-fp4", a_dtype="fp4").get_submodule(Q).a_dtype == "fp4"
    assert "declares" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "dtype", "skip"),
    [
        ("llama", "fp6", ["lm_head"]), ("llama", "fp4", []), ("qwen2", "fp8", ["lm_head", "layers.1"]),
        ("qwen3_moe", "fp4", ["lm_head"]), ("mixtral", "fp6", ["lm_head"]), ("mixtral", "fp4", ["layers.0"]),
        ("gpt_oss", "fp8", ["lm_head"]),
    ],
)  # fmt: skip
def test_quantising_while_loading_and_a_round_trip_in_shards(family, dtype, skip, tmp_path):
    original = tiny(family)
    original.save_pretrained(tmp_path / "plain", max_shard_size="100KB")
    loaded = load(tmp_path / "plain", weights=dtype, skip=skip)
    expected = hf.quantize_model(original, dtype, skip=skip)
    assert_same_state(loaded, expected)
    for name, model in (("loaded", loaded), ("converted", expected)):
        model.save_pretrained(tmp_path / name, max_shard_size="20KB")
        again = load(tmp_path / name)
        assert_same_state(again, expected)
        assert again.config.quantization_config["quant_method"] == "compressed-tensors"
        is_tied = again.lm_head.weight is again.model.embed_tokens.weight
        assert is_tied == again.config.tie_word_embeddings == (family == "llama" and bool(skip))


@pytest.mark.parametrize("dtype", ["fp4", "fp6", "fp8"])
def test_what_is_saved_is_what_compressed_tensors_saves(dtype, tmp_path):
    load(source := DATA / f"compressed-tensors-{dtype}").save_pretrained(tmp_path)
    ours, theirs = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (tmp_path, source))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_gpt_oss_is_saved_in_its_own_format_which_transformers_reads(tmp_path):
    pytest.importorskip("accelerate")
    hf.quantize_model(tiny("gpt_oss"), skip=["lm_head", "self_attn"]).save_pretrained(tmp_path)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).float()
    model = load(tmp_path)
    assert isinstance(model.model.layers[0].mlp.experts, MXExperts) and type(model.get_submodule(Q)) is torch.nn.Linear
    check_forward(model, theirs, INPUTS)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "skip"), [("qwen2", ["lm_head"]), ("gpt_oss", ["lm_head", "self_attn"])])
def test_loading_to_a_gpu_saving_from_it_and_moving(family, skip, tmp_path):
    tiny(family).save_pretrained(tmp_path / "plain")
    model = hf.load_model(tmp_path / "plain", weights="fp4", skip=skip)
    assert model.device.type == "cuda"
    model.save_pretrained(tmp_path / "saved")
    with torch.no_grad():
        expected = load(tmp_path / "saved")(INPUTS["input_ids"][:1]).logits.float()
        for device in ("cuda", "cpu"):
            assert_logits_match(model.to(device)(INPUTS["input_ids"][:1].to(device)).logits.cpu(), expected)


def test_weights_quantises_what_is_still_plain(tmp_path):
    hf.quantize_model(tiny("gpt_oss"), skip=["lm_head", "self_attn"]).save_pretrained(tmp_path / "experts")
    check_forward(load(tmp_path / "experts", weights="fp4"), dequantised(tiny("gpt_oss")), INPUTS)
    mixed = load(tmp_path / "experts", weights="fp8")
    assert (mixed.model.layers[0].mlp.experts.weight_dtype, mixed.get_submodule(Q).weight_dtype) == ("fp4", "fp8")
    with pytest.warns(UserWarning, match="transformers would give it random experts"):
        mixed.save_pretrained(tmp_path / "mixed")
    assert_same_state(load(tmp_path / "mixed"), mixed)


def test_experts_that_are_split_as_quark_splits_them(tmp_path):
    def split(state):
        for key in [key for key in state if ".experts." in key]:
            layer, matrix, part = re.fullmatch(r"(.*)\.(\w+_proj)_(\w+)", key).groups()
            part = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}[part]
            for expert, x in enumerate(state.pop(key)):
                state[f"{layer}.{expert}.{matrix}.{part}"] = (x.flatten(1) if part == "weight" else x).clone()

    (model := hf.quantize_model(tiny("gpt_oss"), skip=["lm_head", "self_attn"])).save_pretrained(tmp_path)
    quark = json.loads((DATA / "quark-fp4" / "config.json").read_text())["quantization_config"]
    edit(tmp_path, split, lambda config: config.update(quark))
    assert_same_state(load(tmp_path), model)


def test_keywords_reach_transformers(tmp_path, capsys):
    tiny("mistral").save_pretrained(tmp_path / "inner")
    model = load(tmp_path, subfolder="inner", dtype=torch.float16, sliding_window=3, attn_implementation="eager")
    assert (model.dtype, model.config.sliding_window, model.config._attn_implementation) == (torch.float16, 3, "eager")
    assert "(no weights= was given)" in capsys.readouterr().out
    model.save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again" / "config.json").read_text()


def group(config):
    return next(iter(config["config_groups"].values()))


@pytest.mark.parametrize(
    ("source", "change", "message"),
    [
        ("quark-fp4", {"config": lambda x: x.update(quant_method="awq")}, "quant_method 'awq'"),
        ("quark-fp6", {"config": lambda x: x["global_quant_config"]["weight"].update(dtype="fp6_e3m2")}, "fp6_e3m2"),
        ("quark-fp4", {"config": lambda x: x["global_quant_config"]["weight"].update(dtype="mx")}, "dtype 'mx'"),
        ("torchao-fp4", {"config": lambda x: x["quant_type"]["default"].update(_type="NVFP4Config")}, "NVFP4"),
        ("compressed-tensors-fp4", {"config": lambda x: group(x).update(format="nvfp4-pack-quantized")}, "nvfp4"),
        ("compressed-tensors-fp8", {"tensors": lambda x: x.pop(f"{Q}.weight_scale")}, f"lacks {Q}.weight_scale"),
        ("compressed-tensors-fp4", {"tensors": lambda x: x.pop(f"{Q}.weight_packed")}, f"lacks the weight of {Q}"),
        ("quark-fp4", {"tensors": lambda x: x.pop(f"{Q}.weight_scale")}, f"lacks {Q}.weight_scale"),
        ("quark-fp4", {"tensors": lambda x: x.pop("model.norm.weight")}, "lacks model.norm.weight"),
        ("quark-fp4", {"tensors": lambda x: x.update({f"{Q}.weight": x[f"{Q}.weight"][:8]})}, f"{Q} must be an MX"),
        ("quark-fp4", {"tensors": lambda x: x.update({f"{Q}.input_rotation": torch.ones(1)})}, "input_rotation"),
        (
            "compressed-tensors-fp8",
            {"tensors": lambda x: x.update({"model.embed_tokens.weight_scale": torch.ones(8, 1).byte()})},
            "embed_tokens.weight_scale is quantised, but no MX layer",
        ),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(source, change, message, tmp_path):
    edit(folder := shutil.copytree(DATA / source, tmp_path / source), **change)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_file_that_is_cut_off_or_missing_is_named(tmp_path):
    load(DATA / "quark-fp4").save_pretrained(tmp_path, max_shard_size="5KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{shard.name} is cut off"):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "key"),
    [("compressed-tensors", "config_groups"), ("quark", "global_quant_config"), ("torchao", "quant_type")],
)
def test_a_config_that_was_edited_wrongly(name, key, tmp_path):
    shutil.copytree(DATA / f"{name}-fp4", tmp_path, dirs_exist_ok=True)
    edit(tmp_path, config=lambda declared: declared.update({key: None}))
    with pytest.raises(ValueError, match=f"quantization_config in config.json is not as {name} writes it"):
        load(tmp_path)


def test_the_command(tmp_path, capsys):
    source, out, text = tmp_path / "plain", tmp_path / "out", tmp_path / "text.txt"
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    (model := tiny("llama")).save_pretrained(source)
    tokens = torch.arange(3, 20)[None]
    arguments = ["quantize", str(source), str(out), "--text", str(text), "--tokens", "17", "--device", "cpu"]
    text.write_text("3 4 5", "utf-16")
    with pytest.raises(SystemExit, match=r"text\.txt is not in UTF-8"):
        main(arguments)
    text.write_text("\r\n".join(map(str, range(3, 40))), "utf-8-sig")  # as on Windows: its mark is no token
    main(arguments)
    printed = re.findall(r"perplexity of (\d+\.\d+)", capsys.readouterr().out)
    expected = [each(tokens, labels=tokens).loss.exp().item() for each in (model, dequantised(model))]
    assert list(map(float, printed)) == pytest.approx(expected, rel=0.01)
    assert_same_state(load(out), hf.quantize_model(model))
    with pytest.raises(SystemExit, match="is not empty"):
        main(arguments)
