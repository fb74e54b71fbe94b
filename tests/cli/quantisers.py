"""Quantises and dequantises one layer. Each dequantiser sees only the tensors that it is given."""

import re
import types

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize


class CompressedTensors:
    """One of the library's preset schemes, through its own compressor."""

    def __init__(self, preset):
        self.scheme = preset_name_to_scheme(preset, ["Linear"])
        form = infer_module_format(torch.nn.Linear, self.scheme).value
        self.compressor = BaseCompressor.get_value_from_registry(form)
        config = QuantizationConfig(config_groups={"group_0": self.scheme}, format=form)
        self.config = config.model_dump(mode="json")

    def quantise(self, weight, sharers=None):
        """`sharers` has the elements of all the layers that share a matrix's scale."""
        sharers = weight if sharers is None else sharers
        args = self.scheme.weights
        rows, columns = weight.shape
        height, width = {
            "tensor": (rows, columns),
            "channel": (1, columns),
            "block": args.block_structure,
        }.get(args.strategy, (1, args.group_size))
        blocks = weight.reshape(rows // height, height, columns // width, width)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        state = {"weight": weight}
        if args.strategy == "tensor":
            low, high = sharers.min().reshape(1), sharers.max().reshape(1)
            state["input_scale"] = weight.std().reshape(1)
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(sharers.min(), sharers.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            low, high, args, state.get("weight_global_scale")
        )
        return self.compressor.compress(state, self.scheme)

    def dequantise(self, parts):
        if "weight_packed" in parts and parts["weight_packed"].dtype == torch.int32:
            # An engine knows its shard's shape. The stored one is the whole weight's.
            rows, words = parts["weight_packed"].shape
            shape = torch.tensor([rows, words * 32 // self.scheme.weights.num_bits])
            parts = parts | {"weight_shape": shape}
        return self.compressor.decompress(parts, self.scheme)["weight"].float()


class Fp8Blocks:
    """DeepSeek's format, as transformers writes it. It also takes stacked experts."""

    def __init__(self):
        settings = FineGrainedFP8Config()
        self.config = settings.to_dict()
        self.quantiser = Fp8Quantize(types.SimpleNamespace(quantization_config=settings))

    def quantise(self, weight):
        parts = self.quantiser.convert({"layer.weight": weight})
        return {name.removeprefix("layer."): part for name, part in parts.items()}

    def dequantise(self, parts):
        rows, columns = parts["weight"].shape[-2:]
        scale = parts["weight_scale_inv"]
        assert scale.shape[-2:] == (-(-rows // 128), -(-columns // 128))
        scale = scale.repeat_interleave(128, -2).repeat_interleave(128, -1)
        return parts["weight"].float() * scale[..., :rows, :columns]


class ModelOptNvfp4:
    """ModelOpt's names for the codes and scales of NVFP4."""

    def __init__(self):
        self.same = CompressedTensors("NVFP4A16")
        self.config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

    def quantise(self, weight):
        parts = self.same.quantise(weight)
        return {
            "weight": parts["weight_packed"],
            "weight_scale": parts["weight_scale"],
            "weight_scale_2": 1 / parts["weight_global_scale"][0],
            "input_scale": weight.std(),
        }

    def dequantise(self, parts):
        return self.same.dequantise(
            {
                "weight_packed": parts["weight"],
                "weight_scale": parts["weight_scale"],
                "weight_global_scale": 1 / parts["weight_scale_2"].reshape(1),
            }
        )


def pack(values, bits, dimension):
    return pack_to_int32((values - 2 ** (bits - 1)).to(torch.int8), bits, dimension)


def unpack(words, bits, dimension):
    shape = list(words.shape)
    shape[dimension] = shape[dimension] * 32 // bits
    return unpack_from_int32(words, bits, torch.Size(shape), dimension).long() + 2 ** (bits - 1)


class Gptq:
    """Random codes, zero points and scales, in the shapes that GPTQModel gives them."""

    def __init__(self, bits, desc_act=False):
        self.bits = bits
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": desc_act}

    def quantise(self, weight):
        outputs, inputs = weight.shape
        groups = torch.arange(inputs, dtype=torch.int32) // 64
        if self.config["desc_act"]:  # Layers with the same inputs have the same order.
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
        return {
            "qweight": pack(torch.randint(2**self.bits, (inputs, outputs)), self.bits, 0),
            "qzeros": pack(torch.randint(2**self.bits, (inputs // 64, outputs)), self.bits, 1),
            "scales": torch.rand(inputs // 64, outputs).half(),
            "g_idx": groups,
        }

    def dequantise(self, parts):
        codes, zeros = unpack(parts["qweight"], self.bits, 0), unpack(parts["qzeros"], self.bits, 1)
        groups = parts["g_idx"].long()
        return ((codes - zeros[groups]) * parts["scales"][groups].float()).T


class Awq:
    """The same for AutoAWQ's GEMM format, which interleaves the eight outputs of a word."""

    def __init__(self):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}

    def quantise(self, weight):
        outputs, inputs = weight.shape
        return {
            "qweight": pack(torch.randint(16, (inputs, outputs)), 4, 1),
            "qzeros": pack(torch.randint(16, (inputs // 64, outputs)), 4, 1),
            "scales": torch.rand(inputs // 64, outputs).half(),
        }

    def dequantise(self, parts):
        codes, zeros = (
            unpack(parts[name], 4, 1)
            .unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]]
            .flatten(1)
            for name in ("qweight", "qzeros")
        )
        groups = torch.arange(len(codes)) // 64
        assert len(zeros) == len(parts["scales"]) == groups[-1] + 1
        return ((codes - zeros[groups]) * parts["scales"][groups].float()).T


def cast_to_fp8_blocks(weight, _):
    """vLLM's rule. tests/engines compares Shardwire with its function."""
    blocks = weight.unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(1e-4) / 448
    codes = (blocks * (1 / scales)).to(torch.float8_e4m3fn)
    return {"weight": codes.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}


#: By Shardwire's names for the formats.
REFERENCES = {
    "fp8_block": cast_to_fp8_blocks,
    "fp8_tensor": CompressedTensors("FP8").quantise,
    "fp8_channel": CompressedTensors("FP8_DYNAMIC").quantise,
    "mxfp8": CompressedTensors("MXFP8A16").quantise,
    "mxfp4": CompressedTensors("MXFP4A16").quantise,
    "nvfp4": CompressedTensors("NVFP4A16").quantise,
}


def quantised_state(state, format):
    """The codes and scales of every matrix. Q, K and V share a scale, and so do gate and up."""

    def fused_name(name):
        return re.sub(r"\b[kv]_proj", "q_proj", name).replace("up_proj", "gate_proj")

    stored = {}
    for name, weight in state.items():
        sharers = [one.flatten() for k, one in state.items() if fused_name(k) == fused_name(name)]
        parts = REFERENCES[format](weight.float(), torch.cat(sharers).float())
        layer = name.removesuffix("weight")
        stored |= {layer + key: one for key, one in parts.items() if key.startswith("weight")}
    return stored


def assert_same_bits(got, wanted):
    assert got.keys() == wanted.keys()
    for name, one in wanted.items():
        assert (got[name].dtype, got[name].shape) == (one.dtype, one.shape), name
        own, theirs = (tensor.flatten().view(torch.uint8) for tensor in (got[name], one))
        torch.testing.assert_close(own, theirs, msg=lambda text, name=name: f"{name}: {text}")
