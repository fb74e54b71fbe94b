"""Makes models with the real safetensors library, and their shards with the real DTensor."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def llama_tensors(vocabulary=101, hidden=48, intermediate=70, key_value=24, layers=2):
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    for layer in range(layers):
        for name, shape in {
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (key_value, hidden),
            "self_attn.v_proj": (key_value, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (intermediate, hidden),
            "mlp.up_proj": (intermediate, hidden),
            "mlp.down_proj": (hidden, intermediate),
            "input_layernorm": (hidden,),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    generator = torch.Generator().manual_seed(1)
    return {
        f"{name}.weight": torch.randn(shape, generator=generator).bfloat16()
        for name, shape in shapes.items()
    }


def moe_tensors(experts):
    tensors = {}
    for name, tensor in llama_tensors().items():
        if ".mlp." not in name:
            tensors[name] = tensor
            continue
        tensors[name.replace(".mlp.", ".mlp.shared_expert.")] = tensor
        for number in range(experts):
            tensors[name.replace(".mlp.", f".mlp.experts.{number}.")] = tensor + number + 1
    return tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}


def write_layout(file, mesh, rules):
    file.write_text(json.dumps({"mesh": mesh, "tensors": rules}))
    return file


def save_model(folder, tensors, config=None, parts=1):
    folder.mkdir(exist_ok=True)
    homes = {
        name: f"model-{i % parts + 1:05}-of-{parts:05}.safetensors"
        if parts > 1
        else "model.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    if parts > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(*files):
    tensors = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            tensors |= {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    return tensors


def load_model(folder):
    return load(*Path(folder).glob("*.safetensors"))


def as_integers(tensor):
    """The same bits in a dtype that every operation supports, and in which NaN equals NaN."""
    widths = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(widths[tensor.dtype.itemsize])


def assert_same_shards(folder, expected_folder):
    files = sorted(file.name for file in expected_folder.glob("rank-*"))
    assert files and sorted(os.listdir(folder)) == files
    for file in files:
        found, wanted = load(folder / file), load(expected_folder / file)
        assert found.keys() == wanted.keys()
        for name, tensor in wanted.items():
            assert found[name].dtype == tensor.dtype, (file, name)
            assert torch.equal(as_integers(found[name]), as_integers(tensor)), (file, name)


def dtensor_shards(model, mesh, rules, folder):
    """Has one PyTorch process per rank save what DTensor gives it."""
    ranks = torch.Size(mesh).numel()
    script = Path(__file__).with_name("dtensor_rank.py")
    job = json.dumps({"model": str(model), "mesh": mesh, "rules": rules, "out": str(folder)})
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([sys.executable, script, str(rank), job], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return folder
