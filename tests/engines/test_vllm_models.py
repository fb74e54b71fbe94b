"""After each version from an FSDP2 trainer, vLLM's logprobs are the trainer's."""

import bed
import pytest

TP = {"tensor_parallel_size": 2}
REPACKS = {"TEST_BED_REPACKS": "1"}
LAYERWISE = {"VLLM_RELOAD_MODE": "layerwise"}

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
    monkeypatch.setenv("TEST_BED_FP8", "1")
    options = {"quantization": "fp8_per_block", "dtype": "float16"} | TP
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    with bed.offline(bed.saved(tmp_path / "old", "llama", **sizes), **options) as llm:
        old = bed.generate(llm)
        bed.connect(llm, trainer.start("llama", **sizes))
        trainer.ranks.call_on.call("publisher", "publish", 1).get()
        bed.update(llm, 1)
        updated = bed.generate(llm)
        bed.tiny_model("llama", **sizes).save_pretrained(tmp_path / "new")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "new")})
        assert bed.statuses(llm)[0]["version"] is None
        assert bed.generate(llm) == updated != old
