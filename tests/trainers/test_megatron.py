"""Four ranks of Megatron-Core publish, and transformers computes with what is pulled from them."""

import pytest
import torch
import transformers
from manual import block
from processes import Processes
from safetensors.torch import load_file

import shardwire as sw
from shardwire.integrations import megatron

# Megatron has 64 rows, so that at TP 4 one rank has some padding and one has nothing else.
VOCABULARY = 41
TOKENS = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))

TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
EP, EXPERT_TP = "expert_model_parallel_size", "expert_tensor_parallel_size"
VIRTUAL = "virtual_pipeline_model_parallel_size"

EXPERTS = dict(num_moe_experts=4, moe_ffn_hidden_size=16, moe_router_topk=2)
QWEN3_MOE = EXPERTS | dict(qk_layernorm=True)
QWEN2_MOE = EXPERTS | dict(
    add_qkv_bias=True,
    moe_router_pre_softmax=True,
    moe_shared_expert_intermediate_size=24,
    moe_shared_expert_gate=True,
)

HF_EXPERTS = dict(num_experts=4, moe_intermediate_size=16, num_experts_per_tok=2)
HF_SETTINGS = {
    "qwen3_moe": HF_EXPERTS | dict(norm_topk_prob=True),
    "qwen2_moe": HF_EXPERTS | dict(norm_topk_prob=False, shared_expert_intermediate_size=24),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with Processes("megatron_rank", "Rank", [(rank, 4, folder) for rank in range(4)]) as started:
        yield started


def hf_model(kind="llama", **settings):
    usual = dict(
        vocab_size=VOCABULARY,
        num_hidden_layers=4,
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=8,
        rms_norm_eps=1e-6,
        tie_word_embeddings=False,
    )
    config = transformers.AutoConfig.for_model(kind, **usual | HF_SETTINGS.get(kind, {}) | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_same_logits(model, ranks):
    with torch.no_grad():
        ours = model(TOKENS).logits
    assert ours.std() > 0.5
    for theirs in map(torch.from_numpy, ranks.logits(TOKENS.numpy())):
        torch.testing.assert_close(ours, theirs[..., :VOCABULARY], atol=1e-4, rtol=0)


def test_the_manuals_example(ranks):
    ranks.build({TP: 2, PP: 2})
    handles, *_ = ranks.run_manual(block("docs/how-to/megatron.md", "publisher"), VOCABULARY)
    assert sw.Subscriber(handles, model := hf_model()).pull().get() == 2
    assert_same_logits(model, ranks)


DENSE = {
    "tp 4 cuts query groups": ("llama", {TP: 4}, {}, {}),
    "tp 4 cuts the only key head": (
        "llama",
        {TP: 4, "num_query_groups": 1},
        {},
        dict(num_key_value_heads=1),
    ),
    "tp 2 with replicas and biases": (
        "llama",
        {TP: 2, "num_query_groups": 4, "add_bias_linear": True},
        dict(ddp={}),
        dict(num_key_value_heads=4, attention_bias=True, mlp_bias=True),
    ),
    "tied on one stage": (
        "qwen2",
        {TP: 4, "add_qkv_bias": True},
        dict(tied=True),
        dict(tie_word_embeddings=True),
    ),
    "tied across virtual stages": (
        "qwen3",
        {TP: 2, PP: 2, VIRTUAL: 2, "qk_layernorm": True},
        dict(tied=True),
        dict(tie_word_embeddings=True),
    ),
    "tied into an untied model": ("llama", {PP: 4}, dict(tied=True), {}),
    "uneven stages": ("llama", {PP: 2, "num_layers_in_first_pipeline_stage": 1}, {}, {}),
}


@pytest.mark.parametrize("case", DENSE)
def test_a_dense_model_computes_megatrons_logits(ranks, case):
    kind, settings, options, hf_settings = DENSE[case]
    ranks.build(settings, **options)
    model = hf_model(kind, **hf_settings)
    with sw.Subscriber(ranks.offer(vocab_size=VOCABULARY), model) as subscriber:
        for version in 1, 2:
            ranks.retract()
            ranks.fill(seed=version)
            ranks.publish(version)
            assert subscriber.pull().get() == version
            assert_same_logits(model, ranks)
    assert ranks.copied_names() == [[]] * 4


MOE = {
    "ep 4": ("qwen3_moe", QWEN3_MOE | {EP: 4}, {}, {}),
    "ep 2 and expert tp 2": ("qwen3_moe", QWEN3_MOE | {TP: 2, EP: 2, EXPERT_TP: 2}, {}, {}),
    "ep 2 across virtual stages": (
        "qwen2_moe",
        QWEN2_MOE | {EP: 2, PP: 2, VIRTUAL: 2},
        dict(fused_norm_keys=False),
        {},
    ),
    "shared expert at tp 2, and dense layers": (
        "qwen2_moe",
        QWEN2_MOE | {TP: 2, EP: 2, EXPERT_TP: 1, "moe_layer_freq": [0, 1, 0, 1]},
        {},
        dict(mlp_only_layers=[0, 2]),
    ),
}


@pytest.mark.parametrize("case", MOE)
def test_a_mixture_of_experts_computes_megatrons_logits(ranks, case, tmp_path):
    kind, settings, options, hf_settings = MOE[case]
    ranks.build(settings, **options)
    # transformers fuses the experts in memory, so its own files say what the names must be.
    model = hf_model(kind, **hf_settings)
    model.save_pretrained(tmp_path)
    tensors = {name: one.clone() for name, one in load_file(tmp_path / "model.safetensors").items()}
    with sw.Subscriber(ranks.offer(vocab_size=VOCABULARY), tensors) as subscriber:
        for version in 1, 2:
            ranks.retract()
            ranks.fill(seed=version)
            ranks.publish(version)
            assert subscriber.pull().get() == version
            loaded = type(model).from_pretrained(None, config=model.config, state_dict=tensors)
            assert_same_logits(loaded, ranks)
    assert ranks.copied_names() == [[]] * 4


def test_bfloat16_in_both_wrappers_gives_the_rounded_weights(ranks):
    def pulled(settings, **options):
        ranks.build({TP: 2} | settings, **options)
        ranks.fill(seed=1)
        with sw.Subscriber(ranks.offer(vocab_size=VOCABULARY), model := hf_model()) as subscriber:
            ranks.publish(1)
            subscriber.pull().get()
        return model

    assert_same_logits(wide := pulled({}), ranks)
    narrow = pulled(dict(bf16=True, params_dtype=torch.bfloat16), ddp={})
    torch.testing.assert_close(
        narrow.state_dict(), wide.bfloat16().float().state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("case", ["plain", "unwrapped", "read before the step"])
def test_a_step_whose_gather_is_put_off_is_published_whole(ranks, case):
    overlap = dict(
        use_distributed_optimizer=True, overlap_param_gather=True, overlap_grad_reduce=True
    )
    ranks.build({TP: 2}, ddp=overlap)
    ranks.fill(seed=1)
    model = hf_model()
    handles = ranks.offer(unwraps=case == "unwrapped", vocab_size=VOCABULARY)
    with sw.Subscriber(handles, model) as subscriber:
        for version in 1, 2:
            before = model.lm_head.weight.clone()
            ranks.retract()
            ranks.train(TOKENS.numpy(), reads_weights=case == "read before the step")
            ranks.publish(version)
            subscriber.pull().get()
            assert_same_logits(model, ranks)
            assert not torch.equal(before, model.lm_head.weight)


def test_megatrons_own_names_serve_any_model(ranks):
    gpt2 = dict(normalization="LayerNorm", gated_linear_unit=False, add_bias_linear=True)
    positions = dict(position_embedding_type="learned_absolute")
    ranks.build(gpt2 | {TP: 2, PP: 2}, tied=True, model_options=positions)
    ranks.fill(seed=3)
    layer = {
        "self_attention.linear_qkv.layer_norm_": (32,),
        "self_attention.linear_qkv.": (96, 32),
        "self_attention.linear_proj.": (32, 64),
        "mlp.linear_fc1.layer_norm_": (32,),
        "mlp.linear_fc1.": (48, 32),
        "mlp.linear_fc2.": (32, 48),
    }
    shapes = {
        "embedding.word_embeddings.weight": (64, 32),
        "embedding.position_embeddings.weight": (16, 32),
        "decoder.final_layernorm.weight": (32,),
        "decoder.final_layernorm.bias": (32,),
        **{f"decoder.layers.{name}weight": (4, *shape) for name, shape in layer.items()},
        **{f"decoder.layers.{name}bias": (4, shape[0]) for name, shape in layer.items()},
    }
    expected = {name: torch.tensor(one) for name, one in ranks.whole_tensors(shapes, 3)[0].items()}
    expected["embedding.word_embeddings.weight"].resize_(VOCABULARY, 32)
    tensors = {name: torch.zeros_like(one) for name, one in expected.items()}
    with sw.Subscriber(ranks.offer(names="megatron", vocab_size=VOCABULARY), tensors) as subscriber:
        ranks.publish(1)
        subscriber.pull().get()
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert ranks.copied_names() == [[]] * 4


@pytest.mark.parametrize(
    "path, rank, name",
    [
        ("decoder.layers.0.input_layernorm.weight", 1, "model.layers.0.input_layernorm.weight"),
        ("output_layer.weight", 3, "model.embed_tokens.weight"),
    ],
)
def test_replicas_that_have_drifted_apart_fail_the_pull(ranks, path, rank, name):
    ranks.build({TP: 2, PP: 2}, tied=True)
    ranks.fill(seed=1)
    ranks.add_to_parameter(path, rank)
    model = hf_model(tie_word_embeddings=True)
    with sw.Subscriber(ranks.offer(vocab_size=VOCABULARY), model) as subscriber:
        ranks.publish(1)
        with pytest.raises(sw.MismatchError) as failure:
            subscriber.pull().get()
    assert name in failure.value.tensors


def test_a_wrong_vocabulary_size_is_refused(ranks):
    ranks.build({TP: 2})
    with pytest.raises(sw.PlanError, match="64 rows, and vocab_size is 65"):
        ranks.offer(vocab_size=65)
    with sw.Subscriber(ranks.offer(), hf_model()) as subscriber:
        ranks.publish(1)
        with pytest.raises(sw.PlanError, match="embed_tokens|lm_head"):
            subscriber.pull().get()


@pytest.mark.parametrize("path", ["value_head", "decoder.layers.1.mlp.router.scale"])
def test_a_tensor_with_no_name_at_hugging_face_is_refused(ranks, path):
    ranks.build(QWEN3_MOE)
    ranks.add_parameter(path)
    with pytest.raises(sw.PlanError, match="have no such tensor") as failure:
        ranks.offer()
    assert failure.value.tensor == path.replace(".1.", ".")


FOREIGN = dict(
    layernorm_zero_centered_gamma=True,
    rotary_interleaved=True,
    activation_func=torch.nn.functional.gelu,
    attention_output_gate=True,
    softmax_scale=1.0,
    no_rope_freq=[0, 0, 0, 1],
    moe_router_score_function="sigmoid",
    moe_router_topk_scaling_factor=2.5,
    moe_mlp_glu_interleave_size=8,
    moe_shared_expert_gate=False,
)


@pytest.mark.parametrize("setting", FOREIGN)
def test_a_setting_that_changes_what_tensors_mean_is_refused(ranks, setting):
    ranks.build(QWEN2_MOE)
    ranks.change_settings(**{setting: FOREIGN[setting]})
    with pytest.raises(sw.PlanError, match=f"with {setting}="):
        ranks.offer()


@pytest.mark.parametrize("setting", ["gtp_weight_remat_size", "expert_gtp_weight_remat_size"])
def test_weights_that_megatron_reshards_are_refused(ranks, setting):
    ranks.build({})
    assert setting in ranks.setting_names()[0]
    ranks.change_settings(**{setting: 2})
    with pytest.raises(sw.PlanError, match="under FSDP or GTP"):
        ranks.offer()


def test_partial_rotary_embeddings_are_refused(ranks):
    ranks.build({}, model_options=dict(rotary_percent=0.5))
    with pytest.raises(sw.PlanError, match="with rotary_percent=0.5"):
        ranks.offer()


def test_each_setting_that_must_be_off_is_one_of_megatrons(ranks):
    from shardwire.integrations import _megatron_names as names

    ranks.build({})
    assert {*names._MUST_BE_OFF, *names._MUST_BE_OFF_WITH_EXPERTS} <= ranks.setting_names()[0]


@pytest.mark.parametrize(
    "model, options", [([], {}), (None, dict(names="hf")), (None, dict(vocab_size=0))]
)
def test_bad_arguments_are_refused(model, options):
    with pytest.raises(sw.ArgumentError):
        megatron.weights(model, **options)
