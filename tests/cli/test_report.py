"""What `reshard` and `plan` say about the model and its layouts."""

import pytest
import torch
from harness import run, run_json
from models import llama_tensors, load, save_model, write_layout

each_command = pytest.mark.parametrize("command", ["reshard", "plan"])
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3}


@each_command
def test_large_tensors_that_stay_whole_are_listed(command, tmp_path):
    tensors = llama_tensors() | {f"head.{name}": torch.zeros(600, 600) for name in "ab"}
    model = save_model(tmp_path, tensors, HEADS)
    assert run_json(command, model, "--to", "dp=2,tp=3")["replicated"] == [
        {"name": f"head.{name}", "bytes": 1_440_000} for name in "ab"
    ]
    assert "head.b (1.44 MB)" in run(command, model, "--to", "tp=3").stdout
    for layout in ("dp=2", "fsdp=2,tp=3"):
        assert run_json(command, model, "--to", layout)["replicated"] == []


@each_command
def test_rules_that_match_nothing_are_listed_with_the_nearest_names(command, tmp_path):
    model = save_model(tmp_path / "model", llama_tensors())
    rules = [
        {"match": "*.out_proj.weight", "placements": [{"shard": 1}]},
        {"match": "*.bias", "placements": [{"shard": 0}], "optional": True},
        {"match": "*.down_proj.weight", "placements": [{"shard": 1}]},
        {"match": "*", "placements": ["replicate"]},
    ]
    layout = write_layout(tmp_path / "layout.json", "tp=2", rules)
    (rule,) = run_json(command, model, "--from", layout, "--to", "dp=1")["unmatched_rules"]
    assert (rule["layout"], rule["match"]) == ("from", "*.out_proj.weight")
    assert "model.layers.0.self_attn.o_proj.weight" in rule["nearest_names"]
    text = run(command, model, "--to", layout).stdout
    assert "*.out_proj.weight of --to; the nearest names are model.layers.0." in text


@each_command
def test_tensors_that_the_config_implies_are_listed(command, tmp_path):
    config = HEADS | {"tie_word_embeddings": False, "num_hidden_layers": 4}
    model = save_model(tmp_path, llama_tensors(), config)
    missing = run_json(command, model, "--to", "fsdp=2")["missing_tensors"]
    assert missing == ["lm_head.weight", "model.layers.2.*", "model.layers.3.*"]
    text = run(command, model, "--to", "fsdp=2").stdout
    assert "  lm_head.weight\n  model.layers.2.*, and 1 more like it\n" in text


def test_sources_compute_nothing_and_so_need_no_proof(tmp_path):
    tensors = llama_tensors() | {"model.layers.0.mlp.other.weight": torch.zeros(4, 4)}
    report = run_json("reshard", save_model(tmp_path, tensors), "--from", "tp=2", "--to", "fsdp=2")
    whole = sum(one.nbytes for one in tensors.values())
    assert report["verified"] and report["ranks"][0]["shard_bytes"] < 0.7 * whole


def test_the_flag_gives_the_heads_that_no_config_does(tmp_path):
    tensors = llama_tensors()
    model = save_model(tmp_path / "model", tensors)
    for flags in ([], ["--heads", "6"], ["--heads", "6,0"], ["--heads", "6,2"]):
        refusal = run("reshard", model, "--to", "tp=6", *flags)
        assert refusal.returncode == 2 and "--heads" in refusal.stderr
    run_json("reshard", "--heads", "6,3", model, "--to", "tp=6", "--out", tmp_path / "out")
    name = "model.layers.1.self_attn.k_proj.weight"
    assert torch.equal(load(tmp_path / "out/rank-3.safetensors")[name], tensors[name][8:16])
