"""Each rank must dequantise its own file to what the same layout gives it of the plain model."""

import tempfile
from pathlib import Path

import pytest
import torch
from harness import ROOT, reshard, run, run_json
from models import as_integers, load, load_model, save_model
from quantisers import Awq, CompressedTensors, Fp8Blocks, Gptq, ModelOptNvfp4
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

LAYOUTS = ROOT / "config" / "layouts"
PRESETS = "FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W4A16 W4A16_ASYM W3A16 NVFP4A16 MXFP4A16 MXFP8A16"
FORMATS = {preset: CompressedTensors(preset) for preset in PRESETS.split()} | {
    "fp8": Fp8Blocks(),
    "modelopt": ModelOptNvfp4(),
    "awq": Awq(),
    "gptq2": Gptq(2),
    "gptq3": Gptq(3, desc_act=True),
    "gptq4": Gptq(4, desc_act=True),
    "gptq8": Gptq(8),
}
HIDDEN = 128


def plain_model(model_type="llama", inner=512, layers=1):
    """Four heads of 128, and two for keys and values."""
    torch.manual_seed(0)
    mlp = {"gate_proj": (inner, HIDDEN), "up_proj": (inner, HIDDEN), "down_proj": (HIDDEN, inner)}
    block = {
        "self_attn.q_proj": (512, HIDDEN),
        "self_attn.k_proj": (256, HIDDEN),
        "self_attn.v_proj": (256, HIDDEN),
        "self_attn.o_proj": (HIDDEN, 512),
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
    }
    config = {
        "model_type": model_type,
        "hidden_size": HIDDEN,
        "head_dim": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": layers,
        "tie_word_embeddings": False,
    }
    if model_type == "phi3":
        block = {name: shape for name, shape in block.items() if "_proj" not in name}
        block |= {"self_attn.qkv_proj": (1024, HIDDEN), "self_attn.o_proj": (HIDDEN, 512)}
        block |= {"mlp.gate_up_proj": (2 * inner, HIDDEN), "mlp.down_proj": (HIDDEN, inner)}
    elif model_type == "qwen3_moe":
        config["num_experts"] = 4
        block["mlp.gate"] = (4, HIDDEN)
        block |= {f"mlp.experts.{i}.{name}": mlp[name] for i in range(4) for name in mlp}
    elif model_type == "llama":
        block |= {f"mlp.{name}": shape for name, shape in mlp.items()}
    shapes = {"model.embed_tokens": (32, HIDDEN), "lm_head": (32, HIDDEN), "model.norm": (HIDDEN,)}
    shapes |= {f"model.layers.{i}.{name}": block[name] for i in range(layers) for name in block}
    # Scales that differ much from block to block make a wrong one show.
    return {f"{name}.weight": torch.randn(s).exp() - 1 for name, s in shapes.items()}, config


def quantise(tensors, form):
    result = {}
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            parts = form.quantise(tensor).items()
            result |= {name.removesuffix("weight") + suffix: part for suffix, part in parts}
        else:
            result[name] = tensor
    return result


def dequantise(tensors, form):
    result, layers = {}, {}
    for name, tensor in tensors.items():
        layer, _, suffix = name.rpartition(".")
        if suffix.startswith(("w13_", "w2_")):
            stack, _, suffix = suffix.partition("_")
            layers.setdefault(f"{layer}.{stack}_weight", {})[suffix] = tensor
        elif layer.endswith("_proj"):
            layers.setdefault(f"{layer}.weight", {})[suffix] = tensor
        else:
            result[name] = tensor
    for name, parts in layers.items():
        if parts.keys() <= {"g_idx", "weight_shape"}:
            continue  # A member of a fused layer keeps these under its own name.
        if name.endswith("_weight"):
            experts = zip(*parts.values(), strict=True)
            each = [form.dequantise(dict(zip(parts, one, strict=True))) for one in experts]
            result[name] = torch.stack(each)
        else:
            result[name] = form.dequantise(parts)
    return result


@pytest.fixture
def save(tmp_path):
    def save_in_new_folder(tensors, config):
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        return save_model(Path(tempfile.mkdtemp(dir=tmp_path)), tensors, config)

    return save_in_new_folder


def ranks_of(model, layout, *more, source=""):
    out = Path(tempfile.mkdtemp(dir=model.parent))
    reshard(model, source, layout, "--out", out, *more)
    return [load(file) for file in sorted(out.glob("rank-*"))]


def assert_same_bytes(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(as_integers(found[name]), as_integers(tensor)), name


@pytest.fixture
def check(save):
    def check_layout(stored, config, settings, decode, layout, source=""):
        model = save(stored, config | {"quantization_config": settings})
        found = ranks_of(model, layout, source=source)
        wanted = ranks_of(save(decode(stored), config), layout)
        assert len(found) == len(wanted) > 1
        for rank, plain in zip(found, wanted, strict=True):
            torch.testing.assert_close(decode(rank), plain, rtol=0, atol=0)
        return found

    return check_layout


@pytest.fixture
def check_format(check):
    def check_one(name, layout, source="", **model):
        form, (tensors, config) = FORMATS[name], plain_model(**model)
        stored = quantise(tensors, form)
        return check(stored, config, form.config, lambda t: dequantise(t, form), layout, source)

    return check_one


@pytest.mark.parametrize("name", FORMATS)
def test_ranks_dequantise_their_shards(check_format, name):
    check_format(name, "tp=4")


@pytest.mark.parametrize(("name", "inner"), [("fp8", 256), ("awq", 128), ("gptq8", 192)])
def test_a_shard_that_is_smaller_than_a_block_gets_its_scale(check_format, name, inner):
    check_format(name, "tp=4", inner=inner)


@pytest.mark.parametrize("name", ["fp8", "gptq3"])
def test_fused_projections_in_a_pipeline(check_format, name):
    check_format(name, "pp=2,tp=4", model_type="phi3", layers=2)


@pytest.mark.parametrize("name", ["fp8", "gptq4", "modelopt"])
def test_experts_take_their_scales_along(check_format, name):
    check_format(name, "ep=2,tp=2", source="fsdp=3", model_type="qwen3_moe")


@pytest.mark.parametrize("name", ["fp8", "awq", "gptq4", "W4A16_ASYM"])
def test_vllm_layouts_fuse_and_stack_scales(check_format, name):
    check_format(name, f"{LAYOUTS}/vllm-llama.json:tp=4")
    check_format(name, f"{LAYOUTS}/vllm-qwen-moe.json", model_type="qwen3_moe")


def test_a_layout_can_come_from_a_pipe(save):
    form, (tensors, config) = FORMATS["fp8"], plain_model()
    model = save(quantise(tensors, form), config | {"quantization_config": form.config})
    layout = LAYOUTS / "vllm-llama.json"
    piped = run_json("plan", model, "--to", "/dev/stdin", input=layout.read_text())
    assert piped["useful_bytes"] == run_json("plan", model, "--to", layout)["useful_bytes"]


def test_fused_layers_list_their_members_scales(save):
    form, (tensors, config) = FORMATS["modelopt"], plain_model("qwen3_moe")
    stored = quantise(tensors, form) | {"model.layers.0.self_attn.k_scale": torch.tensor(0.25)}
    rank = ranks_of(save(stored, config), f"{LAYOUTS}/vllm-qwen-moe.json")[1]
    attention, experts = "model.layers.0.self_attn", "model.layers.0.mlp.experts"
    assert rank[f"{attention}.k_scale"] == 0.25
    assert rank[f"{attention}.qkv_proj.weight_scale_2"].tolist() == [
        stored[f"{attention}.{member}_proj.weight_scale_2"] for member in "qkv"
    ]
    assert rank[f"{experts}.w13_input_scale"].tolist() == [
        stored[f"{experts}.{i}.{member}_proj.input_scale"]
        for i in (2, 3)
        for member in ("gate", "up")
    ]


def test_biases_go_with_fused_and_stacked_experts(save):
    tensors, config = plain_model("qwen3_moe")
    experts = "model.layers.0.mlp.experts"
    for name in [name for name in tensors if name.startswith(experts)]:
        tensors[name.replace(".weight", ".bias")] = torch.randn(len(tensors[name]))
    model = save(quantise(tensors, FORMATS["gptq4"]), config)
    rank = ranks_of(model, LAYOUTS / "vllm-qwen-moe.json")[1]
    wanted = torch.cat([tensors[f"{experts}.3.{member}_proj.bias"] for member in ("gate", "up")])
    assert torch.equal(rank[f"{experts}.w13_bias"][1], wanted)


def test_layers_with_different_activation_orders_are_not_fused(save):
    tensors, config = plain_model()
    stored = quantise(tensors, FORMATS["gptq4"])
    name = "model.layers.0.self_attn.v_proj.g_idx"
    model = save(stored | {name: stored[name].flip(0)}, config)
    result = run("plan", model, "--to", LAYOUTS / "vllm-llama.json")
    assert result.returncode == 2
    assert name in result.stderr and "differs" in result.stderr


def test_stacked_fp8_experts(check):
    form, (tensors, config) = FORMATS["fp8"], plain_model("qwen3_moe")
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name, shape in {"gate_up_proj": (4, 512, HIDDEN), "down_proj": (4, HIDDEN, 256)}.items():
        name = f"model.layers.0.mlp.experts.{name}"
        stored[name], stored[f"{name}_scale_inv"] = form.quantise(torch.randn(shape)).values()

    def decode(tensors):
        result = dict(tensors)
        for name in (name for name in tensors if f"{name}_scale_inv" in tensors):
            scale = result.pop(f"{name}_scale_inv")
            result[name] = form.dequantise({"weight": tensors[name], "weight_scale_inv": scale})
        return result

    check(stored, config, form.config, decode, "ep=2,tp=2")


def test_gpt_oss_blocks_are_cut_as_its_plain_experts_are(check):
    stored, config = plain_model("gpt_oss")
    for name, (outputs, inputs) in {
        "gate_up_proj": (128, HIDDEN),
        "down_proj": (HIDDEN, 64),
    }.items():
        name, groups = f"model.layers.0.mlp.experts.{name}", (4, outputs, inputs // 32)
        stored[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(120, 130, groups, dtype=torch.uint8)
        stored[f"{name}_bias"] = torch.randn(4, outputs)

    def decode(tensors):
        result = dict(tensors)
        for name in (name[: -len("_blocks")] for name in tensors if name.endswith("_blocks")):
            blocks, scales = result.pop(f"{name}_blocks"), result.pop(f"{name}_scales")
            result[name] = convert_moe_packed_tensors(blocks, scales)
        return result

    config["num_local_experts"] = 4
    check(stored, config, {"quant_method": "mxfp4"}, decode, "ep=2,tp=2")


@pytest.mark.parametrize("name", ["gptq4", "modelopt"])
def test_rank_files_give_the_first_bytes_again(save, tmp_path, name):
    form, (tensors, config) = FORMATS[name], plain_model("qwen3_moe")
    stored = quantise(tensors, form)
    model = save(stored, config | {"quantization_config": form.config})
    reshard(model, "", LAYOUTS / "vllm-qwen-moe.json", "--out", tmp_path / "fused")
    reshard(tmp_path / "fused", "", "tp=4", "--out", tmp_path / "cut")
    run_json("reshard", tmp_path / "cut", "--format", "hf", "--out", tmp_path / "whole")
    assert_same_bytes(load_model(tmp_path / "whole"), stored)


def test_a_cut_through_a_block_is_refused_but_may_be_a_source(save):
    form, (tensors, config) = FORMATS["fp8"], plain_model(inner=384)
    stored = quantise(tensors, form)
    model = save(stored, config | {"quantization_config": form.config})
    result = run("reshard", model, "--to", "tp=2")
    assert result.returncode == 2
    assert "mlp.down_proj.weight" in result.stderr and "are 1, 3, 6" in result.stderr
    (whole,) = ranks_of(model, "dp=1", source="tp=2")
    assert_same_bytes(whole, stored)


@pytest.mark.parametrize("name", ["FP8", "awq", "modelopt"])
def test_dtype_changes_only_what_is_not_quantised(save, name):
    tensors, config = plain_model()
    stored = quantise(tensors, FORMATS[name])
    (rank,) = ranks_of(save(stored, config), "dp=1", "--dtype", "bf16")
    wanted = {key: one if "_proj." in key else one.bfloat16() for key, one in stored.items()}
    assert_same_bytes(rank, wanted)


def test_bitsandbytes_is_refused_by_name_but_goes_through_a_pipeline(save):
    tensors, config = plain_model(layers=2)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        count = tensors[name].numel()
        tensors[name] = torch.randint(256, (count // 2, 1), dtype=torch.uint8)
        tensors[f"{name}.absmax"] = torch.rand(count // 64)
        tensors[f"{name}.quant_state.bitsandbytes__nf4"] = torch.ones(70, dtype=torch.uint8)
    model = save(tensors, config | {"quantization_config": {"quant_method": "bitsandbytes"}})
    for layout in "tp=2", LAYOUTS / "vllm-llama.json":
        result = run("plan", model, "--to", layout)
        assert result.returncode == 2
        assert "_proj.weight" in result.stderr and "with bitsandbytes" in result.stderr
    first, last = ranks_of(model, "pp=2")
    assert not any(".layers.0." in name for name in last)
    assert_same_bytes(first | last, tensors)
