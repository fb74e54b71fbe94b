"""The manual's commands and files, as they stand in it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from harness import BIN, ROOT, run_json, wait_until
from manual import block, shell, untaken_blocks
from models import load_model, moe_tensors, save_model, write_layout
from processes import holders_of
from safetensors import safe_open

pytestmark = pytest.mark.usefixtures("own_meshes")


@pytest.fixture(autouse=True)
def programs(own_meshes):
    Path("build").symlink_to(BIN.parent)
    Path("trainer").symlink_to(BIN / "meshes")


def test_every_code_block_is_run_by_some_test():
    # tests/python/test_examples.py runs the Python blocks, and tests/manual those in C++.
    def is_run(one):
        is_recipe = (one.page, one.language) == ("docs/how-to/cpp.md", "cpp")
        return is_recipe or (one.language == "python" and not one.file_name)

    assert [one for one in untaken_blocks() if not is_run(one)] == []


def test_the_readmes_demo():
    demo, tests = block("README.md", "./dev demo").splitlines()
    assert tests.startswith("./dev test ")  # That is what runs this.
    assert "verified" in shell(f"cd '{ROOT}'; {demo}")


@pytest.mark.real_model
def test_a_checkpoint_is_converted():
    shell(block("docs/how-to/checkpoints.md", "hf download"))
    shell(block("docs/how-to/checkpoints.md", "--out tp3"))
    assert (len(os.listdir("tp3")), len(os.listdir("fsdp2pp2"))) == (3, 4)
    first = load_model("smollm")
    torch.testing.assert_close(load_model("whole"), first, rtol=0, atol=0)

    shell(block("docs/how-to/checkpoints.md", "--quantize"))
    widened = {name: one.float() for name, one in first.items()}
    torch.testing.assert_close(load_model("smollm-f32"), widened, rtol=0, atol=0)
    codes = load_model("smollm-fp8")["model.layers.0.mlp.up_proj.weight"]
    assert codes.dtype == torch.float8_e4m3fn
    assert "100 Gbit/s" in shell(block("docs/how-to/checkpoints.md", "shardwire plan"))


def test_a_named_mesh(own_meshes):
    assert "8 of 8 ranks answer" in shell(block("docs/how-to/meshes.md", "--detach"))
    wait_until(lambda: not holders_of(own_meshes))


def test_the_first_releases_commands_for_a_mesh(own_meshes):
    assert "0: 0.9\n1: 1.8\n" in shell((ROOT / "tests/released/mesh-commands-1.sh").read_text())
    wait_until(lambda: not holders_of(own_meshes))


def test_the_repl():
    Path("script").write_text(block("docs/how-to/meshes.md", "spawn dp"))
    assert "\n[4, 6]\n" in shell("shardwire repl <script")


def test_the_doctor():
    assert "shm" in shell(block("docs/how-to/slow-sync.md", "shardwire doctor"))


def test_the_line_for_completion():
    line = block("docs/installing.md", "completion bash")
    assert shell(line + "complete -p shardwire").startswith("complete ")


def test_the_layout(llama):
    Path("layout.json").write_text(block("tensor/layout/layout_file.hpp", "strided_shard"))
    assert run_json("reshard", llama, "--to", "layout.json")["verified"]


def test_the_rule_that_stacks_experts(tmp_path):
    model = save_model(tmp_path / "model", moe_tensors(4))
    rule = json.loads(block("tensor/layout/layout_file.hpp", "w13_weight"))
    layout = write_layout(tmp_path / "layout.json", "ep=2", [rule, {"match": "*", "ignore": True}])
    assert run_json("reshard", model, "--to", layout)["useful_bytes"] == 2 * 4 * 70 * 48 * 2


def test_the_metadata_of_a_rank_file(tmp_path):
    shown = json.loads(block("tensor/io/rank_metadata.hpp", "global_shape"))
    tensors = {name: torch.zeros(one["global_shape"]) for name, one in shown["tensors"].items()}
    model = save_model(tmp_path / "model", tensors, {"model_type": "llama"})
    run_json("reshard", model, "--to", shown["mesh"], "--out", "ranks")
    with safe_open(f"ranks/rank-{shown['rank']}.safetensors", "pt") as file:
        written = json.loads(file.metadata()["shardwire"])
    assert written.keys() == shown.keys()
    assert written["tensors"] == shown["tensors"]


def test_the_site_fails_on_a_dead_link_and_on_what_is_not_described(tmp_path):
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns("build", ".*", "corpus"))

    def change(file, old, new):
        assert old in (text := (copy / file).read_text())
        (copy / file).write_text(text.replace(old, new, 1))

    change("README.md", "docs/tested.md", "docs/untested.md")
    change("CONTRIBUTING.md", "installing.md#upgrading", "installing.md#downgrading")
    change("transport/buffers/handle.hpp", "private:", "  int novel() const;\n\nprivate:")
    change("python/shardwire/_launch.py", "def attach(name: str", "def attach(name: str, novel")
    command = [BIN.parent / "python-docs/bin/python", ROOT / "scripts/site/build_site.py"]
    result = subprocess.run([*command, copy, BIN / "shardwire", "site"], capture_output=True)
    assert result.returncode != 0
    for words in "untested.md", "#downgrading", "handle::novel has no", "its argument novel":
        assert words in result.stderr.decode()
