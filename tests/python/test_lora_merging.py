"""A reader merges a PEFT model's adapters into the weights that PEFT itself would give."""

import copy

import peft
import pytest
import torch
from boxes import assert_gives, assert_publishes
from test_checkpoint_names import checkpoint_of, model_of
from tiny_models import run_language_model, tiny_model, tiny_settings
from torch.distributed.fsdp import fully_shard

import shardwire as sw
from shardwire import _lora_notes
from shardwire._offered import list_everything
from shardwire.integrations import _lora_merging
from shardwire.integrations._checkpoint_tensors import checkpoint_tensors

CLOSE = {"rtol": 1e-5, "atol": 1e-6}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def lora(*modules, **options):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": list(modules)} | options)


def adapted(model, config, **others):
    model = peft.get_peft_model(model_of(model) if isinstance(model, str) else model, config)
    for name, one in others.items():
        model.add_adapter(name, one)
    for name, one in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            one.data.normal_(0, 0.2)
    return model.eval()


def tied_llama():
    return tiny_model("llama", tiny_settings("llama")[1])


def assert_merges(model, folder, **tolerances):
    expected = checkpoint_of(copy.deepcopy(model).merge_and_unload(), folder)
    return assert_publishes(model, model.config, expected, **(tolerances or CLOSE))


def assert_computes_alike(publisher, model, tensors=None):
    """For a Llama, whose checkpoint has the names that it has in memory."""
    offered = {one.name: one for one in list_everything([publisher.handle])}
    tensors = tensors or checkpoint_tensors(model.config, list(offered.values()))
    whole = {
        name: torch.empty(one.shape, dtype=getattr(torch, one.dtype))
        for name, one in offered.items()
    }
    sw.Subscriber([publisher.handle], whole).pull().get()
    state = {}
    for name, one in tensors.items():
        box = [0] * len(one.shape), one.shape
        state[name] = one.assemble(*box, (whole[part.name] for part in one.parts(*box)))
    plain = model_of("llama")
    plain.load_state_dict(state)
    torch.testing.assert_close(
        run_language_model(plain), run_language_model(model), rtol=1e-4, atol=1e-4
    )
    return tensors


CASES = {
    "all linear": ("llama", lora(target_modules="all-linear")),
    "rslora": ("llama", lora("q_proj", use_rslora=True)),
    "patterns": (
        "llama",
        lora("q_proj", "up_proj", rank_pattern={"up_proj": 7}, alpha_pattern={"1.mlp.up_proj": 2}),
    ),
    "embedding and head": ("llama", lora("embed_tokens", "lm_head")),
    "bias": ("llama", lora("q_proj", "down_proj", lora_bias=True, bias="all")),
    "modules to save": ("llama", lora("q_proj", modules_to_save=["lm_head", "input_layernorm"])),
    "fan in": ("gpt2", lora("c_attn", "c_fc", fan_in_fan_out=True)),
    "convolution": ("qwen2_vl", lora("proj", "q_proj")),
    "experts": ("mixtral", lora("q_proj", target_parameters=[*EXPERTS, "gate.weight"])),
    "one parameter": ("qwen3_moe", lora(target_parameters=EXPERTS[:1])),
    "transposed experts": ("gpt_oss", lora(target_parameters=EXPERTS)),
    "experts that are saved transposed": ("qwen3_vl_moe", lora(target_parameters=EXPERTS)),
}


@pytest.mark.parametrize("model_type, config", CASES.values(), ids=CASES)
def test_it_merges_as_peft_does(model_type, config, tmp_path):
    tensors = assert_merges(adapted(model_type, config), tmp_path)
    assert {one.is_copy for one in tensors.values()} == {True, False}


def test_products_in_slices_and_experts_with_no_view(tmp_path, monkeypatch):
    monkeypatch.setattr(_lora_merging, "_PRODUCT_ELEMENTS", 200)
    monkeypatch.setattr(_lora_notes, "_by_expert", lambda *_: None)
    assert_merges(adapted("mixtral", lora("embed_tokens", target_parameters=EXPERTS)), tmp_path)


def test_an_expert_needs_only_its_own_factors(tmp_path):
    tensors = assert_merges(adapted("mixtral", lora(target_parameters=EXPERTS)), tmp_path)
    parts = tensors["model.layers.0.block_sparse_moe.experts.2.w3.weight"].parts([1, 2], [5, 7])
    assert [list(one.shape) for one in parts] == [[1, 5, 7], [16], [3, 7], [5, 3, 1]]


@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.bfloat16])
def test_bfloat16_is_rounded_as_peft_rounds_it(adapter_dtype, tmp_path):
    # With a rank of one, no sum depends on the order of its terms.
    config = lora("q_proj", "embed_tokens", r=1, lora_alpha=0.3)
    model = adapted(model_of("llama").bfloat16(), config, first=copy.deepcopy(config))
    model.base_model.set_adapter(["first", "default"])
    for name, one in model.named_parameters():
        one.data = one.data.to(adapter_dtype if "lora_" in name else one.dtype)
    assert_merges(model, tmp_path, atol=0)


@pytest.mark.parametrize("snapshot", [False, True])
def test_one_plan_follows_the_active_adapters_and_their_scaling(snapshot):
    model = adapted("llama", lora("q_proj", "up_proj"), other=lora("q_proj", "v_proj", r=2))
    layer = model.get_submodule(f"base_model.model.{QUERIES.removesuffix('.weight')}")
    changes = [
        lambda: None,
        lambda: model.set_adapter("other"),
        lambda: model.base_model.set_adapter(["other", "default"]),
        lambda: layer.set_scale("default", 0.25),
        model.base_model.disable_adapter_layers,
    ]
    tensors = None
    with sw.Publisher(model, snapshot=snapshot) as publisher:
        for version, change in enumerate(changes):
            publisher.retract()
            change()
            publisher.publish(version)
            tensors = assert_computes_alike(publisher, model, tensors)


def test_merged_adapters_are_not_applied_again():
    model = adapted("llama", lora("q_proj"), other=lora("q_proj"))
    with sw.Publisher(model, snapshot=True) as publisher:
        model.merge_adapter()
        for layer in model.base_model.model.model.layers:
            layer.self_attn.q_proj.set_adapter(["default", "other"])
        publisher.publish(1)
        assert all(one.is_copy for one in assert_computes_alike(publisher, model).values())
        model.unmerge_adapter()
        publisher.publish(2)
        assert not assert_computes_alike(publisher, model)[QUERIES].is_copy


def test_unused_copies_and_variants_are_left_out():
    saving = {"modules_to_save": ["lm_head"]}
    model = adapted(
        "llama", lora("q_proj", **saving), other=lora("q_proj", use_dora=True, **saving)
    )
    with sw.Publisher(model, snapshot=True) as publisher:
        publisher.publish(1)
        assert_computes_alike(publisher, model)
        with model.disable_adapter():
            publisher.publish(2)
            assert_computes_alike(publisher, model)


@pytest.mark.parametrize(
    "config",
    [
        lora("q_proj", use_dora=True),
        lora(target_parameters=EXPERTS),
        peft.VeraConfig(target_modules=["q_proj"], r=2),
    ],
)
def test_the_trainer_may_merge_first(config, tmp_path):
    model = adapted("mixtral", config)
    expected = checkpoint_of(copy.deepcopy(model).merge_and_unload(), tmp_path)
    model.merge_adapter()
    assert_publishes(model, model.config, expected)


def test_a_narrowed_snapshot_keeps_the_scaling_exact(tmp_path):
    model = adapted(model_of("llama").bfloat16(), lora("q_proj", r=1, lora_alpha=0.3))
    narrow = copy.deepcopy(model).bfloat16()
    with sw.Publisher(model, snapshot=True, dtype=torch.bfloat16) as publisher:
        publisher.publish(1)
        expected = checkpoint_of(narrow.merge_and_unload(), tmp_path)
        assert_gives([publisher.handle], model.config, expected)


@pytest.mark.parametrize("weights_of", [lambda model: model, lambda model: model.state_dict()])
def test_a_generator_with_adapters_of_its_own_needs_no_notes(weights_of):
    trainer, generator = (adapted("mixtral", lora(target_parameters=EXPERTS)) for _ in range(2))
    for one in generator.parameters():
        one.data.zero_()
    with sw.Publisher(weights_of(trainer), snapshot=False) as publisher:
        publisher.publish(1)
        sw.Subscriber([publisher.handle], generator).pull().get()
    torch.testing.assert_close(generator.state_dict(), trainer.state_dict(), rtol=0, atol=0)


def changed(model, change):
    change(model)
    return model


def quantise(model):
    weight = model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight
    weight.data = weight.data.to(torch.float8_e4m3fn)


def untie(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())


def merge_and_disable(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


EMBEDDING = "model.embed_tokens.weight"
PROMPT = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
IA3 = peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[])
ADALORA = peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9)
REFUSED = {
    "dora": (lambda: adapted("llama", lora("q_proj", use_dora=True)), QUERIES, "DoRA"),
    "ia3": (lambda: adapted("llama", IA3), QUERIES, "not LoRA"),
    "adalora": (lambda: adapted("llama", ADALORA), QUERIES, "merge_adapter"),
    "prompt": (lambda: adapted("llama", PROMPT), "*", "PEFT method"),
    "tokens": (
        lambda: adapted("llama", lora("q_proj", trainable_token_indices=[1])),
        EMBEDDING,
        "trainable tokens",
    ),
    "quantised": (
        lambda: changed(adapted("llama", lora("q_proj")), quantise),
        QUERIES,
        "quantised",
    ),
    "no bias": (lambda: adapted("mistral", lora("q_proj", lora_bias=True)), QUERIES, "has none"),
    "disabled": (
        lambda: changed(adapted("llama", lora("q_proj")), merge_and_disable),
        QUERIES,
        "still merged",
    ),
    "tied embedding": (lambda: adapted(tied_llama(), lora("embed_tokens")), EMBEDDING, "ties"),
    "tied head": (lambda: adapted(tied_llama(), lora("lm_head")), "lm_head.weight", "ties"),
    "tied by the config alone": (
        lambda: adapted(changed(tied_llama(), untie), lora("lm_head")),
        "lm_head.weight",
        "ties",
    ),
    "tied copy": (
        lambda: adapted(tied_llama(), lora("q_proj", modules_to_save=["lm_head"])),
        "lm_head.weight",
        "ties",
    ),
}


def plan(weights, config):
    with sw.Publisher(weights, snapshot=False) as publisher:
        return checkpoint_tensors(config, list_everything([publisher.handle]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make, name, cause", REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_merged_is_refused(make, name, cause):
    model = make()
    with pytest.raises(sw.PlanError, match=cause) as refusal:
        plan(model, model.config)
    assert refusal.value.tensor == name


def test_another_release_of_peft_fails_only_the_reader_that_merges():
    model = adapted("llama", lora("q_proj"))
    for layer in model.modules():
        vars(layer).pop("lora_bias", None)  # PEFT 0.13 has none.
    with sw.Publisher(model, snapshot=False) as publisher:
        offered = list_everything([publisher.handle])
    with pytest.raises(sw.PlanError, match="release of PEFT"):
        checkpoint_tensors(model.config, offered)


def test_a_state_dict_with_adapters_is_refused():
    model = adapted("llama", lora("q_proj"))
    with pytest.raises(sw.PlanError, match="lora_A.*PEFT model itself"):
        plan(model.state_dict(), model.config)


@pytest.mark.filterwarnings("ignore")
def test_tied_weights_that_stay_equal_or_that_the_engine_keeps_apart(tmp_path):
    config = lora("q_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    assert_merges(adapted(tied_llama(), config), tmp_path)
    model = adapted(tied_llama(), lora("lm_head"))
    model.config.tie_word_embeddings = False
    tensors = plan(model, model.config)
    assert tensors[EMBEDDING].is_copy and not tensors["lm_head.weight"].is_copy


def sharded_model():
    config = lora("q_proj", "embed_tokens", target_parameters=EXPERTS, modules_to_save=["lm_head"])
    return adapted("mixtral", config)


class Trainer(sw.Actor):
    @sw.endpoint
    def publish(self):
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo")
        self.model = sharded_model()
        for layer in self.model.base_model.model.model.layers:
            fully_shard(layer.self_attn.q_proj)
            fully_shard(layer)
        fully_shard(self.model)
        self.publisher = sw.Publisher(self.model, snapshot=False)
        self.publisher.publish(1)
        return self.publisher.handle


def test_under_fsdp2(tmp_path):
    model = sharded_model()
    expected = checkpoint_of(model.merge_and_unload(), tmp_path)
    with sw.spawn_procs({"dp": 2}) as procs:
        handles = list(procs.spawn("trainer", Trainer).publish.call().get())
        assert_gives(handles, model.config, expected, **CLOSE)
