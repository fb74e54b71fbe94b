"""The two ways in which a worker's shard arrives: in its parameters, or for `load_weights`."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ... import LocalShard, PublisherHandle, Subscriber, stream
from ..._errors import plan_error
from ..._overflow import check_cast
from .._checkpoint_tensors import CheckpointTensor
from ._coverage import Box
from ._load_plan import LoadPlan
from ._twin import Region, tensor_finder

Fetched = tuple[str, list[torch.Tensor]]
"""A tensor's name, and the values of its boxes."""


class InPlace:
    """Pulls the plan's copies straight into the model's memory."""

    def __init__(
        self,
        model: Any,
        plan: LoadPlan,
        tensors: Mapping[str, CheckpointTensor],
        sources: Sequence[PublisherHandle],
        quantising: Mapping[str, Any],
    ) -> None:
        self._plan = plan
        copies = [one for some in plan.copies.values() for one in some]
        regions = [*(one.region for one in copies), *(region for region, _ in plan.constants)]
        self._finders = {one.name: tensor_finder(model, one.name) for one in regions}
        self._live = {name: self._checked(name) for name in self._finders}
        self._addresses = [one.data_ptr() for one in self._live.values()]
        shards: dict[str, list[LocalShard]] = defaultdict(list)
        for name, some in plan.copies.items():
            for (offset, _), region in some:
                for source, shard in tensors[name].shards(offset, self._view(region)):
                    shards[source].append(shard)
        self.subscriber = Subscriber(sources, dict(shards), ignore="*", **quantising)

    def has_moved(self) -> bool:
        return self._addresses != [find().data_ptr() for find in self._finders.values()]

    def check_layouts(self) -> None:
        """For once vLLM has put the parameters back into their checkpoint layout."""
        for name, find in self._finders.items():
            live, form = find(), self._plan.forms[name]
            if (live.shape, live.stride(), live.dtype) != (form.shape, form.stride(), form.dtype):
                raise _not_in_place(name)

    def write_constants(self) -> None:
        """Sleep may have discarded them."""
        for region, value in self._plan.constants:
            self._view(region)[...] = value

    def _checked(self, name: str) -> torch.Tensor:
        live = self._finders[name]()
        if live is None:
            raise _not_in_place(name)
        start = live.storage_offset() * live.element_size()
        if live.untyped_storage().nbytes() < start + self._plan.forms[name].nbytes:
            raise _not_in_place(name)
        return live.detach()

    def _view(self, region: Region) -> torch.Tensor:
        live = self._live[region.name]
        start = live.storage_offset() * live.element_size() // region.dtype.itemsize
        view = torch.empty(0, dtype=region.dtype, device=live.device)
        return view.set_(live.untyped_storage(), start + region.offset, region.shape, region.stride)


def _not_in_place(name: str) -> Exception:
    return plan_error(
        name,
        "vLLM cannot restore this parameter's checkpoint layout, so it cannot be updated in place; "
        "start the engine with VLLM_RELOAD_MODE=layerwise",
    )


class Streamed:
    """Fetches the needed boxes of some tensors, one layer after another."""

    def __init__(
        self,
        plan: LoadPlan,
        tensors: Mapping[str, CheckpointTensor],
        names: Iterable[str],
        quantising: Mapping[str, Any],
    ) -> None:
        self._plan, self._tensors, self._quantising = plan, tensors, quantising
        # A layer's names have one prefix, and vLLM keeps its tensors until it has them all.
        self.names = sorted(names)
        self._parts = [
            part
            for name in self.names
            for box in plan.boxes[name]
            for part in tensors[name].parts(*box)
        ]

    def open(
        self, sources: Sequence[PublisherHandle], version: int, device: Any, timeout: float | None
    ) -> Any:
        return stream(
            sources,
            version,
            parts=self._parts,
            device=device,
            timeout=timeout,
            **self._quantising,
        )

    def boxes_from(self, parts: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Fetched]:
        values = map(operator.itemgetter(1), parts)
        for name in self.names:
            yield name, [self._next_box(name, box, values) for box in self._plan.boxes[name]]

    def load(self, model: Any, fetched: Iterable[Fetched], device: Any) -> int:
        """Passes the tensors through `load_weights`, and gives the number of bytes.

        If the fetch fails, zeros stand for the rest, and the error comes afterwards. Layers that
        are quantised as they load communicate, so the other workers would wait for this one.
        """
        sizes: list[int] = []
        failures: list[Exception] = []

        def to_the_end() -> Iterator[tuple[str, torch.Tensor]]:
            try:
                for name, boxes in fetched:
                    size = sum(one.nbytes for one in boxes)
                    yield name, self._whole(name, boxes)
                    sizes.append(size)
            except Exception as failure:
                failures.append(failure)
            for name in self.names[len(sizes) :]:
                tensor = self._tensors[name]
                yield name, torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)

        try:
            model.load_weights(to_the_end())
        finally:
            if failures:
                raise failures[0]
        return sum(sizes)

    def _next_box(self, name: str, box: Box, values: Iterator[torch.Tensor]) -> torch.Tensor:
        made = self._tensors[name].assemble(*box, values)
        if name in self._plan.dtypes:
            check_cast(name, made, torch.empty(0, dtype=self._plan.dtypes[name]))
        return made

    def _whole(self, name: str, boxes: list[torch.Tensor]) -> torch.Tensor:
        """Only the boxes that the loader is proved to read have values.

        It empties the list, so that their memory is free before vLLM makes the layer.
        """
        if boxes[0].shape == (shape := self._tensors[name].shape):
            return boxes.pop(0)
        whole = boxes[0].new_empty(shape)
        for offset, size in reversed(self._plan.boxes[name]):
            ends = zip(offset, size, strict=True)
            whole[tuple(slice(start, start + count) for start, count in ends)] = boxes.pop()
        return whole
