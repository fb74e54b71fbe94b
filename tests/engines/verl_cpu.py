"""What verl lacks with no GPU: a platform, and a rollout. verl imports this in every process."""

import json
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(
        is_available=lambda: False,
        empty_cache=lambda: None,
        synchronize=lambda: None,
        memory_allocated=lambda: 0,
        memory_reserved=lambda: 0,
        mem_get_info=lambda: (0, 0),
    )

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def synchronize(self):
        pass

    def communication_backend_name(self):
        return "gloo"


def describe(tensor):
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(data)]


class Recorder:
    """Stands for the adapter of an inference server. It writes down what it is given."""

    def __init__(self, file):
        self.file = Path(file)

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        found = []
        async for name, tensor in weights:
            if name == "refused":
                raise RuntimeError("the server has refused a tensor")
            found.append([name, describe(tensor)])
        self.file.write_text(json.dumps({"step": global_steps, "tensors": sorted(found)}))
