"""TRL's trainers on two ranks, with one `vllm serve` that outlives each of them."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import bed
import pytest
import torch
from characters import save_tokenizer

import shardwire as sw
from shardwire.integrations.trl import use_shardwire

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = bed.saved(tmp_path_factory.mktemp("trl"), "llama", vocab_size=32)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with bed.served(model, skip_tokenizer_init=False, logprobs_mode="processed_logprobs") as url:
        yield url


@pytest.fixture(scope="module")
def notes(model, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--standalone", "--local-addr", "127.0.0.1"]
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(HERE.parents[1] / "examples")])
    command = [*launch, HERE / "trl_job.py", model, server, folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, timeout=1200, check=True)
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


def distance(left, right):
    return float((torch.tensor(left) - torch.tensor(right)).abs().max())


@pytest.mark.parametrize(
    "case",
    [
        "grpo_with_fsdp2",
        "grpo_with_lora",
        "grpo_with_fsdp2_and_lora",
        "rloo",
        "rloo_with_dora",
        "async_grpo",
    ],
)
def test_the_server_has_the_trainers_logprobs_at_every_step(notes, case):
    steps = notes[case]
    assert len(steps) == 4
    assert steps[0]["kinds"] == ["DTensor" if "fsdp2" in case else "Tensor"]
    for step in steps:
        assert distance(step["server"], step["trainer"]) < 1e-4
    for earlier, later in itertools.pairwise(steps):
        assert distance(earlier["server"], later["server"]) > 1e-2


@pytest.mark.parametrize("config, cause", [(None, "no weights"), ({"backend": "nccl"}, "'nccl'")])
def test_a_server_with_another_back_end_is_refused(server, config, cause):
    from trl.generation.vllm_client import VLLMClient

    use_shardwire()
    client = VLLMClient(base_url=server)
    info = client.get_server_info() | {"weight_transfer_config": config}
    with (
        mock.patch.object(client, "get_server_info", return_value=info),
        pytest.raises(sw.ArgumentError, match=f"{cause}; start it with"),
    ):
        client._check_weight_transfer("cpu")


def test_a_release_that_lacks_a_method_is_refused(monkeypatch):
    from trl.generation.vllm_generation import VLLMGeneration

    monkeypatch.delattr(VLLMGeneration, "_init_weight_transfer_engine")
    with pytest.raises(sw.Error, match="_init_weight_transfer_engine.*install its release 1.21"):
        use_shardwire()
