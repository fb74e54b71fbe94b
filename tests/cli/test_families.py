"""Every family of config/families is proved by running tiny models on their ranks' files."""

import json
import re

import pytest
import torch
import transformers
from harness import ROOT, reshard, run, run_json
from models import load, load_model, save_model
from parallel_run import load_rank, run_ranks
from tiny_models import TEXT, WIDE_HEADS, run_language_model, run_model, tiny_model, tiny_settings

FILES = [
    json.loads(re.sub(r"(?m)^\s*//.*", "", file.read_text()))
    for file in sorted((ROOT / "config/families").rglob("*.json"))
]
MODELS = {
    f"{model_type}-{number}": (model_type, settings)
    for file in FILES
    for model_type in file.get("model_types", [])
    for number, settings in enumerate(tiny_settings(model_type))
}
# These have no family, and their names, shapes and configuration are enough.
MODELS |= {
    name: (name, TEXT | WIDE_HEADS) for name in ["smollm3", "seed_oss", "hunyuan_v1_moe", "phimoe"]
}


@pytest.fixture(scope="module", params=MODELS.values(), ids=MODELS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = tiny_model(*request.param)
    model.save_pretrained(folder)
    return model, folder


def cut(saved, layout, ranks, tmp_path):
    model, folder = saved
    out = tmp_path / layout
    assert reshard(folder, None, layout, "--out", out)["missing_tensors"] == []
    return [load_rank(model, out / f"rank-{rank}.safetensors") for rank in range(ranks)]


def test_the_ranks_compute_what_the_whole_model_does(saved, tmp_path):
    model, _ = saved
    with torch.no_grad():
        expected = run_model(model)
    blocks = {
        name: type(module).__name__
        for name, module in model.named_modules()
        if re.search("(Attention|MLP|Mlp|Experts)$", type(module).__name__)
        and re.search(r"\b(layers|blocks|h)\.\d", name)
        and not re.search("token2wav|code2wav|model.audio_tower", name)  # These stay whole.
    }
    experts = [name for name in blocks if blocks[name].endswith("Experts")]
    for ep, tp in [(1, 2), (1, 4), *([(2, 1), (2, 2)] if experts else [])]:
        ranks = cut(saved, f"ep={ep},tp={tp}", ep * tp, tmp_path)
        outputs, reached = run_ranks([rank for rank, _ in ranks], model, tp, run_model)
        for found in outputs:
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        # Replicating everything would give the right output too.
        for block in blocks if tp > 1 else experts:
            assert any(f"{name}.".startswith(f"{block}.") and reached[name] for name in reached)
        assert all(ran for name, ran in reached.items() if "talker.model.embed" not in name)


def test_each_stage_has_what_its_turn_of_the_forward_pass_uses(saved, tmp_path):
    model, _ = saved
    stages = cut(saved, "pp=2", 2, tmp_path)
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), set()).add(name)
    used = []
    hooks = [
        module.register_forward_pre_hook(lambda one, _: used.extend(one.parameters(recurse=False)))
        for module in model.modules()
    ]
    with torch.no_grad():
        run_language_model(model)
    for hook in hooks:
        hook.remove()
    held = [[bool(names[id(one)] & loaded) for one in used] for _, loaded in stages]
    handover = held[0].index(False)
    assert handover > 0 and all(held[1][handover:])
    for parameter in model.parameters():
        holders = [loaded for _, loaded in stages if names[id(parameter)] & loaded]
        assert len(holders) == len(names[id(parameter)]), names[id(parameter)]  # Two if tied.


def test_the_report_names_any_tensor_of_the_decoder_that_is_missing(saved, tmp_path):
    _, folder = saved
    config = json.loads((folder / "config.json").read_text())
    if not any(config["model_type"] in file.get("model_types", []) for file in FILES):
        pytest.skip("only a family says which tensors a layer has")
    tensors = load_model(folder)
    towers = "vision|visual|audio|talker|wav|projector"
    kinds = {
        re.sub(r"\d+", "N", name): name
        for name, tensor in tensors.items()
        if tensor.dim() > 1 and not re.search(towers, name)
    }
    optional = "per_layer|shared_expert_gate" + ("|[kv]_proj" * ("gemma4" in config["model_type"]))
    for number, name in enumerate(one for one in kinds.values() if not re.search(optional, one)):
        rest = {other: tensors[other] for other in tensors if other != name}
        model = save_model(tmp_path / str(number), rest, config)
        assert run_json("plan", model, "--to", "dp=1")["missing_tensors"] == [name]


def test_every_file_serves_a_tested_type():
    used = {"unknown"} | {file["name"] for file in FILES if "model_types" in file}
    used |= {file.get("extends") for file in FILES}
    used |= {part.get("family") for file in FILES for part in file.get("parts", [])}
    assert {file["name"] for file in FILES} <= used


def test_the_defaults_of_nested_configurations_are_those_of_transformers():
    checked = 0
    for file in FILES:
        for part in file.get("parts", []):
            for key, value in part.get("defaults", {}).items():
                config = transformers.AutoConfig.for_model(file["name"])
                assert getattr(getattr(config, part["config"][0]), key) == value
                checked += 1
    assert checked


def test_the_types_that_tie_by_default_are_those_of_transformers():
    for file in FILES:
        configs = map(transformers.AutoConfig.for_model, file.get("model_types", []))
        tied = [one.model_type for one in configs if getattr(one, "tie_word_embeddings", False)]
        assert file.get("tied_by_default", []) == tied


REFUSED = {
    "olmo2": ({}, "q_norm"),  # It normalises over all heads.
    "cohere": ({"use_qk_norm": True}, "q_norm"),
    "bitnet": ({}, "sub_norm"),
    "diffllama": ({}, "lambda_"),
    "phi": ({}, "self_attn"),
    "gpt_neox": ({}, "attention"),
    "qwen3_next": (
        WIDE_HEADS | {"layer_types": ["full_attention"] * 3, "mlp_only_layers": [0, 1, 2]},
        "q_proj",  # Each head has a gate beside its queries.
    ),
}


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_model_that_only_looks_like_llama_is_refused_with_a_layout_that_is_right(
    model_type, tmp_path
):
    settings, culprit = REFUSED[model_type]
    model = tiny_model(model_type, TEXT | settings)
    model.save_pretrained(tmp_path / "model")
    refusal = run("reshard", tmp_path / "model", "--to", "tp=2", "--out", tmp_path / "out")
    message, brace, layout = refusal.stderr.partition('{"mesh"')
    assert refusal.returncode == 2 and not (tmp_path / "out").exists()
    assert culprit in message.split(":")[1] and model_type in message
    (tmp_path / "layout.json").write_text(brace + layout)
    reshard(tmp_path / "model", None, tmp_path / "layout.json", "--out", tmp_path / "out")
    ranks = [load_rank(model, tmp_path / f"out/rank-{rank}.safetensors")[0] for rank in range(2)]
    with torch.no_grad():
        expected = run_model(model)
    for found in run_ranks(ranks, model, 2, run_model)[0]:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "is_proved"),
    [("qwen3_moe", True), ("mixtral", True), ("gpt2", True), ("gpt_bigcode", False)]
    + [(name, False) for name in ("glm4", "phi3", "gpt_oss", "llama4_text", "gemma3")],
)
def test_with_no_model_type_the_cut_is_the_same_or_refused(model_type, is_proved, tmp_path):
    model = tmp_path / "model"
    tiny_model(model_type, tiny_settings(model_type)[0]).save_pretrained(model)
    reshard(model, None, "tp=2", "--out", tmp_path / "known")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_type": None}))
    result = run("reshard", model, "--to", "tp=2", "--out", tmp_path / "unknown")
    assert result.returncode == (0 if is_proved else 2), result.stderr
    if is_proved:
        found, expected = (
            load(tmp_path / one / "rank-1.safetensors") for one in ("unknown", "known")
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_qwen3_vl_experts_are_cut_in_the_orientation_of_the_released_checkpoints(tmp_path):
    """transformers saves them as [expert, out, in]. Qwen's own files have [expert, in, out]."""
    tiny_model("qwen3_vl_moe", tiny_settings("qwen3_vl_moe")[0]).save_pretrained(tmp_path / "new")

    def turned(tensors):
        return {
            name: one.mT.contiguous() if ".experts." in name else one
            for name, one in tensors.items()
        }

    config = json.loads((tmp_path / "new/config.json").read_text())
    save_model(tmp_path / "old", turned(load_model(tmp_path / "new")), config)
    for one in ("new", "old"):
        reshard(tmp_path / one, None, "ep=2,tp=2", "--out", tmp_path / f"{one}-ranks")
    found, expected = (load(tmp_path / f"{one}-ranks/rank-3.safetensors") for one in ("old", "new"))
    torch.testing.assert_close(found, turned(expected), rtol=0, atol=0)


def test_fsdp_divides_the_fused_tensor_that_tp_leaves_to_a_rank(tmp_path):
    tiny_model("phi3", TEXT).save_pretrained(tmp_path / "model")
    for layout in ("tp=4", "fsdp=3,tp=4"):
        reshard(tmp_path / "model", None, layout, "--out", tmp_path / layout)
    expected = load(tmp_path / "tp=4/rank-2.safetensors")
    shards = [load(tmp_path / f"fsdp=3,tp=4/rank-{rank}.safetensors") for rank in (2, 6, 10)]
    found = {name: torch.cat([one[name] for one in shards]) for name in expected}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
