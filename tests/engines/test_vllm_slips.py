"""Sources that do not fit, failed updates and sleep, in both of vLLM's modes of reloading."""

import functools
import itertools
from fnmatch import fnmatch

import bed
import pytest
import torch
from vllm_torch_cpu import let_worker_sleep

import shardwire as sw
from shardwire.integrations.vllm import WeightSync

LAYER = "model.layers.1"
TIED = {"tie_word_embeddings": True}
seeds = itertools.count(1)


@pytest.fixture(scope="module", params=["direct", "layerwise"])
def llm(request, tmp_path_factory):
    folder = bed.saved(tmp_path_factory.mktemp("model"), "qwen3_moe", **TIED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_RELOAD_MODE", request.param)
        patch.setenv("TEST_BED_REPACKS", "1")
        with bed.offline(folder) as made:
            made.collective_rpc(let_worker_sleep)
            yield made


def new_model(**changes):
    return bed.tiny_model("qwen3_moe", seed=next(seeds), **TIED | changes)


def serves(llm, model):
    return bed.logprob_error(llm, functools.partial(bed.logprobs_of, model)) < 1e-4


def offer(llm, weights, **more):
    publisher = sw.Publisher(weights, snapshot=False)
    publisher.publish(1)
    bed.connect(llm, [publisher.handle], **more)
    return publisher


@pytest.fixture
def held(llm):
    """The model whose weights the engine has."""
    with offer(llm, model := new_model()):
        bed.update(llm, 1)
    assert serves(llm, model)
    return model


def checkpoint_of(model):
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, model.state_dict()))


@pytest.mark.parametrize(
    ("lacking", "parameter"),
    [
        ("self_attn.k_proj.weight", "qkv_proj.weight"),
        ("mlp.experts.2.up_proj.weight", "w13_weight"),
        ("input_layernorm.weight", "input_layernorm.weight"),
    ],
)
def test_a_missing_source_leaves_the_old_weights(llm, held, lacking, parameter):
    weights = checkpoint_of(new_model())
    del weights[f"{LAYER}.{lacking}"]
    with offer(llm, weights), pytest.raises(sw.PlanError, match=f"{LAYER}.*{parameter}'"):
        bed.update(llm, 1)
    assert serves(llm, held)
    assert llm.collective_rpc("has_incomplete_weight_update") == [False]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tie_word_embeddings": False}, "'lm_head.weight': vLLM has tied it"),
        ({"attention_bias": True}, "bias"),
        ({"num_hidden_layers": 3}, "cannot load what the sources offer"),
        ({"moe_intermediate_size": 96}, "only a part of its shape|cannot load"),
        ({"moe_intermediate_size": 32}, "only a part of this parameter|cannot load"),
        ({"num_key_value_heads": 4}, "only a part of its shape"),
    ],
)
def test_another_configuration_leaves_the_old_weights(llm, held, changes, cause):
    with offer(llm, new_model(**changes)), pytest.raises(sw.PlanError, match=cause):
        bed.update(llm, 1)
    assert serves(llm, held)


@pytest.mark.parametrize("dropped", [None, "lm_head.weight"])
def test_a_tied_head_may_be_a_copy_or_absent(llm, dropped):
    model = new_model()
    weights = {name: one.clone() for name, one in model.state_dict().items() if name != dropped}
    with offer(llm, weights):
        bed.update(llm, 1)
    assert serves(llm, model)


def test_a_value_head_can_be_ignored(llm):
    model = new_model()
    with offer(
        llm, model.state_dict() | {"v_head.weight": torch.ones(1, 128)}, ignore=["v_head.*"]
    ):
        bed.update(llm, 1)
    assert serves(llm, model)


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize(("version", "error"), [(0, sw.VersionGoneError), (2, sw.DeadlineError)])
def test_a_version_that_is_not_offered_leaves_the_old_weights(llm, held, version, error, stage):
    with offer(llm, new_model()):
        if stage:
            bed.update(llm, version, timeout=2, stage=True)
        with pytest.raises(error):
            bed.update(llm, version, timeout=2)
    assert serves(llm, held)


def test_a_dead_trainer_leaves_the_old_weights(llm, held):
    with pytest.raises(sw.StaleHandleError):
        bed.update(llm, 1)
    assert serves(llm, held)


def test_a_trainer_that_has_ended_after_its_start_blocks_no_other(llm):
    llm.start_weight_update()
    with WeightSync(model := new_model(), llm) as sync:
        sync.update()
    assert serves(llm, model)


@pytest.mark.parametrize("sources", ["00", [], ["zz"], [7], ["00ff"]])
def test_bad_sources_are_refused(llm, sources):
    with pytest.raises(sw.ArgumentError, match=r"handle.to_bytes\(\).hex\(\)"):
        llm.init_weight_transfer_engine({"init_info": {"sources": sources}})


def test_after_a_failure_midway_it_refuses_until_the_next_update(llm, held):
    """The keys of that layer have been loaded by the time that its queries overflow."""
    spoiled = new_model().double()
    spoiled.model.layers[1].self_attn.q_proj.weight.data[3, 5] = 1e300
    with offer(llm, spoiled), pytest.raises(sw.ArgumentError, match="q_proj"):
        bed.update(llm, 1)
    with pytest.raises(sw.Error, match="left the weights incomplete"):
        bed.generate(llm)
    with offer(llm, model := new_model()):
        bed.update(llm, 1)
    assert serves(llm, model)


def test_a_failed_stage_leaves_the_old_weights(llm, held):
    spoiled = new_model().double()
    spoiled.model.norm.weight.data[3] = 1e300
    with offer(llm, spoiled):
        bed.update(llm, 1, stage=True)
        with pytest.raises(sw.ArgumentError, match="model.norm.weight"):
            bed.update(llm, 1)
    assert serves(llm, held)


def test_a_commit_never_serves_another_trainers_version_of_that_number(llm):
    with WeightSync(model := new_model(), llm, snapshot=True) as sync:
        sync.stage()
        with offer(llm, new_model()):
            assert sync.commit() == 1
    assert serves(llm, model)


def test_a_stage_mends_incomplete_weights(llm):
    llm.collective_rpc("reset_weights")
    with pytest.raises(sw.Error, match="left the weights incomplete"):
        bed.generate(llm)
    with WeightSync(model := new_model(), llm) as sync:
        sync.stage()
        assert llm.collective_rpc("has_incomplete_weight_update") == [True]
        sync.commit()
    assert serves(llm, model)


def test_a_stage_that_is_given_up_fetches_nothing(llm, held):
    with offer(llm, new_model()) as publisher:
        bed.update(llm, 2, stage=True)
        (stage,) = llm.collective_rpc(lambda worker: worker.weight_transfer_engine._stage)
        llm.sleep(1)
        publisher.retract()
        publisher.publish(2)
        assert isinstance(stage.outcome.exception(timeout=300), sw.CancelledError)
    llm.wake_up()
    assert serves(llm, held)


def test_it_refills_weights_that_sleep_has_discarded(llm):
    with offer(llm, model := new_model()):
        bed.update(llm, 1)
        llm.sleep(2)
        for tags in (["kv_cache"], ["weights"]):
            with pytest.raises(sw.ArgumentError, match="asleep"):
                bed.update(llm, 1)
            llm.wake_up(tags)
        bed.update(llm, 1)
    assert serves(llm, model)
    assert llm.apply_model(lambda live: any(one.isnan().any() for one in live.parameters())) == [
        False
    ]


def test_it_never_answers_from_weights_that_sleep_has_discarded(llm, held):
    llm.sleep(2)
    llm.wake_up(["weights"])
    with pytest.raises(sw.StaleHandleError):
        bed.update(llm, 1)
    llm.wake_up()
    with pytest.raises(sw.Error, match="left the weights incomplete"):
        bed.generate(llm)


@pytest.mark.parametrize("is_paused", [False, True])
def test_no_key_or_value_of_the_old_weights_is_used_again(llm, held, is_paused):
    import vllm

    asked = vllm.SamplingParams(max_tokens=4, ignore_eos=True)
    llm.llm_engine.add_request("running", {"prompt_token_ids": bed.PROMPT}, asked)
    llm.llm_engine.step()
    if is_paused:
        llm.sleep(0, "keep")
    with offer(llm, model := new_model()):
        bed.update(llm, 1)
    if is_paused:
        llm.wake_up(["scheduling"])
    ended = []
    while llm.llm_engine.has_unfinished_requests():
        ended += [one.outputs[0].finish_reason for one in llm.llm_engine.step() if one.finished]
    assert ended == ["length"] and serves(llm, model)


def test_it_refuses_for_as_long_as_its_cache_cannot_be_emptied(llm, held, monkeypatch):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    monkeypatch.setattr(scheduler, "reset_connector_cache", lambda: False)
    with offer(llm, model := new_model()):
        bed.update(llm, 1)
    with pytest.raises(sw.Error, match="could not empty its cache"):
        bed.generate(llm)
    monkeypatch.undo()
    assert serves(llm, model)


def without(model, glob):
    return {name: one for name, one in checkpoint_of(model).items() if not fnmatch(name, glob)}


@pytest.mark.parametrize("kept", ["*norm.weight", "*.o_proj.weight"])
def test_kept_parameters_keep_their_values_unless_sleep_has_discarded_them(llm, held, kept):
    model = new_model()
    old = {name: one for name, one in held.state_dict().items() if fnmatch(name, kept)}
    model.load_state_dict(old, strict=False)
    with offer(llm, without(model, kept), keep=[kept]):
        bed.update(llm, 1)
        assert serves(llm, model)
        llm.sleep(2)
        llm.wake_up()
        with pytest.raises(sw.PlanError, match="no values to keep"):
            bed.update(llm, 1)


def test_a_parameter_that_vllm_would_repack_or_rebuild_cannot_be_kept(llm, held):
    weights = without(new_model(), "*.experts.*.down_proj.weight")
    refusal = pytest.raises(sw.PlanError, match=r"w2_weight': vLLM (would process|rebuilds)")
    with offer(llm, weights, keep=["*.w2_weight"]), refusal:
        bed.update(llm, 1)
    assert serves(llm, held)


def test_a_checkpoint_is_a_source(llm, tmp_path):
    (model := new_model()).save_pretrained(tmp_path)
    with sw.open_checkpoint(tmp_path) as source:
        bed.connect(llm, [source.handle])
        bed.update(llm, None)
    assert serves(llm, model) and bed.statuses(llm)[0]["version"] == 0


def test_a_tied_embedding_may_have_an_adapter_that_is_not_active(llm):
    import peft

    model = peft.get_peft_model(new_model(), peft.LoraConfig(target_modules=["q_proj"]))
    model.add_adapter("idle", peft.LoraConfig(target_modules=["embed_tokens"]))
    with WeightSync(model, llm) as sync:
        sync.update()
    assert serves(llm, model)


def test_it_follows_a_trainer_that_gains_lora(llm):
    import peft

    with WeightSync(model := new_model(), llm) as sync:
        assert sync.update() == 1 and llm.get_weight_version() == "1"
        before = bed.generate(llm)
        targets = ["q_proj", "v_proj", "o_proj"]
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
        assert sync.stage() == 2 and bed.generate(llm)[0] == before[0]
        assert sync.commit() == 2
    assert serves(llm, model) and bed.generate(llm) != before
