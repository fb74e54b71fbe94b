"""`shardwire reshard` against PyTorch's DTensor and the safetensors library."""

import json
import os
import subprocess

import pytest
import torch
from harness import BIN, ROOT, reshard, run, run_json
from huggingface_hub import snapshot_download
from models import (
    as_integers,
    assert_same_shards,
    dtensor_shards,
    llama_tensors,
    load,
    load_model,
    save_model,
)
from safetensors import safe_open

TRANSPORTS = ["shm", "tcp", "verbs"]
ROWS, COLUMNS, COPY = {"shard": 0}, {"shard": 1}, "replicate"

LLAMA_DP_TP = [
    ["*o_proj.weight", [COPY, COLUMNS]],
    ["*down_proj.weight", [COPY, COLUMNS]],
    ["*_proj.weight", [COPY, ROWS]],
    ["*embed_tokens.weight", [COPY, ROWS]],
    ["*", [COPY, COPY]],
]

GPT2_DP_TP = [
    ["*c_attn.weight", [COPY, {"strided_shard": 1, "split_factor": 3}]],
    ["*c_attn.bias", [COPY, {"strided_shard": 0, "split_factor": 3}]],
    ["*c_fc.weight", [COPY, COLUMNS]],
    ["*c_fc.bias", [COPY, ROWS]],
    ["*c_proj.weight", [COPY, ROWS]],
    ["wte.weight", [COPY, ROWS]],
    ["*", [COPY, COPY]],
]

AWKWARD = [
    ["extra.scalar", [COPY, COPY]],
    ["extra.*", [ROWS, ROWS]],
    ["*norm.weight", [{"strided_shard": 0, "split_factor": 5}, COPY]],
    ["*o_proj.weight", [COLUMNS, ROWS]],
    ["*", [{"strided_shard": 0, "split_factor": 2}, ROWS]],
]


@pytest.fixture(scope="module")
def llama_by_dtensor(llama, tmp_path_factory):
    return dtensor_shards(llama, [2, 3], LLAMA_DP_TP, tmp_path_factory.mktemp("dtensor"))


def check_against(expected, model, transport, out):
    report = reshard(model, "fsdp=4", "dp=2,tp=3", "--out", out, "--repeat", 2, transport=transport)
    assert_same_shards(out, expected)
    useful = sum(one.nbytes for file in out.iterdir() for one in load(file).values())
    assert report["verified"] is True
    assert report["useful_bytes"] == report["wire_bytes"] == useful
    assert report["bytes_by_transport"] == {transport: useful}
    assert len(report["seconds"]) == 2
    assert report["registrations"][0] > 0 and report["registrations"][1] == 0


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_shards_equal_dtensors(llama, llama_by_dtensor, transport, tmp_path):
    check_against(llama_by_dtensor, llama, transport, tmp_path / "out")


@pytest.mark.real_model
@pytest.mark.parametrize(
    "name, rules, transports",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", LLAMA_DP_TP, TRANSPORTS),
        ("openai-community/gpt2", GPT2_DP_TP, ["shm"]),
    ],
)
def test_a_real_checkpoint_equals_dtensors(name, rules, transports, tmp_path):
    model = snapshot_download(name, allow_patterns=["model.safetensors", "config.json"])
    expected = dtensor_shards(model, [2, 3], rules, tmp_path)
    for transport in transports:
        check_against(expected, model, transport, tmp_path / transport)


def test_nested_strided_and_empty_shards_equal_dtensors(llama, tmp_path):
    layout = tmp_path / "layout.json"
    rules = [{"match": glob, "placements": placements} for glob, placements in AWKWARD]
    layout.write_text(json.dumps({"mesh": "a=2,b=2", "tensors": rules}))
    expected = dtensor_shards(llama, [2, 2], AWKWARD, tmp_path)
    for transport, source in [("shm", "fsdp=2,tp=3"), ("tcp", layout)]:
        reshard(llama, source, layout, "--out", tmp_path / transport, transport=transport)
        assert_same_shards(tmp_path / transport, expected)


def reassemble(folder):
    """The whole model, from nothing but the shards and their metadata."""
    model = {}
    for file in folder.iterdir():
        with safe_open(file, "pt") as opened:
            described = json.loads(opened.metadata()["shardwire"])
        assert file.name == f"rank-{described['rank']}.safetensors"
        for name, local in load(file).items():
            local, entry = as_integers(local), described["tensors"][name]
            whole = model.setdefault(name, torch.zeros(entry["global_shape"], dtype=local.dtype))
            for box in entry["boxes"]:
                there, here = (
                    tuple(
                        slice(at, at + size)
                        for at, size in zip(box[key], box["shape"], strict=True)
                    )
                    for key in ("offset", "local_offset")
                )
                whole[there] = local[here]
    return model


def assert_reassembles(folder, model):
    whole = reassemble(folder)
    original = load_model(model)
    assert whole.keys() == original.keys()
    for name, tensor in original.items():
        assert torch.equal(whole[name], as_integers(tensor)), name


def test_replicated_heads_and_the_metadata_describe_the_model(llama, tmp_path):
    reshard(llama, None, "tp=6", "--out", tmp_path)
    assert_reassembles(tmp_path, llama)
    name = "model.layers.0.self_attn.k_proj.weight"
    for rank in range(6):
        head = load_model(llama)[name].chunk(3)[rank // 2]
        assert torch.equal(load(tmp_path / f"rank-{rank}.safetensors")[name], head)


def test_experts_go_whole_to_their_ranks(tmp_path):
    tensors = llama_tensors(layers=1)
    experts = [f"model.layers.0.mlp.experts.{i}.gate_proj.weight" for i in range(4)]
    tensors |= {name: torch.randn(6, 4) for name in experts}
    model = save_model(tmp_path / "model", tensors)
    reshard(model, "ep=4", "ep=2,tp=2", "--heads", "4,2", "--out", tmp_path / "a" / "b")
    assert_reassembles(tmp_path / "a" / "b", model)
    last = load(tmp_path / "a" / "b" / "rank-3.safetensors")
    assert [name for name in experts if name in last] == experts[2:]


def test_the_shipped_layout_is_what_its_shorthand_means(tmp_path):
    model = save_model(tmp_path / "model", llama_tensors()) / "model.safetensors"
    reshard(model, None, ROOT / "config/layouts/llama-fsdp2-tp2.json", "--out", tmp_path / "file")
    reshard(model, None, "fsdp=2,tp=2", "--heads", "4,2", "--out", tmp_path / "shorthand")
    assert_same_shards(tmp_path / "file", tmp_path / "shorthand")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_rank_needs_little_more_than_its_shard(large, transport):
    for rank in reshard(large, "fsdp=4", "fsdp=3", transport=transport)["ranks"]:
        assert 0 < rank["peak_memory_bytes"] - rank["shard_bytes"] < 128 << 20


def test_the_table_of_results(llama):
    result = run("reshard", llama, "--to", "fsdp=2")
    assert (result.returncode, result.stderr) == (0, "")
    header, row = (line.split() for line in result.stdout.splitlines()[1:])
    assert {"bytes", "path", "GB/s", "verified"} <= set(header)
    assert "shm" in row and row[-1] == "yes"


def test_the_benchmark_runs_all_three_and_verifies():
    report = run_json("bench", "reshard", "--layers", 1, "--repeat", 2)
    assert report["verified"] is True
    medians = {name: report[name]["median_seconds"] for name in ("shardwire", "gloo", "memcpy")}
    assert all(len(report[name]["seconds"]) == 2 for name in medians)
    assert report["speedup"] == pytest.approx(medians["gloo"] / medians["shardwire"])


def test_the_benchmark_of_tables_verifies_and_stays_within_its_budget():
    report = run_json("bench", "tables", "--ranks", 3, "--rows", 500, "--steps", 3)
    own, baseline = report["shardwire"], report["baseline"]
    assert report["verified"] is True and len(own["steps"]) == len(baseline["steps"]) == 3
    assert 0 < own["moved_bytes"] <= baseline["moved_bytes"]
    assert own["peak_device_bytes"] <= max(report["budget_bytes"])
    assert report["speedup"] == pytest.approx(baseline["median_seconds"] / own["median_seconds"])


def test_the_example_passes_a_handle(tmp_path):
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path)}
    output = subprocess.check_output(BIN / "pass_a_handle", text=True, env=environment, timeout=60)
    assert output == "read 2 3 6 7 over shm\n"


def test_the_example_syncs_weights(tmp_path):
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path)}
    output = subprocess.check_output(BIN / "weight_sync", text=True, env=environment, timeout=60)
    lines = [line.split() for line in output.splitlines()]
    assert len({line[1] for line in lines}) == 3 and all(line[1] == line[-1] for line in lines)


def test_the_vm_keeps_directory_arguments_output_and_status(tmp_path):
    script = 'pwd; printf "%s|" "$@"; echo warning >&2; echo kept > file; exit 3'
    command = [ROOT / "dev", "vm", "sh", "-c", script, "sh", "a b", "'\"$x"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (3, "warning\n")
    assert result.stdout == f"{tmp_path}\na b|'\"$x|"
    assert (tmp_path / "file").read_text() == "kept\n"
