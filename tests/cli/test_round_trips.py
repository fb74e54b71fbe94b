"""Rank files as MODEL, and Hugging Face folders as the result."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, reshard, run, run_json
from models import (
    as_integers,
    llama_tensors,
    load,
    load_model,
    moe_tensors,
    save_model,
    write_layout,
)
from safetensors import safe_open
from safetensors.torch import save_file

MIB = 1 << 20
RELEASED = ROOT / "tests/released"
VLLM_LLAMA = ROOT / "config/layouts/vllm-llama.json"
CONFIG = {"model_type": "llama", "num_attention_heads": 6, "num_key_value_heads": 3}


def cut(model, layout, out, *more):
    reshard(model, None, layout, "--out", out, *more)
    return out


def to_hf(model, out, *more):
    assert run_json("reshard", model, "--format", "hf", "--out", out, *more)["verified"]
    return out


def assert_holds(folder, wanted):
    found = load_model(folder)
    assert sorted(found) == sorted(wanted)
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(as_integers(found[name]), as_integers(tensor)), name
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    homes = {name: file.name for file in folder.glob("*.safetensors") for name in load(file)}
    assert index["weight_map"] == homes
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in wanted.values())


def refusal(model, tmp_path, *more):
    result = run("reshard", model, "--format", "hf", "--out", tmp_path / "refused", *more)
    assert result.returncode == 2 and "; " in result.stderr, result.stderr
    assert not (tmp_path / "refused").exists() and not list(tmp_path.glob(".shardwire-*"))
    return result.stderr


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def small_files(folder):
    return {name: data for name, data in contents(folder).items() if ".safetensors" not in name}


def rewrite(file, change):
    """Lets `change` edit a file's tensors and metadata."""
    tensors = {name: tensor.clone() for name, tensor in load(file).items()}
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    change(tensors, metadata)
    save_file(tensors, file, metadata)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", llama_tensors(), CONFIG)


def test_every_dtype_and_odd_shape_comes_back(llama, tmp_path):
    first = cut(llama, "dp=2,fsdp=3", tmp_path / "first")
    second = cut(first, "fsdp=5", tmp_path / "second")
    assert_holds(to_hf(second, tmp_path / "hf"), load_model(llama))
    assert contents(cut(second, "dp=2,fsdp=3", tmp_path / "again")) == contents(first)


@pytest.mark.parametrize("has_head", [False, True])
def test_fused_and_tied_tensors_come_back(tmp_path, has_head):
    tensors = llama_tensors()
    if has_head:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    model = save_model(tmp_path / "model", tensors, CONFIG | {"tie_word_embeddings": True}, parts=2)
    fused = cut(model, f"{VLLM_LLAMA}:tp=6", tmp_path / "fused")
    assert "lm_head.weight" in load(fused / "rank-0.safetensors")
    plain = cut(fused, "fsdp=2,tp=3", tmp_path / "plain")  # This needs the embedded head counts.
    assert_holds(to_hf(plain, tmp_path / "hf"), tensors)
    assert contents(cut(plain, f"{VLLM_LLAMA}:tp=6", tmp_path / "again")) == contents(fused)


def test_pipeline_stages_with_a_tied_embedding_come_back(tmp_path):
    tensors = llama_tensors(layers=3)
    config = CONFIG | {"tie_word_embeddings": True, "num_hidden_layers": 3}
    stages = cut(save_model(tmp_path / "model", tensors, config), "tp=3,pp=3", tmp_path / "stages")
    assert_holds(to_hf(stages, tmp_path / "hf"), tensors)


def test_stacked_transposed_and_renamed_tensors_come_back(tmp_path):
    tensors = moe_tensors(3)
    stacked = {"stack": True, "transpose": True, "placements": ["by_expert_number", {"shard": 0}]}
    rules = [
        {"match": "*.experts.*.gate_proj.weight", "into": "*.w13", "concat": 1} | stacked,
        {"match": "*.experts.*.up_proj.weight", "into": "*.w13", "concat": 1} | stacked,
        {"match": "lm_head.weight", "ignore": True},
        {"match": "*.o_proj.*", "into": "*.out.*", "placements": [{"only": 1}, {"shard": 1}]},
        {"match": "*", "placements": [{"only": 0}, {"strided_shard": 0, "split_factor": 2}]},
    ]
    layout = write_layout(tmp_path / "layout.json", "ep=4,x=2", rules)
    ranks = cut(save_model(tmp_path / "model", tensors), layout, tmp_path / "ranks")
    assert load(ranks / "rank-7.safetensors") == {}
    del tensors["lm_head.weight"]
    assert_holds(to_hf(ranks, tmp_path / "hf"), tensors)
    reshard(ranks, layout, "dp=1", "--out", tmp_path / "one")
    assert_holds(to_hf(tmp_path / "one", tmp_path / "hf again"), tensors)


def test_rank_files_of_the_first_release(tmp_path):
    names = ["a.q", "a.k", "expert.0", "expert.1", "strided", "first", "unused", "embedding"]
    whole = {name: torch.arange(32.0).reshape(8, 4) + 32 * i for i, name in enumerate(names)}
    whole |= {name: whole[name].bfloat16() for name in ["expert.0", "expert.1"]}
    whole["head"] = whole["embedding"]  # Nothing says that the model lacked it.
    del whole["unused"]
    assert_holds(to_hf(RELEASED / "ranks-1", tmp_path / "hf"), whole)


def test_a_config_beside_old_rank_files_undoes_the_tie(tmp_path):
    parts = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o"]
    parts += ["mlp.gate", "mlp.up", "mlp.down"]
    names = ["model.embed_tokens", *(f"model.layers.0.{part}_proj" for part in parts)]
    whole = {f"{n}.weight": torch.arange(16.0).reshape(4, 4) + 16 * i for i, n in enumerate(names)}
    ranks = shutil.copytree(RELEASED / "ranks-1-llama", tmp_path / "ranks")
    (ranks / "config.json").write_text('{"tie_word_embeddings": true}')
    index = {"weight_map": dict.fromkeys(whole, "model-00001-of-00001.safetensors")}
    (ranks / "model.safetensors.index.json").write_text(json.dumps(index))  # Copied along.
    assert_holds(to_hf(ranks, tmp_path / "hf"), whole)
    assert small_files(tmp_path / "hf") == small_files(ranks)


def test_missing_and_repeated_rank_files_are_named(model, tmp_path):
    ranks = cut(model, "dp=2,fsdp=2", tmp_path / "ranks")
    shutil.copy(ranks / "rank-1.safetensors", ranks / "copy.safetensors")
    assert "copy.safetensors and " in refusal(ranks, tmp_path)
    (ranks / "copy.safetensors").rename(ranks / "rank-3.safetensors")
    assert "rank-3.safetensors both hold rank 1" in refusal(ranks, tmp_path)
    (ranks / "rank-3.safetensors").unlink()
    assert "lacks rank-3.safetensors" in refusal(ranks, tmp_path)
    (ranks / "rank-0.safetensors").unlink()
    assert "lacks rank-0.safetensors, rank-3.safetensors" in refusal(ranks, tmp_path)


@pytest.mark.parametrize("other", ["step", "mesh", "dtype", "release", "program"])
def test_a_foreign_rank_file_is_named(model, tmp_path, other):
    ranks = cut(model, "fsdp=3", tmp_path / "ranks")  # No element of it has a replica.
    if other == "step":
        tensors = llama_tensors()
        tensors["model.norm.weight"][0] += 1
        later = save_model(tmp_path / "later", tensors, CONFIG)
        foreign = cut(later, "fsdp=3", tmp_path / "other") / "rank-0.safetensors"
    elif other == "mesh":
        foreign = cut(model, "fsdp=2", tmp_path / "other") / "rank-0.safetensors"
    elif other == "dtype":
        foreign = cut(model, "fsdp=3", tmp_path / "other", "--dtype=fp16") / "rank-0.safetensors"
    elif other == "release":
        foreign = RELEASED / "ranks-1/rank-0.safetensors"
    else:
        foreign = model / "model.safetensors"
    shutil.copy(foreign, ranks / "rank-0.safetensors")
    assert refusal(ranks, tmp_path).split(".safetensors")[0].endswith("rank-0")


@pytest.mark.parametrize("is_old", [False, True])
def test_replicas_that_differ_are_refused(model, tmp_path, is_old):
    ranks, name = tmp_path / "ranks", "a.qk" if is_old else "model.norm.weight"
    shutil.copytree(RELEASED / "ranks-1", ranks) if is_old else cut(model, "dp=4", ranks)
    rewrite(ranks / "rank-3.safetensors", lambda tensors, _: tensors[name][-1].add_(1))
    assert "rank-3.safetensors have different values" in refusal(ranks, tmp_path)


def test_one_rank_file_serves_only_if_it_has_the_whole_model(model, tmp_path):
    replicas = cut(model, "dp=2", tmp_path / "replicas")
    assert_holds(to_hf(replicas / "rank-1.safetensors", tmp_path / "hf"), llama_tensors())
    rules = [
        {"match": "*.layers.1.*", "placements": [{"only": 1}]},
        {"match": "*", "placements": [{"only": 0}]},
    ]
    stages = cut(model, write_layout(tmp_path / "layout.json", "x=2", rules), tmp_path / "stages")
    assert "only one rank's shard" in refusal(stages / "rank-0.safetensors", tmp_path)


def test_small_files_travel_inside_the_rank_files(model, tmp_path):
    noise = random.Random(1).randbytes
    wanted = {
        "config.json": b'{"z": 1,\r\n "auto_map": {"AutoModel": "modeling_x.X"}}',
        "tokenizer.json": '{"vocab": "é模型"}'.encode() * 100_000,
        "tokenizer.model": noise(200_001),
        "merges.txt": b"",
        "generation_config.json": b"{}",
        "preprocessor_config.json": b"{ }",
        "hf_quant_config.json": b"{  }",
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
        "modeling_x.py": b"class X: ...",
    }
    for name, data in (wanted | {"secrets.json": b"{}", "optimizer.pt": b"x"}).items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_bytes(data)
    ranks = cut(cut(model, "fsdp=2", tmp_path / "first"), "dp=3", tmp_path / "ranks")
    assert sorted(os.listdir(ranks)) == [f"rank-{rank}.safetensors" for rank in range(3)]
    assert sorted(load(ranks / "rank-0.safetensors")) == sorted(llama_tensors())
    assert max(map(len, contents(ranks).values())) < len(wanted["tokenizer.json"]) / 1.5
    assert small_files(to_hf(ranks, tmp_path / "hf")) == wanted

    assert "do not hold all of tokenizer" in refusal(ranks / "rank-0.safetensors", tmp_path)
    (ranks / "tokenizer.json").write_bytes(b"newer")
    assert small_files(to_hf(ranks, tmp_path / "newer")) == wanted | {"tokenizer.json": b"newer"}


@pytest.mark.real_model
def test_a_file_too_large_for_a_header_is_asked_for(model, tmp_path):
    (model / "tokenizer.model").write_bytes(bytes(76_000_000))
    ranks = cut(model, "dp=1", tmp_path / "ranks")
    assert "do not hold all of tokenizer.model" in refusal(ranks, tmp_path)
    (model / "tokenizer.model").rename(ranks / "tokenizer.model")
    hf = to_hf(ranks, tmp_path / "hf")
    assert (hf / "tokenizer.model").stat().st_size == 76_000_000
    assert (hf / "config.json").read_bytes() == (model / "config.json").read_bytes()


@pytest.mark.parametrize("name", ["../x.json", "{tmp}/x.json", "a/x.json", "model.safetensors"])
def test_an_embedded_file_stays_in_the_folder(model, tmp_path, name):
    name = name.format(tmp=tmp_path)

    def embed(_, metadata):
        described = json.loads(metadata["shardwire"])
        described["files"][name] = 2
        metadata |= {"shardwire": json.dumps(described), f"shardwire.file.{name}": "e30="}

    ranks = cut(model, "dp=1", tmp_path / "ranks")
    rewrite(ranks / "rank-0.safetensors", embed)
    assert "cannot have a file" in refusal(ranks, tmp_path)
    assert not (tmp_path / "x.json").exists()


@pytest.mark.parametrize("by_way_of_ranks", [False, True])
def test_a_dtype_changes_the_config_and_nothing_else_in_it(tmp_path, by_way_of_ranks):
    text = '{"torch_dtype" : "%s", "text_config": {"dtype":"%s"}, "x": {"dtype": "int4"}}'
    tensors = {"w": torch.randn(5, 3), "steps": torch.arange(3)}
    model = save_model(tmp_path / "model", tensors)
    (model / "config.json").write_text(text % ("float32", "float32"))
    if by_way_of_ranks:
        hf = to_hf(cut(model, "fsdp=2", tmp_path / "ranks", "--dtype=bf16"), tmp_path / "hf")
    else:
        hf = to_hf(model, tmp_path / "hf", "--dtype=bf16")
    assert_holds(hf, tensors | {"w": tensors["w"].bfloat16()})
    assert (hf / "config.json").read_text() == text % ("bfloat16", "bfloat16")


def test_a_cast_that_overflows_leaves_no_folder(tmp_path):
    model = save_model(tmp_path / "model", {"w": torch.tensor([1.0, 1e6])})
    assert "infinit" in refusal(model, tmp_path, "--dtype=fp16")


def test_shards_have_a_bounded_size(model, tmp_path):
    hf = to_hf(model, tmp_path / "hf", "--max-shard-size", "8kB")
    assert_holds(hf, llama_tensors())
    files = sorted(hf.glob("*.safetensors"))
    assert files[0].name == f"model-00001-of-{len(files):05}.safetensors"
    for tensors in map(load, files):
        assert len(tensors) == 1 or sum(tensor.nbytes for tensor in tensors.values()) <= 8000


def test_flags_that_do_not_go_with_a_format(model, tmp_path):
    fused = f"{VLLM_LLAMA}:tp=1"
    assert "leave out --to" in refusal(model, tmp_path, "--to", "fsdp=2")
    assert "own names and shapes" in refusal(model, tmp_path, "--to", fused)
    assert "--repeat" in refusal(model, tmp_path, "--repeat", 2)
    assert "such as 5GB" in refusal(model, tmp_path, "--max-shard-size", "big")
    assert "--out" in run("reshard", model, "--format", "hf").stderr
    assert "--to is required" in run("reshard", model).stderr
    rules = [{"match": "*.layers.*", "ignore": True}, {"match": "*", "placements": ["replicate"]}]
    hf = to_hf(model, tmp_path / "hf", "--to", write_layout(tmp_path / "layout.json", "x=1", rules))
    assert_holds(hf, {name: t for name, t in llama_tensors().items() if ".layers." not in name})


def test_tensors_that_the_index_does_not_list_are_left_out(tmp_path):
    listed = {"a": torch.ones(2), "b": torch.zeros(2)}
    model = save_model(tmp_path / "model", listed, parts=2)
    stale = {"b": torch.ones(3), "old": torch.ones(1)}
    rewrite(model / "model-00001-of-00002.safetensors", lambda tensors, _: tensors.update(stale))
    assert_holds(to_hf(model, tmp_path / "hf"), listed)


def test_links_as_in_hugging_faces_cache(tmp_path):
    model = save_model(tmp_path / "model", llama_tensors(), CONFIG, parts=2)
    (model / "tokenizer.json").write_text("{}")
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    for number, file in enumerate(model.iterdir()):
        shutil.copy(file, blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    for number, name in enumerate(["", "model.safetensors.index.json"]):
        hf = to_hf(snapshot / name, tmp_path / f"hf{number}")
        assert_holds(hf, llama_tensors())
        assert small_files(hf) == small_files(model)
        assert not any(file.is_symlink() for file in hf.iterdir())
    (snapshot / "tokenizer.json").resolve().unlink()
    assert "tokenizer.json: No such file" in refusal(snapshot, tmp_path)


def test_no_process_holds_the_model(large, tmp_path):
    rules = [{"match": "*", "transpose": True, "placements": [{"shard": 1}]}]
    ranks = cut(large, write_layout(tmp_path / "layout.json", "x=2", rules), tmp_path / "ranks")
    budget = ["--set", "staging_budget=32MiB"]
    moved = run_json("reshard", ranks, "--to", "fsdp=6", *budget)
    written = run_json("reshard", ranks, "--format", "hf", "--out", tmp_path / "hf", *budget)
    assert moved["from"] == "" and written["useful_bytes"] == 192 * MIB
    for rank in moved["ranks"] + written["ranks"]:
        assert rank["shard_bytes"] <= 33 * MIB
        assert 0 < rank["peak_memory_bytes"] - rank["shard_bytes"] < 64 * MIB


@pytest.fixture(scope="module")
def dcp(tmp_path_factory):
    """Folders that four PyTorch processes saved, beside the model."""
    root = tmp_path_factory.mktemp("dcp")
    odd = {"odd.rows": torch.randn(2, 3), "odd.scalar": torch.tensor(7), "odd.x": torch.randn(7)}
    save_model(root / "model", llama_tensors(vocabulary=100, intermediate=72) | odd)
    command = [sys.executable, Path(__file__).with_name("dcp_rank.py")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([*command, str(rank), root / "model", root], env=environment)
        for rank in range(4)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * 4
    finally:
        for process in processes:
            process.kill()
    return root


def shard(number, part=1, parts=1):
    return f"shard-{number:05}-model-{part:05}-of-{parts:05}.safetensors"


@pytest.mark.parametrize(
    "saved",
    ["fsdp", "hybrid", "both", "tp", "replicated", "dp_tp", "parts"]
    + ["consolidated", "consolidated/sharded"],
)
def test_what_pytorch_saves_comes_back(dcp, tmp_path, saved):
    tensors = load_model(dcp / "model")
    if saved not in ["fsdp", "hybrid", "both"]:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("odd.")}
    assert_holds(to_hf(dcp / saved, tmp_path / "hf"), tensors)


def test_pytorchs_subfolder_and_the_files_beside_it(dcp, tmp_path):
    shutil.copytree(dcp / "fsdp", tmp_path / "saved/sharded")
    sizes = {"vocab_size": 100, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2}
    (tmp_path / "saved/config.json").write_text(json.dumps(CONFIG | sizes))
    for number, name in enumerate(["saved", "saved/sharded"]):
        ranks = cut(tmp_path / name, "fsdp=3", tmp_path / f"ranks{number}")
        hf = to_hf(ranks, tmp_path / f"hf{number}")
        assert_holds(hf, load_model(dcp / "model"))
        assert small_files(hf) == small_files(tmp_path / "saved")


@pytest.mark.parametrize(
    "saved, missing, config",
    [
        ("fsdp", [shard(1)], None),
        ("hybrid", [shard(2)], None),
        ("both", [shard(4)], None),
        ("even", [shard(4)], None),
        ("even", [shard(2), shard(3), shard(4)], None),
        ("tp", [shard(4)], {"vocab_size": 100}),
        ("tp", [shard(4)], {"text_config": {"num_attention_heads": 6, "head_dim": 8}}),
        ("replicated", [shard(4)], None),
        ("dp_tp", [shard(4)], None),
        ("parts", [shard(2, 2, 2)], None),
        ("parts", [shard(4, 1, 2)], None),
        ("parts", [shard(number, 2, 2) for number in range(1, 5)], None),
        ("even", [], {"num_hidden_layers": 4}),
    ],
)
def test_a_missing_file_of_pytorchs_is_named(dcp, tmp_path, saved, missing, config):
    folder = shutil.copytree(dcp / saved, tmp_path / "saved")
    for name in missing:
        (folder / name).unlink()
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    assert f"lacks {(missing or [shard(5)])[0]}" in refusal(folder, tmp_path)


def test_a_tensor_that_the_config_implies_is_a_sign_until_an_empty_last_file(dcp, tmp_path):
    folder = shutil.copytree(dcp / "replicated", tmp_path / "saved")
    # No layer has Llama's second norm, which no lost file explains.
    (folder / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 2}')
    assert len(run_json("plan", folder, "--to", "dp=1")["missing_tensors"]) == 2
    (folder / "config.json").write_text('{"tie_word_embeddings": false}')
    message = refusal(folder, tmp_path)
    assert f"lacks {shard(5)}" in message and "lm_head.weight" in message
    save_file({}, folder / shard(5))
    assert run_json("plan", folder, "--to", "dp=1")["missing_tensors"] == ["lm_head.weight"]


def test_an_adapter_keeps_its_file(model, tmp_path):
    adapter = {"layer.lora_A.weight": torch.randn(2, 4)}
    (alone := tmp_path / "adapter").mkdir()
    for number, folder in enumerate([model, alone]):
        save_file(adapter, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text("{}")
        hf = to_hf(cut(folder, "fsdp=2", tmp_path / f"ranks{number}"), tmp_path / f"hf{number}")
        torch.testing.assert_close(load(hf / "adapter_model.safetensors"), adapter, rtol=0, atol=0)
        assert (hf / "model.safetensors").exists() == (folder == model)


def test_a_stale_index_beside_a_whole_model_is_passed_over(model, tmp_path):
    stale = {"weight_map": {"w": "model-00001-of-00002.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert_holds(to_hf(model, tmp_path / "hf"), llama_tensors())


def test_a_narrower_layer_is_no_sign_of_a_missing_file(dcp, tmp_path):
    folder = shutil.copytree(dcp / "narrow", tmp_path / "saved")
    (folder / "config.json").write_text('{"intermediate_size": 72}')
    assert (
        len(load_model(to_hf(folder, tmp_path / "hf"))["model.layers.1.mlp.up_proj.weight"]) == 48
    )


def test_repeated_and_foreign_files_of_pytorchs_are_named(dcp, tmp_path):
    folder = shutil.copytree(dcp / "even", tmp_path / "saved")
    for source, name in [
        (folder / shard(2), shard(5)),
        (dcp / "tp" / shard(3), shard(5)),
        (dcp / "parts" / shard(1, 1, 2), shard(1, 1, 2)),
        (dcp / "model/model.safetensors", "other.safetensors"),
    ]:
        shutil.copy(source, folder / name)
        assert name in refusal(folder, tmp_path)
        (folder / name).unlink()
    assert "only one rank's shard" in refusal(folder / shard(1), tmp_path)


def test_transformers_loads_the_folder(tmp_path):
    import tokenizers
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    first = transformers.LlamaForCausalLM(config).eval()
    first.generation_config.max_new_tokens = 7
    first.save_pretrained(tmp_path / "model")
    words = tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.chat_template = {"default": "a", "other": "b"}
    tokenizer.save_pretrained(tmp_path / "model")
    ranks = cut(cut(tmp_path / "model", VLLM_LLAMA, tmp_path / "fused"), "tp=4", tmp_path / "ranks")

    for number, more in enumerate([[], ["--max-shard-size", "10kB"], ["--dtype", "bf16"]]):
        hf = to_hf(ranks, tmp_path / f"hf{number}", *more)
        loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
            hf, output_loading_info=True
        )
        assert not any(notes.values()) and loaded.generation_config.max_new_tokens == 7
        assert loaded.dtype == (torch.bfloat16 if "bf16" in more else torch.float32)
        wanted = {name: tensor.to(loaded.dtype) for name, tensor in first.state_dict().items()}
        torch.testing.assert_close(loaded.state_dict(), wanted, rtol=0, atol=0)
    again = transformers.AutoTokenizer.from_pretrained(hf)
    assert again.encode("b") == [2] and again.chat_template == tokenizer.chat_template
