"""Fused, stacked, tied and narrowed destinations against PyTorch."""

import json

import pytest
import torch
from harness import ROOT, reshard, run
from huggingface_hub import snapshot_download
from models import (
    as_integers,
    llama_tensors,
    load,
    load_model,
    moe_tensors,
    save_model,
    write_layout,
)
from safetensors import safe_open

LLAMA = ROOT / "config/layouts/vllm-llama.json"
MOE = ROOT / "config/layouts/vllm-qwen-moe.json"
CONFIG = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
TRANSPORTS = ["shm", "tcp", "verbs"]


def as_vllm_holds(model, config, tp, ranks, rank):
    at = rank % tp
    kv_shards = min(tp, config["num_key_value_heads"])
    own = {}
    for name, tensor in model.items():
        stem, _, kind = name.rpartition(".")
        block, _, part = stem.rpartition(".")

        def rows(other, shards=tp, block=block, kind=kind):
            return model[f"{block}.{other}.{kind}"].chunk(shards)[at * shards // tp]

        if name.endswith("experts.0.gate_proj.weight"):
            experts = block.removesuffix(".0")
            mine = torch.arange(config["num_experts"]).chunk(ranks)[rank]
            gate, up, down = (
                torch.stack([model[f"{experts}.{i}.{one}_proj.weight"] for i in mine])
                for one in ("gate", "up", "down")
            )
            own[f"{experts}.w13_weight"] = torch.cat([gate, up], 1)
            own[f"{experts}.w2_weight"] = down
        elif ".experts." in name or part in ("k_proj", "v_proj", "up_proj"):
            continue
        elif part == "q_proj":
            heads = [rows("q_proj"), rows("k_proj", kv_shards), rows("v_proj", kv_shards)]
            own[f"{block}.qkv_proj.{kind}"] = torch.cat(heads)
        elif part == "gate_proj":
            own[f"{block}.gate_up_proj.{kind}"] = torch.cat([rows("gate_proj"), rows("up_proj")])
        elif part in ("o_proj", "down_proj"):
            own[name] = tensor.chunk(tp, 1)[at]
        else:
            own[name] = tensor.chunk(tp)[at] if part in ("embed_tokens", "lm_head") else tensor
    if config.get("tie_word_embeddings"):
        own["lm_head.weight"] = own["model.embed_tokens.weight"]
    return own


def assert_holds(file, wanted):
    found = load(file)
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(as_integers(found[name]), as_integers(tensor.contiguous())), name


def assert_like_vllm(out, model, config, dp, tp):
    for rank in range(dp * tp):
        wanted = as_vllm_holds(model, config, tp, dp * tp, rank)
        assert_holds(out / f"rank-{rank}.safetensors", wanted)


def refusal(*arguments):
    result = run("reshard", *arguments)
    assert result.returncode == 2, result.stderr
    return result.stderr


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_fused_llama_with_biases_copied_heads_and_a_tie(transport, tmp_path):
    tensors = {name: one.float() / 3 for name, one in llama_tensors().items()}
    for name in [name for name in tensors if name[-13:-12] in "qkv" and "attn" in name]:
        tensors[name.replace("weight", "bias")] = tensors[name][:, 0].clone()
    model = save_model(tmp_path / "model", tensors, CONFIG)
    out = tmp_path / "out"
    report = reshard(
        model, "fsdp=3", f"{LLAMA}:tp=4", "--dtype", "bf16", "--out", out, transport=transport
    )
    assert_like_vllm(out, {name: one.bfloat16() for name, one in tensors.items()}, CONFIG, 1, 4)
    saved = [item for file in out.iterdir() for item in load(file).items()]
    moved_once = sum(one.nbytes for name, one in saved if name != "lm_head.weight")
    assert report["useful_bytes"] == moved_once
    # On shm only the column shards' short rows are packed, and the reader casts the rest.
    short = sum(
        one.nbytes for name, one in saved if name.endswith(("o_proj.weight", "down_proj.weight"))
    )
    # Across a network the sources cast all but what the ranks share, and relay to each other.
    from_sources = moved_once - report["relayed_bytes"]
    assert report["packed_bytes"] == (short if transport == "shm" else from_sources)


@pytest.mark.real_model
def test_a_real_checkpoint_is_fused(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = snapshot_download(name, allow_patterns=["model.safetensors", "config.json"])
    reshard(model, "fsdp=4", f"{LLAMA}:tp=3", "--out", tmp_path)
    config = {"num_key_value_heads": 3, "tie_word_embeddings": True}
    assert_like_vllm(tmp_path, load_model(model), config, 1, 3)


@pytest.mark.parametrize("source", ["fsdp=3", "ep=4", f"{MOE}:tp=4"])
def test_experts_are_stacked_from_any_layout(source, tmp_path):
    tensors = moe_tensors(experts=12)
    config = CONFIG | {"num_experts": 12, "tie_word_embeddings": False}
    model = save_model(tmp_path / "model", tensors, config)
    reshard(model, source, f"{MOE}:dp=2", "--out", tmp_path / "out", transport="tcp")
    assert_like_vllm(tmp_path / "out", tensors, config, 2, 2)


def test_fused_sources_come_apart_again(tmp_path):
    tensors = llama_tensors()
    model = save_model(tmp_path / "model", tensors, CONFIG)
    reshard(model, f"{LLAMA}:tp=4", "dp=1", "--out", tmp_path / "out")
    assert_holds(tmp_path / "out/rank-0.safetensors", tensors)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_transposes_renames_and_their_metadata(transport, tmp_path):
    a, b = torch.randn(70, 33), torch.randn(70, 9)
    model = save_model(tmp_path / "model", {"x.a": a, "x.b": b, "y": b + 1, "unused": b + 2})
    joined = {"into": "*.ab", "concat": 0, "transpose": True, "placements": [{"shard": 0}]}
    rules = [
        {"match": "*.a", **joined},
        {"match": "*.b", **joined},
        {"match": "y", "into": "z", "placements": ["replicate"]},
        {"match": "unused", "ignore": True},
    ]
    layout = write_layout(tmp_path / "layout.json", "tp=2", rules)
    for number, source in enumerate(["fsdp=3", layout]):
        out = tmp_path / str(number)
        reshard(model, source, layout, "--out", out, transport=transport)
        assert_holds(
            out / "rank-1.safetensors", {"x.ab": torch.cat([a[35:].T, b[35:].T]), "z": b + 1}
        )
    with safe_open(out / "rank-1.safetensors", "pt") as opened:
        source = json.loads(opened.metadata()["shardwire"])["tensors"]["x.ab"]["sources"][1]
        view = source["view"]
        part = opened.get_tensor("x.ab").clone()
    assert (source["name"], source["boxes"][0]["offset"]) == ("x.b", [35, 0])
    assert torch.equal(part.as_strided(view["shape"], view["strides"], view["offset"]), b[35:])
    assert "only one rank's shard" in refusal(out / "rank-1.safetensors", "--to", "dp=1")


def awkward_floats():
    """Every sign, exponent and leading fraction, with the low bits on which rounding turns."""
    low = [0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    bits = torch.arange(-(1 << 15), 1 << 15)[:, None] << 16 | torch.tensor(low)
    return bits.int().view(torch.float32).reshape(-1, 256)


@pytest.mark.parametrize("name, dtype", [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_narrowing_rounds_as_pytorch_does_and_spares_integers(name, dtype, tmp_path):
    every_half = torch.arange(-(1 << 15), 1 << 15).short().reshape(-1, 256)
    floats = {
        "f32": awkward_floats(),
        "f64": torch.randn(64, 256, dtype=torch.float64) * 10.0 ** torch.arange(-48, 16)[:, None],
        "f16": every_half.clone().view(torch.float16),
        "bf16": every_half.clone().view(torch.bfloat16),
    }
    for tensor in floats.values():  # These would be refused.
        tensor[tensor.isfinite() & tensor.to(dtype).isinf()] = 0
    others = {"steps": torch.tensor([2**62 + 1, -1]), "mask": torch.tensor([True, False])}
    model = save_model(tmp_path / "model", floats | others)
    reshard(model, "fsdp=3", "dp=1", "--dtype", name, "--out", tmp_path / "out")
    found = load(tmp_path / "out/rank-0.safetensors")
    for key, tensor in floats.items():
        wanted = tensor.to(dtype)
        # Which NaN PyTorch gives depends on the processor.
        assert found[key].dtype == dtype and torch.equal(found[key].isnan(), wanted.isnan()), key
        numbers = ~wanted.isnan()
        assert torch.equal(as_integers(found[key])[numbers], as_integers(wanted)[numbers]), key
    for key, tensor in others.items():
        assert found[key].dtype == tensor.dtype and torch.equal(found[key], tensor)


def test_each_destination_has_its_own_dtype(tmp_path):
    tensors = {"w": torch.randn(9, 7), "bias": torch.randn(9), "steps": torch.tensor([2**62 + 1])}
    model = save_model(tmp_path / "model", tensors)
    rest = {"match": "*", "placements": ["replicate"]}
    layout = write_layout(
        tmp_path / "a.json", "dp=1", [rest | {"match": "bias", "dtype": "f32"}, rest]
    )
    reshard(model, "fsdp=2", layout, "--dtype", "bf16", "--out", tmp_path / "out")
    assert_holds(tmp_path / "out/rank-0.safetensors", tensors | {"w": tensors["w"].bfloat16()})
    everything = write_layout(tmp_path / "b.json", "dp=1", [rest | {"dtype": "bf16"}])
    assert "'steps'" in refusal(model, "--to", everything)
    narrow_sources = write_layout(
        tmp_path / "c.json", "dp=1", [rest | {"match": "w", "dtype": "bf16"}, rest]
    )
    assert 'remove "dtype"' in refusal(model, "--from", narrow_sources, "--to", "dp=1")
    assert "needs scales" in refusal(model, "--to", "dp=1", "--dtype", "F8_E4M3")
    assert "cannot be narrowed" in refusal(model, "--to", "dp=1", "--dtype", "i8")


def test_a_tie_between_different_tensors_is_refused(tmp_path):
    tensors = llama_tensors(layers=1)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    assert reshard(save_model(tmp_path / "equal", tensors, CONFIG), None, LLAMA)["verified"]
    tensors["lm_head.weight"][3, 3] += 1
    model = save_model(tmp_path / "other", tensors, CONFIG)
    assert "other values" in refusal(model, "--to", LLAMA, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("missing", ["v_proj", "layers.1.self_attn.v_proj", "layers.0.mlp.gate_"])
def test_a_fused_tensor_that_lacks_a_member_is_refused(missing, tmp_path):
    tensors = {name: one for name, one in llama_tensors().items() if missing not in name}
    text = refusal(save_model(tmp_path / "model", tensors, CONFIG), "--to", LLAMA)
    assert missing.split(".")[-1] in text and "nearest names" in text


@pytest.mark.parametrize(
    "missing", ["experts.2.down_proj", "experts.3.down_proj", "shared_expert.up_proj"]
)
def test_a_layer_that_lacks_an_expert_or_half_of_one_is_refused(missing, tmp_path):
    tensors = moe_tensors(experts=4)
    del tensors[f"model.layers.1.mlp.{missing}.weight"]
    text = refusal(save_model(tmp_path / "model", tensors, CONFIG), "--to", MOE)
    assert f"model.layers.1.mlp.{missing}.weight" in text


@pytest.mark.parametrize(
    "own", [{"placements": [{"only": 1}]}, {"dtype": "bf16"}, {"ignore": True}, {"into": "x"}]
)
def test_a_tied_name_cannot_have_a_place_of_its_own(own, tmp_path):
    model = save_model(tmp_path / "model", {"a": torch.ones(4, 2), "c": torch.ones(4, 2)})
    rule = {"match": "a", "placements": [{"only": 0}]}
    layout = tmp_path / "layout.json"
    rules, tied = [rule, rule | {"match": "c"} | own], [{"name": "c", "to": "a"}]
    layout.write_text(json.dumps({"mesh": "pp=2", "tensors": rules, "tied": tied}))
    assert "its own rule" in refusal(model, "--to", layout)


def test_a_config_that_is_silent_on_ties_leaves_it_to_the_tensors(tmp_path):
    config = {key: value for key, value in CONFIG.items() if key != "tie_word_embeddings"}
    tensors = llama_tensors(layers=1)
    reshard(save_model(tmp_path / "model", tensors, config), None, LLAMA, "--out", tmp_path / "out")
    assert_like_vllm(tmp_path / "out", tensors, CONFIG, 1, 2)
    unclear = save_model(tmp_path / "unclear", tensors, config | {"tie_word_embeddings": "true"})
    assert "true or false" in refusal(unclear, "--to", LLAMA)
    tensors["lm_head.weight"] = torch.ones(3)
    result = run("plan", save_model(tmp_path / "misfit", tensors, CONFIG), "--to", LLAMA)
    assert result.returncode == 2 and "remove the tie" in result.stderr
