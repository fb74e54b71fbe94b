"""The manual's commands and files, as they stand in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import BIN, run_json, wait_until
from manual import block
from models import load_model, moe_tensors, save_model, write_layout
from processes import holders_of

pytestmark = pytest.mark.usefixtures("own_meshes")


def shell(script):
    Path("build").symlink_to(BIN.parent)
    Path("trainer").symlink_to(BIN / "meshes")
    path = os.pathsep.join([str(BIN), os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"env": os.environ | {"PATH": path}, "stdin": subprocess.DEVNULL, "timeout": 600}
    return subprocess.check_output(["sh", "-ec", script], text=True, **options)


@pytest.mark.real_model
def test_the_readme_reshards_a_checkpoint():
    shell(block("README.md", "hf download"))
    assert len(os.listdir("shards")) == 6
    torch.testing.assert_close(load_model("whole"), load_model("smollm"), rtol=0, atol=0)


def test_the_readme_talks_to_a_mesh(own_meshes):
    assert "0: 0.9\n1: 1.8\n" in shell(block("README.md", "--detach"))
    wait_until(lambda: not holders_of(own_meshes))


def test_a_named_mesh(own_meshes):
    assert "8 of 8 ranks answer" in shell(block("docs/launching.md", "--detach"))
    wait_until(lambda: not holders_of(own_meshes))


def test_the_repl():
    Path("script").write_text(block("docs/repl.md", "spawn dp"))
    assert "\n[4, 6]\n" in shell("shardwire repl <script")


def test_the_layout(llama):
    Path("layout.json").write_text(block("docs/reshard.md", "strided_shard"))
    assert run_json("reshard", llama, "--to", "layout.json")["verified"]


def test_the_rule_that_stacks_experts(tmp_path):
    model = save_model(tmp_path / "model", moe_tensors(4))
    rules = [json.loads(block("docs/reshard.md", "w13_weight")), {"match": "*", "ignore": True}]
    layout = write_layout(tmp_path / "layout.json", "ep=2", rules)
    assert run_json("reshard", model, "--to", layout)["useful_bytes"] == 2 * 4 * 70 * 48 * 2
