"""After each version from an FSDP2 trainer, vLLM's logprobs are the trainer's."""

import functools

import bed
import pytest
import torch

from shardwire.integrations.vllm import WeightSync

TP = {"tensor_parallel_size": 2}
REPACKS = {"TEST_BED_REPACKS": "1"}
LAYERWISE = {"VLLM_RELOAD_MODE": "layerwise"}
BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}

# Each has the model, the engine's options and variables, and the most of the model's bytes that one
# worker may fetch.
CASES = {
    "gemma": ("gemma3_text", {}, {}, 1),
    "mixtral_layerwise": ("mixtral", {}, LAYERWISE, 1),
    "qwen3_moe_ep_repacked": ("qwen3_moe", TP | {"enable_expert_parallel": True}, REPACKS, 0.52),
    "qwen3_moe_tp_repacked_layerwise": ("qwen3_moe", TP, REPACKS | LAYERWISE, 0.52),
    "gpt_oss_tp": ("gpt_oss", TP, {}, 0.52),
    "deepseek_v3_pp": ("deepseek_v3", {"pipeline_parallel_size": 2}, {}, 0.6),
}


@pytest.mark.parametrize("case", CASES)
def test_logprobs_follow_the_trainer(case, trainer, tmp_path, monkeypatch):
    kind, options, variables, share = CASES[case]
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    handles = trainer.start(kind)
    model = bed.tiny_model(kind)
    size = sum(one.nbytes for one in (*model.parameters(), *model.buffers()))
    with bed.offline(bed.saved(tmp_path, kind), **options) as llm:
        loaded = functools.partial(bed.logprobs_of, bed.tiny_model(kind, seed=99))
        assert bed.logprob_error(llm, loaded) < 1e-4, "the test bed computes this case wrongly"
        bed.connect(llm, handles)
        for version in (1, 2, 3):
            trainer.publish_step(version)
            if version == 3:
                bed.update(llm, version, stage=True)
            assert bed.logprob_error(llm, trainer.logprobs) > 0.01
            bed.update(llm, version)
            assert bed.logprob_error(llm, trainer.logprobs) < 1e-4
        for stage in (False, True, False):  # A second repack would undo the first.
            bed.update(llm, 3, stage=stage)
            assert bed.logprob_error(llm, trainer.logprobs) < 1e-4
        trainer.publish_step(4)
        bed.update(llm, 4)
        for status in bed.statuses(llm):
            fetched = status["last_update"]
            in_place, loaded = fetched["bytes_in_place"], fetched["bytes_through_loader"]
            assert status["version"] == 4 and 0.4 * size < in_place + loaded <= share * size
            assert in_place == 0 if "layerwise" in case else loaded < 0.01 * size


def test_online_quantisation_follows_the_trainer(trainer, tmp_path, monkeypatch):
    """The reference is the same engine, once it has loaded a checkpoint of those weights."""
    monkeypatch.setenv("TEST_BED_QUANTISES", "1")
    options = {"quantization": "fp8_per_block", "dtype": "float16"} | TP
    with bed.offline(bed.saved(tmp_path / "old", "llama", **BLOCKS), **options) as llm:
        old = bed.generate(llm)
        bed.connect(llm, trainer.start("llama", **BLOCKS))
        trainer.ranks.call_on.call("publisher", "publish", 1).get()
        bed.update(llm, 1)
        updated = bed.generate(llm)
        bed.tiny_model("llama", **BLOCKS).save_pretrained(tmp_path / "new")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "new")})
        assert bed.statuses(llm)[0]["version"] is None
        assert bed.generate(llm) == updated != old


def communicate_in_processing(worker):
    """As vLLM's online quantisation does for a scale that the workers share."""

    def process(_):
        torch.distributed.all_reduce(torch.zeros(1))

    layer = worker.get_model().model.layers[1].mlp.down_proj
    layer.quant_method.process_weights_after_loading = process


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_a_worker_that_fails_leaves_no_other_waiting(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model = bed.tiny_model("llama").double()
    embedding = model.model.embed_tokens.weight.data
    with bed.offline(bed.saved(tmp_path, "llama"), **TP) as llm, WeightSync(model, llm) as sync:
        llm.collective_rpc(communicate_in_processing)
        embedding[249] = 1e300  # Only the second worker reads it.
        with pytest.raises(Exception, match="embed_tokens"):
            sync.update()
        embedding[249] = 0
        sync.update()
        assert bed.logprob_error(llm, functools.partial(bed.logprobs_of, model)) < 1e-4
