"""One rank of a job that saves a model's DTensors with torch.distributed.checkpoint."""

import os
import sys

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import load_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

rank, model, out = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", store=dist.FileStore(f"{out}/store", 4), rank=rank, world_size=4)
line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
whole = dict(sorted(load_model(model).items()))


def save(folder, mesh, placements_of, tensors=whole, **options):
    state = {
        name: distribute_tensor(tensor, mesh, placements_of(name), src_data_rank=None)
        if tensor.dim() > 0
        else tensor
        for name, tensor in tensors.items()
    }
    writer = dcp.HuggingFaceStorageWriter(f"{out}/{folder}", save_distributed=True, **options)
    dcp.save(state, storage_writer=writer)


def tensor_parallel(name):
    if whole[name].dim() < 2:
        return Replicate()
    return Shard(1 if "o_proj" in name or "down_proj" in name else 0)


# Without the tensors whose short or empty last shards would show that a rank is missing.
even = {name: tensor for name, tensor in whole.items() if not name.startswith("odd.")}
parts = {name: number % 2 + 1 for number, name in enumerate(even)}
save("fsdp", line, lambda name: [Shard(0)])
save("even", line, lambda name: [Shard(0)], even)
narrow = {name: tensor[:48, :48] for name, tensor in even.items() if ".1.mlp." in name}
save("narrow", line, lambda name: [Shard(0)], even | narrow)
save("tp", line, lambda name: [tensor_parallel(name)], even)
save("replicated", line, lambda name: [Replicate()], even)
save("dp_tp", square, lambda name: [Replicate(), tensor_parallel(name)], even)
save("hybrid", square, lambda name: [Replicate(), Shard(0)])
save("both", square, lambda name: [Shard(0), Shard(whole[name].dim() - 1)])
save("parts", line, lambda name: [Shard(0)], even, fqn_to_index_mapping=parts)
save("consolidated", line, lambda name: [Shard(0)], even, enable_consolidation=True)
dist.barrier()
os._exit(0)  # Gloo's threads can abort a process that shuts down while its peers do.
