"""Learns from vLLM's own loader which boxes of a checkpoint a worker needs, and where they go."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ..._errors import PlanError
from ..._globs import GlobSet
from .._checkpoint_tensors import CheckpointTensor
from ._coverage import Box, bytes_in, check_model_is_filled
from ._release import vllm_interface
from ._twin import Region, Twin, WriteRecorder

with vllm_interface():
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader.reload.plan import plan_loads

_CASTABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Loaders read the values of scales and shapes, which are never larger than this.
_MOST_READ_ELEMENTS = 4096


class Copy(NamedTuple):
    box: Box
    region: Region


class LoadPlan:
    """It is made on a twin of the model, so sources that do not fit change nothing."""

    def __init__(self, model: Any, tensors: Mapping[str, CheckpointTensor], keep: GlobSet) -> None:
        self.boxes: dict[str, list[Box]] = {}
        """What this worker needs of each tensor that it needs at all."""
        self.copies: dict[str, list[Copy]] = {}
        """For the tensors whose loading is proved to be no more than these copies."""
        self.constants: list[tuple[Region, Any]] = []
        """What the loader writes beside the copies, such as the zeros of padding."""
        self.aliases: dict[str, str] = {}
        """Tensors that would load the same memory as another, which is loaded in their place."""
        self.dtypes: dict[str, torch.dtype] = {}
        """What the loader casts a tensor to, where that is known."""
        self.reported: set[str] = set()
        """The names that `load_weights` returns, by which vLLM checks an update."""
        self._tensors = tensors
        self._twin = twin = Twin(model)
        self.forms = twin.tensors
        self._loaded: dict[str, list[Region]] = defaultdict(list)
        self._traced: set[str] = set()
        self._load_weights, twin.model.load_weights = twin.model.load_weights, self._load_and_report
        writes = self._trace()
        self._run_untraced()
        constant = self._keep_constants(writes)
        check_model_is_filled(twin, self._loaded, constant, keep)
        self.filled = {name for name, regions in self._loaded.items() if regions}
        self.unfilled = [
            name
            for name, one in twin.model.named_parameters()
            if twin.first_names[name] not in self.filled and one.numel()
        ]
        """The parameters that no source has a part of."""

    def _load_and_report(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.reported.update(self._load_weights(weights) or ())

    def _trace(self) -> list[tuple[Region, Any]]:
        metadata = [ParamMeta(name, one.dtype, one.shape) for name, one in self._tensors.items()]
        recorder = WriteRecorder(self._twin)
        try:
            with recorder:
                entries = plan_loads(self._twin.model, metadata).entries
        except RuntimeError as failure:
            # If the fault is in the sources, running the loader again will show it.
            logging.getLogger("shardwire").info("vLLM needs whole tensors: %s", failure)
            return []
        self._traced = {name for name, entry in entries.items() if entry.writes is not None}
        owners: dict[tuple[Region, ...], str] = {}
        for name in sorted(self._traced, key=lambda name: "lm_head" in name):
            copies = [self._copy_of(name, one) for one in entries[name].writes]
            if copies and (owner := owners.setdefault(_regions_of(copies), name)) != name:
                self.aliases[name] = owner
            elif copies:
                self._add(name, copies)
        return recorder.writes

    def _copy_of(self, name: str, write: Any) -> Copy:
        offset = tuple(start for start, _ in write.src)
        shape = tuple(stop - start for start, stop in write.src)
        target = self._twin.first_names[f"{write.module}.{write.tensor}".lstrip(".")]
        dtype, to = write.dtype or self._tensors[name].dtype, write.dst
        return Copy((offset, shape), Region(target, dtype, to.offset, to.shape, to.stride))

    def _add(self, name: str, copies: list[Copy]) -> None:
        tensor = self._tensors[name]
        self.boxes[name] = list(dict.fromkeys(one.box for one in copies))
        self.dtypes[name] = copies[0].region.dtype
        for _, region in copies:
            self._loaded[region.name].append(region)
        if tensor.is_copy and all(
            region.shape == shape
            and (region.dtype == tensor.dtype or {region.dtype, tensor.dtype} <= _CASTABLE)
            for (_, shape), region in copies
        ):
            self.copies[name] = copies

    def _run_untraced(self) -> None:
        """These go whole through `load_weights`. Running it shows what they fill."""
        names = [name for name in self._tensors if name not in self._traced]
        if not names:
            return
        try:
            with torch.no_grad(), WriteRecorder(self._twin) as recorder:
                self._load_and_report((name, self._stand_in(name)) for name in names)
        except Exception as failure:
            raise PlanError(
                f"vLLM cannot load what the sources offer ({type(failure).__name__}: "
                f"{str(failure)[:500]}); publish the tensors of the model that the engine runs, or "
                "list the others in ignore"
            ) from failure
        for region, _ in recorder.writes:
            self._loaded[self._twin.first_names[region.name]].append(region)
        for name in names:
            shape = tuple(self._tensors[name].shape)
            self.boxes[name] = [((0,) * len(shape), shape)]

    def _stand_in(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name]
        device = "cpu" if math.prod(tensor.shape) <= _MOST_READ_ELEMENTS else "meta"
        return torch.ones(tensor.shape, dtype=tensor.dtype, device=device)

    def _keep_constants(self, writes: list[tuple[Region, Any]]) -> dict[str, list[Region]]:
        """A parameter is left to `load_weights` if its constants cannot be written beforehand."""
        regions: dict[str, list[Region]] = defaultdict(list)
        unknown = set()
        for region, value in writes:
            regions[name := self._twin.first_names[region.name]].append(region)
            if value is None:
                unknown.add(name)
        for name, constant in regions.items():
            loaded = self._loaded[name]
            if bytes_in([*loaded, *constant]) < bytes_in(loaded) + bytes_in(constant):
                unknown.add(name)
        self.constants = [
            (region._replace(name=name), value)
            for region, value in writes
            if (name := self._twin.first_names[region.name]) not in unknown
        ]
        self.copies = {
            name: copies
            for name, copies in self.copies.items()
            if unknown.isdisjoint(one.region.name for one in copies)
        }
        return regions


def _regions_of(copies: list[Copy]) -> tuple[Region, ...]:
    return tuple(one.region for one in copies)
