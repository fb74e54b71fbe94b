import json
import re
import statistics
import subprocess
import sys
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from fused_llama import FusedLlama
from harness import BIN, ROOT
from manual import block, untaken_blocks
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import shardwire as sw


@pytest.mark.parametrize(
    "example", [one for one in untaken_blocks() if one.language == "python"], ids=attrgetter("page")
)
def test_the_manual(example):
    assert "assert " in example.code
    subprocess.run([sys.executable, "-c", example.code], check=True, timeout=120)


def test_the_manuals_loader_for_sglang():
    exec(block("docs/how-to/other-engines.md", "def load("), names := {})
    publisher = sw.Publisher({"w": torch.arange(4.0)}, snapshot=True)
    publisher.publish(7)
    text = json.dumps({"version": 7, "sources": [publisher.handle.to_bytes().hex()]})
    loaded = {}
    names["load"](SimpleNamespace(load_weights=loaded.update), [(text, torch.empty(0))])
    assert loaded["w"].tolist() == [0, 1, 2, 3]


def test_the_first_releases_quick_start():
    command = [sys.executable, ROOT / "tests/released/quick-start-1.py"]
    assert subprocess.check_output(command, text=True) == "True\n"


def test_the_comparison_reports_what_ran_and_what_could_not(tmp_path):
    command = [sys.executable, ROOT / "bench/compare.py", "--suites", "reads", "--rounds", "1"]
    command += ["--paths", "host", "--peers", "gloo", "memcpy", "Monarch", "--out", tmp_path]
    table = subprocess.check_output([*command, "--build", BIN.parent], text=True, timeout=600)
    assert re.search(r"batch \| host \| gloo \| [\d.]+ GB/s \| shareable [\d.]+ GB/s", table)
    assert "Monarch | cannot run | ModuleNotFoundError" in table
    heats = json.loads((tmp_path / "results.json").read_text())["heats"]
    assert {one["peer"] for one in heats if one["seconds"]} == {"gloo", "memcpy"}
    assert "Shardwire, ordinary" in (tmp_path / "results.svg").read_text()


def test_the_comparison_notices_bytes_that_did_not_arrive(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from comparison import jobs, rank

    job = jobs.reshard("small", [((4, 8), 0), ((4, 8), 1)])
    ranks = [rank.Rank(job, number, {}) for number in range(4)]
    sent = {
        id(piece): view
        for one in ranks[:2]
        for piece, view in zip(one.pieces, one.views, strict=True)
    }
    for piece, view in zip(ranks[2].pieces, ranks[2].views, strict=True):
        view.copy_(sent[id(piece)])
    ranks[2].check()
    ranks[2].tensors[1][-1, -1] += 1
    with pytest.raises(ValueError, match="wrong bytes"):
        ranks[2].check()


def test_resharding_tables_does_not_change_the_losses():
    command = [sys.executable, ROOT / "examples/embedding_tables.py"]
    text = subprocess.check_output(command, text=True, timeout=300)
    losses = torch.tensor(
        [[*map(float, one)] for one in re.findall(r"loss (\S+), and (\S+)", text)]
    )
    assert len(losses) == 30 and losses[-1, 0] < losses[0, 0] / 4
    torch.testing.assert_close(losses[:, 0], losses[:, 1], rtol=0, atol=1e-5)
    assert len(re.findall(r"resharded: [1-9]", text)) == 10


@pytest.mark.parametrize(
    "example, flag",
    [
        ("embedding_tables.py", "--steps"),
        ("embedding_tables.py", "--every"),
        ("grpo.py", "--steps"),
    ],
)
def test_an_example_refuses_a_count_of_zero(example, flag):
    command = [sys.executable, ROOT / "examples" / example, flag, "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2
    assert re.search(f"error: .*{flag}.* must be at least 1", result.stderr)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    letters = ["<eos>", *"0123456789 +=:Tabcdefmnorsuvwx"]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=len(letters), tie_word_embeddings=True, **sizes, **heads)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def test_the_engine_computes_what_transformers_does(tiny):
    model = LlamaForCausalLM.from_pretrained(tiny)
    engine, cache, tokens = FusedLlama(model.config, torch.float32), [], torch.randint(20, (2, 5))
    engine.load_weights(model.state_dict().items())
    engine(tokens[:, :4], cache)
    torch.testing.assert_close(engine(tokens[:, 4:], cache), model(tokens).logits[:, -1])


def check_grpo(steps, rise, *arguments):
    command = [sys.executable, ROOT / "examples/grpo.py", "--steps", str(steps), *arguments]
    text = subprocess.check_output(command, text=True, timeout=900)
    rewards = [float(one) for one in re.findall(r"reward (\S+)", text)]
    assert statistics.mean(rewards[-5:]) > statistics.mean(rewards[:3]) + rise, text
    assert "replacing a generator: rank 1" in text
    assert f"generator 0: versions 0 to {steps} were exact" in text
    assert int(re.search(rf"generator 1: versions (\d+) to {steps} were", text)[1]) >= steps // 2
    assert int(re.search(r"and (\d+) came while it generated", text)[1]) > 0


def test_grpo_on_a_tiny_model(tiny):
    check_grpo(30, 0.15, "--model", tiny, "--learning-rate", "0.01")


@pytest.mark.real_model
def test_grpo_on_a_real_model():
    check_grpo(16, 0.03)
