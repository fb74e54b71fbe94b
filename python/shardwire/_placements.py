"""Which part of a DTensor this rank holds."""

import sys
from typing import Any, NamedTuple

from ._errors import plan_error

Cut = tuple[int, int] | None
"""A dimension and a split factor, or None for a replica."""


class Placement(NamedTuple):
    """The cuts apply one after another, each along its dimension of the mesh."""

    mesh: list[int]
    cuts: list[Cut]
    rank: int


def _cut_of(name: str, placement: Any) -> Cut:
    if placement.is_replicate():
        return None
    if placement.is_partial():
        raise plan_error(name, "it is Partial, so not yet reduced; redistribute it first")
    if type(placement).__name__ not in ("Shard", "_StridedShard"):
        raise plan_error(name, f"its placement {placement!r} is unknown; use LocalShard")
    return placement.dim, int(getattr(placement, "split_factor", 1))


def _has_strided_inner_cut(cuts: list[Cut]) -> bool:
    made = [cut for cut in cuts if cut]
    return any(
        factor > 1 and any(outer == dim for outer, _ in made[:index])
        for index, (dim, factor) in enumerate(made)
    )


def _mesh_dimensions_of_fsdp(tensor: Any) -> int:
    """How many of the mesh's first dimensions FSDP2 has added, if this layout is of its making."""
    states = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {}
    )
    # A state dict's values and their casts keep only the layout of the parameter.
    layout = tensor.device_mesh, tuple(tensor.placements)
    for state in list(states.values()):
        group = getattr(state(), "_fsdp_param_group", None)
        for one in getattr(group, "fsdp_params", ()):
            if one.is_dtensor and (one._spmd_mesh, tuple(one._spmd_placements)) == layout:
                return int(one.mesh_info.mesh.ndim)
    return 0


def placement_of(name: str, tensor: Any) -> Placement | None:
    """None for a rank outside the mesh."""
    cuts = [_cut_of(name, one) for one in tensor.placements]
    for entry in getattr(tensor._spec, "shard_order", None) or []:
        is_strided = any(cut and cut[1] > 1 for cut in cuts)
        if not is_strided and list(entry.mesh_dims) != sorted(entry.mesh_dims):
            raise plan_error(name, "it is not sharded in its mesh's order; redistribute it")
    mesh = tensor.device_mesh
    if (coordinates := mesh.get_coordinate()) is None:
        return None
    axes = list(zip(mesh.shape, cuts, coordinates, strict=True))
    # FSDP2 cuts into chunks what tensor parallelism has left. If that was strided itself, the
    # placements that FSDP2 writes down mean another layout.
    if _has_strided_inner_cut(cuts) and (added := _mesh_dimensions_of_fsdp(tensor)):
        axes = axes[added:] + [(size, cut and (cut[0], 1), at) for size, cut, at in axes[:added]]
    rank = 0
    for size, _, coordinate in axes:
        rank = rank * size + coordinate
    return Placement([size for size, _, _ in axes], [cut for _, cut, _ in axes], rank)
