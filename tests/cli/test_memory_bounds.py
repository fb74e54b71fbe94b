"""No process of `shardwire reshard` holds more than its shard and the staging budget."""

import shutil
import subprocess
import sys

import pytest
import torch
from harness import PROGRAM, ROOT, run_json
from models import load_model, save_model, write_layout

BUDGET = 16 << 20


def tensors_of(rows):
    """One huge tensor, a tied copy of a large one, and experts that are huge once stacked."""
    numbers = torch.arange(rows * 8192, dtype=torch.float32).reshape(rows, -1) % 1021
    tensors = {"huge": numbers, "embedding": -numbers[: rows // 4], "head": -numbers[: rows // 4]}
    return tensors | {f"expert.{i}": part + i for i, part in enumerate(numbers.chunk(16)[:8])}


def trip(folder, tensors, transport):
    """Casts, transposes, stacks and ties on both sides, and returns what each run reports."""
    folder.mkdir()
    rules = [
        {"match": "huge", "placements": [{"shard": 1}], "transpose": True},
        {"match": "expert.*", "placements": [{"shard": 1}], "into": "experts", "stack": True},
        {"match": "*", "placements": [{"shard": 0}]},
    ]
    layout = write_layout(folder / "layout.json", "x=2", rules)
    layout.write_text(layout.read_text()[:-1] + ', "tied": [{"name": "head", "to": "embedding"}]}')
    source, results = save_model(folder / "model", tensors), []
    for flags in [
        ["--from", layout, "--to", f"{layout}:x=3", "--dtype", "f16"],
        ["--to", "dp=1"],
        ["--format", "hf", "--dtype", "f32"],
    ]:
        out = folder / str(len(results))
        settings = ["--set", f"staging_budget={BUDGET}", "--transport", transport]
        results.append(run_json("reshard", source, *flags, "--out", out, *settings))
        shutil.rmtree(source)
        source = out
    found = load_model(source)
    assert found.keys() == tensors.keys()
    assert all(torch.equal(found[name], tensor) for name, tensor in tensors.items())
    shutil.rmtree(source)
    return results


def most_beyond_a_shard(result):
    most = {"launcher": result["launcher_peak_memory_bytes"]}
    for rank in result["ranks"]:
        beyond = rank["peak_memory_bytes"] - rank["shard_bytes"]
        most[rank["role"]] = max(most.get(rank["role"], 0), beyond)
    return most


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_tensors_far_larger_than_the_budget(tmp_path, transport):
    tiny = {name: tensor[:, :6].clone() for name, tensor in tensors_of(16).items()}
    empty = trip(tmp_path / "tiny", tiny, transport)
    full = trip(tmp_path / "full", tensors_of(6144), transport)
    for step, (bare, loaded) in enumerate(zip(empty, full, strict=True)):
        for role, size in most_beyond_a_shard(loaded).items():
            assert 0 < size <= most_beyond_a_shard(bare)[role] + BUDGET, (step, role)


@pytest.mark.real_model
def test_a_model_of_6_gb(tmp_path):
    flags = ["--program", PROGRAM, "--folder", tmp_path, "--rounds", "1"]
    command = [sys.executable, ROOT / "bench/round_trip.py", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "5.99 GB" in result.stdout, result.stdout + result.stderr
