"""A trainer rank of vllm_update.py. Each way of sending gives the time at which it could go on."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM
from vllm_server_side import join_broadcasts, release_free_memory

import shardwire as sw
from shardwire.integrations.vllm import WeightSync


class Trainer(sw.Actor):
    def __init__(self, folder: Path) -> None:
        dist.init_process_group("gloo")
        self.rank = dist.get_rank()
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        self.model.to_empty(device="cpu").tie_weights()
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in *self.model.model.layers, self.model:
            fully_shard(module, mesh=mesh)
        torch.manual_seed(self.rank)
        for shard in self._shards():
            shard.uniform_(-0.05, 0.05)
        self.step = self.version = 0
        self.sync: WeightSync | None = None

    def _shards(self) -> list[torch.Tensor]:
        return [one.detach().to_local() for one in self.model.parameters()]

    @sw.endpoint
    def set_step(self, step: int) -> None:
        """The step, which is below 128, flips the mantissa's bits in every element."""
        for shard in self._shards():
            shard.view(torch.int16).bitwise_xor_(self.step ^ step)
        self.step = step

    @sw.endpoint
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(one.shape) for name, one in self.model.named_parameters()}

    @sw.endpoint
    def release_free_memory(self) -> int:
        return release_free_memory()

    @sw.endpoint
    def update(self, url: str, is_staged: bool) -> float:
        self.sync = self.sync or WeightSync(self.model, url)
        self.version += 1
        if is_staged:
            self.sync.stage(self.version)
            self.sync.commit()
        else:
            self.sync.update(self.version)
        return time.monotonic()

    @sw.endpoint
    def join(self, store: str, size: int) -> None:
        if self.rank == 0:
            self.broadcasts = join_broadcasts(store, 0, size)

    @sw.endpoint
    def broadcast(self) -> float:
        """Each tensor is gathered while the one before it is sent. Tied weights go once."""
        sending = None
        for parameter in self.model.parameters():
            whole = parameter.detach().full_tensor()
            if sending:
                sending.wait()
            if self.rank == 0:
                sending = self.broadcasts.broadcast(whole, 0)
        if sending:
            sending.wait()
        return time.monotonic()

    @sw.endpoint
    def save(self, folder: Path) -> float:
        """The ranks write about equal files at once, and do not wait for the disk."""
        sizes, own = [0] * dist.get_world_size(), {}
        for name, parameter in self.model.named_parameters():
            whole, writer = parameter.detach().full_tensor(), sizes.index(min(sizes))
            sizes[writer] += whole.nbytes
            if writer == self.rank:
                own[name] = whole
        folder.mkdir(exist_ok=True)
        save_file(own, folder / f"model-{self.rank}.safetensors")
        return time.monotonic()
