"""Linear layers for the quantised formats that vLLM runs only on GPUs. They dequantise first."""

import functools

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.platforms import PlatformEnum

E2M1 = torch.tensor([sign * one for sign in (1, -1) for one in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


class Always:
    @classmethod
    def is_supported(cls, *_, **__):
        return True, None


class Fp8Blocks(Always, Fp8BlockLinearKernel):
    apply_input_quant = False

    def apply_block_scaled_mm(self, A, B, As, Bs):
        scales = Bs.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return A.float() @ (B.float() * scales[: B.shape[0], : B.shape[1]]).T


class Fp4(Always):
    @classmethod
    def can_implement(cls, _):
        return True, None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        codes = torch.stack([layer.weight & 15, layer.weight >> 4], 2).flatten(1)
        return F.linear(x, (E2M1[codes.long()] * self.scales(layer)).to(x.dtype), bias)


class Mxfp4(Fp4, linear.MxFp4LinearKernel):
    def scales(self, layer):
        return (2 ** (layer.weight_scale.float() - 127)).repeat_interleave(32, 1)


class Nvfp4(Fp4, linear.NvFp4LinearKernel):
    def scales(self, layer):
        return layer.weight_scale.float().repeat_interleave(16, 1) * layer.weight_global_scale


@functools.cache
def register():
    kernels = {"fp8_block": Fp8Blocks, "mxfp8": linear.EmulationMxfp8LinearKernel, "mxfp4": Mxfp4}
    for format, kernel in kernels.items():
        linear.register_linear_kernel(kernel, PlatformEnum.CPU, format)
    linear.MarlinNvFp4LinearKernel = Nvfp4  # vLLM chooses this one by name.
