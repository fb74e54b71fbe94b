"""Layouts, settings and model configurations as editors and other systems save them."""

import codecs
import json
import math

import pytest
import torch
from harness import run, run_json
from models import load, save_model, write_layout

LAYOUT = """// Zwei Ränge.
{"mesh": "x=2",
 "tensors": [{"match": "model.*", "placements": [{"shard": 0}]}, /* The rest: */
             {"match": "*", "placements": ["replicate"]}]}
"""
SETTINGS = """// Nur für Tests.
{"transport": "tcp",
 "timeout": 60}
"""
WAYS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian unmarked": lambda text: text.encode("utf-16-be"),
}


@pytest.fixture(params=WAYS)
def save(request, tmp_path):
    def write(name, text):
        (tmp_path / name).write_bytes(WAYS[request.param](text))
        return tmp_path / name

    return write


def test_the_result_is_the_clean_files(llama, tmp_path, save):
    (clean := tmp_path / "clean.json").write_text(LAYOUT)
    files = ["--to", save("layout.json", LAYOUT), "--config", save("settings.json", SETTINGS)]
    moved = run_json("reshard", llama, *files)
    assert moved["useful_bytes"] == run_json("plan", llama, "--to", clean)["useful_bytes"]
    assert [name for name, count in moved["bytes_by_transport"].items() if count] == ["tcp"]


def test_a_mistake_has_its_line(llama, save):
    layout = save("layout.json", LAYOUT.replace('"replicate"', "replicate"))
    settings = save("settings.json", SETTINGS.replace("60", "sixty"))
    for arguments, words in [
        (["--to", layout], ["layout.json", "line 4"]),
        (["--to", "dp=2", "--config", settings], ["settings.json", "line 3"]),
    ]:
        result = run("plan", llama, *arguments)
        assert result.returncode == 2
        assert all(word in result.stderr for word in words), result.stderr


def test_names_outside_ascii_survive(tmp_path, save):
    name = "wö.上.😀"
    model = save_model(tmp_path / "model", {name: torch.zeros(6)})
    rules = [{"match": name, "placements": [{"shard": 0}]}]
    layout = save("layout.json", json.dumps({"mesh": "x=2", "tensors": rules}, ensure_ascii=False))
    assert run_json("plan", model, "--to", layout)["useful_bytes"] == 24


def test_a_comment_in_an_older_encoding(llama, tmp_path):
    (clean := tmp_path / "clean.json").write_text(LAYOUT)
    (old := tmp_path / "old.json").write_bytes(LAYOUT.replace(".\n", " é\n").encode("latin-1"))
    found, wanted = (run_json("plan", llama, "--to", one)["useful_bytes"] for one in [old, clean])
    assert found == wanted


def test_broken_utf_16_is_refused(llama, tmp_path):
    broken = LAYOUT.replace("ä", "\ud800").encode("utf-16", "surrogatepass")
    (layout := tmp_path / "layout.json").write_bytes(broken)
    result = run("plan", llama, "--to", layout)
    assert result.returncode == 2 and "layout.json" in result.stderr and "UTF-16" in result.stderr


def test_a_configuration_as_python_writes_and_reads_it(tmp_path, save):
    weight = torch.arange(8.0)
    model = save_model(tmp_path / "model", {"w": weight})
    config = {"heads": 4, "limits": [-math.inf, math.inf, math.nan], "note": "NaN \ud800"}
    save("model/config.json", json.dumps(config, indent=2)[:-1] + ', "most": 1e999, "heads": 2}')
    assert json.loads((model / "config.json").read_bytes())["heads"] == 2
    placement = {"shard": 0, "heads": "heads", "copies": "as_needed"}
    layout = write_layout(tmp_path / "a.json", "x=4", [{"match": "w", "placements": [placement]}])
    run_json("reshard", model, "--to", layout, "--out", tmp_path / "out")
    assert torch.equal(load(tmp_path / "out/rank-1.safetensors")["w"], weight[:4])


def test_a_dtype_in_any_letter_case(large):
    def bytes_as(*flags):
        return run_json("plan", large, "--to", "fsdp=2", *flags)["useful_bytes"]

    assert {bytes_as("--dtype", name) for name in ["bf16", "BF16", "BFloat16"]} == {bytes_as() // 2}
