"""`--quantize`: the bits that it writes, what transformers makes of them, and its plans."""

import json

import pytest
import torch
import transformers
from harness import reshard, run, run_json
from models import load, load_model
from quantisers import REFERENCES, assert_same_bits, quantised_state


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "vocab_size": 100}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1
    )
    path = tmp_path_factory.mktemp("plain")
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(path)
    return path


def export(folder, format, out):
    return run_json("reshard", folder, "--format=hf", "--quantize", format, "--out", out)


def wanted_state(folder, format):
    state = load_model(folder)
    linear = {name: state.pop(name) for name in list(state) if name.endswith("_proj.weight")}
    return state | quantised_state(linear, format), linear


@pytest.mark.parametrize("format", REFERENCES)
def test_transformers_loads_what_is_written(format, folder, tmp_path):
    export(folder, format, tmp_path)
    wanted, linear = wanted_state(folder, format)
    assert_same_bits(load_model(tmp_path), wanted)
    unpacking = (
        transformers.FineGrainedFP8Config(dequantize=True)
        if format == "fp8_block"
        else transformers.CompressedTensorsConfig(run_compressed=False)
    )
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=unpacking, output_loading_info=True
    )
    assert not found["missing_keys"] and not found["mismatched_keys"]
    for name, weight in linear.items():
        error = (model.get_parameter(name).float() - weight).norm() / weight.float().norm()
        assert 0 < error < (0.15 if "fp4" in format else 0.04), name


@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel", "nvfp4"])
def test_quantising_into_ranks_is_quantising_and_then_cutting(format, folder, tmp_path):
    whole, direct, cut = (tmp_path / name for name in ("whole", "direct", "cut"))
    export(folder, format, whole)
    reshard(whole, None, "tp=2", "--out", cut)
    done = reshard(folder, "fsdp=3", "tp=2", "--quantize", format, "--out", direct, transport="tcp")
    files = sorted(direct.glob("*.safetensors"))
    assert done["verified"] and len(files) == 2
    for file in files:
        assert_same_bits(load(file), load(cut / file.name))
    planned = run_json("plan", folder, "--from=fsdp=3", "--to=tp=2", "--quantize", format)
    assert planned["useful_bytes"] == done["useful_bytes"]


def test_what_cannot_be_quantised_is_refused(folder, tmp_path):
    def refusal(model, format):
        result = run("reshard", model, "--to=dp=1", "--quantize", format, "--out", tmp_path / "no")
        assert result.returncode == 2 and not (tmp_path / "no").exists()
        return result.stderr

    assert "fp8_block" in refusal(folder, "int3")
    export(folder, "mxfp8", tmp_path / "once")
    assert "quantised already" in refusal(tmp_path / "once", "mxfp4")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers[1].mlp.down_proj.weight.data[5, 5] = torch.inf
    model.save_pretrained(tmp_path / "diverged")
    assert "layers.1.mlp.down_proj.weight" in refusal(tmp_path / "diverged", "fp8_block")


def test_the_rest_of_the_configuration_stays(folder, tmp_path):
    export(folder, "fp8_block", tmp_path)
    before, after = (json.loads((one / "config.json").read_text()) for one in (folder, tmp_path))
    assert after.pop("quantization_config")["weight_block_size"] == [128, 128]
    assert after == before


def test_plans_count_the_bytes_of_deltas(folder):
    def sent(*more):
        return run_json("plan", folder, "--to=dp=1", *more)["source_bytes"]

    assert 60 < sent() / sent("--changed=0.01") < 70
    assert sent("--changed=0.5") == sent()
    assert run("plan", folder, "--to=dp=1", "--changed=2").returncode == 2
