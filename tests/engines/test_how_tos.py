"""The manual's blocks for vLLM and TRL, with a tiny model in a folder named as their model is."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import bed
import pytest
import torch
from characters import save_tokenizer
from harness import ROOT
from manual import block, left_running, shell

MODEL, URL = "Qwen/Qwen3-0.6B", "http://127.0.0.1:8000"
# What a machine with no GPU needs beside the manual's own flags.
FOR_THE_CPU = f"""vllm() {{
  {Path(sys.executable).with_name("vllm")} "$@" --enforce-eager --dtype float32 \\
    --max-model-len 256 --max-num-seqs 4 --kv-cache-memory-bytes {32 << 20} \\
    --served-model-name tiny {MODEL}
}}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(bed.saved(Path(MODEL), "llama"))


@contextlib.contextmanager
def serving(command, url=URL):
    with left_running(FOR_THE_CPU + command, VLLM_ENABLE_V1_MULTIPROCESSING="1") as server:
        try:
            bed.wait_until_serving(server, url)
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def train(model, batch):
    with torch.no_grad():
        for one in model.parameters():
            one.mul_(batch)


def a_trainer():
    return {"model": bed.tiny_model("llama"), "batches": [1.1, 0.8], "train": train}


def error_of(url, model):
    return bed.logprob_error(url, lambda tokens: bed.logprobs_of(model, tokens))


def test_the_readme():
    with serving(block("README.md", "vllm serve")):
        exec(block("README.md", "WeightSync"), names := a_trainer())
        assert error_of(URL, names["model"]) < 1e-4


def test_updates_stages_and_a_replica():
    with serving(block("docs/how-to/vllm.md", "127.0.0.1 --tensor-parallel-size")):
        exec(block("docs/how-to/vllm.md", "sync.update()"), names := a_trainer())
        model = names["model"]
        assert error_of(URL, model) < 1e-4

        train(model, 1.2)
        assert error_of(URL, model) > 1e-2
        exec(block("docs/how-to/vllm.md", "sync.stage()"), names)
        assert error_of(URL, model) < 1e-4

        Path(MODEL, "model.safetensors").unlink()
        replica = "http://127.0.0.1:8001"
        with serving(block("docs/how-to/vllm.md", "--load-format"), replica):
            assert error_of(replica, model) < 1e-4


def test_trl():
    script = f"""
from datasets import Dataset
from trl_grpo import share_of_digits as reward
dataset = Dataset.from_dict({{"prompt": ["1 + 1 ="] * 8}})
options = dict(use_cpu=True, bf16=False, max_steps=3, learning_rate=0.01, report_to="none")
options |= dict(per_device_train_batch_size=4, num_generations=4, max_completion_length=6)
{block("docs/how-to/trl.md", "use_shardwire")}"""
    Path("train.py").write_text(script)
    save_tokenizer(bed.saved(Path(MODEL), "llama", vocab_size=32))
    with serving(block("docs/how-to/trl.md", "vllm serve")):
        assert [one["version"] for one in bed.statuses(URL)] == [None]
        shell("python train.py", PYTHONPATH=f"{os.environ['PYTHONPATH']}:{ROOT}/examples")
        assert [one["version"] for one in bed.statuses(URL)] == [3]
