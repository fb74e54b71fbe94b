"""Layouts and settings as editors and other systems save them."""

import codecs

import pytest
from harness import run, run_json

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


def test_a_dtype_in_any_letter_case(large):
    def bytes_as(*flags):
        return run_json("plan", large, "--to", "fsdp=2", *flags)["useful_bytes"]

    assert {bytes_as("--dtype", name) for name in ["bf16", "BF16", "BFloat16"]} == {bytes_as() // 2}
