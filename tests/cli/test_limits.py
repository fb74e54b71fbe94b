"""Input past each limit, names that are not plain words, and a full disk."""

import json
import os
import re
import resource
import struct
import subprocess

import pytest
import torch
from harness import PROGRAM, run, run_json
from models import load, save_model, write_layout


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def one_tensor(name="w", shape=(0,)):
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}
    return safetensors(json.dumps({name: entry}).encode())


def assert_refused_cheaply(words, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    result = run("plan", *arguments, preexec_fn=cap)
    assert result.returncode == 2, result.stderr[:1000]
    (line,) = result.stderr.splitlines()
    assert words in line and "; " in line and len(line) < 1000


@pytest.mark.parametrize(
    "content, words",
    [
        (lambda: one_tensor(shape=[0] * 33), "the limit is 32"),
        (lambda: one_tensor(shape=[1 << 40] * 2), "too large"),
        (lambda: one_tensor("n" * 65_537), "the limit is 65536"),
        (lambda: one_tensor("n" * 10_000_000, shape=[1]), "the limit is 65536"),
        (lambda: struct.pack("<Q", 1 << 62), "the limit is 100000000"),
        (lambda: safetensors(b'{"w":' + b"[" * 10_000_000), "more than 64 deep"),
        (lambda: safetensors(b'{"w":[' + b"{}," * 30_000_000 + b"0]}"), "16000000 values"),
    ],
)
def test_a_model_past_a_limit(tmp_path, content, words):
    (model := tmp_path / "model.safetensors").write_bytes(content())
    assert_refused_cheaply(words, model, "--to", "dp=2")


def test_an_index_of_too_many_tensors(tmp_path):
    homes = ",".join(f'"{number}":"a"' for number in range(4_000_001))
    (tmp_path / "model.safetensors.index.json").write_text(f'{{"weight_map":{{{homes}}}}}')
    assert_refused_cheaply("more than 4000000 tensors", tmp_path, "--to", "dp=2")


def test_a_model_at_the_limits(tmp_path):
    (model := tmp_path / "model.safetensors").write_bytes(one_tensor("n" * 65_536, [0] * 32))
    assert run_json("reshard", model, "--to", "fsdp=2")["verified"]


@pytest.mark.parametrize(
    "content, words",
    [
        (lambda: "[" * 10_000_000, "more than 64 deep"),
        (lambda: "[" + "[]," * 60_000_000 + "0]", "16000000 values"),
        (lambda: '{"mesh": "a=1048576,b=2", "tensors": []}', "1048576 ranks"),
    ],
)
def test_a_layout_past_a_limit(llama, tmp_path, content, words):
    (layout := tmp_path / "layout.json").write_text(content())
    assert_refused_cheaply(words, llama, "--to", layout)


@pytest.mark.parametrize("how", [{"concat": 1}, {"stack": True}])
def test_tensors_that_are_too_large_once_joined(tmp_path, how):
    entry = {"dtype": "F32", "shape": [0, 1 << 60], "data_offsets": [0, 0]}
    header = {f"w.{number}": entry for number in range(8)}
    (model := tmp_path / "model.safetensors").write_bytes(safetensors(json.dumps(header).encode()))
    matches = header if "concat" in how else ["w.*"]
    rules = [{"match": one, "into": "x", "placements": ["replicate"], **how} for one in matches]
    layout = write_layout(tmp_path / "layout.json", "a=1", rules)
    assert_refused_cheaply("too large", model, "--to", layout)


def test_a_file_with_no_end(llama):
    assert_refused_cheaply("256 MiB", llama, "--to", "/dev/zero")
    assert_refused_cheaply("256 MiB", llama, "--to", "dp=2", "--config", "/dev/zero")


AWKWARD_NAME = 'é"\\\n\x1b[2J\x9b2J{0}%s$(id)'


def test_names_stay_text(tmp_path):
    model = save_model(tmp_path / "model\x1b[2J", {AWKWARD_NAME: torch.arange(4.0)})
    (layout := tmp_path / "layout.json").write_text('{"mesh": "a=1", "tensors": []}')
    assert AWKWARD_NAME in json.loads(run("plan", model, "--to", layout, "--json").stdout)["error"]
    out, sound = tmp_path / "out\x1b[2J", tmp_path / "layout\x1b[2J.json"
    sound.write_text('{"mesh": "a=1", "tensors": [{"match": "*", "placements": ["replicate"]}]}')
    assert run_json("plan", model, "--to", sound)["tensors"] == 1
    for arguments in [
        ["plan", model, "--to", layout],
        ["plan", model, "--to", sound],
        ["reshard", model, "--to", sound],
        ["reshard", model, "--to", "fsdp=2", "--out", out],
        ["reshard", model, "--to", AWKWARD_NAME],
        ["doctor", "--set", f"nics={AWKWARD_NAME}"],
        ["stop", AWKWARD_NAME],
        [AWKWARD_NAME],
    ]:
        result = run(*arguments)
        assert not re.search("[\x1b\x80-\x9f]", result.stdout + result.stderr), arguments
    assert load(out / "rank-1.safetensors")[AWKWARD_NAME].tolist() == [2, 3]


def test_a_model_made_of_links_as_in_a_download_cache(llama, tmp_path):
    (snapshot := tmp_path / "snapshots" / "a b").mkdir(parents=True)
    for file in llama.iterdir():
        (snapshot / file.name).symlink_to(os.path.relpath(file, snapshot))
    (tmp_path / "模型").symlink_to(snapshot)
    assert run_json("reshard", tmp_path / "模型", "--to", " dp = 2, TP=3 ")["verified"]


def test_a_full_disk_leaves_no_half_file(large, tmp_path):
    script = """mount -t tmpfs -o size=150m none "$1"
        "$2" reshard "$3" --to fsdp=2 --out "$1/shards"; echo "status $?"; ls -A "$1" """
    own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    result = subprocess.run([*own_mounts, tmp_path, PROGRAM, large], capture_output=True, text=True)
    assert result.stdout == "status 1\n"
    assert "No space left" in result.stderr and "; " in result.stderr
