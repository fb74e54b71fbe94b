"""One rank of `models.dtensor_shards`. Rules are [glob, placements] in layout-file notation."""

import json
import sys
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from models import as_integers, load_model
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard


def placement(entry):
    if entry == "replicate":
        return Replicate()
    if "shard" in entry:
        return Shard(entry["shard"])
    return _StridedShard(entry["strided_shard"], split_factor=entry["split_factor"])


rank, job = int(sys.argv[1]), json.loads(sys.argv[2])
ranks = torch.Size(job["mesh"]).numel()
store = dist.FileStore(f"{job['out']}/store", ranks)
dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
mesh = init_device_mesh("cpu", tuple(job["mesh"]))
shards = {}
for name, tensor in load_model(job["model"]).items():
    entries = next(entries for glob, entries in job["rules"] if fnmatchcase(name, glob))
    placements = [placement(entry) for entry in entries]
    spread = distribute_tensor(as_integers(tensor), mesh, placements, src_data_rank=None)
    shards[name] = spread.to_local().contiguous().clone().view(tensor.dtype)
save_file(shards, f"{job['out']}/rank-{rank}.safetensors")
dist.barrier()
dist.destroy_process_group()
