"""A model that transformers holds in memory gives the tensors that it would save."""

import copy
import re
import sys

import pytest
import torch
import transformers
from boxes import assert_publishes, offer_of
from safetensors.torch import load_file, save_file
from tiny_models import OTHER_MODELS, TEXT, TEXT_MODELS, VIT, tiny_model, tiny_settings
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import shardwire as sw
from shardwire.integrations import _transformers_conversions, _transformers_names
from shardwire.integrations._checkpoint_tensors import checkpoint_tensors

QUICK = ["mixtral", "qwen3_moe", "deepseek_v3", "llava", "gemma3", "qwen2_vl", "qwen3_vl_moe"]
OTHERS = [*TEXT_MODELS, *OTHER_MODELS, "qwen2_moe", "olmoe", "phimoe", "granitemoe", "gpt_neox"]
TYPES = [
    *QUICK,
    *(pytest.param(one, marks=pytest.mark.real_model) for one in OTHERS if one not in QUICK),
]


def model_of(model_type):
    return tiny_model(model_type, tiny_settings(model_type)[0])


def checkpoint_of(model, folder):
    """What it saves, in the layout of published checkpoints, and with every tied name."""
    model = copy.deepcopy(model)
    for part in model.modules():
        for name, one in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(one.detach().clone()))
    model.save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    if model.config.model_type in ("llava", "gemma3"):
        saved = {
            re.sub("^vision_tower", "vision_tower.vision_model", name): one
            for name, one in saved.items()
        }
    if model.config.model_type == "qwen3_vl_moe":
        saved |= {name: one.mT.contiguous() for name, one in saved.items() if ".experts." in name}
    return saved


@pytest.mark.parametrize("model_type", TYPES)
def test_a_model_and_its_checkpoint_both_give_the_checkpoint(model_type, tmp_path):
    for settings in tiny_settings(model_type):
        model = tiny_model(model_type, settings)
        saved = checkpoint_of(model, tmp_path)
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        before = config.to_dict()
        tensors = assert_publishes(model, config, saved)
        assert all(one.is_copy for one in tensors.values())
        assert_publishes(saved, config, saved)
        assert config.to_dict() == before


@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl_moe"])
def test_transformers_loads_the_published_layouts(model_type, tmp_path):
    model = model_of(model_type)
    saved = {name: one.clone() for name, one in checkpoint_of(model, tmp_path).items()}
    save_file(saved, tmp_path / "model.safetensors")
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_config_of_the_engines_own_class(tmp_path):
    class OwnConfig(transformers.PretrainedConfig):
        model_type = "own"

    model = model_of("mixtral")
    settings = model.config.to_dict() | {"architectures": ["MixtralForCausalLM"]}
    del settings["model_type"]
    assert_publishes(model, OwnConfig(**settings), checkpoint_of(model, tmp_path))
    assert_publishes(model, OwnConfig(architectures=["OwnForCausalLM"]), model.state_dict())


def test_transformers_4_changes_no_name(monkeypatch):
    model = model_of("mixtral")
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
    assert_publishes(model, model.config, model.state_dict())


def test_a_trainer_with_only_the_text_part():
    text = TEXT | {"layer_types": ["full_attention"] * 3, "head_dim": 8}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=VIT | {"depth": 1})
    model = transformers.Qwen3_5ForCausalLM(config.text_config)
    saved = {
        re.sub("^model", "model.language_model", name): one
        for name, one in model.state_dict().items()
    }
    assert_publishes(model, config, saved)


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen3_moe"])
def test_no_model_is_built_for_a_checkpoints_names(model_type, tmp_path, monkeypatch):
    model = model_of(model_type)
    saved, built = checkpoint_of(model, tmp_path), []
    monkeypatch.setattr(_transformers_names, "_on_meta", lambda *given: built.append(given))
    assert checkpoint_tensors(model.config, offer_of(saved)).keys() == saved.keys()
    assert not built


def test_layers_share_one_trace(monkeypatch):
    model, traces, trace = model_of("mixtral"), [], _transformers_conversions.Trace
    monkeypatch.setattr(
        _transformers_conversions, "Trace", lambda *given: traces.append(given) or trace(*given)
    )
    checkpoint_tensors(model.config, offer_of(model.state_dict()))
    assert len(traces) == 2  # One is for the gates and ups, and one for the downs.


@pytest.fixture
def llama_with(monkeypatch):
    """A Llama for which transformers has these conversions."""

    def make(*conversions):
        conversion_mapping.get_checkpoint_conversion_mapping("llama")
        known = conversion_mapping._checkpoint_conversion_mapping_cache
        monkeypatch.setitem(known, "llama", list(conversions))
        return model_of("llama")

    return make


def fused_mlp():
    return loading.WeightConverter(
        "mlp.w13.weight",
        ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
        [loading.Interleave(dim=0), loading.Chunk(dim=0)],
    )


def permuted_queries():
    return loading.WeightConverter("q_proj.weight", "q_proj.weight", [loading.PermuteForRope()])


def test_joins_and_permutations(llama_with, tmp_path):
    model = llama_with(fused_mlp(), permuted_queries())
    saved = checkpoint_of(model, tmp_path)
    assert "model.layers.0.mlp.w13.weight" in saved
    assert_publishes(model, model.config, saved)
    assert_publishes(saved, model.config, saved)


def assert_refuses(config, tensors, name, cause):
    with pytest.raises(sw.PlanError, match=cause) as refusal:
        checkpoint_tensors(config, offer_of(tensors))
    assert refusal.value.tensor == name


def test_half_of_a_joined_tensor_is_refused(llama_with):
    model = llama_with(fused_mlp())
    del (state := model.state_dict())[name := "model.layers.1.mlp.up_proj.weight"]
    assert_refuses(model.config, state, name, "no source offers it")


def test_a_layout_that_cannot_be_told_is_refused(llama_with):
    model = llama_with(permuted_queries())
    name = "model.layers.0.self_attn.q_proj.weight"
    assert_refuses(model.config, model.state_dict(), name, "do not tell")


@pytest.mark.parametrize("change", [lambda one: one + 1, lambda one: one.half().float()])
def test_a_conversion_that_computes_is_refused(llama_with, change, tmp_path):
    class Computes(loading.ConversionOps):
        reverse_op = property(lambda self: self)

        def convert(self, given, target_patterns, **_):
            return {target_patterns[0]: change(*next(iter(given.values())))}

    model = llama_with(loading.WeightConverter("output.weight", "lm_head.weight", [Computes()]))
    assert_refuses(model.config, model.state_dict(), "lm_head.weight", "cannot be traced")
    saved = checkpoint_of(model, tmp_path)
    assert_publishes(saved, model.config, saved)


def test_a_tensor_in_both_forms_is_refused():
    model = model_of("mixtral")
    state, name = model.state_dict(), "model.layers.0.mlp.gate.weight"
    state[name.replace("mlp", "block_sparse_moe")] = state[name]
    assert_refuses(model.config, state, name, "also offered")


def test_a_config_that_builds_no_model_is_refused():
    model = model_of("qwen3_moe")
    model.config.hidden_act = "unknown"
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert_refuses(model.config, model.state_dict(), name, "cannot build")
