"""`shardwire plan` against the runs that it predicts, and what those runs move."""

import json
import math
import struct

import pytest
import torch
from harness import ROOT, reshard, run, run_json
from models import llama_tensors, save_model, write_layout

MOE = ROOT / "config/layouts/vllm-qwen-moe.json"
MIB = 1 << 20


def plan(model, source, target, *more):
    return run_json("plan", model, "--from", source, "--to", target, *more)


def bytes_of(report, method):
    return sum(one["bytes"] for one in report["methods"] if one["method"] == method)


@pytest.fixture(scope="module")
def rows_to_columns(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matrices")
    model = save_model(folder / "model", {f"w{i}": torch.randn(2048, 512) for i in range(3)})
    rules = [{"match": "*", "placements": [{"shard": 1}]}]
    return model, "fsdp=2", write_layout(folder / "columns.json", "tp=4", rules)


@pytest.mark.parametrize("transport", ["tcp", "verbs"])
def test_short_rows_move_in_few_requests_as_planned(rows_to_columns, transport):
    done = reshard(*rows_to_columns, "--repeat", 2, transport=transport)
    assert done["verified"] and done["registrations"][1] == 0
    assert done["useful_bytes"] == done["packed_bytes"] == 12 * MIB
    assert done["wire_bytes"] <= 1.02 * done["useful_bytes"]
    assert done["requests"] <= 64 * 12
    planned = plan(*rows_to_columns, "--transport", transport)
    assert planned["bytes_matrix"] == [[12 * MIB // 8] * 4] * 2
    assert bytes_of(planned, "packed") == done["packed_bytes"]
    assert "rows under" in planned["methods"][0]["why"]
    assert planned["requests"] / 3 <= done["requests"] <= planned["requests"] * 3
    assert planned["staging_bytes"]["sources"] == [pytest.approx(4 * 16 * MIB, rel=0.01)] * 2


@pytest.mark.parametrize("transport", ["tcp", "verbs"])
def test_small_matrices_share_requests(rows_to_columns, transport, tmp_path):
    model = save_model(tmp_path, {f"w{i}": torch.randn(64, 64) for i in range(256)})
    # A first pull goes by stripes, since other readers may yet come for the same bytes.
    done = reshard(model, *rows_to_columns[1:], "--repeat", 2, transport=transport)
    planned = plan(model, *rows_to_columns[1:], "--transport", transport)
    assert done["useful_bytes"] == 4 * MIB and done["wire_bytes"] <= 1.02 * 4 * MIB
    assert done["requests"] == planned["requests"] <= 64 * 4


def test_shared_memory_reads_short_rows_directly(rows_to_columns):
    assert reshard(*rows_to_columns, transport="shm")["packed_bytes"] == 0
    planned = plan(*rows_to_columns, "--transport", "shm", "--link-gbps", 8)
    assert bytes_of(planned, "direct") == 12 * MIB
    assert planned["staging_bytes"]["sources"] == [0, 0]
    assert planned["estimated_seconds"] == pytest.approx(6 * MIB / 1e9)


def test_shared_memory_casts_as_it_reads(tmp_path):
    model = save_model(tmp_path, {"w": torch.randn(64, 512)})
    assert reshard(model, None, "dp=1", "--dtype=bf16", transport="shm")["packed_bytes"] == 0
    planned = plan(model, "dp=1", "dp=1", "--dtype=bf16", "--transport", "shm")
    assert bytes_of(planned, "direct") == 64 * 512 * 2


def test_a_tensor_sixteen_times_the_staging_budget_moves_within_it(tmp_path):
    model = save_model(tmp_path / "model", {"w": torch.randn(16384, 8192, dtype=torch.float32)})
    arguments = [model, None, "dp=1", "--set", "staging_budget=16MiB"]
    plain, narrowed = (
        reshard(*arguments, *more, transport="tcp") for more in ([], ["--dtype=bf16"])
    )
    assert (plain["packed_bytes"], narrowed["packed_bytes"]) == (0, 16 * 16 * MIB)
    for before, after in zip(plain["ranks"], narrowed["ranks"], strict=True):
        overheads = [one["peak_memory_bytes"] - one["shard_bytes"] for one in (before, after)]
        assert overheads[1] - overheads[0] < 16 * MIB


def test_eight_replicas_take_the_model_from_the_trainers_at_most_twice(tmp_path):
    tensors = llama_tensors(vocabulary=4000, hidden=512, intermediate=1024)
    model, size = save_model(tmp_path, tensors), sum(one.nbytes for one in tensors.values())
    done = reshard(model, "fsdp=2", "dp=8", "--repeat", 3, transport="tcp")
    assert done["verified"] and done["useful_bytes"] == 8 * size
    assert size <= done["wire_bytes"] - done["relayed_bytes"] <= 2 * size
    planned = plan(model, "fsdp=2", "dp=8", "--transport", "tcp")
    assert (planned["useful_bytes"], planned["source_bytes"]) == (8 * size, size)


def save_headers(folder, shapes, config):
    header, position = {}, 0
    for name, shape in shapes.items():
        end = position + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [position, end]}
        position = end
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    (folder / "config.json").write_text(json.dumps(config))


def trillion_parameter_shapes():
    """The model of the estimate in docs/performance.md."""
    hidden, inner = 7168, 2048
    shapes = {"model.embed_tokens": (163840, hidden), "lm_head": (163840, hidden)}
    for layer in range(60):
        parts = {"self_attn.q_proj": (8192, hidden), "self_attn.o_proj": (hidden, 8192)}
        parts |= {f"self_attn.{one}_proj": (1024, hidden) for one in "kv"}
        parts |= {"input_layernorm": (hidden,), "mlp.gate": (384, hidden)}
        for expert in range(384):
            parts |= {f"mlp.experts.{expert}.{one}_proj": (inner, hidden) for one in ("gate", "up")}
            parts[f"mlp.experts.{expert}.down_proj"] = (hidden, inner)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def test_a_trillion_parameters_from_headers_alone(tmp_path):
    shapes = trillion_parameter_shapes()
    save_headers(tmp_path, shapes, {"num_attention_heads": 64, "num_key_value_heads": 8})
    assert sum(map(math.prod, shapes.values())) > 1e12

    def copies(name):
        return 1 if ".experts." in name else 128 if "norm" in name or ".gate." in name else 16

    planned = plan(tmp_path, "fsdp=256", f"{MOE}:dp=16,tp=8")
    total = sum(2 * math.prod(shape) * copies(name) for name, shape in shapes.items())
    matrix = torch.tensor(planned["bytes_matrix"])
    assert matrix.shape == (256, 128) and planned["useful_bytes"] == total
    assert matrix.sum(0).tolist() == [total // 128] * 128
    assert planned["estimated_seconds"] == pytest.approx(total / 128 / 50e9)
    text = run("plan", tmp_path, "--from", "fsdp=256", "--to", f"{MOE}:dp=16,tp=8").stdout
    assert "from 240-255" in text and "to 112-127" in text and "o_proj" in text


def test_a_plan_error_is_bad_input(tmp_path):
    model = save_model(tmp_path / "model", {"weight": torch.ones(2), "other": torch.ones(2)})
    rules = [{"match": "weight", "ignore": True}, {"match": "*", "placements": ["replicate"]}]
    source = write_layout(tmp_path / "layout.json", "dp=1", rules)
    for command in ("plan", "reshard"):
        result = run(command, model, "--from", source, "--to", "dp=2", "--json")
        assert result.returncode == 2 and "error" in json.loads(result.stdout)
        assert "'weight'" in result.stderr and "no source offers it" in result.stderr


def test_a_link_speed_must_be_a_number(rows_to_columns):
    assert run("plan", rows_to_columns[0], "--to", "dp=2", "--link-gbps", "nan").returncode == 2


def test_the_planning_benchmark_covers_forty_thousand_tensors():
    report = run_json("bench", "plan")
    reads = [one["reads"] for one in report["plans"] if one["tensors"] == 40_000]
    assert report["sources"] == 256 and reads == [40_000, 20_000 * (32 + 256)]
