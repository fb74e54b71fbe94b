"""After each version of a LoRA adapter, vLLM's logprobs are PEFT's."""

import bed
import peft
import pytest
import torch

import shardwire as sw
from shardwire.integrations.vllm import AdapterSync, WeightSync

# vLLM multiplies by alpha / r in place, so that must not be 1 for a second scaling to show.
LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
ENGINE = {"enable_lora": True, "max_loras": 1, "max_cpu_loras": 1, "max_lora_rank": 8}


def adapted(seed=0, base=None, **changes):
    model = bed.tiny_model("llama", **base or {})
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **LORA | changes))


def train(model):
    with torch.no_grad():
        for one in model.parameters():
            if one.requires_grad:
                one += 0.02 * torch.randn_like(one)


def error_against(llm, request, model):
    return bed.logprob_error(llm, lambda tokens: bed.logprobs_of(model, tokens), request)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    bed.tiny_model("llama").save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module")
def llm(base):
    with bed.offline(base, tensor_parallel_size=2, **ENGINE) as engine:
        yield engine


def test_logprobs_follow_the_adapter_and_the_base_stays(llm):
    model = adapted(rank_pattern={"o_proj": 8})
    with AdapterSync(model, llm, "policy") as sync:
        request = sync.request
        offered = sw.list_offered(sync.handles)
        assert len(offered) == 2 * 7 * 2 and all(".lora_" in one.name for one in offered)
        for version in (1, 2, 3):
            assert sync.update() == version
            assert error_against(llm, request, model) < 1e-4
            train(model)
            assert error_against(llm, request, model) > 0.01
        old = bed.generate(llm, adapter=request)
        sync.stage()
        assert bed.generate(llm, adapter=request) == old
        sync.commit()
        assert error_against(llm, request, model) < 1e-4
    assert error_against(llm, None, bed.tiny_model("llama")) < 1e-4


def test_an_adapter_that_vllm_has_dropped_comes_back_in_its_newest_version(llm):
    first, second = adapted(1), adapted(2)
    with AdapterSync(first, llm, "first") as one, AdapterSync(second, llm, "second") as other:
        for sync in (one, other):
            sync.update()
        assert error_against(llm, other.request, second) < 1e-4
        train(first)
        one.update()
    for _ in range(2):
        assert error_against(llm, one.request, first) < 1e-4
        assert error_against(llm, other.request, second) < 1e-4
        assert llm.llm_engine.list_loras() == {other.request.lora_int_id}


def fail_once_on_second_worker(worker):
    def fail(*_):
        del layer.set_lora
        raise MemoryError("no room for the adapter")

    *_, layer = worker.model_runner.lora_manager._adapter_manager.modules.values()
    if worker.rank == 1:
        layer.set_lora = fail


def test_after_a_failure_on_one_worker_all_serve_the_old_adapter(llm):
    model = adapted(3)
    with AdapterSync(model, llm, "failing") as sync:
        sync.update()
        assert error_against(llm, sync.request, model) < 1e-4
        train(model)
        llm.collective_rpc(fail_once_on_second_worker)
        with pytest.raises(Exception, match="no room for the adapter"):
            sync.update()
        llm.reset_prefix_cache()
        assert error_against(llm, sync.request, adapted(3)) < 1e-4
        sync.update()
        assert error_against(llm, sync.request, model) < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 16}, "max_lora_rank"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"base": {"num_hidden_layers": 3}}, "would leave out 7 of the adapter's modules"),
        ({"base": {"hidden_size": 64}}, "takes 64 inputs"),
    ],
)
def test_an_adapter_that_vllm_would_not_compute_is_refused(llm, changes, cause):
    good = adapted(4)
    with AdapterSync(good, llm, "refused") as sync:
        sync.update()
    other = AdapterSync(adapted(**changes), llm, "refused")
    with other, pytest.raises(Exception, match=cause):
        other.update()
    assert error_against(llm, sync.request, good) < 1e-4


def test_the_base_is_updated_under_an_adapter(tmp_path):
    tied = {"tie_word_embeddings": True}
    model = adapted(5, tied)
    with bed.offline(bed.saved(tmp_path, "llama", **tied), **ENGINE) as llm:
        with AdapterSync(model, llm, "policy") as sync:
            sync.update()
        assert error_against(llm, sync.request, model) > 0.01
        with WeightSync(base := bed.tiny_model("llama", **tied), llm) as base_sync:
            base_sync.update()
        assert error_against(llm, None, base) < 1e-4
        assert error_against(llm, sync.request, model) < 1e-4


def test_a_model_that_an_adapter_does_not_describe_is_refused():
    with pytest.raises(sw.ArgumentError, match="has no adapter"):
        AdapterSync(bed.tiny_model("llama"), [], "policy")
    with pytest.raises(sw.ArgumentError, match="no LoRA adapter 'other'"):
        AdapterSync(adapted(), [], "policy", adapter="other")
    for option in "ignore", "keep":
        with pytest.raises(sw.ArgumentError, match=f"{option}= has no meaning"):
            AdapterSync(adapted(), [], "policy", **{option: ["*"]})
    (model := adapted()).base_model.model.model.norm.requires_grad_()
    with pytest.raises(sw.ArgumentError, match=r"norm\.weight' is trained"):
        AdapterSync(model, [], "policy")


def test_a_server_follows_an_fsdp2_trainer(trainer, base):
    trainer.ranks.build.call("llama", lora=LORA).get()
    with bed.served(base, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}, **ENGINE) as url:
        trainer.ranks.make_adapter_sync.call(url, "policy").get()
        for version in (1, 2, 3):
            assert trainer.sync("update") == version
            assert bed.logprob_error(url, trainer.logprobs, "policy") < 1e-4
            trainer.step()
            assert bed.logprob_error(url, trainer.logprobs, "policy") > 0.01
        assert error_against(url, None, bed.tiny_model("llama")) < 1e-4

        # LoRA's wrappers change the layers' names, and must not keep a replica from being copied.
        options = {"load_format": "shardwire", "model_loader_extra_config": {"replica": url}}
        with bed.offline(base, **options) as replica:
            assert error_against(replica, None, bed.tiny_model("llama")) < 1e-4


def test_a_server_that_requires_an_api_key_gets_it(base, monkeypatch):
    model = adapted()
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with bed.served(base, env, api_key="right", **ENGINE) as url:
        for key in "", "wrong":
            monkeypatch.setenv("VLLM_API_KEY", key)
            with pytest.raises(sw.ArgumentError, match="set VLLM_API_KEY"):
                AdapterSync(model, url, "policy")
        monkeypatch.setenv("VLLM_API_KEY", "right")
        assert AdapterSync(model, url, "policy").update() == 1
        assert error_against(url, "policy", model) < 1e-4
