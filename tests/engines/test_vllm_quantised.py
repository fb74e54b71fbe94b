"""An engine that has loaded a quantised checkpoint follows a trainer that is not quantised."""

import functools
import json

import bed
import pytest
import torch
import transformers
from harness import run_json
from quantisers import assert_same_bits, cast_to_fp8_blocks
from safetensors.torch import load_file, save_file

import shardwire as sw

BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
ENGINE = {"dtype": "float16", "tensor_parallel_size": 2}
#: The engine computes in float16.
TOLERANCE = 0.03


def quantised_folder(model, folder, format):
    model.save_pretrained(folder / "plain")
    out = folder / format
    run_json("reshard", folder / "plain", "--format=hf", "--quantize", format, "--out", out)
    return out


def logprobs_in_fp8_blocks(state):
    """Of a model with the values that the codes and scales stand for."""
    model = bed.tiny_model("llama", **BLOCKS)
    model.load_state_dict(state)
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            codes, scales = cast_to_fp8_blocks(weight, None).values()
            weight.copy_(codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1))
    return functools.partial(bed.logprobs_of, model)


def logprobs_in_transformers(folder):
    unpacked = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=unpacked)
    return functools.partial(bed.logprobs_of, model.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(512, 1024), (200, 300)])
def test_fp8_blocks_have_the_bits_of_vllms_function(dtype, shape):
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    weight = (torch.randn(shape) * 2.0 ** torch.randint(-20, 3, (shape[0], 1))).to(dtype)
    weight[:128, :128] = -0.0
    with sw.Publisher({"w": weight}, snapshot=False) as publisher:
        publisher.publish(1)
        got = dict(sw.stream([publisher.handle], quantize={"w": "fp8_block"}))
    codes, scales = per_block_cast_to_fp8(weight)
    assert_same_bits(got, {"w": codes, "w_scale_inv": scales})


def rewrite_for_compressed_tensors(folder):
    """The same FP8 blocks, by that library's names."""
    file, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    save_file({name.removesuffix("_inv"): one for name, one in load_file(file).items()}, file)
    (folder / "model.safetensors.index.json").unlink()
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "block", "block_structure": [128, 128], "dynamic": False},
        "input_activations": fp8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    }
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }
    (folder / "config.json").write_text(json.dumps(config))


def test_layers_that_the_engine_fuses_share_a_scale_whatever_their_names():
    from shardwire.integrations._checkpoint_tensors import CheckpointTensor
    from shardwire.integrations.vllm._quantisation import Quantisation

    engine = torch.nn.Module()
    engine.packed_modules_mapping = {"both": ["left", "right"]}
    engine.mlp = torch.nn.ModuleDict({"both": torch.nn.Linear(8, 8).to(torch.float8_e4m3fn)})
    config = transformers.LlamaConfig(quantization_config={"quant_method": "fp8"})
    state = {"mlp.left.weight": torch.ones(4, 8), "mlp.right.weight": torch.full((4, 8), 448.0)}
    with sw.Publisher(state, snapshot=False) as publisher:
        publisher.publish(1)
        tensors = {one.name: CheckpointTensor(one) for one in sw.list_offered([publisher.handle])}
        got = dict(sw.stream([publisher.handle], **Quantisation(engine, config, tensors).options))
    assert got["mlp.left.weight_scale"] == got["mlp.right.weight_scale"] == 1


@pytest.mark.parametrize(
    "mode, method", [("direct", "fp8"), ("layerwise", "fp8"), ("direct", "compressed-tensors")]
)
def test_logprobs_follow_a_trainer_in_fp8_blocks(mode, method, trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_BED_QUANTISES", "1")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    old = bed.tiny_model("llama", 99, **BLOCKS)
    size = sum(one.nbytes for one in old.parameters())
    folder = quantised_folder(old, tmp_path, "fp8_block")
    if method == "compressed-tensors":
        rewrite_for_compressed_tensors(folder)
    loaded = logprobs_in_fp8_blocks(old.state_dict())
    with bed.offline(folder, **ENGINE) as llm:
        assert bed.logprob_error(llm, loaded) < TOLERANCE
        bed.connect(llm, trainer.start("llama", **BLOCKS))
        for version in (1, 2):
            trainer.publish_step(version)
            reference = logprobs_in_fp8_blocks(trainer.state())
            if version == 2:
                bed.update(llm, version, stage=True)
            assert bed.logprob_error(llm, reference) > 5 * TOLERANCE
            bed.update(llm, version)
            assert bed.logprob_error(llm, reference) < TOLERANCE
        for fetched in (status["last_update"] for status in bed.statuses(llm)):
            assert fetched["bytes_in_place"] + fetched["bytes_through_loader"] < 0.16 * size
        with sw.open_checkpoint(folder) as source:  # Which has the engine's format already.
            bed.connect(llm, [source.handle])
            bed.update(llm, 0)
        assert bed.logprob_error(llm, loaded) < TOLERANCE


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_channel", "mxfp8", "mxfp4", "nvfp4"])
def test_an_update_gives_what_loading_the_quantised_checkpoint_does(
    format, trainer, tmp_path, monkeypatch
):
    monkeypatch.setenv("TEST_BED_QUANTISES", "1")
    old = quantised_folder(bed.tiny_model("llama", 99, **BLOCKS), tmp_path / "old", format)
    new = quantised_folder(bed.tiny_model("llama", **BLOCKS), tmp_path / "new", format)
    with bed.offline(old, dtype="bfloat16") as llm:
        before = bed.generate(llm)
        bed.connect(llm, trainer.start("llama", **BLOCKS))
        trainer.ranks.call_on.call("publisher", "publish", 1).get()
        bed.update(llm, 1)
        updated = bed.generate(llm)
        error = bed.logprob_error(llm, logprobs_in_transformers(new))
        assert error < 8 * TOLERANCE  # bfloat16 has three bits fewer.
    with bed.offline(new, dtype="bfloat16") as llm:
        assert bed.generate(llm) == updated != before
