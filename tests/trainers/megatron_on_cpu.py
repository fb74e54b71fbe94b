"""Lets Megatron-Core run with no GPU. It replaces only calls that concern CUDA devices."""

import contextlib

import torch
from megatron.core.transformer.moe import token_dispatcher


def _is_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class CudaAsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function is torch.Tensor.cuda:
            return arguments[0]
        if function is torch.Tensor.type and len(arguments) == 1 and not options:
            return function(*arguments).replace("torch.", "torch.cuda.")
        if function is torch.device and _is_gpu(arguments[0]):
            return torch.device("cpu")
        if _is_gpu(options.get("device")):
            options["device"] = "cpu"
        return function(*arguments, **options)


class Stream:
    """Work on the CPU is done when its call returns, so there is nothing to wait for."""

    def wait_stream(self, other):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


def _to_host(tensor, as_numpy=False, record_stream=False):
    """Megatron's own function makes an array only of a tensor that was on a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def install():
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.current_device = lambda: 0
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.is_current_stream_capturing = lambda: False
    CudaAsCpu().__enter__()
