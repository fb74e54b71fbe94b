"""An FSDP2 trainer drives `vllm serve`, which has two workers."""

import json
import urllib.error
import urllib.request

import bed
import pytest
import torch

import shardwire as sw
from shardwire.integrations.vllm import WeightSync

TIED = {"tie_word_embeddings": True}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = bed.saved(tmp_path_factory.mktemp("model"), "llama", **TIED)
    with bed.served(folder, tensor_parallel_size=2) as made:
        yield made


def start(trainer, url, lora=None, **options):
    trainer.ranks.build.call("llama", lora, **TIED).get()
    trainer.ranks.make_sync.call(url, **options).get()


@pytest.mark.parametrize("lora", [None, {"r": 4, "target_modules": "all-linear"}])
def test_updates(trainer, url, lora):
    start(trainer, url, lora)
    for version in (1, 2, 3):
        trainer.step()
        assert bed.logprob_error(url, trainer.logprobs) > 0.01
        assert trainer.sync("update") == version
        assert bed.logprob_error(url, trainer.logprobs) < 1e-4
    with urllib.request.urlopen(f"{url}/weight_info") as response:
        assert json.load(response) == {"weight_version": "3"}


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_staged_version_is_served_from_its_commit(trainer, url, snapshot):
    start(trainer, url, snapshot=snapshot)
    trainer.sync("update")
    tokens, old = bed.generate(url)
    trainer.step()
    new = trainer.logprobs(bed.PROMPT + tokens)[len(bed.PROMPT) - 1 :]
    trainer.sync("stage")
    trainer.step()  # The engine has its own copy, or reads a snapshot.
    assert bed.generate(url) == (tokens, pytest.approx(old, abs=1e-4))
    trainer.sync("commit")
    asked = {"model": "tiny", "prompt": bed.PROMPT + tokens, "max_tokens": 1, "prompt_logprobs": 0}
    (choice,) = bed.post(f"{url}/v1/completions", asked)["choices"]
    tables = choice["prompt_logprobs"][len(bed.PROMPT) :]
    got = [table[str(token)]["logprob"] for table, token in zip(tables, tokens, strict=True)]
    assert got == pytest.approx(new, abs=1e-4) and got != pytest.approx(old, abs=0.01)


def test_it_decodes_while_a_stage_waits_for_the_trainer(trainer, url):
    bed.connect(url, trainer.start("llama", **TIED))
    bed.update(url, 1, stage=True)
    assert len(bed.generate(url)[0]) == 6
    assert all(one["stage"] == "fetching" for one in bed.statuses(url))
    trainer.publish_step(1)
    bed.update(url, 1)
    assert bed.logprob_error(url, trainer.logprobs) < 1e-4


def test_a_failure_on_one_worker_is_the_failure_of_all(trainer, url):
    """Only the second worker reads the value that overflows."""
    model = bed.tiny_model("llama", **TIED).double()
    model.model.embed_tokens.weight.data[249] = 1e300
    with WeightSync(model, url) as sync, pytest.raises(sw.ActorError, match="embed_tokens"):
        sync.update()
    assert [one["is_whole"] for one in bed.statuses(url)] == [False, False]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        bed.generate(url)
    assert "left the weights incomplete" in refusal.value.read().decode()
    start(trainer, url)
    trainer.sync("update")
    assert bed.logprob_error(url, trainer.logprobs) < 1e-4


def test_every_trainer_rank_hears_of_a_refusal(trainer, url):
    trainer.ranks.build.call("llama", intermediate_size=256, **TIED).get()
    trainer.ranks.make_sync.call(url).get()
    with pytest.raises(sw.ActorError) as failure:
        trainer.sync("update")
    assert ["only a part" in str(one) for one in failure.value.errors.values()] == [True, True]


def test_a_wrong_engine_is_named():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(sw.PeerLostError, match="check that vllm serve is running"):
        WeightSync(model, "http://127.0.0.1:1")
    with pytest.raises(sw.ArgumentError, match="http://HOST:PORT"):
        WeightSync(model, "localhost:8000")
    with pytest.raises(TypeError, match="vllm.LLM"):
        WeightSync(model, 8000)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_every_data_parallel_engine_follows(trainer, kind, tmp_path):
    """The engines of a dense model are independent, and those with experts step together."""

    def errors():
        return [bed.logprob_error(url, trainer.logprobs, data_parallel_rank=one) for one in (0, 1)]

    trainer.ranks.build.call(kind).get()
    shares_nodes = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}  # Each engine would ask for a NUMA node.
    with bed.served(bed.saved(tmp_path, kind), shares_nodes, data_parallel_size=2) as url:
        trainer.ranks.make_sync.call(url).get()
        for calls in (["update"], ["stage", "commit"]):
            trainer.step()
            assert min(errors()) > 0.01
            for one in calls:
                trainer.sync(one)
            assert max(errors()) < 1e-4
